"""Bufferisation: registers that live within one basic block become views, in place, or scratch."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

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
    While,
    basic_blocks,
    buffers_of,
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
    program = replace(draft, buffers=tuple(bufferiser.buffers), instructions=instructions)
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
    return replace(program, buffers=tuple(buffers), arenas=arenas)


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


def plan_control(program: Program) -> Program:
    """Plan the memory of a Program that has static shapes and control flow, for the aot executor.

    Nothing is handed to a body or back any more, so its parameters become views. A branch computes
    its results in the outputs' memory where it can, or else copies them there. A loop keeps each
    carried value in its output, and is left with only its condition and its rows as results.
    """
    if program.is_static:
        return program
    planner = _ControlPlanner(program)
    return planner.finish(tuple(planner.instructions(program.instructions)))


class _ControlPlanner:
    def __init__(self, program: Program) -> None:
        self._buffers, self._states = list(program.buffers), program.states

    def instructions(self, instructions: Sequence[Instruction]) -> Iterator[Instruction]:
        for each in instructions:
            if isinstance(each, If):
                bodies = tuple(self._branch(each, body) for body in each.bodies)
                yield If(each.operands[:1], bodies=bodies, origins=each.origins)
            elif isinstance(each, While):
                yield from self._loop(each)
            else:
                yield each

    def finish(self, instructions: tuple[Instruction, ...]) -> Program:
        buffers = self._buffers
        for position, buffer in enumerate(buffers):
            if isinstance(buffer, View):
                buffers[position] = replace(buffer, base=self._root(position))
            elif isinstance(buffer, Register):
                buffers[position] = _as_scratch(buffer)
        uses = [Call("", tuple(step)) for step in self._uses(instructions, set())]
        return _with_offsets(Program(tuple(buffers), instructions, states=self._states), uses)

    def _uses(self, instructions: Sequence[Instruction], seen: set[int]) -> Iterator[set[int]]:
        """The memory that each step uses, for liveness. `seen` gathers it all.

        Branches count as running one after the other, which can only lengthen a life. What a loop
        uses from before it is used again at its end, since the next trip needs it too.
        """
        for each in instructions:
            own = set(map(self._root, buffers_of(each)))
            seen |= own
            yield own
            for body in each.bodies if isinstance(each, Control) else ():
                before = seen.copy()
                steps = [*self._uses(body.instructions, seen), set(map(self._root, body.results))]
                yield from steps
                if isinstance(each, While):
                    yield own.union(*steps) & before

    def _branch(self, branch: If, body: Body) -> Body:
        for param, operand in zip(body.params, branch.operands[1:], strict=True):
            self._share(param, operand)
        instructions = list(self.instructions(body.instructions))
        outside = set(map(self._root, buffers_of(branch)))
        for result, output in zip(body.results, branch.outputs, strict=True):
            root = self._root(result)
            if root not in outside and isinstance(self._buffers[root], Scratch | Register):
                self._share(root, output)
            else:
                instructions += self._copies(result, output)
        return Body((), tuple(instructions), ())

    def _loop(self, loop: While) -> Iterator[Instruction]:
        (body,), (condition, *operands), count = loop.bodies, loop.operands, loop.carried
        variables = loop.outputs[:count]
        for initial, variable in zip(operands, variables, strict=False):
            yield from self._copies(initial, variable)
        for param, owner in zip(body.params, (*variables, *operands[count:]), strict=True):
            self._share(param, owner)
        instructions, results = list(self.instructions(body.instructions)), list(body.results)
        changing = {
            variable: n
            for n, variable in enumerate(variables, 1)
            if self._root(results[n]) != variable
        }
        for n, result in enumerate(body.results):  # save what the updates would overwrite
            if self._root(result) in changing:
                results[n] = self._like(result)
                instructions += self._copies(result, results[n])
        for variable, n in changing.items():
            instructions += self._copies(results[n], variable)
        trip = Body((), tuple(instructions), (results[0], *results[1 + count :]))
        yield While((condition,), loop.outputs[count:], (trip,), origins=loop.origins)

    def _root(self, position: int) -> int:
        return _root_of(self._buffers, position)

    def _like(self, position: int, device: str | None = None) -> int:
        """Add a register of a buffer's type, on its device or on this one."""
        old = self._buffers[position]
        self._buffers.append(Register(old.dtype, old.shape, device=device or old.device))
        return len(self._buffers) - 1

    def _copies(self, source: int, target: int) -> list[Copy]:
        """Copy a buffer, through the host if it is on a device, which cannot copy within itself."""
        if self._buffers[source].device == HOST:
            return [Copy((source, target))]
        between = self._like(source, HOST)
        return [Copy((source, between)), Copy((between, target))]

    def _share(self, position: int, owner: int) -> None:
        buffer = self._buffers[position]
        self._buffers[position] = View(buffer.dtype, buffer.shape, owner, device=buffer.device)
