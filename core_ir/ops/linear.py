"""Matrix products and convolution."""

# A tensor whose body is a sum of products of two reads is a contraction, and gets the tuned
# schedules. So a bias, a scale or a change of type is always a stage of its own.

from collections.abc import Callable
from typing import Any

from core_ir.builder import Builder
from core_ir.compute import Tensor, cast, compute, pointwise, reduce, reshape, widened
from core_ir.dim import Dim, product
from core_ir.errors import UnsupportedError
from core_ir.expr import Expr
from core_ir.graph import Value
from core_ir.op import composite, primitive
from core_ir.ops._common import (
    converted,
    require,
    require_broadcasts_to,
    require_kind,
    reshaped,
    wide_type,
)
from core_ir.ops._window import (
    convolution_window,
    convolved,
    read_convolution,
    under_window,
)
from core_ir.shapes import broadcast, broadcast_index, same
from core_ir.spelling import Results, Use, reads
from core_ir.types import Shape


@primitive("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's `matmul`."""
    require(a.dtype == b.dtype, f"cannot multiply {a.type} by {b.type}")
    left, right = map(widened, as_matrices(a, b))
    sums = matrix_product(left, right, lambda i, j: left[i] * right[j])
    return without_added_axes(cast(sums, a.dtype), a, b)


def as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The factors of a product: a vector is a row on the left, and a column on the right."""
    require(min(a.rank, b.rank) >= 1, f"cannot multiply {a.type} by {b.type}")
    left = reshape(a, (1, *a.shape)) if a.rank == 1 else a
    return left, reshape(b, (*b.shape, 1)) if b.rank == 1 else b


def without_added_axes(result: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The product of `as_matrices(a, b)`, as that of `a` and `b`."""
    columns = b.shape[-1:] if b.rank > 1 else ()
    return reshape(result, (*result.shape[:-2], *a.shape[-2:-1], *columns))


def matrix_product(left: Tensor, right: Tensor, term: Callable[[Shape, Shape], Expr]) -> Tensor:
    """A batched matrix product, whose terms are `term(index in left, index in right)`."""
    depth = same(left.shape[-1], right.shape[-2], "the inner dimensions")
    batch = broadcast(left.shape[:-2], right.shape[:-2])

    def element(*index: Dim) -> Expr:
        *outer, row, column = index
        in_left, in_right = (broadcast_index(outer, x.shape[:-2]) for x in (left, right))
        return reduce("add", [depth], lambda k: term((*in_left, row, k), (*in_right, k, column)))

    return compute((*batch, left.shape[-2], right.shape[-1]), element)


@composite("Gemm")
def gemm(
    builder: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,  # noqa: N803 - ONNX's name
    transB: bool = False,  # noqa: N803
) -> Value:
    """`alpha * a @ b + beta * c`, of matrices that may be transposed first. `c` broadcasts."""
    require_kind("iuf", a, b, c)
    require(a.rank == b.rank == 2, f"expected two matrices, not {a.type} and {b.type}")
    dtype = wide_type(a.dtype)

    def factor(x: Value, is_transposed: bool) -> Value:
        x = builder.add("Transpose", x, perm=(1, 0)) if is_transposed else x
        return converted(builder, x, dtype)

    def scaled(x: Value, scale: float) -> Value:
        if dtype.is_integer and (scale % 1 or (scale < 0 and not dtype.is_signed)):
            raise UnsupportedError(f"it scales {dtype} by {scale}")
        return x if scale == 1 else builder.add("Mul", x, builder.scalar(scale, dtype))

    result = scaled(builder.add("MatMul", factor(a, transA), factor(b, transB)), alpha)
    if c is not None and beta != 0:
        require_broadcasts_to(c, result.shape, "the addend")
        result = builder.add("Add", result, scaled(converted(builder, c, dtype), beta))
    return converted(builder, result, a.dtype)


@reads("Gemm")
def _read_gemm(use: Use, a: Value, b: Value, c: Value | None = None, **attrs: Any) -> Results:
    if a.rank in (0, 2) or use.opset < 29:
        return use.emit(a, b, c, **attrs)
    # From opset 29 on, `a` may have any rank. Its leading axes become the rows.
    if attrs.pop("transA") and a.rank > 2:
        a = use.builder.add("Transpose", a, perm=(*range(a.rank - 2), a.rank - 1, a.rank - 2))
    *leading, depth = a.shape
    if c is not None and c.rank > 1:
        c = use.builder.add("Expand", c, shape=(*leading, c.shape[-1]))
        c = reshaped(use.builder, c, (product(leading), c.shape[-1]))
    (result,) = use.emit(reshaped(use.builder, a, (product(leading), depth)), b, c, **attrs)
    return reshaped(use.builder, result, (*leading, result.shape[1]))


@primitive("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[Dim, ...],
    group: int = 1,
) -> Tensor:
    """Convolution over any number of axes. `pads` holds all the starts, then all the ends."""
    require_kind("iuf", x, w, bias)
    window = convolution_window(x, w, strides, dilations, pads, group)
    filters, depth, *kernel = w.shape
    source, weights = widened(x), reshape(widened(w), (group, filters // group, depth, *kernel))

    def element(n: Dim, g: Dim, m: Dim, *position: Dim) -> Expr:
        def term(c: Dim, *tap: Dim) -> Expr:
            at = under_window(window, position, tap)
            return source.read((n, g * depth + c, *at), outside=0) * weights[g, m, c, *tap]

        return reduce("add", [depth, *kernel], term)

    return cast(biased(convolved(x, filters, group, window, element), bias), x.dtype)


def biased(sums: Tensor, bias: Tensor | None) -> Tensor:
    """Add a value to each channel of a convolution's sums."""
    if bias is None:
        return sums
    filters = same(bias.type.size, sums.shape[1], "the numbers of biases and of filters")
    per_channel = reshape(widened(bias), (filters, *[1] * (sums.rank - 2)))
    return pointwise(lambda total, b: total + b, sums, per_channel)


@reads("Conv")
def _read_conv(use: Use, x: Value, w: Value, bias: Value | None = None, **attrs: Any) -> Results:
    return use.emit(x, w, bias, **read_convolution(x, w, **attrs))
