"""The iteration space of a group without an accumulation, and how its inputs lie in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from byoc.lowering.analysis.fusion import FusionGroup
from byoc.lowering.analysis.tensor_graph import reduced_axes
from byoc.lowering.emit.emitter import Emitter
from byoc.lowering.emit.kernel_list import KernelList
from byoc.lowering.emit.nests import memory_order
from byoc.lowering.emit.storage import BufferLayout, Order, row_major
from core_ir.compute import Tensor
from core_ir.dim import Dim, Symbol, bounds
from core_ir.expr import Expr, as_expr
from core_ir.shapes import broadcast_index
from core_ir.types import Shape


@dataclass(frozen=True)
class IterationSpace:
    """A group's iteration space, and the memory that one of its points reads."""

    axes: tuple[Symbol, ...]
    accesses: Sequence[tuple[BufferLayout, Dim]]

    @classmethod
    def of(cls, plan: KernelList, group: FusionGroup) -> "IterationSpace":
        shape = group.rows.shape if group.rows else group.root.shape
        axes = tuple(Symbol(f"axis{n}", extent) for n, extent in enumerate(shape))
        index = tuple(0 if axis.extent == 1 else axis.dim for axis in axes)
        reductions = [member for member in group.members if reduced_axes(member)]
        probe = Emitter(plan.storage)
        with probe.given({r: constantly(as_expr(0, r.dtype)) for r in reductions}):
            for tensor in (*(r.sources[0] for r in reductions), group.root):
                probe.element(tensor, broadcast_index(index, tensor.shape))
        return cls(axes, probe.accesses)

    @property
    def index(self) -> Shape:
        return tuple(0 if axis.extent == 1 else axis.dim for axis in self.axes)

    @property
    def input_offset(self) -> Dim:
        """Where the largest input is read."""
        sized = [(bounds(stored.type.size)[1], offset) for stored, offset in self.accesses]
        return max(sized, key=lambda access: access[0], default=(0, 0))[1]

    @property
    def input_axes(self) -> list[Symbol]:
        """The axes that vary, as they lie in the largest input."""
        return memory_order([axis for axis in self.axes if axis.extent != 1], self.input_offset)

    @property
    def input_order(self) -> Order:
        fixed = [axis for axis in self.axes if axis.extent == 1]
        return tuple(self.axes.index(axis) for axis in (*fixed, *self.input_axes))


def natural_order(plan: KernelList, root: Tensor, space: IterationSpace) -> Order:
    return row_major(root) if root in plan.storage.results else space.input_order


def constantly(value: Expr) -> Callable[[], Expr]:
    return lambda: value
