"""Compiling the updates of state in place: making room, writing rows, and undoing that."""

from collections.abc import Iterator
from typing import NamedTuple

from byoc.program.assembler import AT_MOST, EQUAL, Label
from byoc.program.frame import FrameBuilder, Place
from byoc.program.machine import Opcode
from core_ir.dim import MAX_SIZE
from core_ir.types import HOST
from json_runtime.format.executable import Service
from json_runtime.format.failures import update_does_not_fit
from json_runtime.format.program import Program, Update
from json_runtime.format.sizes import symbols_in


class _Piece(NamedTuple):
    """The slots that place some runs of bytes. A pair is for the state, and then for the rows."""

    offsets: list[int]
    nbytes: int
    runs: int
    pitches: list[int]


class UpdateCompiler:
    def __init__(self, program: Program, frame: FrameBuilder) -> None:
        self._program, self._frame, self._asm = program, frame, frame.asm
        self.rooms = {n: self._asm.slots(0) for n, pair in enumerate(program.states) if pair.room}
        """The slot that the caller gives each growing state's room in."""
        self.undo = 0
        """The slot for where undoing starts, once any update needs it."""
        self._last_undo: Label | None = None

    def make_rooms(self) -> None:
        """Give the states that share a room enough of it for this run. It doubles when it grows."""
        asm, outputs = self._asm, self._program.outputs
        for name, pairs in self._program.states_by_room.items():
            (symbol,), first = symbols_in([name]), self._program.states[pairs[0]]
            room, length = (
                asm.symbol(symbol),
                asm.size(outputs[first.output].shape[first.axis or 0]),
            )
            asm.emit(Opcode.MOVE, room, asm.zero)
            for state in pairs:
                asm.emit(Opcode.MAXIMUM, room, room, self.rooms[state])
            with asm.unless((AT_MOST, length, room)):
                doubled = asm.compute(Opcode.ADD, length, length)
                asm.emit(Opcode.MINIMUM, room, doubled, asm.literal(MAX_SIZE))
            for state in pairs:
                with asm.unless((EQUAL, room, self.rooms[state])):
                    self._frame.ask(Service.MAKE_ROOM, asm.literal(state), room)
            asm.bind([symbol])

    def update(self, update: Update) -> None:
        _, rows, *starts = map(self._frame.place, update.buffers)
        if update.overwrites:
            self._save(update, starts)
        self._move(update, rows, starts)

    def _save(self, update: Update, starts: list[Place]) -> None:
        """Keep what an update will overwrite, and write the code that puts it back."""
        asm, frame = self._asm, self._frame
        operands = [self._program.buffers[position] for position in update.buffers[1:]]
        is_harmless = self._harmless(update, starts)
        cells = [frame.cells.new(buffer.device) for buffer in operands]
        old, *kept = map(frame.in_cell, cells)
        with asm.unless(*is_harmless):
            for cell, buffer in zip(cells, operands, strict=True):
                frame.fill(cell, buffer)
            for target, source, buffer in zip(kept, starts, operands[1:], strict=True):
                frame.copy((HOST, target), (HOST, source), frame.nbytes(buffer))
            self._move(update, old, starts, is_saving=True)
        self.undo, undo, after = self.undo or asm.slots(0), Label(), Label()
        asm.emit(Opcode.MOVE, self.undo, asm.position_of(undo))
        asm.jump(after)
        asm.place(undo)
        with asm.unless(*is_harmless):
            self._move(update, old, kept)
        if self._last_undo:
            asm.jump(self._last_undo)
        else:
            asm.emit(Opcode.STOP, 0)
        asm.place(after)
        self._last_undo = undo

    def _harmless(self, update: Update, starts: list[Place]) -> list[tuple[Opcode, int, int]]:
        """The condition, if there is one, on which no row lands on one that is in use."""
        if update.in_use is None:
            return []
        asm, frame = self._asm, self._frame
        shape = frame.shape(self._program.buffers[update.buffers[1]])
        asm.emit(Opcode.MOVE, lowest := asm.slots(0), in_use := asm.size(update.in_use))
        with asm.counting(shape[0]) as batch:
            asm.emit(Opcode.MINIMUM, lowest, lowest, self._start(starts[0], batch))
        return [(AT_MOST, in_use, lowest)]

    def _start(self, starts: Place, batch: int) -> int:
        element = self._frame.beyond(starts, self._times(batch, self._asm.literal(8)))
        self._asm.emit(Opcode.LOAD_INT64, start := self._asm.slots(0), *element.address)
        return start

    def _move(
        self, update: Update, rows: Place, starts: list[Place], is_saving: bool = False
    ) -> None:
        """Write rows to their places in the state, or else read them from there."""
        frame = self._frame
        devices = [self._program.buffers[position].device for position in update.buffers[:2]]
        places = frame.place(update.buffers[0]), rows
        for offsets, nbytes, runs, pitches in self._pieces(update, starts):
            in_state, in_rows = zip(devices, map(frame.beyond, places, offsets), strict=True)
            if is_saving:
                frame.copy_rows(in_rows, in_state, (nbytes, runs, *reversed(pitches)))
            else:
                frame.copy_rows(in_state, in_rows, (nbytes, runs, *pitches))

    def _pieces(self, update: Update, starts: list[Place]) -> Iterator[_Piece]:
        """Loop over an update's pieces: the caller writes the body.

        They are those of the interpreter's `pieces_of`, but all that share a start make one.
        """
        asm, axis = self._asm, update.axis
        state, rows = (self._program.buffers[position] for position in update.buffers[:2])
        shape, size = self._frame.shape(rows), asm.size(state.shape[axis])
        row = asm.fold(Opcode.MULTIPLY, [*shape[axis + 1 :], asm.literal(rows.dtype.itemsize)])
        batches, length = shape[0] if starts else asm.one, shape[axis]
        runs = asm.fold(Opcode.MULTIPLY, [asm.one, *shape[len(starts) : axis]])
        pitches = [asm.compute(Opcode.MULTIPLY, extent, row) for extent in (size, length)]
        start, end = asm.size(update.start), asm.size(update.end or 0)
        nbytes = self._frame.nbytes(rows)
        with asm.unless((EQUAL, nbytes, asm.zero)), asm.counting(batches) as batch:
            if starts:
                start = self._start(starts[0], batch)
            if update.wraps:
                turns = self._times(asm.step(Opcode.DIVIDE, start, size), size)
                start = self._minus(start, turns)
            before_end = asm.step(Opcode.MINIMUM, length, self._minus(size, start))
            fits = [(AT_MOST, asm.zero, start), (AT_MOST, start, size)]
            if not update.wraps:
                fits.append((EQUAL, before_end, length))
            if update.end is not None:
                fits.append((AT_MOST, asm.step(Opcode.ADD, start, length), end))
            for condition in fits:
                asm.require(update_does_not_fit(update), condition, of_data=True)
            spans = [((start, asm.zero), before_end)]
            if update.wraps:
                spans.append(((asm.zero, before_end), self._minus(length, before_end)))
            run = self._times(batch, runs)
            for firsts, count in spans:
                offsets = [
                    asm.step(Opcode.ADD, self._times(run, pitch), self._times(first, row))
                    for first, pitch in zip(firsts, pitches, strict=True)
                ]
                yield _Piece(offsets, self._times(count, row), runs, pitches)

    def _times(self, a: int, b: int) -> int:
        return self._asm.step(Opcode.MULTIPLY, a, b)

    def _minus(self, a: int, b: int) -> int:
        return self._asm.step(Opcode.ADD, a, self._times(b, self._asm.literal(-1)))
