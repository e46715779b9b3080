"""The Program: all that a run does, as a table of buffers and a list of instructions.

Instructions name buffers by their positions in the table. A *basic block* is a longest run of
instructions with no control among them, so all of its sizes are known when it starts. A *static*
program has no symbolic size, and its memory is planned when it is linked. It is one block or, for
the aot executor, also has `If`s and `While`s that share all buffers with their bodies. Those carry
nothing, and a `While` writes its rows into the memory that its outputs have already.

A run activates `Program.devices` in order, follows the instructions, and deactivates them in
reverse. After a failure, it closes the device that is open, and then deactivates as usual.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal, TypeAlias, cast

from core_ir.types import HOST, Origin
from json_runtime.format.records import Natural, Record, Tensor
from json_runtime.system.allocation import ALIGNMENT

# A model with random ops gains these inputs. A run that leaves them out gets new values.
ENTROPY = "byoc.entropy"
"""A uint64 scalar, which the ops that have no seed draw from."""
RUN_NUMBER = "byoc.run"
"""A uint64 scalar that counts the runs since the load, for the ops that have a seed."""
RANDOM_INPUTS = (ENTROPY, RUN_NUMBER)


class _Buffer(Tensor, frozen=True, tag_field="kind", kw_only=True):
    device: str = HOST


class Input(_Buffer, frozen=True, tag="input"):
    """An input, in the caller's memory. `default` names the constant used if it is not fed."""

    name: str
    default: str | None = None


class Output(_Buffer, frozen=True, tag="output"):
    """An output: fresh memory for each run, which the caller then owns."""

    name: str


class Constant(_Buffer, frozen=True, tag="constant"):
    """A named constant. On a device, it is uploaded at load."""

    name: str


class Scratch(_Buffer, frozen=True, tag="scratch"):
    """Part of its device's arena, for one basic block. Only a static program uses `offset`."""

    offset: Natural = 0
    alignment: Natural = ALIGNMENT


class View(_Buffer, frozen=True, tag="view"):
    """The bytes of the buffer `base`, which is no view: a reshape, or an update in place."""

    base: Natural


class Register(_Buffer, frozen=True, tag="register"):
    """A tensor that outlives a basic block. Its first user allocates it, unless control did."""

    name: str = ""


Buffer: TypeAlias = Input | Output | Constant | Scratch | View | Register


class _Instruction(Record, frozen=True, tag_field="kind"):
    pass


class Call(_Instruction, frozen=True, tag="call"):
    """Run a module's kernel."""

    symbol: str
    buffers: tuple[Natural, ...]
    dims: tuple[int | str, ...] = ()
    origins: tuple[Origin, ...] = ()


class Copy(_Instruction, frozen=True, tag="copy"):
    """Copy the first buffer into the second. One is on the host. A download is synchronised."""

    buffers: tuple[Natural, Natural]


class Update(_Instruction, frozen=True, tag="update"):
    """Write rows, which are on the host or on its own device, into a state along an axis.

    The buffers are the state's memory, the rows and perhaps a vector of where each batch starts.
    """

    buffers: tuple[Natural, ...]
    axis: Natural
    start: int | str = 0
    """Where the rows start, if there is no such vector."""
    wraps: bool = False
    """Whether rows go round the end of the axis. If not, those that do not fit fail the run."""
    overwrites: bool = False
    """Whether rows may land on others in use, which a failed run must put back."""
    origins: tuple[Origin, ...] = ()
    end: int | str | None = None
    """Where the rows must end at the latest, if the axis has spare room after that."""
    in_use: int | str | None = None
    """How many rows the state had before the run, if rows after those need not be put back."""


class Open(_Instruction, frozen=True, tag="open"):
    """Start a region on a device. Only calls come between this and its `Close`."""

    device: str
    region: str = ""
    origins: tuple[Origin, ...] = ()


class Close(_Instruction, frozen=True, tag="close"):
    device: str


Relation: TypeAlias = Literal["==", "<=", "stretches to", "bytes within"]
"""A size stretches to another if it is that one, or 1. The last is `<=`, for a tensor's bytes."""


class Check(_Instruction, frozen=True, tag="check"):
    """Fail unless two sizes are so related. It is tested before its basic block starts."""

    left: int | str
    relation: Relation
    right: int | str
    origins: tuple[Origin, ...] = ()


class Body(Record, frozen=True):
    """Instructions that are handed `params`, and that read nothing else but constants."""

    params: tuple[Natural, ...]
    instructions: tuple[Instruction, ...]
    results: tuple[Natural, ...]


class _Control(_Instruction, frozen=True):
    """A control instruction. Its fields mean what they do in the graph IR's node."""

    operands: tuple[Natural, ...]
    outputs: tuple[Natural, ...] = ()
    bodies: tuple[Body, ...] = ()
    binds: tuple[str, ...] = ()
    origins: tuple[Origin, ...] = ()


class BindSizes(_Control, frozen=True, tag="bind_sizes"):
    """Give each size of `binds` its element of the one operand."""

    if_negative: str = ""
    """The cause to report for an element below 0, if it can have only one."""


class If(_Control, frozen=True, tag="if"):
    """Run the first body or the second, as the first operand says, on the other operands."""


class While(_Control, frozen=True, tag="while"):
    """Run the body while a condition holds: the first operand, and then the body's first result."""

    carried: Natural = 0


Straight: TypeAlias = Call | Copy | Update | Open | Close | Check
Control: TypeAlias = BindSizes | If | While
Instruction: TypeAlias = Straight | Control


class StatePair(Record, frozen=True):
    """An input that is the last run's output. Each is an index, not a buffer's position."""

    input: Natural
    output: Natural
    initial_shape: tuple[Natural, ...]
    """Of the zeros that it starts as."""
    like: tuple[tuple[Natural, Natural, Natural], ...] = ()
    """Axes of that shape which the first run decides: each with an input, and that input's axis."""
    in_place: bool = False
    """Whether an `Update` makes the output in the input's memory. No call names the output then."""
    axis: Natural | None = None
    """The axis along which it grows in place. Calls name a view whose extent there is `room`."""
    room: str = ""
    """A symbol, at least the output's extent, which has its value from the start of a run."""


class Program(Record, frozen=True):
    buffers: tuple[Buffer, ...]
    instructions: tuple[Instruction, ...]
    arenas: dict[str, Natural] = {}  # noqa: RUF012 - msgspec copies it for each record
    """The bytes of each device's workspace, the host's included, if the program is static."""
    states: tuple[StatePair, ...] = ()
    """In the order of their inputs."""

    @property
    def updated(self) -> set[int]:
        """The indices of the outputs that are made in place."""
        return {pair.output for pair in self.states if pair.in_place}

    @property
    def states_by_room(self) -> dict[str, list[int]]:
        """The indices of the states that grow in place. Those of one room have one length."""
        rooms = dict.fromkeys(pair.room for pair in self.states if pair.room)
        return {room: [n for n, p in enumerate(self.states) if p.room == room] for room in rooms}

    @property
    def is_static(self) -> bool:
        return HOST in self.arenas

    @property
    def workspace_bytes(self) -> int:
        """The host's arena, in a static program."""
        return self.arenas[HOST]

    @property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(buffer for buffer in self.buffers if isinstance(buffer, Input))

    @property
    def outputs(self) -> tuple[Output, ...]:
        """The outputs, in the order in which a run returns them."""
        return tuple(buffer for buffer in self.buffers if isinstance(buffer, Output))

    @property
    def fed_inputs(self) -> tuple[Input, ...]:
        """The inputs that are not state."""
        states = {pair.input for pair in self.states}
        return tuple(spec for index, spec in enumerate(self.inputs) if index not in states)

    @property
    def returned_outputs(self) -> tuple[Output, ...]:
        """The outputs that are not state."""
        states = {pair.output for pair in self.states}
        return tuple(spec for index, spec in enumerate(self.outputs) if index not in states)

    @property
    def devices(self) -> tuple[str, ...]:
        """The devices that hold a buffer, the host apart."""
        return tuple(dict.fromkeys(b.device for b in self.buffers if b.device != HOST))

    def positions(self, kind: type[Buffer]) -> list[int]:
        return [i for i, buffer in enumerate(self.buffers) if isinstance(buffer, kind)]

    def only_copied(self, port: Input | Output) -> str:
        """The one device that an input is copied to, or an output from, if nothing else uses it.

        A caller may then pass memory of that device. For any other, this is the host.
        """
        position, devices = next(n for n, b in enumerate(self.buffers) if b is port), set[str]()
        for each in walk(self.instructions):
            bodies = each.bodies if isinstance(each, Control) else ()
            named = (*buffers_of(each), *(result for body in bodies for result in body.results))
            if position in (roots := set(map(self.root, named))):
                others = roots - {position} if isinstance(each, Copy) else roots
                devices.update(self.buffers[other].device for other in others)
        return devices.pop() if len(devices) == 1 else HOST

    def root(self, position: int) -> int:
        """The buffer that owns the memory of this one."""
        buffer = self.buffers[position]
        return buffer.base if isinstance(buffer, View) else position


def buffers_of(instruction: Instruction) -> tuple[int, ...]:
    """The buffers that an instruction reads or writes, its bodies apart."""
    if isinstance(instruction, Control):
        return (*instruction.operands, *instruction.outputs)
    return instruction.buffers if isinstance(instruction, Call | Copy | Update) else ()


def sizes_of(program: Program, instruction: Instruction) -> Iterator[int | str]:
    """The sizes whose values an instruction needs, its bodies apart."""
    for position in buffers_of(instruction):
        yield from program.buffers[position].shape
    if isinstance(instruction, Call):
        yield from instruction.dims
    elif isinstance(instruction, Update):
        yield from (instruction.start, instruction.end or 0, instruction.in_use or 0)
    elif isinstance(instruction, Check):
        yield from (instruction.left, instruction.right)


def basic_blocks(instructions: Sequence[Instruction]) -> Iterator[list[Straight] | Control]:
    """Split instructions into basic blocks, and the control between them."""
    for is_control, group in groupby(instructions, lambda each: isinstance(each, Control)):
        if is_control:
            yield from cast(Iterator[Control], group)
        else:
            yield cast(list[Straight], list(group))


def walk(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    """Each instruction, followed by those of its bodies."""
    pending = list(reversed(instructions))
    while pending:
        yield (instruction := pending.pop())
        if isinstance(instruction, Control):
            pending += [each for body in instruction.bodies for each in body.instructions][::-1]
