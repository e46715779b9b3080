"""From an accumulation's registers, through its fused elementwise work, to memory."""

from byoc.lowering.analysis.fusion import FusionGroup
from byoc.lowering.analysis.tensor_graph import Accumulation
from byoc.lowering.cpu.machine import CpuKernelList
from byoc.lowering.emit.emitter import Emitter, Position
from byoc.lowering.emit.storage import BufferLayout, row_major
from core_ir.dim import Symbol, proves_at_most, substitute, symbols
from core_ir.expr import Expr, as_expr
from core_ir.loops.ir import Prefetch
from core_ir.shapes import reshape_index


class Epilogue:
    """Lays the group's result out with the axis that vectors run along innermost."""

    def __init__(
        self,
        plan: CpuKernelList,
        group: FusionGroup,
        source: Accumulation,
        lanes: Symbol | None,
        output: BufferLayout | None = None,
    ) -> None:
        self._source, self._root = source.tensor, group.root
        self._index = reshape_index(self._source.index, self._source.shape, self._root.shape)
        order = group.wanted_order or row_major(self._root)
        innermost_last = sorted(order, key=lambda axis: lanes in symbols(self._index[axis]))
        self.output = output or plan.storage.place(self._root, tuple(innermost_last))
        probe = Emitter(plan.storage)
        self.finish(probe, {}, as_expr(0, self._source.dtype))
        self._distant = [
            (stored, offset)
            for stored, offset in (*probe.accesses, (self.output, self.output.offset(self._index)))
            if not proves_at_most(stored.type.nbytes, plan.machine.cache_bytes // 4)
        ]

    def prefetch(self, e: Emitter, at: Position) -> None:
        """Ask for the memory that `finish` will touch, where it is too large to be in cache."""
        for stored, offset in self._distant:
            e.emit(Prefetch(e.buffer(stored), substitute(offset, at)))

    def finish(self, e: Emitter, at: Position, total: Expr) -> None:
        index = tuple(substitute(i, at) for i in self._index)
        with e.given({self._source: lambda: total}):
            e.store(self.output, index, e.element(self._root, index))
