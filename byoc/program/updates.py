"""Compiling the updates of state in place: making room, writing rows, and undoing that."""

from collections.abc import Iterator

from byoc.program.assembler import AT_MOST, EQUAL, Label
from byoc.program.frame import FrameBuilder, Place
from byoc.program.machine import Opcode
from core_ir.dim import MAX_SIZE
from core_ir.types import HOST
from json_runtime.format.executable import Service
from json_runtime.format.failures import update_does_not_fit
from json_runtime.format.program import Program, Update
from json_runtime.format.sizes import symbols_in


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
        self._write(update, rows, starts)

    def _save(self, update: Update, starts: list[Place]) -> None:
        """Keep what an update will overwrite, and write the code that puts it back."""
        asm, frame = self._asm, self._frame
        state, *operands = (self._program.buffers[position] for position in update.buffers)
        old, *kept = (frame.fill(frame.cells.new(HOST), buffer) for buffer in operands)
        for target, source, buffer in zip(kept, starts, operands[1:], strict=True):
            frame.copy((HOST, target), (HOST, source), frame.nbytes(buffer))
        for in_state, in_rows, nbytes in self._pieces(update, starts):
            source = self._at(frame.place(update.buffers[0]), in_state)
            frame.copy((HOST, self._at(old, in_rows)), (state.device, source), nbytes)
        self.undo, undo, after = self.undo or asm.slots(0), Label(), Label()
        asm.emit(Opcode.MOVE, self.undo, asm.position_of(undo))
        asm.jump(after)
        asm.place(undo)
        self._write(update, old, kept)
        if self._last_undo:
            asm.jump(self._last_undo)
        else:
            asm.emit(Opcode.STOP, 0)
        asm.place(after)
        self._last_undo = undo

    def _write(self, update: Update, rows: Place, starts: list[Place]) -> None:
        state, device = update.buffers[0], self._program.buffers[update.buffers[0]].device
        for in_state, in_rows, nbytes in self._pieces(update, starts):
            target = self._at(self._frame.place(state), in_state)
            self._frame.copy((device, target), (HOST, self._at(rows, in_rows)), nbytes)

    def _pieces(self, update: Update, starts: list[Place]) -> Iterator[tuple[int, int, int]]:
        """Loop over an update's contiguous pieces, as `pieces_of` does for the interpreter.

        The caller writes the body, given its offsets in the state and the rows, and its bytes.
        """
        asm, axis = self._asm, update.axis
        state, rows = (self._program.buffers[position] for position in update.buffers[:2])
        shape, size = self._frame.shape(rows), asm.size(state.shape[axis])
        row = asm.fold(Opcode.MULTIPLY, [*shape[axis + 1 :], asm.literal(rows.dtype.itemsize)])
        runs, length = asm.fold(Opcode.MULTIPLY, [asm.one, *shape[:axis]]), shape[axis]
        start, end = asm.size(update.start), asm.size(update.end or 0)
        nbytes = self._frame.nbytes(rows)
        with asm.unless((EQUAL, nbytes, asm.zero)), asm.counting(runs) as run:
            if starts:
                batch = asm.step(Opcode.DIVIDE, run, asm.compute(Opcode.DIVIDE, runs, shape[0]))
                element = self._at(starts[0], asm.step(Opcode.MULTIPLY, batch, asm.literal(8)))
                asm.emit(Opcode.LOAD_INT64, start := asm.slots(0), *element.address)
            if update.wraps:
                turns = asm.step(Opcode.MULTIPLY, asm.step(Opcode.DIVIDE, start, size), size)
                start = self._minus(start, turns)
            before_end = asm.step(Opcode.MINIMUM, length, self._minus(size, start))
            fits = [(AT_MOST, asm.zero, start), (AT_MOST, start, size)]
            if not update.wraps:
                fits.append((EQUAL, before_end, length))
            if update.end is not None:
                fits.append((AT_MOST, asm.step(Opcode.ADD, start, length), end))
            for condition in fits:
                asm.require(update_does_not_fit(update), condition, of_data=True)
            wrapped = asm.zero, before_end, self._minus(length, before_end)
            for first, skipped, count in [(start, asm.zero, before_end), wrapped][
                : 1 + update.wraps
            ]:
                in_state = asm.step(Opcode.ADD, asm.step(Opcode.MULTIPLY, run, size), first)
                in_rows = asm.step(Opcode.ADD, asm.step(Opcode.MULTIPLY, run, length), skipped)
                a, b, c = (asm.step(Opcode.MULTIPLY, n, row) for n in (in_state, in_rows, count))
                yield a, b, c

    def _minus(self, a: int, b: int) -> int:
        asm = self._asm
        return asm.step(Opcode.ADD, a, asm.step(Opcode.MULTIPLY, b, asm.literal(-1)))

    def _at(self, place: Place, offset: int) -> Place:
        return Place(place.base, self._asm.step(Opcode.ADD, place.offset, offset))
