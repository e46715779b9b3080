"""Bufferisation: registers that live within one basic block become views, in place, or scratch."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

from msgspec.structs import replace

from byoc.generated import KernelCall
from core_ir.types import HOST
from json_runtime.format.program import (
    Body,
    Buffer,
    Call,
    Check,
    Control,
    Copy,
    If,
    Instruction,
    Program,
    Register,
    Scratch,
    Straight,
    View,
    basic_blocks,
    buffers_of,
    walk,
)
from json_runtime.format.sizes import SizeResolver
from json_runtime.memory.planner import ArenaPlanner, lifetimes
from json_runtime.plugin.devices import alignment_of
from json_runtime.system.allocation import ALIGNMENT


@dataclass
class BufferHints:
    """What kernels said of the buffers that they are the first to name, by position."""

    alignments: dict[int, int] = field(default_factory=dict)
    copies_of: dict[int, int] = field(default_factory=dict)
    may_overwrite: dict[int, list[int]] = field(default_factory=dict)
    """Each buffer as often as the call has it among the arguments that may be overwritten."""

    def add(self, call: KernelCall, buffers: Sequence[int], first_new: int) -> None:
        if call.copies and buffers[call.copies[0]] >= first_new:
            self.copies_of[buffers[call.copies[0]]] = buffers[call.copies[1]]
        for written, read in dict.fromkeys(call.in_place):
            if buffers[written] >= first_new > buffers[read]:
                self.may_overwrite.setdefault(buffers[written], []).append(buffers[read])


def bufferise(draft: Program, hints: BufferHints) -> Program:
    """Give registers memory: views, in place, or scratch. A static program also gets offsets."""
    bufferiser = _Bufferiser(draft, hints)
    instructions = bufferiser.body(Body((), draft.instructions, ())).instructions
    program = Program(tuple(bufferiser.buffers), instructions)
    straight = [each for each in instructions if not isinstance(each, Control | Check)]
    dims = [dim for each in straight if isinstance(each, Call) for dim in each.dims]
    dims += [size for buffer in program.buffers for size in buffer.shape]
    if len(straight) < len(instructions) or any(isinstance(dim, str) for dim in dims):
        return program
    return _with_offsets(program, straight)


def _with_offsets(program: Program, order: Sequence[Straight]) -> Program:
    """Plan the offsets and arenas, for instructions of static sizes that run in this order."""
    layout, buffers = ArenaPlanner(program, order).place(SizeResolver({})), list(program.buffers)
    for position, offset in layout.offsets.items():
        buffers[position] = replace(buffers[position], offset=offset)
    arenas = dict.fromkeys((HOST, *program.devices), 0) | dict(layout.arenas)
    return Program(tuple(buffers), program.instructions, arenas)


class _Bufferiser:
    def __init__(self, draft: Program, hints: BufferHints) -> None:
        self.buffers = list(draft.buffers)
        self._hints = hints

    def body(self, body: Body) -> Body:
        parts = list(basic_blocks(body.instructions))
        users = Counter([*body.params, *body.results])  # each of these is a user too
        for part in parts:
            users.update(buffers_of(part) if isinstance(part, Control) else _named(part))
        instructions: list[Instruction] = []
        for part in parts:
            if isinstance(part, Control):
                instructions.append(replace(part, bodies=tuple(map(self.body, part.bodies))))
            else:
                self._make_scratch([position for position in _named(part) if users[position] == 1])
                basic_block = list(self._without_copies(part))
                self._update_in_place(basic_block)
                instructions += basic_block
        return replace(body, instructions=tuple(instructions))

    def _make_scratch(self, positions: Sequence[int]) -> None:
        for position in positions:
            if isinstance(old := self.buffers[position], Register):
                self.buffers[position] = _as_scratch(old, self._hints.alignments.get(position))

    def _without_copies(self, basic_block: Sequence[Straight]) -> Iterator[Straight]:
        for instruction in basic_block:
            for written in buffers_of(instruction):
                read = self._hints.copies_of.pop(written, None)
                if read is not None and self._can_share(written, read):
                    self._make_view(written, read)
                    break
            else:
                yield instruction

    def _update_in_place(self, basic_block: Sequence[Straight]) -> None:
        """Let each result that may do so overwrite an operand that is dead after the call."""
        spans = lifetimes(map(self._root, buffers_of(each)) for each in basic_block)
        ends = {position: last for position, (_, last) in spans.items()}
        for step, instruction in enumerate(basic_block):
            buffers = buffers_of(instruction)
            for written in buffers:
                allowed = Counter(map(self._root, self._hints.may_overwrite.pop(written, ())))
                for root, count in allowed.items():
                    is_last_use = ends[root] == step and count == self._uses(root, buffers)
                    if is_last_use and self._can_overwrite(written, root):
                        self._make_view(written, root)
                        ends[root] = ends[written]
                        break
        for position in _named(basic_block):  # a view's base may since have become a view
            if isinstance(buffer := self.buffers[position], View):
                self.buffers[position] = replace(buffer, base=self._root(position))

    def _uses(self, root: int, buffers: Sequence[int]) -> int:
        return sum(self._root(position) == root for position in buffers)

    def _can_share(self, written: int, read: int) -> bool:
        new, old = self.buffers[written], self.buffers[read]
        return isinstance(new, Scratch) and new.type.nbytes == old.type.nbytes

    def _can_overwrite(self, written: int, root: int) -> bool:
        new, old = self.buffers[written], self.buffers[root]
        is_aligned = (
            isinstance(new, Scratch) and isinstance(old, Scratch) and old.alignment >= new.alignment
        )
        return is_aligned and self._can_share(written, root)

    def _make_view(self, position: int, of: int) -> None:
        old = self.buffers[position]
        self.buffers[position] = View(old.dtype, old.shape, self._root(of), device=old.device)

    def _root(self, position: int) -> int:
        return _root_of(self.buffers, position)


def _as_scratch(register: Register, asked: int | None = None) -> Scratch:
    """Scratch in place of a register, aligned as its kernel asked and as its device needs."""
    device = register.device
    alignment = asked or ALIGNMENT if device == HOST else max(asked or 1, alignment_of(device))
    return Scratch(register.dtype, register.shape, alignment=alignment, device=device)


def _root_of(buffers: Sequence[Buffer], position: int) -> int:
    """Find the buffer that owns another's memory. Until it is done, a view's base may be a view."""
    while isinstance(buffer := buffers[position], View):
        position = buffer.base
    return position


def _named(basic_block: Sequence[Straight]) -> list[int]:
    """The buffers that a basic block names, each once."""
    return list(dict.fromkeys(i for instruction in basic_block for i in buffers_of(instruction)))


def plan_branches(program: Program) -> Program:
    """Plan the memory of a Program that has static shapes and branches, for the aot executor.

    Nothing is handed to a body or back any more: its parameters become views of the operands, and
    its results are computed in the outputs' memory where they can be, or else copied there.
    """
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
                buffers[position] = replace(buffer, base=_root_of(self._buffers, position))
            elif isinstance(buffer, Register):
                buffers[position] = _as_scratch(buffer)
        # Branches count as running one after the other, which can only lengthen a life.
        in_a_row = cast(list[Straight], list(walk(instructions)))
        return _with_offsets(Program(tuple(buffers), instructions), in_a_row)

    def _body(self, branch: If, body: Body) -> Body:
        for param, operand in zip(body.params, branch.operands[1:], strict=True):
            self._share(param, operand)
        instructions = list(self.instructions(body.instructions))
        outside = {_root_of(self._buffers, position) for position in buffers_of(branch)}
        for result, output in zip(body.results, branch.outputs, strict=True):
            root = _root_of(self._buffers, result)
            if root not in outside and isinstance(self._buffers[root], Scratch | Register):
                self._share(root, output)
            else:
                instructions += self._copies(result, output)
        return Body((), tuple(instructions), ())

    def _copies(self, source: int, target: int) -> list[Copy]:
        """Copy a buffer, through the host if it is on a device, which cannot copy within itself."""
        buffer = self._buffers[source]
        if buffer.device == HOST:
            return [Copy((source, target))]
        self._buffers.append(Scratch(buffer.dtype, buffer.shape))
        between = len(self._buffers) - 1
        return [Copy((source, between)), Copy((between, target))]

    def _share(self, position: int, owner: int) -> None:
        buffer = self._buffers[position]
        self._buffers[position] = View(buffer.dtype, buffer.shape, owner, device=buffer.device)
