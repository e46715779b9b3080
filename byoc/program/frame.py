"""The frame of a compiled Program, and the code that gives its buffers memory.

Scratch lies in its device's arena, at offsets that the code computes. Each register has a *cell*,
which grows as needed and serves another register once this one is dead. Control flow hands a tensor
on by exchanging cells. It lends an input or a constant, and copies only what is still needed
elsewhere.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from byoc.program.assembler import AT_MOST, EQUAL, Assembler
from byoc.program.machine import Opcode
from core_ir.dim import proves_at_most
from core_ir.types import HOST
from json_runtime.format import failures
from json_runtime.format.executable import CALLEE_SLOTS, SERVICE_DIMS, Service, Slot
from json_runtime.format.program import (
    Buffer,
    Call,
    Constant,
    Input,
    Output,
    Program,
    Scratch,
    Straight,
)
from json_runtime.format.records import from_size
from json_runtime.format.sizes import SizeResolver
from json_runtime.memory.planner import ArenaPlanner

MEMORY, _CAPACITY, TENSOR = range(3)
"""The slots of a cell."""
_SMALL_BYTES = 4096
"""Registers of at most this size share cells only with each other, so that theirs stay small."""


@dataclass(frozen=True)
class Place:
    """Where a buffer lies: at the sum of two slots."""

    base: int
    offset: int
    cell: int | None = None
    """Its cell, if the body that is being compiled may give that away."""
    is_permanent: bool = False
    """Whether it outlasts the run."""

    @property
    def address(self) -> tuple[int, int]:
        return self.base, self.offset


class _Cells:
    """Allocates cells to registers, as a compiler allocates machine registers to values."""

    def __init__(self, asm: Assembler, devices: Sequence[str]) -> None:
        self._asm = asm
        self.devices: dict[int, str] = {}
        """Of each cell."""
        self.arenas = {device: self.new(device) for device in devices}
        self._free: defaultdict[tuple[str, bool], list[int]] = defaultdict(list)
        self._kinds: dict[int, tuple[str, bool]] = {}

    def take(self, buffer: Buffer, device: str | None = None) -> int:
        """Find a cell for a tensor like `buffer`, on its device or on this one."""
        nbytes = buffer.type.nbytes
        kind = device or buffer.device, isinstance(nbytes, int) and nbytes <= _SMALL_BYTES
        cell = self._free[kind].pop() if self._free[kind] else self.new(kind[0])
        self._kinds[cell] = kind
        return cell

    def release(self, cells: Iterable[int | None]) -> None:
        for cell in dict.fromkeys(cells):
            if cell is not None:
                self._free[self._kinds[cell]].append(cell)

    def new(self, device: str) -> int:
        """Add a cell that nothing else uses."""
        # On the host even an empty tensor gets memory, so that no kernel is given a null pointer.
        cell = self._asm.slots(0, -1 if device == HOST else 0, 0)
        self.devices[cell] = device
        return cell

    def by_device(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(c for c, on in self.devices.items() if on == d) for d in self.arenas)


class FrameBuilder:
    """Lays out the slots that a caller fills in, and keeps track of where each buffer lies."""

    def __init__(self, program: Program, calls: Sequence[Call]) -> None:
        widest = max([SERVICE_DIMS, *(len(call.dims) + len(call.buffers) for call in calls)])
        self.asm = asm = Assembler(Slot.ARGUMENTS + widest)
        self._program, self._buffers = program, program.buffers
        self._devices = (HOST, *program.devices)
        self.services = asm.slots(*[0] * CALLEE_SLOTS)
        symbols = dict.fromkeys(call.symbol for call in calls)
        self.callees = {symbol: asm.slots(*[0] * CALLEE_SLOTS) for symbol in symbols}
        self.constants = {i: asm.slots(0) for i in program.positions(Constant)}
        self.inputs, self.outputs = (
            {i: asm.slots(0, *[0] * len(self._buffers[i].shape)) for i in program.positions(kind)}
            for kind in (Input, Output)
        )
        """The ports, by their buffers' positions."""
        self.cells = _Cells(asm, self._devices)
        self.places = {i: self.permanent(slot) for i, slot in self.constants.items()}
        """Of the buffers that own their memory, by position."""

    def shape(self, buffer: Buffer) -> list[int]:
        """Compute a buffer's extents. One that is negative fails the run."""
        asm, extents = self.asm, list(map(self.asm.size, buffer.shape))
        for size, extent in zip(buffer.shape, extents, strict=True):
            is_open = isinstance(size, str) and asm.is_new("<=", asm.zero, extent)
            if is_open and not proves_at_most(0, from_size(size)):
                message = failures.negative_extent(buffer, asm.size)
                asm.require(message, (AT_MOST, asm.zero, extent))
        return extents

    def nbytes(self, buffer: Buffer, alignment: int = 1) -> int:
        """Compute a buffer's bytes, rounded up to a multiple of `alignment`."""
        fixed, factors = buffer.dtype.itemsize, []
        for size, extent in zip(buffer.shape, self.shape(buffer), strict=True):
            if isinstance(size, int):
                fixed *= size
            else:
                factors.append(extent)
        nbytes = self.asm.fold(Opcode.MULTIPLY, [*sorted(factors), self.asm.literal(fixed)])
        return self.asm.aligned(nbytes, alignment) if fixed % alignment else nbytes

    def permanent(self, slot: int) -> Place:
        return Place(slot, self.asm.zero, is_permanent=True)

    def in_cell(self, cell: int) -> Place:
        return Place(cell + TENSOR, self.asm.zero, cell)

    def place(self, position: int) -> Place:
        return self.places[self._program.root(position)]

    def use_stored_plan(self) -> None:
        """Give a static program all of its memory at once, since its bodies share it."""
        for device, nbytes in self._program.arenas.items():
            self.reserve(self.cells.arenas[device], self.asm.literal(nbytes))
        for position, buffer in enumerate(self._buffers):
            if isinstance(buffer, Scratch):
                arena = self.cells.arenas[buffer.device]
                self.places[position] = Place(arena, self.asm.literal(buffer.offset))
        self.allocate(self.outputs)

    def plan_scratch(self, basic_block: Sequence[Straight]) -> None:
        planner = ArenaPlanner(self._program, basic_block)
        for device, buffers in planner.scratch.items():
            arena, (offsets, nbytes) = self.cells.arenas[device], self._offsets(planner, device)
            self.reserve(arena, nbytes)
            for position, offset in zip(buffers, offsets, strict=True):
                self.places[position] = Place(arena, offset)

    def _offsets(self, planner: ArenaPlanner, device: str) -> tuple[list[int], int]:
        """Compute the offsets of a device's scratch as `restack` does, and the bytes of it all."""
        asm, buffers = self.asm, list(planner.scratch[device].values())
        if (stacking := planner.stacking(device)) is None:
            plan = planner.plan(device, SizeResolver({}))
            return list(map(asm.literal, plan.offsets)), asm.literal(plan.nbytes)
        least = min(buffer.alignment for buffer in buffers)
        offsets, ends = [asm.zero] * len(buffers), [asm.zero] * len(buffers)
        for i, below in stacking:
            alignment = buffers[i].alignment
            if below:
                height = asm.fold(Opcode.MAXIMUM, sorted({ends[j] for j in below}))
                offsets[i] = asm.aligned(height, alignment) if alignment > least else height
            ends[i] = asm.compute(Opcode.ADD, offsets[i], self.nbytes(buffers[i], alignment))
        return offsets, asm.fold(Opcode.MAXIMUM, sorted(set(ends)))

    def allocate(self, positions: Iterable[int]) -> None:
        """Give memory to those of these registers and outputs that have none."""
        asm = self.asm
        for position in (i for i in positions if i not in self.places):
            buffer = self._buffers[position]
            if port := self.outputs.get(position):
                for slot, extent in enumerate(self.shape(buffer), port + 1):
                    asm.emit(Opcode.MOVE, slot, extent)
                if (index := list(self.outputs).index(position)) not in self._program.updated:
                    with asm.when_zero(port):
                        self.ask(Service.OUTPUT, asm.literal(index))
                self.places[position] = self.permanent(port)
            else:
                self.places[position] = self.fill(self.cells.take(buffer), buffer)

    def fill(self, cell: int, buffer: Buffer) -> Place:
        """Make a cell hold a new tensor like `buffer`."""
        self.reserve(cell, self.nbytes(buffer))
        self.asm.emit(Opcode.MOVE, cell + TENSOR, cell + MEMORY)
        return self.in_cell(cell)

    def reserve(self, cell: int, nbytes: int, kept: int | None = None) -> None:
        """Make a cell at least this large. If it must move, it keeps its first `kept` bytes."""
        asm, device = self.asm, self.cells.devices[cell]
        with asm.unless((AT_MOST, nbytes, cell + _CAPACITY)):
            self.ask(Service.GROW, self.device(device), asm.literal(cell), nbytes, kept or asm.zero)

    def hand_over(
        self, positions: Sequence[int], places: Sequence[Place], cells: Sequence[int]
    ) -> None:
        """Make each of `cells` hold the tensor of one buffer, all at once."""
        pairs = list(zip(places, cells, strict=True))
        if any(place.cell in cells and place.cell != cell for place, cell in pairs):
            spares = [self.cells.take(self._buffers[position]) for position in positions]
            self.hand_over(positions, places, spares)
            self.hand_over(positions, list(map(self.in_cell, spares)), cells)
            self.cells.release(spares)
            return
        moves = {place.cell: cell for place, cell in pairs if place.cell is not None}
        for position, (place, cell) in zip(positions, pairs, strict=True):
            if place.is_permanent:
                self.asm.emit(Opcode.MOVE, cell + TENSOR, place.base)
            elif place.cell is None or moves[place.cell] != cell:
                self._duplicate(self._buffers[position], place, cell)
        for source, target in moves.items():
            if source != target:
                self.asm.emit(Opcode.EXCHANGE, source, target)

    def _duplicate(self, buffer: Buffer, place: Place, cell: int) -> None:
        """Copy a tensor into a cell. A device cannot copy within itself, so that takes the host."""
        target, device, nbytes = self.fill(cell, buffer), buffer.device, self.nbytes(buffer)
        if device == HOST:
            self.copy((HOST, target), (HOST, place), nbytes)
            return
        between = self.fill(self.cells.take(buffer, HOST), buffer)
        self.copy((HOST, between), (device, place), nbytes)
        self.copy((device, target), (HOST, between), nbytes)
        self.cells.release([between.cell])

    def device(self, name: str) -> int:
        return self.asm.literal(self._devices.index(name))

    def ask(self, service: Service, *arguments: int, site: int = -1) -> None:
        """Ask the caller for a service."""
        dims = self.asm.literal(service.value), *arguments
        self.asm.emit(Opcode.CALL, self.services, site, len(dims), 0, *dims)

    def copy_rows(
        self, target: tuple[str, Place], source: tuple[str, Place], rows: Sequence[int]
    ) -> None:
        """Copy rows that are a pitch apart, given a slot for each field of `Rows`."""
        asm, (to_device, to), (from_device, from_) = self.asm, target, source
        nbytes, number, *pitches = rows
        if to_device == from_device != HOST:
            addresses = [asm.step(Opcode.ADD, *place.address) for place in (to, from_)]
            self.ask(Service.COPY, self.device(to_device), *addresses, *rows)
            return
        with asm.counting(number) as row:
            to, from_ = (
                self.beyond(place, asm.step(Opcode.MULTIPLY, row, pitch))
                for place, pitch in zip((to, from_), pitches, strict=True)
            )
            self.copy((to_device, to), (from_device, from_), nbytes)

    def beyond(self, place: Place, offset: int) -> Place:
        return Place(place.base, self.asm.step(Opcode.ADD, place.offset, offset))

    def copy(
        self, target: tuple[str, Place], source: tuple[str, Place], nbytes: int, site: int = -1
    ) -> None:
        """Copy between places, each with its device. One at least is on the host."""
        asm, (to_device, to), (from_device, from_) = self.asm, target, source
        with asm.unless((EQUAL, nbytes, asm.zero)):
            if to_device == from_device:
                asm.emit(Opcode.COPY, *to.address, *from_.address, nbytes)
                return
            addresses = [asm.step(Opcode.ADD, *place.address) for place in (to, from_)]
            is_upload = from_device == HOST
            service = Service.UPLOAD if is_upload else Service.DOWNLOAD
            device = self.device(to_device if is_upload else from_device)
            self.ask(service, device, *addresses, nbytes, site=site)
