"""The compiled Program, and all that a caller in Python or C must know to run it.

Link compiles a Program to code for a register machine, and the host compiles that machine to one
native kernel. Both travel in the artifact, so no caller reads the code. The kernel takes two
buffers, `code` and a *frame*: the machine's int64 registers, here called slots. A frame serves one
run at a time, and keeps its memory between runs.

    a new frame   copy `frame`, and fill in `Slot.LOCK`, `Slot.UNLOCK`, the callees and constants
    a run         fill in the ports, activate the devices, call the kernel, close any device that
                  is open, and deactivate. It failed if `Slot.FAILURE` or `Slot.STATUS` is not 0
    the end       free the memory of each cell

A *callee* is three slots: the address of a function with the interface of a kernel, its context,
and a mutex to hold around each call, or 0. Callee 0 is the caller's function for `Service`s.
A *port* is the slot for a tensor's address, and one after it for each extent. The caller checks an
input's element type, rank and fixed extents, and the code checks the rest.
A *cell* is memory that the caller allocates for the run: a slot for its address, and then one for
its capacity in bytes. The code may exchange the contents of two cells of one device.
"""

from dataclasses import dataclass, field
from enum import IntEnum

from json_runtime.format.records import Natural, Record
from json_runtime.module import RuntimeModule

CALLEE_SLOTS = 3
SERVICE_DIMS = 8
"""The most that a `Service` has."""


class Slot(IntEnum):
    """The slots at the start of every frame."""

    ENTRY = 0
    """Where in `code` to start: 0, but for `FrameLayout.undo`. The machine resets it to 0."""
    FAILURE = 1
    """One more than the index in `FrameLayout.failures` of the check that failed."""
    STATUS = 2
    """What the callee that failed returned."""
    SITE = 3
    """The position in `walk` of the instruction that made the latest call, or -1."""
    LOCK = 4
    """The address of `int lock(void *mutex)`, such as `pthread_mutex_lock`."""
    UNLOCK = 5
    ARGUMENTS = 6
    """From here on, the dims of the call in progress, and then its buffers."""


class Service(IntEnum):
    """What a run asks of its caller. The dims of the call are this number and then the arguments.

    A device is 0 for the host, and else one more than its position in `Program.devices`.
    """

    GROW = 0
    """(device, cell, nbytes, kept): replace a cell's memory, if it has any, by at least `nbytes`,
    and update both slots. On the host it is page-aligned, is never null, and starts with the first
    `kept` bytes of the old. After a failure the slots have the old memory, or 0 and 0."""
    OUTPUT = 1
    """(output): put an address in its port, which has its extents. It is not asked for where the
    port has one already, so the caller sets each to 0 before a run unless it knows the shape.
    Nor is it for a state that is updated in place, whose port gets only its extents."""
    UPLOAD = 2
    """(device, target, source, nbytes), never for 0 bytes."""
    DOWNLOAD = 3
    """The same, and then synchronise."""
    OPEN = 4
    """(device)"""
    CLOSE = 5
    """(device)"""
    POLL = 6
    """(slot): fail to interrupt a loop, or put there how many trips may pass until the next."""
    MAKE_ROOM = 7
    """(state, room): move a state to memory with exactly this room along its axis, and update the
    address in its input's port, and its slot in `FrameLayout.rooms`."""
    COPY = 8
    """(device, target, source, and the fields of `json_runtime.device.Rows`), within the device."""


class Failure(Record, frozen=True):
    """The message of a check that can fail."""

    parts: tuple[str | Natural, ...]
    """Text, and slots whose values go between it in decimal."""
    is_refusal: bool = False
    """Whether the inputs' shapes alone are at fault, which makes it an `InputError`."""


class FrameLayout(Record, frozen=True):
    """What the slots of a frame mean to its caller."""

    callees: Natural
    """The first slot of callee 0."""
    kernels: tuple[str, ...]
    """The symbols of callees 1, 2 and so on."""
    constants: dict[Natural, Natural]
    """The slot for each constant's address on its device, by the position of its buffer."""
    inputs: tuple[Natural, ...]
    """A port for each of `Program.inputs`."""
    outputs: tuple[Natural, ...]
    cells: tuple[tuple[Natural, ...], ...]
    """For each device, numbered as in a `Service`. The first is its arena."""
    sizes: dict[str, Natural]
    """The slot of each symbolic extent. It has its value during any call on such a buffer."""
    failures: tuple[Failure, ...]
    rooms: dict[Natural, Natural] = {}  # noqa: RUF012 - msgspec copies it for each record
    """For each of `Program.states` that grows, by its index: the slot for the extent of its axis in
    memory. The caller fills it in with the port."""
    undo: Natural = 0
    """If not 0, a slot that the caller clears before each run. After a run that failed, it may hold
    the entry that puts back what was overwritten of the state. The caller then notes why the run
    failed, moves that into `Slot.ENTRY`, and calls the kernel again."""


@dataclass(frozen=True)
class Executable:
    machine: RuntimeModule
    """The host's module, of one symbol."""
    code: bytes = field(repr=False)
    """Little-endian int32s."""
    frame: bytes = field(repr=False)
    """Little-endian int64s: what a new frame holds."""
    layout: FrameLayout = field(repr=False)
