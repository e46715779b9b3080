"""Changing the layout and the element type of tensors at the least cost."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from byoc.generated import derived_name
from core_ir.dim import Dim, product
from core_ir.graph import Constant, Node, Value
from core_ir.provisional import Builder, evaluate_op
from core_ir.types import DType, Shape

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def dense_strides(shape: Shape) -> tuple[Dim, ...]:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


class LayoutBuilder(Builder):
    """A change of a constant is made now. Any other is made once, and cancels with its inverse.

    So if each convolution asks for its operands with channels last, and turns its result back,
    nothing is left between two of them. The same goes for float16.
    """

    def __init__(self) -> None:
        super().__init__()
        self.baked: set[str] = set()
        self._producers: dict[Value, Node] = {}
        self._changes: dict[object, Value] = {}

    def append(self, node: Node) -> None:
        self.nodes.append(node)
        self._producers.update(dict.fromkeys(node.outputs, node))

    def changed(self, op: str, x: Value, **attrs: Any) -> Value:
        key = (op, x, repr(attrs))
        if key not in self._changes:
            if isinstance(x, Constant):
                self._changes[key] = self._folded(op, x, attrs)
            else:
                node = self.node(op, [x], attrs)
                self._changes[key], self._producers[node.output] = node.output, node
        return self._changes[key]

    def transposed(self, x: Value, perm: Sequence[int]) -> Value:
        x, inner = self._before_transposing(x)
        whole = tuple(inner[axis] for axis in perm)
        return x if whole == tuple(range(x.rank)) else self.changed("Transpose", x, perm=whole)

    def converted(self, x: Value, dtype: DType) -> Value:
        """The conversion goes before any views, so that they remain views of what is stored."""
        views: list[Node] = []
        while x.dtype != dtype and (view := self._producer(x, "Transpose", *RESHAPES)):
            views.append(view)
            (x,) = view.operands
        widening = self._producer(x, "Cast")
        if widening and widening.operands[0].dtype == dtype == DType.FLOAT16:
            (x,) = widening.operands
        if x.dtype != dtype:
            x = self.changed("Cast", x, to=dtype)
        for view in reversed(views):
            x = self.changed(view.op, x, **view.attrs)
        return x

    def strided(self, x: Value) -> tuple[Value, tuple[Dim, ...]]:
        """A dense tensor that holds the elements of `x`, and the stride in it of each axis."""
        source, perm = self._before_transposing(x)
        strides = dense_strides(source.shape)
        return source, tuple(strides[axis] for axis in perm)

    def _before_transposing(self, x: Value) -> tuple[Value, tuple[int, ...]]:
        node = self._producer(x, "Transpose")
        return (node.operands[0], node.attrs["perm"]) if node else (x, tuple(range(x.rank)))

    def _producer(self, x: Value, *ops: str) -> Node | None:
        node = self._producers.get(x)
        return node if node and node.op in ops else None

    def _folded(self, op: str, x: Constant, attrs: dict[str, Any]) -> Constant:
        self.baked.add(x.name)
        data = np.array(evaluate_op(op, [x.data], attrs)[0], order="C", copy=None)
        return Constant.of(derived_name(x.name.partition("#")[0], data), data)
