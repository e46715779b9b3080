"""Planning ahead the memory of a Program that has static shapes, and branches.

Nothing is handed to a body or back any more: its parameters become views of the operands, and its
results are computed in the outputs' memory where they can be, or else copied there.
"""

from collections.abc import Iterator, Sequence
from typing import cast

from msgspec.structs import replace

from byoc.program.memory import planned, root_of
from core_ir.types import HOST
from json_runtime.format.program import (
    Body,
    Copy,
    If,
    Instruction,
    Program,
    Register,
    Scratch,
    Straight,
    View,
    buffers_of,
    walk,
)


def plan_branches(program: Program) -> Program:
    """A static Program in which each `If` has its condition and its bodies' instructions alone."""
    if program.is_static:
        return program
    planner = _BranchPlanner(program)
    return planner.finish(tuple(planner.instructions(program.instructions)))


class _BranchPlanner:
    def __init__(self, program: Program) -> None:
        self._buffers = list(program.buffers)

    def instructions(self, instructions: Sequence[Instruction]) -> Iterator[Instruction]:
        for each in instructions:
            if isinstance(each, If):
                bodies = tuple(self._body(each, body) for body in each.bodies)
                each = If(each.operands[:1], bodies=bodies, origins=each.origins)
            yield each

    def finish(self, instructions: tuple[Instruction, ...]) -> Program:
        buffers = self._buffers
        for position, buffer in enumerate(buffers):
            if isinstance(buffer, View):
                buffers[position] = replace(buffer, base=root_of(self._buffers, position))
            elif isinstance(buffer, Register):
                buffers[position] = Scratch(buffer.dtype, buffer.shape, device=buffer.device)
        # Branches count as running one after the other, which can only lengthen a life.
        in_a_row = cast(list[Straight], list(walk(instructions)))
        return planned(Program(tuple(buffers), instructions), in_a_row)

    def _body(self, branch: If, body: Body) -> Body:
        for param, operand in zip(body.params, branch.operands[1:], strict=True):
            self._share(param, operand)
        instructions = list(self.instructions(body.instructions))
        outside = {root_of(self._buffers, position) for position in buffers_of(branch)}
        for result, output in zip(body.results, branch.outputs, strict=True):
            root = root_of(self._buffers, result)
            if root not in outside and isinstance(self._buffers[root], Scratch | Register):
                self._share(root, output)
            else:
                instructions += self._copies(result, output)
        return Body((), tuple(instructions), ())

    def _copies(self, source: int, target: int) -> list[Copy]:
        """A device cannot copy within itself, so that goes by way of the host."""
        buffer = self._buffers[source]
        if buffer.device == HOST:
            return [Copy((source, target))]
        self._buffers.append(Scratch(buffer.dtype, buffer.shape))
        between = len(self._buffers) - 1
        return [Copy((source, between)), Copy((between, target))]

    def _share(self, position: int, owner: int) -> None:
        buffer = self._buffers[position]
        self._buffers[position] = View(buffer.dtype, buffer.shape, owner, device=buffer.device)
