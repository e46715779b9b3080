"""A region as one graph of tensors, and the kinds of tensor that fusion tells apart."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from core_ir.builder import Builder
from core_ir.compute import (
    Checked,
    Computed,
    Placeholder,
    Read,
    Reduce,
    Reshaped,
    Tensor,
    Weights,
    compute,
)
from core_ir.dim import Dim, Symbol, substitute, symbols
from core_ir.expr import Apply, Expr, IndexValue, Literal, Scalar, as_expr, walk
from core_ir.graph import Constant, Function, Node, Origin, Value
from core_ir.op import find_op
from core_ir.rewrite import inline_fused
from core_ir.shapes import broadcast_index, extents, index_over
from core_ir.types import DType, Shape


@dataclass(frozen=True)
class TensorGraph:
    """The tensors of a region's parameters and results, and the ONNX nodes of all between them."""

    params: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    origins: Mapping[Tensor, tuple[Origin, ...]]
    baked: frozenset[str]
    """The constants that an op does not read in a run, as it has made a table of them."""


@dataclass(frozen=True, eq=False)
class Contraction(Tensor):
    """A float32 result that a schedule of its own computes whole, from operands in memory.

    Like an accumulation, it takes the elementwise work that follows as its epilogue.
    """

    axes: tuple[Symbol, ...]
    operands: tuple[Tensor, ...]

    @classmethod
    def of(cls, shape: Shape, operands: tuple[Tensor, ...], *fields: Any, **named: Any) -> Self:
        blank = compute(shape, lambda *_: as_expr(0, DType.FLOAT32))
        return cls(blank.type, blank.axes, operands, *fields, **named)

    @property
    def index(self) -> Shape:
        return index_over(self.axes)

    @property
    def sources(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(self.operands))


Rewrite = Callable[[Tensor], Tensor]
Whole = Callable[[Node, Sequence[Tensor | None]], Tensor | None]
"""Gives a node's result from its operands' tensors, or None to leave that to its definition."""


def tensor_graph(
    region: Function, rewrite: Rewrite | None = None, whole: Whole | None = None
) -> TensorGraph:
    """Compose the definitions of a region's ops. `rewrite` may replace each of their results."""
    tensors: dict[Value, Tensor] = {param: Placeholder(param.type) for param in region.params}
    origins: dict[Tensor, tuple[Origin, ...]] = {}
    baked: set[str] = set()

    def tensor_of(value: Value) -> Tensor:
        if isinstance(value, Constant) and value not in tensors:
            tensors[value] = Weights(value.type, value)
        return tensors[value]

    def add(node: Node) -> None:
        op, operands = find_op(node.op), [tensor_of(v) if v else None for v in node.inputs]
        if (result := whole and whole(node, operands)) is None and op.is_composite:
            parts = Builder(node.origins)
            values = parts.expand(op, node.inputs, node.attrs)
            for part in parts.nodes:
                add(part)
            results = tuple(map(tensor_of, values))
        else:
            results = (result,) if result else op.tensors(operands, node.attrs)
            results = tuple(map(rewrite, results)) if rewrite else results
            pending = list(results)
            unread = {tensors[v]: v.name for v in node.operands if isinstance(v, Constant)}
            while pending:
                unread.pop(made := pending.pop(), None)
                if made not in origins and not isinstance(made, Placeholder):
                    origins[made] = node.origins
                    pending += made.sources
            baked.update(unread.values())
        if result:  # it may read something else in place of what is made from weights
            dropped = (weights_under(x) for x in operands if x and x not in result.sources)
            baked.update(w.constant.name for w in dropped if w and w not in result.sources)
        tensors.update(zip(node.outputs, results, strict=True))

    region = inline_fused(region)
    for node in region.nodes:
        add(node)
    params, results = (tuple(map(tensor_of, ends)) for ends in (region.params, region.results))
    return TensorGraph(params, results, origins, frozenset(baked))


def static_index(read: Read) -> Shape | None:
    """The index of a read, unless it depends on data."""
    index = tuple(i for i in read.index if not isinstance(i, Expr))
    return index if len(index) == len(read.index) else None


def is_view(tensor: Tensor) -> bool:
    """Whether `tensor` only re-indexes its source: a transposition, slice, broadcast or reshape."""
    match tensor:
        case Computed(body=Read(outside=None) as read):
            return static_index(read) is not None
    return isinstance(tensor, Reshaped)


def permutation(tensor: Tensor) -> tuple[int, ...] | None:
    """The source's axes in the order of a transposition, those of extent 1 first; or else None."""
    if not isinstance(tensor, Computed) or not is_view(tensor):
        return None
    (read,) = tensor.reads
    if not all(i in tensor.index for i in read.index):
        return None
    places = [-1 if i == 0 else tensor.index.index(i) for i in static_index(read) or ()]
    return tuple(sorted(range(len(places)), key=places.__getitem__))


def is_pointwise_read(tensor: Computed, read: Read) -> bool:
    """Whether each element of `tensor` reads just its counterpart, perhaps broadcast."""
    source = read.tensor
    return (
        read.outside is None
        and source.rank <= tensor.rank
        and all(a in (1, b) for a, b in zip(source.shape[::-1], tensor.shape[::-1], strict=False))
        and read.index == broadcast_index(tensor.index, source.shape)
    )


def is_pointwise(tensor: Tensor) -> bool:
    """Whether each element of `tensor` is computed from just its counterparts in its sources."""
    return (
        isinstance(tensor, Computed)
        and not reduces(tensor)
        and all(is_pointwise_read(tensor, read) for read in tensor.reads)
    )


def reduces(tensor: Computed) -> bool:
    """Whether the definition of `tensor` has a reduction in it."""
    return any(isinstance(expr, Reduce) for expr in walk(tensor.body))


def reduced_axes(tensor: Tensor) -> tuple[int, ...]:
    """The axes that a `reduce_axes` collapses to 1. For any other tensor there are none."""
    match tensor:
        case Computed(body=Reduce(axes=inner, body=Read(outside=None) as read)):
            source = read.tensor
            if source.rank != tensor.rank:
                return ()
            axes = tuple(a for a in range(source.rank) if source.shape[a] != tensor.shape[a])
            over = [axis for axis in inner if axis.extent != 1]
            if [(1, axis.extent) for axis in over] != [
                (tensor.shape[a], source.shape[a]) for a in axes
            ]:
                return ()
            replaced = {a: axis.dim for a, axis in zip(axes, over, strict=True)}
            expected = tuple(replaced.get(a, i) for a, i in enumerate(tensor.index))
            return axes if read.index == expected else ()
    return ()


@dataclass(frozen=True)
class Factor:
    """An operand of an accumulation: a read whose index does not depend on data.

    Bytes are widened, and counted from `zero`.
    """

    tensor: Tensor
    index: Shape
    outside: Scalar | None = None
    zero: int = 0

    @property
    def read(self) -> Expr:
        return self.tensor.read(self.index, self.outside)

    @property
    def is_of_bytes(self) -> bool:
        return self.tensor.dtype in (DType.INT8, DType.UINT8)

    def widened(self, element: Expr, dtype: DType) -> Expr:
        """An element of this factor in the type of the sum, less the zero point."""
        return element.cast(dtype) - self.zero if self.zero else element.cast(dtype)

    def at(self, position: Mapping[Symbol, Dim]) -> Shape:
        """The index that is read when the accumulation's axes have these values."""
        return tuple(substitute(i, position) for i in self.index)

    def uses(self, axis: Symbol) -> bool:
        return axis in symbols(*self.index)


@dataclass(frozen=True)
class Accumulation:
    """A tensor whose elements each combine many reads, or many products of two reads."""

    tensor: Computed
    reduce: Reduce
    factors: tuple[Factor, ...]

    @property
    def axes(self) -> tuple[Symbol, ...]:
        """The axes of the result, but for those of extent 1."""
        return tuple(axis for axis in self.tensor.axes if axis.extent != 1)

    @property
    def inner_axes(self) -> tuple[Symbol, ...]:
        """The axes that are reduced, but for those of extent 1."""
        return tuple(axis for axis in self.reduce.axes if axis.extent != 1)


def as_accumulation(tensor: Tensor) -> Accumulation | None:
    """Recognise a matrix product, a convolution or a pool."""
    if not isinstance(tensor, Computed) or not isinstance(reduce := tensor.body, Reduce):
        return None
    if reduced_axes(tensor) or 0 in extents((*tensor.axes, *reduce.axes)):
        return None
    factors = list(map(as_factor, terms_of(reduce)))
    return Accumulation(tensor, reduce, tuple(filter(None, factors))) if all(factors) else None


def terms_of(reduce: Reduce) -> tuple[Expr, ...]:
    """The two sides of a sum of products, or else the whole body."""
    body = reduce.body
    is_product = reduce.combiner == "add" and isinstance(body, Apply) and body.function == "mul"
    return body.operands if is_product else (body,)


def as_factor(expr: Expr) -> Factor | None:
    """Recognise a read, or a read of bytes that is widened and perhaps less a zero point."""
    match expr:
        case Read() if (index := static_index(expr)) is not None:
            return Factor(expr.tensor, index, expr.outside)
        case Apply(DType.INT32, "cast", (Read() as read,)):
            return factor if (factor := as_factor(read)) and factor.is_of_bytes else None
        case Apply(DType.INT32, "sub", (Apply(function="cast") as wide, Literal(value=zero))):
            return (factor := as_factor(wide)) and replace(factor, zero=int(zero))
    return None


def weights_under(tensor: Tensor) -> Weights | None:
    """The one constant that `tensor` is made from, if it needs nothing else."""
    while not isinstance(tensor, Weights):
        if len(tensor.sources) != 1 or not tensor.type.is_static:
            return None
        if isinstance(tensor, Computed) and any(
            s.extent is None for s in symbols_used(tensor.body)
        ):
            return None
        (tensor,) = tensor.sources
    return tensor


def symbols_used(expr: Expr) -> tuple[Symbol, ...]:
    """The axes and sizes that an expression depends on."""
    dims: list[Dim] = []
    for part in walk(expr):
        if isinstance(part, IndexValue):
            dims.append(part.dim)
        elif isinstance(part, Read):
            dims += [i for i in part.index if not isinstance(i, Expr)]
        elif isinstance(part, Reduce):
            dims += extents(part.axes)
    return symbols(*dims)


def inlined(
    tensor: Computed, index: Shape, on_read: Callable[[Read], Expr] = lambda read: read
) -> Expr:
    """The definition at `index` of a tensor that has no reduction. `on_read` replaces its reads."""
    at = dict(zip(tensor.axes, index, strict=True))
    new: dict[Expr, Expr] = {}
    for expr in walk(tensor.body):
        match expr:
            case IndexValue():
                new[expr] = as_expr(substitute(expr.dim, at))
            case Read():
                moved = (new[i] if isinstance(i, Expr) else substitute(i, at) for i in expr.index)
                new[expr] = on_read(replace(expr, index=tuple(moved)))
            case Apply():
                new[expr] = replace(expr, arguments=tuple(new[a] for a in expr.arguments))
            case Checked():
                new[expr] = replace(expr, value=new[expr.value], condition=new[expr.condition])
            case _:
                new[expr] = expr
    return new[tensor.body]


def readers_of(tensors: Iterable[Tensor]) -> dict[Tensor, list[Tensor]]:
    """For each source of these tensors, those of them that read it, in order."""
    readers: dict[Tensor, list[Tensor]] = {}
    for tensor in tensors:
        for source in tensor.sources:
            readers.setdefault(source, []).append(tensor)
    return readers
