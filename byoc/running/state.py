"""Running a model that has state as the graph that it was built from, for the tools."""

from collections.abc import Mapping
from typing import Any

from core_ir.types import Array
from json_runtime import Model
from json_runtime.execute.state import State
from json_runtime.format.program import Program


def split_state(model: Model, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], State | None]:
    """Divide a graph's inputs into a run's feeds and a new state, if the model has one."""
    names = {spec.name for spec in model.states}
    state = model.new_state({name: feeds[name] for name in feeds if name in names})
    return {name: feeds[name] for name in feeds if name not in names}, state if names else None


def run_graph(model: Model, program: Program, feeds: Mapping[str, Any]) -> list[Array]:
    """Run on all of a graph's inputs, and return all of its outputs."""
    feeds, state = split_state(model, feeds)
    returned = iter(model.run(feeds, state=state))
    names = {pair.output: program.inputs[pair.input].name for pair in program.states}
    outputs = range(len(program.outputs))
    return [state[names[n]] if state and n in names else next(returned) for n in outputs]
