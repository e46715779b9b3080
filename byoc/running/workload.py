"""A model and the inputs to run it on, as `verify` and `profile` take them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from byoc.building.build import Build
from byoc.frontend.source import Source
from byoc.passes.state import blank_shape
from byoc.running.inputs import Inputs, arrays_of, seeded_arrays
from byoc.support import arguments
from core_ir.dim import Symbol, as_symbol, evaluate, symbols
from core_ir.graph import IF, WHILE, Function, IRModule, Node, Value
from core_ir.types import Array, TensorType
from json_runtime.execute.inputs import InputBinder
from json_runtime.format.program import Input
from json_runtime.format.records import tensor_fields
from json_runtime.format.sizes import sizes_of_inputs

_OPEN_BATCH, _OPEN_LENGTH = 2, 32
_VALUE_PRESERVING_OPS = frozenset(
    {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose"}
    | {"Tile", "Unsqueeze", "Gather"}
)
"""Their results hold the values of their first operands."""


@dataclass(frozen=True)
class Workload:
    module: IRModule
    """As it was imported, with a node for each of the file's."""
    feeds: dict[str, Array]
    """For every input, those that have defaults too."""
    sizes: Mapping[Symbol, int]
    """What the feeds make of the sizes that are open."""

    @classmethod
    def of(
        cls, model: Source, build: Build, inputs: Inputs | None, keep_open: bool, seed: int = 0
    ) -> Workload:
        """Import a model and get its inputs. Unless `keep_open`, their shapes fix open sizes."""
        arguments.flag("keep_open", keep_open)
        arguments.integer("seed", seed, least=0)
        if inputs is None:
            module = build.imported(model)
            inputs = _seeded_inputs(module, seed)
            if keep_open or not module.main.sizes:
                return cls.with_inputs(module, inputs)
        arrays = arrays_of(inputs)
        build = build if keep_open else build.fitted_to(dict(_shapes_of(arrays)))
        return cls.with_inputs(build.imported(model), arrays)

    @classmethod
    def with_inputs(cls, module: IRModule, inputs: Mapping[str, Any]) -> Workload:
        inputs = _with_blank_state(module, inputs)
        defaults = {name: default.data for name, default in module.defaults.items()}
        arrays = InputBinder(_input_specs(module), defaults)(inputs)
        feeds = {param.name: x for param, x in zip(module.main.params, arrays, strict=True)}
        return cls(module, feeds, sizes_of(module, feeds))

    def simplified(self, build: Build) -> IRModule:
        """Simplify the imported model, to give what `build.read` would."""
        return build.simplified(build.pass_manager.step("import", lambda: self.module))

    @property
    def input_types(self) -> dict[str, TensorType]:
        """Give the types of the inputs that have no default."""
        fed = (name for name in self.feeds if name not in self.module.defaults)
        return {name: TensorType.of(self.feeds[name]) for name in fed}


def sizes_of(module: IRModule, feeds: Mapping[str, Array]) -> dict[Symbol, int]:
    """Give the values that feeds set for a model's open sizes."""
    return sizes_of_inputs(_input_specs(module), [feeds[p.name].shape for p in module.main.params])


def _with_blank_state(module: IRModule, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Add seeded values for the states that are left out, in the shapes that they start with."""
    given = dict(_shapes_of(inputs))
    shapes = [(*given.get(param.name, ()), *[1] * param.rank) for param in module.main.params]

    def blank(state: Value) -> TensorType:
        extents = blank_shape(module, state)
        return TensorType(
            state.dtype, tuple(n if isinstance(n, int) else shapes[n[0]][n[1]] for n in extents)
        )

    missing = {
        state.name: blank(state) for state in module.state_results if state.name not in inputs
    }
    return {**seeded_arrays(missing), **inputs}


def _shapes_of(inputs: Mapping[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    for name, array in inputs.items():
        with suppress(ValueError):  # a ragged list, which is refused by name later
            yield name, np.shape(array)


def _input_specs(module: IRModule) -> list[Input]:
    return [
        Input(*tensor_fields(p.type), p.name, p.name if p.name in module.defaults else None)
        for p in module.main.params
    ]


def _seeded_inputs(module: IRModule, seed: int) -> dict[str, Array]:
    unfed = {*module.defaults, *module.states}
    params = [param for param in module.main.params if param.name not in unfed]
    sizes = dict.fromkeys(symbols(*(dim for p in params for dim in p.shape)), _OPEN_LENGTH)
    sizes |= {size: _OPEN_BATCH for p in params if p.shape[1:] and (size := as_symbol(p.shape[0]))}
    types = {
        p.name: TensorType(p.dtype, tuple(evaluate(dim, sizes) for dim in p.shape)) for p in params
    }
    limits = {p.name: min(_extents_indexed(module.main, p, sizes), default=0) for p in params}
    return seeded_arrays(types, limits, seed)


def _extents_indexed(main: Function, param: Value, sizes: Mapping[Symbol, int]) -> Iterator[int]:
    """Yield the extents of the axes that an input's values index, such as a vocabulary's."""
    pending = [(main, param)] if param.dtype.is_integer else []
    while pending:
        function, value = pending.pop()
        for node in function.readers.get(value, ()):
            if node.op in ("Gather", "GatherElements") and node.operands[1] is value:
                extent = node.operands[0].shape[node.attrs.get("axis", 0)]
                yield evaluate(extent, dict.fromkeys(symbols(extent), 1) | dict(sizes))
            elif node.op in _VALUE_PRESERVING_OPS and node.operands[0] is value:
                pending.append((function, node.output))
            elif node.op in (IF, WHILE):
                pending += _body_params(node, value)


def _body_params(control: Node, value: Value) -> Iterator[tuple[Function, Value]]:
    for body in control.bodies:
        passed = zip(body.params, control.operands[1:], strict=True)
        yield from ((body, param) for param, operand in passed if operand is value)
