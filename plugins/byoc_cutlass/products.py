"""Rewriting a region so that each product is one node, whose operands lie as CUTLASS wants them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from byoc.generated import derived_name
from byoc_cutlass.backend import RULES, activation_of
from byoc_cutlass.instances import WIDE_ACCESS, GemmProblem, Precision
from core_ir.dim import Dim, product
from core_ir.graph import Constant, Function, Node, Value
from core_ir.pattern import Match, matches
from core_ir.provisional import Builder, evaluate_op, origins_of, rewired, without_dead_nodes
from core_ir.rewrite import expand_composites, inline_fused
from core_ir.types import DType, Shape, TensorType

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_BATCH_AXES = 2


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
        """Convert `x` to a type, before any views, so that they remain views of what is stored."""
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


@dataclass(frozen=True)
class Rewritten:
    function: Function
    problems: Mapping[Node, GemmProblem]
    """The nodes that are launches of a template. All others are defined ops."""
    baked: set[str]


def rewrite_products(region: Function, precision: Precision) -> Rewritten:
    """Replace each product and its epilogue by one node, between the changes of layout it needs."""
    region = expand_composites(inline_fused(region), lambda node: node.op in ("Gemm", "Attention"))
    found = _find_products(region)
    rewriter = _Rewriter(precision)
    for node in region.nodes:
        if node not in found:
            rewriter.keep(node)
        elif node is found[node].root:
            rewriter.replace(found[node])
    results = [rewriter.renamed.get(value, value) for value in region.results]
    function = without_dead_nodes(rewriter.function(region.name, region.params, results))
    return Rewritten(function, rewriter.problems, rewriter.baked)


def _find_products(region: Function) -> dict[Node, Match]:
    """The match of each node in a product. They are found anew: an epilogue may be in a Gemm."""
    found: dict[Node, Match] = {}
    for root in reversed(region.nodes):
        fitting = [
            match
            for rule in RULES
            for match in matches(rule.pattern, region, root)
            if found.keys().isdisjoint(match.nodes) and rule.check and rule.check(match)
        ]
        if fitting:
            longest = max(fitting, key=lambda match: len(match.nodes))
            found |= dict.fromkeys(longest.nodes, longest)
    return found


class _Axis(NamedTuple):
    """An axis of the batch, or that of the rows, with its strides in the factors and the result."""

    extent: Dim
    a: Dim
    b: Dim
    d: Dim


class _Factor(NamedTuple):
    shape: Shape
    source: Value
    strides: tuple[Dim, ...]

    @staticmethod
    def dense(x: Value) -> "_Factor":
        return _Factor(x.shape, x, dense_strides(x.shape))

    def batch_strides(self, axes: int) -> list[Dim]:
        """The strides of the batch's axes, with 0 for each that it broadcasts along."""
        own = zip(self.shape[:-2], self.strides, strict=False)
        strides = [0 if extent == 1 else stride for extent, stride in own]
        return [0] * (axes - len(strides)) + strides


class _Rewriter(LayoutBuilder):
    """Builds the rewritten region, node by node, and records the problem of each product."""

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self.renamed: dict[Value, Value] = {}
        self.problems: dict[Node, GemmProblem] = {}
        self._precision = precision

    def keep(self, node: Node) -> None:
        self.origins, node = node.origins, rewired(node, self.renamed)
        if node.op == "Transpose":
            self.renamed[node.output] = self.transposed(node.operands[0], node.attrs["perm"])
        else:
            self.append(node)

    def replace(self, match: Match) -> None:
        self.origins = origins_of(match.nodes)
        is_conv = match.named_nodes["product"].op == "Conv"
        self.renamed[match.root.output] = (self._conv if is_conv else self._gemm)(match)

    def _conv(self, match: Match) -> Value:
        """Rewrite a convolution with channels last, padded with zeros to the widest access."""
        wide = WIDE_ACCESS[self._precision_of(match)]
        operands = self._operands(match, "x", "w", "bias", "residual")
        for name in [name for name in operands if name != "bias"]:
            operands[name] = self.transposed(operands[name], _TO_CHANNELS_LAST)
        if padding := -match["w"].shape[1] % wide:
            for name in ("x", "w"):
                operands[name] = self.changed("Pad", operands[name], pads=(*[0] * 7, padding))
        batch, filters, rows, columns = match["product"].shape
        window = match.named_nodes["product"].attrs
        result = self._launch(
            match,
            list(operands.values()),
            (batch, rows, columns, filters),
            template="conv",
            batch=1,
            rows=batch * rows * columns,
            columns=filters,
            extents=(
                *(*operands["x"].shape, *operands["w"].shape[:3], rows, columns),
                *(*window["pads"][:2], *window["strides"], *window["dilations"]),
            ),
            strides=(),
            operand_alignment=wide,
            output_alignment=_alignment(wide, filters),
            b_is_row_major=False,
        )
        return self.transposed(result, _TO_CHANNELS_FIRST)

    def _gemm(self, match: Match) -> Value:
        """Rewrite a matrix product. Transposing a factor or the result only changes strides."""
        a, b, *addends = self._operands(match, "a", "b", "bias", "residual").values()
        *batch, m, n = match["product"].shape
        k = a.shape[-1]
        left, right = self._left(a), self._right(b)
        if len(_axes(batch, m, left, right, _result_strides(match))) > _BATCH_AXES + 1:
            left, right = self._expanded(a, batch), self._expanded(b, batch)
        axes = _axes(batch, m, left, right, _result_strides(match))
        outer, inner, rows = [_Axis(1, 0, 0, 0)] * (_BATCH_AXES + 1 - len(axes)) + axes
        is_row_major = right.strides[-2] != 1
        b_stride = right.strides[-2 if is_row_major else -1]
        of_a, of_b = (outer.a, inner.a, rows.a), (outer.b, inner.b, b_stride)
        of_d = (outer.d, inner.d, rows.d)
        wide = WIDE_ACCESS[self._precision_of(match)]
        return self._launch(
            match,
            [left.source, right.source, *addends],
            match.root.output.shape,
            template="gemm",
            batch=outer.extent * inner.extent,
            rows=rows.extent,
            columns=n,
            extents=(rows.extent, n, k, inner.extent),
            strides=(*of_a, *of_b, *of_d),
            operand_alignment=_alignment(wide, k, n if is_row_major else k, *of_a, *of_b),
            output_alignment=_alignment(wide, n, *of_d),
            b_is_row_major=is_row_major,
        )

    def _left(self, a: Value) -> _Factor:
        """The left factor, made dense unless its rows are contiguous."""
        factor = _Factor(a.shape, *self.strided(a))
        return factor if factor.strides[-1] == 1 else _Factor.dense(a)

    def _right(self, b: Value) -> _Factor:
        """The right factor, with its rows or its columns contiguous. A weight's columns are."""
        if isinstance(b, Constant):
            source = self.transposed(b, (*range(b.rank - 2), b.rank - 1, b.rank - 2))
            *batch, column, row = dense_strides(source.shape)
            return _Factor(b.shape, source, (*batch, row, column))
        factor = _Factor(b.shape, *self.strided(b))
        return factor if 1 in factor.strides[-2:] else _Factor.dense(b)

    def _expanded(self, x: Value, batch: Sequence[Dim]) -> _Factor:
        """A factor copied out to the whole batch, if two strides cannot say how it broadcasts."""
        return _Factor.dense(self.add("Expand", x, shape=(*batch, *x.shape[-2:])))

    def _precision_of(self, match: Match) -> Precision:
        return "fp16" if match["product"].dtype == DType.FLOAT16 else self._precision

    def _operands(self, match: Match, *names: str) -> dict[str, Value]:
        dtype = DType.FLOAT16 if self._precision_of(match) == "fp16" else DType.FLOAT32
        present = {name: match[name] for name in names if name in match}
        return {name: self.converted(self.renamed.get(x, x), dtype) for name, x in present.items()}

    def _launch(self, match: Match, operands: list[Value], shape: Shape, **fields: Any) -> Value:
        """Add the node of a template's launch, and return its result in the type of the match's."""
        result = Value(match.root.output.name, TensorType(operands[0].dtype, shape))
        node = Node("cutlass", tuple(operands), (result,), origins=self.origins)
        self.append(node)
        alpha = 1.0
        if "scale" in match:
            alpha = float(match.constant("scale").data.item())
            self.baked.add(match["scale"].name)
        self.problems[node] = GemmProblem(
            precision=self._precision_of(match),
            nbytes=tuple(value.type.nbytes for value in (*operands, result)),
            has_bias="bias" in match,
            has_residual="residual" in match,
            activation=activation_of(match),
            alpha=alpha,
            **fields,
        )
        return self.converted(result, match.root.output.dtype)


def _result_strides(match: Match) -> list[Dim]:
    """The strides of the product's axes, in a result that may be a transposition of it."""
    strides = dense_strides(match.root.output.shape)
    if "moved" not in match:
        return list(strides)
    return [strides[match.root.attrs["perm"].index(axis)] for axis in range(len(strides))]


def _axes(batch: Sequence[Dim], m: Dim, a: _Factor, b: _Factor, d: Sequence[Dim]) -> list[_Axis]:
    """Merge the batch's axes and the rows into as few as can be, with the rows last.

    So matrices that share their `b` become one tall one.
    """
    of_batch = map(_Axis, batch, a.batch_strides(len(batch)), b.batch_strides(len(batch)), d)
    axes = [_Axis(m, a.strides[-2], 0, d[-2])]
    for axis in reversed([axis for axis in of_batch if axis.extent != 1]):
        inner = axes[-1]
        if axis[1:] == tuple(inner.extent * stride for stride in inner[1:]):
            axes[-1] = inner._replace(extent=axis.extent * inner.extent)
        else:
            axes.append(axis)
    return axes[::-1]


def _alignment(wide: int, *counts: Dim) -> int:
    """The elements in one access: `wide` if that divides every count, and else 1."""
    return wide if all(count % wide == 0 for count in counts) else 1
