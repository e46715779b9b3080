"""Finding the region that each instruction of a Program is there for. Link does not record it."""

from collections.abc import Iterator, Sequence

from byoc.building.build import BuiltArtifact
from core_ir.types import HOST
from json_runtime.format.program import Call, Close, Copy, Instruction, Open, walk


def owners(artifact: BuiltArtifact) -> dict[int, int]:
    """From positions in `walk` to positions in the report's regions."""
    instructions = list(walk(artifact.program.instructions))
    asked = _calls_asked_for(artifact)
    of_calls = {}
    for position, call in enumerate(instructions):
        if isinstance(call, Call):
            # Link keeps the order of calls, and drops only those that a view replaces.
            known_as = call.symbol, [origin.node for origin in call.origins]
            of_calls[position] = next(region for region, each in asked if each == known_as)
    served = {i: _call_served(artifact, instructions, i) for i in range(len(instructions))}
    return {position: of_calls[call] for position, call in served.items() if call is not None}


def _calls_asked_for(artifact: BuiltArtifact) -> Iterator[tuple[int, tuple[str, list[str]]]]:
    for position, region in enumerate(artifact.report.regions):
        if (calls := artifact.generated[region.target].calls.get(region.symbol)) is None:
            yield position, (region.symbol, region.nodes)
        for call in calls or ():
            yield position, (call.symbol, [origin.node for origin in call.origins])


def _call_served(
    artifact: BuiltArtifact, instructions: Sequence[Instruction], position: int
) -> int | None:
    """An upload serves the first call that reads it, and a download the last that wrote it."""
    program, instruction = artifact.program, instructions[position]
    later, earlier = range(position + 1, len(instructions)), range(position - 1, -1, -1)
    if isinstance(instruction, Open | Close):
        neighbour = position + 1 if isinstance(instruction, Open) else position - 1
        return neighbour if isinstance(instructions[neighbour], Call) else None
    if not isinstance(instruction, Copy):
        return position if isinstance(instruction, Call) else None
    source, target = instruction.buffers
    on_device, search = (
        (target, later) if program.buffers[source].device == HOST else (source, earlier)
    )
    if (device := program.buffers[on_device].device) == HOST:
        return None
    nearest = None  # for a tensor that goes through control flow, and so changes its buffer
    for i in search:
        if isinstance(call := instructions[i], Call):
            if program.root(on_device) in map(program.root, call.buffers):
                return i
            if nearest is None and any(program.buffers[b].device == device for b in call.buffers):
                nearest = i
    return nearest
