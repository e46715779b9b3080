"""What `byoc explain --node` prints."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from byoc.cli.terminal import show

if TYPE_CHECKING:
    from byoc.tools.explain.facts import Story
    from byoc.tools.explain.steps import OfferedOp, TensorInfo


def show_story(story: Story, steps: list[OfferedOp]) -> None:
    subject = f"{story.op} {story.node!r}"
    if not story.steps:
        show(f"No run computes {subject}: it was folded, simplified away or never needed.")
    elif len(story.steps) > 1:
        show(f"{subject} became {len(story.steps)} ops.\n")
    for i, (position, step) in enumerate(story.steps.items()):
        form = "" if step.ops == [step.op] else f", as {step.op},"
        place = f"on {step.target}" if step.target else "in the executor"
        show("\n" * bool(i) + f"{subject}{form} runs {place}.")
        for label, text in _story_lines(story.node, position, steps):
            show(f"  {label:<12}{text}")


def _story_lines(name: str, position: int, steps: list[OfferedOp]) -> Iterator[tuple[str, str]]:
    step = steps[position]
    if step.region:
        yield "region", step.region
    if step.inside:
        yield "inside", ", ".join(step.inside)
    if others := [node for node in step.nodes if node != name]:
        yield "one op with", ", ".join(map(repr, others))
    if step.rule:
        partners = ", ".join(_named(steps[i]) for i in step.match if i != position)
        yield "rule", repr(step.rule) + (f", with {partners}" if partners else "")
    for target, reason in step.declined.items():
        yield "declined", f"{target}: {reason}"
        if target in step.near_misses:
            yield "near miss", step.near_misses[target]
    yield "arithmetic", f"{step.operations:,} operations"
    for tensor in step.inputs:
        yield "reads", f"{tensor.name!r} {tensor.type}, {_source(tensor, steps)}"
    for tensor in step.outputs:
        yield "gives", f"{tensor.name!r} {tensor.type}"
    for reader in steps:
        if any(tensor.source == position for tensor in reader.inputs):
            yield "read by", _placed(reader)


def _source(tensor: TensorInfo, steps: list[OfferedOp]) -> str:
    if tensor.source is None:
        return "a constant" if tensor.is_constant else "an input"
    return f"from {_placed(steps[tensor.source])}"


def _named(step: OfferedOp) -> str:
    return f"{step.op} {step.nodes[0]!r}" if step.nodes else step.op


def _placed(step: OfferedOp) -> str:
    return f"{_named(step)} on {step.target}" if step.target else _named(step)
