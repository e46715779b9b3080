"""Rewriting a region so that each product is one node, whose operands lie as CUTLASS wants them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from byoc_cutlass.backend import ATTENTIONS, RULES, activation_of, attention_fits
from byoc_cutlass.instances import Precision
from byoc_cutlass.layouts import STORED_AS, LayoutBuilder, dense_strides
from byoc_cutlass.problems import (
    HALF_PRECISIONS,
    WIDE_ACCESS,
    AttentionProblem,
    DepthwiseProblem,
    Epilogue,
    GemmProblem,
    Problem,
)
from core_ir.dim import Dim, product
from core_ir.graph import Constant, Function, Node, Value
from core_ir.pattern import Match, matches
from core_ir.provisional import origins_of, rewired, without_dead_nodes
from core_ir.rewrite import expand_composites, inline_fused
from core_ir.types import DType, Shape, TensorType

_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_BATCH_AXES = 2


@dataclass(frozen=True)
class Rewritten:
    function: Function
    problems: Mapping[Node, Problem]
    """The nodes that a template solves. All others are generated kernels."""
    baked: set[str]


def rewrite_products(region: Function, precision: Precision) -> Rewritten:
    """Replace each product and its epilogue by one node, between the changes of layout it needs."""
    region = expand_composites(inline_fused(region), _hides_products)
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


def _hides_products(node: Node) -> bool:
    """Whether a composite op must be taken apart, for a template to get its products."""
    return not attention_fits(node) if node.op in ATTENTIONS else node.op in ("Gemm", "MatMulNBits")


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

    def broadcast_strides(self, rank: int) -> list[Dim]:
        """Its strides in a tensor of this rank, with 0 for each axis that it broadcasts along."""
        own = zip(self.shape, self.strides, strict=True)
        return [0] * (rank - len(self.shape)) + [0 if n == 1 else stride for n, stride in own]


class _Rewriter(LayoutBuilder):
    """Builds the rewritten region, node by node, and records the problem of each product."""

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self.renamed: dict[Value, Value] = {}
        self.problems: dict[Node, Problem] = {}
        self._precision = precision

    def keep(self, node: Node) -> None:
        self.origins, node = node.origins, rewired(node, self.renamed)
        if node.op == "Transpose":
            self.renamed[node.output] = self.transposed(node.operands[0], node.attrs["perm"])
        else:
            self.append(node)

    def replace(self, match: Match) -> None:
        self.origins = origins_of(match.nodes)
        rewrite = {"Conv": self._conv, "MatMul": self._gemm}.get(match.named_nodes["product"].op)
        self.renamed[match.root.output] = (rewrite or self._attention)(match)

    def _conv(self, match: Match) -> Value:
        """Rewrite a convolution with channels last, padded with zeros to the widest access."""
        precision, epilogue = self._precision_of(match), self._epilogue(match)
        window = match.named_nodes["product"].attrs
        operands = self._operands(match, precision, "x", "w", "bias", "residual")
        is_depthwise = window.get("group", 1) != 1
        for name in [name for name in operands if name != "bias"]:
            order = (1, 2, 3, 0) if name == "w" and is_depthwise else _TO_CHANNELS_LAST
            operands[name] = self.transposed(operands[name], order)
        if not is_depthwise and (padding := -match["w"].shape[1] % WIDE_ACCESS[precision]):
            for name in ("x", "w"):
                operands[name] = self.changed("Pad", operands[name], pads=(*[0] * 7, padding))
        batch, filters, rows, columns = match["product"].shape
        shape, taps = (batch, rows, columns, filters), match["w"].shape[2:]
        parameters = (
            *(*operands["x"].shape, *taps, rows, columns),
            *(*window["pads"][:2], *window["strides"], *window["dilations"]),
        )
        node = self._node(match, list(operands.values()), shape)
        if is_depthwise:
            self.problems[node] = DepthwiseProblem(precision, epilogue, shape, parameters)
        else:
            self.problems[node] = GemmProblem(
                *("conv", precision, epilogue, 1, batch * rows * columns, filters),
                depth=operands["x"].shape[3],
                taps=cast(int, product(taps)),
                parameters=(filters, *parameters),
                nbytes=nbytes_of(node),
                b_is_row_major=False,
                operand_counts=(),
                output_counts=(filters,),
            )
        return self.transposed(self._result(match, node), _TO_CHANNELS_FIRST)

    def _gemm(self, match: Match) -> Value:
        """Rewrite a matrix product. Transposing a factor or the result only changes strides."""
        precision = self._precision_of(match)
        a, b, *addends = self._operands(match, precision, "a", "b", "bias", "residual").values()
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
        node = self._node(match, [left.source, right.source, *addends], match.root.output.shape)
        self.problems[node] = GemmProblem(
            *(
                "gemm",
                precision,
                self._epilogue(match),
                outer.extent * inner.extent,
                rows.extent,
                n,
            ),
            depth=k,
            taps=1,
            parameters=(*of_a, *of_b, *of_d, rows.extent, n, k, inner.extent),
            nbytes=nbytes_of(node),
            b_is_row_major=is_row_major,
            operand_counts=(k, n if is_row_major else k, *of_a, *of_b),
            output_counts=(n, *of_d),
        )
        return self._result(match, node)

    def _attention(self, match: Match) -> Value:
        """Rewrite attention. It reads its operands by strides, and so a cache where it lies."""
        precision, keys = self._precision_of(match), self.renamed.get(match["k"], match["k"])
        is_cached = self.memory_of(keys) is not keys and keys.dtype == DType.FLOAT32
        if is_cached and precision in HALF_PRECISIONS:
            precision = "tf32"  # narrowing the cache would read all of it once more in each run
        q, k, v = map(self._left, self._operands(match, precision, "q", "k", "v").values())
        operands, of_mask = [q.source, k.source, v.source], list[Dim]((0, 0, 0, 0))
        for mask in self._operands(match, "fp32", "mask").values():
            factor = _Factor(mask.shape, *self.strided(mask))
            operands.append(factor.source)
            of_mask = factor.broadcast_strides(4)
        if "lengths" in match:
            operands.append(self.renamed.get(match["lengths"], match["lengths"]))
        strides = (q.strides, k.strides, v.strides, _result_strides(match))
        node = self._node(match, operands, match.root.output.shape)
        self.problems[node] = AttentionProblem(
            precision,
            batch=q.shape[0],
            heads=q.shape[1],
            key_heads=k.shape[1],
            queries=q.shape[2],
            keys=k.shape[2],
            depth=cast(int, k.shape[3]),
            width=cast(int, v.shape[3]),
            strides=(*(stride for each in strides for stride in each[:3]), *of_mask),
            has_mask="mask" in match,
            has_lengths="lengths" in match,
            **match.named_nodes["product"].attrs,
        )
        return self._result(match, node)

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

    def _operands(self, match: Match, precision: Precision, *names: str) -> dict[str, Value]:
        present = {
            name: self.renamed.get(match[name], match[name]) for name in names if name in match
        }
        return {name: self.converted(x, STORED_AS[precision]) for name, x in present.items()}

    def _epilogue(self, match: Match) -> Epilogue:
        names = {"scale": "alpha", "low": "low", "high": "high"}
        numbers = {field: match.constant(name) for name, field in names.items() if name in match}
        self.baked.update(constant.name for constant in numbers.values())
        values = {field: float(constant.data.item()) for field, constant in numbers.items()}
        return Epilogue("bias" in match, "residual" in match, activation_of(match), **values)

    def _node(self, match: Match, operands: list[Value], shape: Shape) -> Node:
        """Add the node that a template solves. Its result has the type of its first operand."""
        result = Value(match.root.output.name, TensorType(operands[0].dtype, shape))
        self.append(node := Node("cutlass", tuple(operands), (result,), origins=self.origins))
        return node

    def _result(self, match: Match, node: Node) -> Value:
        return self.converted(node.output, match.root.output.dtype)


def nbytes_of(node: Node) -> tuple[Dim, ...]:
    """The bytes of each operand of a template's node, and then of its result."""
    return tuple(value.type.nbytes for value in (*node.operands, node.output))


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
    of_batch = map(_Axis, batch, *(each.broadcast_strides(len(batch) + 2) for each in (a, b)), d)
    axes = [_Axis(m, a.strides[-2], 0, d[-2])]
    for axis in reversed([axis for axis in of_batch if axis.extent != 1]):
        inner = axes[-1]
        if axis[1:] == tuple(inner.extent * stride for stride in inner[1:]):
            axes[-1] = inner._replace(extent=axis.extent * inner.extent)
        else:
            axes.append(axis)
    return axes[::-1]
