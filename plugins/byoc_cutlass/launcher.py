"""The native side of the launch queue, as a kernel of the loop IR for the host to compile.

It stands for every kernel of the `cuda` runtime. The context's device is the queue, and its module
the `Header` of the kernel that is called. With no module, it submits the queue.
"""

from functools import cache

from byoc_cutlass.launch_queue import (
    GEOMETRY_WORDS,
    HIGH_ONE,
    STATUS_BYTES,
    TOO_LARGE,
    Queue,
    Record,
)
from byoc_cutlass.modules import Header
from core_ir.dim import Dim
from core_ir.loops import ir
from core_ir.provisional import Expr, LoopBuilder, as_expr
from core_ir.types import DType
from json_runtime.native import Context

_BUFFERS, _DIMS, _CONTEXT = (ir.Buffer(name, DType.INT64) for name in ("b0", "b1", "b2"))


@cache
def launcher() -> ir.Kernel:
    return ir.Kernel((_BUFFERS, _DIMS, _CONTEXT), (), _LauncherWriter().body, is_raw=True)


class _LauncherWriter(LoopBuilder):
    def __init__(self) -> None:
        super().__init__()
        self._address = self.let(_word(_CONTEXT, Context.device.offset // 8))
        self._queue = self.buffer_at(self._address, DType.INT64)
        module = self.let(_word(_CONTEXT, Context.module.offset // 8))
        with self.when(module.eq(0) | (_word(self._queue, Queue.END) > Queue.FULL.value)):
            self._submit()
        with self.when(module.ne(0)):
            header = self.buffer_at(module, DType.INT64)
            buffers, scalars = (self._number(header, n) for n in (Header.BUFFERS, Header.SCALARS))
            with (
                self.loop(1 + scalars + buffers) as i,
                self.when(_word(_DIMS, i) > _word(header, i + Header.LIMITS.value)),
            ):
                self.emit(ir.Fail(TOO_LARGE))
            with self.when(_word(_DIMS, 0) > 0):
                self._record(header, buffers, scalars)

    def _record(self, header: ir.Buffer, buffers: Dim, scalars: Dim) -> None:
        at, count = self._number(self._queue, Queue.END), buffers + scalars + 1
        pointers = at + Record.POINTERS.value
        values, rights = pointers + count, pointers + 2 * count
        node: list[Expr | Dim] = [
            _word(header, Header.FUNCTION),
            _word(_DIMS, 0) + HIGH_ONE,
            _word(header, Header.THREADS) * HIGH_ONE + 1,
            HIGH_ONE + 1,
            _word(header, Header.SHARED_BYTES),
            self._address + as_expr(8 * pointers),
            *(0, 0, 0, count),
        ]
        for position, word in enumerate(node):
            self._set(at + position, word)
        with self.loop(count) as i:
            self._set(pointers + i, self._address + as_expr(8 * (values + i)))
        with self.loop(buffers) as i:
            self._set(values + i, _word(_BUFFERS, i))
            self._set(rights + i, _word(_DIMS, 1 + scalars + i))
        with self.loop(scalars) as i:
            self._set(values + buffers + i, _word(_DIMS, 1 + i))
            self._set(rights + buffers + i, 0)
        self._set(values + count - 1, status := _word(header, Header.STATUS))
        self._set(rights + count - 1, status.ne(0).cast(DType.INT64) * STATUS_BYTES)
        self._set(Queue.END.value, rights + count)

    def _submit(self) -> None:
        queue, position = self._queue, self.variable(as_expr(Queue.RECORDS.value))
        has_more = (position < _word(queue, Queue.END)) & _word(queue, Queue.ERROR).eq(0)
        with self.repeat(goes_on := self.variable(has_more)):
            at = self.index(position, Queue.WORDS.value)
            for n in range(GEOMETRY_WORDS):
                self._set(Queue.CONFIG + n, _word(queue, at + (Record.GRID + n)))
            function = self.buffer_at(_word(queue, at + Record.FUNCTION.value), DType.UINT8)
            null = self.buffer_at(as_expr(0), DType.UINT8)
            config, pointers = (queue, Queue.CONFIG.value), (queue, at + Record.POINTERS.value)
            arguments = config, (function, 0), pointers, (null, 0)
            status = ir.Invoke(DType.INT32, _word(queue, Queue.LAUNCH), arguments)
            self._set(Queue.ERROR.value, status.cast(DType.INT64))
            count = _word(queue, at + Record.COUNT.value)
            self.assign(position, position + count * 3 + Record.POINTERS.value)
            self.assign(goes_on, has_more)
        self._set(Queue.END.value, Queue.RECORDS.value)

    def _number(self, buffer: ir.Buffer, position: Dim) -> Dim:
        return self.index(_word(buffer, position), Queue.WORDS.value)

    def _set(self, position: Dim, value: Expr | Dim) -> None:
        self.emit(ir.Store(self._queue, position, as_expr(value)))


def _word(buffer: ir.Buffer, position: Dim) -> Expr:
    return ir.Load(DType.INT64, buffer, position + 0)  # the sum makes an enum's member an int
