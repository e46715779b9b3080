"""Changes of layout and of element type, between a model's tensors and those of the templates."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from byoc.generated import derived_name
from byoc_cutlass.instances import Precision
from core_ir.dim import Dim, product
from core_ir.graph import Constant, Function, Node, Value
from core_ir.provisional import Builder, evaluate_op
from core_ir.types import Array, DType, Shape, TensorType

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
BFLOAT16 = DType.UINT16
"""The IR has no such type, so one is held as its bits."""
BFLOAT16_CAST = "bfloat16_cast"
"""Between those bits and float32. It is no op of the IR's, so `with_defined_casts` expands it."""
STORED_AS: dict[Precision, DType] = {
    "fp32": DType.FLOAT32,
    "tf32": DType.FLOAT32,
    "fp16": DType.FLOAT16,
    "bf16": BFLOAT16,
}


def dense_strides(shape: Shape) -> tuple[Dim, ...]:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


class LayoutBuilder(Builder):
    """Builds changes of layout and of element type, each once, and cancels inverse ones.

    A change of a constant is made now. If each convolution asks for its operands with channels
    last, and turns its result back, nothing is left between two of them. The same goes for float16.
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
        """Apply a unary op, unless that has been done already. On a constant it is folded."""
        key = (op, x, repr(attrs))
        if key not in self._changes:
            node = self._unary(op, x, attrs)
            if isinstance(x, Constant):
                self._changes[key] = self._folded(node, x)
            else:
                self.append(node)
                self._changes[key] = node.output
        return self._changes[key]

    def transposed(self, x: Value, perm: Sequence[int]) -> Value:
        x, inner = self._before_transposing(x)
        whole = tuple(inner[axis] for axis in perm)
        return x if whole == tuple(range(x.rank)) else self.changed("Transpose", x, perm=whole)

    def converted(self, x: Value, dtype: DType) -> Value:
        """Convert `x` to a type, before any views, so that they remain views of what is stored."""
        views: list[Node] = []
        while x.dtype != dtype and (view := self._producer(x, "Transpose", *RESHAPES)):
            views.append(view)
            (x,) = view.operands
        widening = self._producer(x, "Cast", BFLOAT16_CAST)
        is_exact = widening and (widening.op == BFLOAT16_CAST or dtype == DType.FLOAT16)
        if widening and is_exact and widening.operands[0].dtype == dtype:
            (x,) = widening.operands
        if x.dtype != dtype:
            x = self.changed(BFLOAT16_CAST if BFLOAT16 in (x.dtype, dtype) else "Cast", x, to=dtype)
        for view in reversed(views):
            x = self.changed(view.op, x, **view.attrs)
        return x

    def strided(self, x: Value) -> tuple[Value, tuple[Dim, ...]]:
        """A dense tensor that holds the elements of `x`, and the stride in it of each axis."""
        source, perm = self._before_transposing(x)
        source = self.memory_of(source)
        strides = dense_strides(source.shape)
        return source, tuple(strides[axis] for axis in perm)

    def memory_of(self, x: Value) -> Value:
        """The tensor that `x` is the first corner of, as a cache is of its room. Or else `x`."""
        node = self._producer(x, "Slice")
        is_corner = node and {*node.attrs["starts"]} <= {0} and {*node.attrs["steps"]} <= {1}
        return node.operands[0] if node and is_corner else x

    def _before_transposing(self, x: Value) -> tuple[Value, tuple[int, ...]]:
        node = self._producer(x, "Transpose")
        return (node.operands[0], node.attrs["perm"]) if node else (x, tuple(range(x.rank)))

    def _producer(self, x: Value, *ops: str) -> Node | None:
        node = self._producers.get(x)
        return node if node and node.op in ops else None

    def _unary(self, op: str, x: Value, attrs: dict[str, Any]) -> Node:
        if op != BFLOAT16_CAST:
            return Builder(self.origins).node(op, [x], attrs)
        result = Value(f"{x.name}_{attrs['to']}", TensorType(attrs["to"], x.shape))
        return Node(op, (x,), (result,), origins=self.origins)

    def _folded(self, node: Node, x: Constant) -> Constant:
        self.baked.add(x.name)
        arrays: dict[Value, Array] = {}
        for part in _cast_parts(node) if node.op == BFLOAT16_CAST else [node]:
            operands = [v.data if isinstance(v, Constant) else arrays[v] for v in part.operands]
            (arrays[part.output],) = evaluate_op(part.op, operands, part.attrs)
        data = np.array(arrays.popitem()[1], order="C", copy=None)
        return Constant.of(derived_name(x.name.partition("#")[0], data), data)


def with_defined_casts(function: Function) -> Function:
    """Write each cast of bfloat16 as ops of the IR's."""
    nodes: list[Node] = []
    for node in function.nodes:
        if node.op == BFLOAT16_CAST:
            *parts, last = _cast_parts(node)
            nodes += [*parts, replace(last, outputs=node.outputs)]
        else:
            nodes.append(node)
    return replace(function, nodes=tuple(nodes))


def _cast_parts(cast: Node) -> list[Node]:
    (x,), b = cast.operands, Builder(cast.origins)

    def with_number(op: str, bits: Value, number: int, **attrs: str) -> Value:
        return b.add(op, bits, b.scalar(number, DType.UINT32), **attrs)

    if x.dtype == BFLOAT16:
        bits = with_number("BitShift", b.add("Cast", x, to=DType.UINT32), 16, direction="LEFT")
        b.add("BitCast", bits, to=DType.FLOAT32)
        return b.nodes
    # To the nearest, and of two such to the even one. The sum could make an infinity of a NaN.
    bits = b.add("BitCast", x, to=DType.UINT32)
    is_odd = with_number("BitwiseAnd", with_number("BitShift", bits, 16, direction="RIGHT"), 1)
    bits = b.add("Add", with_number("Add", bits, 0x7FFF), is_odd)
    bits = b.add("Where", b.add("IsNaN", x), b.scalar(0x7FC00000, DType.UINT32), bits)
    b.add("Cast", with_number("BitShift", bits, 16, direction="RIGHT"), to=BFLOAT16)
    return b.nodes
