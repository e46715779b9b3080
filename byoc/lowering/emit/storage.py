"""Bufferisation: where the tensors of a region lie, and the constants that lowering makes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from byoc.generated import Argument, NamedConstant, Param, Result, Temporary, derived_name
from byoc.lowering.analysis.tensor_graph import is_view, static_index
from core_ir.compute import Computed, Read, Reshaped, Tensor, Weights
from core_ir.dim import Dim, substitute
from core_ir.graph import Constant
from core_ir.reference import evaluate_tensors
from core_ir.shapes import flatten, reshape_index
from core_ir.types import Array, Shape, TensorType

Order = tuple[int, ...]
"""A tensor's axes as they lie in memory, outermost first."""


@dataclass(frozen=True)
class BufferLayout:
    """The memory that holds a tensor, and the order of its axes there."""

    argument: Argument
    type: TensorType
    order: Order

    def offset(self, index: Shape) -> Dim:
        return flatten([index[a] for a in self.order], [self.type.shape[a] for a in self.order])


@dataclass(frozen=True)
class Strip(BufferLayout):
    """The rows of one of a tensor's matrices from `first` on, in memory of a thread's own."""

    first: Dim

    @classmethod
    def of(cls, tensor: Tensor, first: Dim, height: int) -> "Strip":
        type_ = TensorType(tensor.dtype, (height, tensor.shape[-1]))
        return cls(Temporary(type_.nbytes), type_, (0, 1), first)

    def offset(self, index: Shape) -> Dim:
        return super().offset((index[-2] - self.first, index[-1]))


@dataclass(frozen=True)
class Precomputed:
    tensor: Tensor
    weights: Weights
    argument: NamedConstant


class Storage:
    """The layout of each tensor that is in memory so far, and the constants that those need."""

    def __init__(self, params: tuple[Tensor, ...], results: Mapping[Tensor, int]) -> None:
        self.results = dict(results)
        """The tensors whose place is a result of the region, each with its position."""
        self._result_orders: dict[Tensor, Order] = {}
        self.constants: dict[str, Array] = {}
        self.baked: set[str] = set()
        self.precomputed: list[Precomputed] = []
        self._layouts = {
            param: BufferLayout(Param(position), param.type, row_major(param))
            for position, param in enumerate(params)
        }

    def find(self, tensor: Tensor) -> BufferLayout | None:
        """The layout of a tensor, or None if it is not in memory. Weights always are."""
        if isinstance(tensor, Weights) and tensor not in self._layouts:
            argument = self._named(tensor.constant.name, tensor.constant.data)
            self.record(tensor, BufferLayout(argument, tensor.type, row_major(tensor)))
        return self._layouts.get(tensor)

    def locate(self, tensor: Tensor, index: Shape) -> tuple[BufferLayout, Dim]:
        """The memory and the offset of an element, through any views."""
        while (layout := self.find(tensor)) is None:
            tensor, index = through_view(tensor, index)
        return layout, layout.offset(index)

    def holds(self, tensor: Tensor) -> bool:
        """Whether `locate` can find a tensor. One that it cannot is computed where it is read."""
        while self.find(tensor) is None:
            if not is_view(tensor):
                return False
            (tensor,) = tensor.sources
        return True

    def place(self, tensor: Tensor, order: Order) -> BufferLayout:
        """Find memory for a kernel's root: the region's own result, if the order suits it."""

        def varying(axes: Order) -> list[int]:
            return [axis for axis in axes if tensor.shape[axis] != 1]

        argument: Argument = Temporary(tensor.type.nbytes)
        if tensor in self.results and varying(order) == varying(self.result_order(tensor)):
            argument = Result(self.results[tensor])
        return BufferLayout(argument, tensor.type, order)

    def result_order(self, tensor: Tensor) -> Order:
        """The order in which one of `results` must lie to be that result."""
        return self._result_orders.get(tensor, row_major(tensor))

    def share_result(self, view: Tensor, source: Tensor, order: Order) -> None:
        """Let `source`, in this order, be written in place of the result that transposes it."""
        self.results[source], self._result_orders[source] = self.results[view], order

    def record(self, tensor: Tensor, layout: BufferLayout) -> None:
        """From now on, read `tensor` from memory."""
        self._layouts[tensor] = layout

    def forget(self, tensor: Tensor) -> None:
        del self._layouts[tensor]

    def precompute(self, tensor: Tensor, weights: Weights) -> None:
        """Make `tensor`, which depends on `weights` alone, a constant of its own."""
        argument = self.derive(tensor, weights, weights.constant)
        self.record(tensor, BufferLayout(argument, tensor.type, row_major(tensor)))
        self.precomputed.append(Precomputed(tensor, weights, argument))

    def derive(self, tensor: Tensor, weights: Weights, source: Constant) -> NamedConstant:
        """Evaluate `tensor` with the values of `source` for `weights`, and add it as a constant."""
        (values,) = evaluate_tensors([tensor], {weights: source.data})
        data = np.ascontiguousarray(values)
        self.baked.add(source.name)
        return self._named(derived_name(source.name, data), data)

    def _named(self, name: str, data: Array) -> NamedConstant:
        self.constants.setdefault(name, data)
        return NamedConstant(name)


def row_major(tensor: Tensor) -> Order:
    return tuple(range(tensor.rank))


def through_view(view: Tensor, index: Shape) -> tuple[Tensor, Shape]:
    """The source of a view, and the index in it."""
    assert is_view(view)
    if isinstance(view, Reshaped):
        return view.source, reshape_index(index, view.shape, view.source.shape)
    assert isinstance(view, Computed)
    assert isinstance(view.body, Read)
    at = dict(zip(view.axes, index, strict=True))
    return view.body.tensor, tuple(substitute(i, at) for i in static_index(view.body) or ())
