"""Ops on the matrices in the last two axes."""

import numpy as np

from core_ir.compute import Procedure, Readable, Tensor, Writable, cast, compute, reduce, reshape
from core_ir.dim import Dim, product
from core_ir.expr import Expr, as_expr, select
from core_ir.graph import Value
from core_ir.loops.builder import LoopBuilder
from core_ir.op import primitive
from core_ir.ops._common import require, require_kind
from core_ir.shapes import same
from core_ir.spelling import Results, Use, reads
from core_ir.types import Array, DType


@primitive("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: bool = True) -> Tensor:
    """Zero all that lies below diagonal `k` or, if not `upper`, above it. `k` is one int64."""
    require(x.rank >= 2, f"expected matrices, not {x.type}")
    require(not k or k.dtype == DType.INT64, "k must be an int64")
    diagonal = reshape(k, ())[()] if k else as_expr(0)

    def element(*index: Dim) -> Expr:
        own = as_expr(index[-1] - index[-2])
        return select(own >= diagonal if upper else own <= diagonal, x[index], 0)

    return compute(x.shape, element)


@reads("EyeLike")
def _read_eye_like(use: Use, x: Value, *, k: int, dtype: DType | None = None) -> Results:
    """A comparison of two Ranges."""
    require(x.rank == 2, f"expected a matrix, not {x.type}")
    b = use.builder
    rows, columns = (
        b.add("Range", start=start, limit=start + extent, delta=1, dtype=DType.INT64)
        for start, extent in zip((k, 0), x.shape, strict=True)
    )
    is_on = b.add("Equal", b.add("Unsqueeze", rows, axes=(1,)), columns)
    return b.add("Cast", is_on, to=dtype or x.dtype)


@primitive("Det")
def determinant(x: Tensor) -> Tensor:
    """The determinant, by elimination with partial pivoting in float64."""
    require_kind("f", x)
    require(x.rank >= 2, f"expected matrices, not {x.type}")
    *batch, rows, columns = x.shape
    size = same(rows, columns, "the numbers of rows and of columns")
    upper = _eliminated(reshape(cast(x, DType.FLOAT64), (product(batch), size, size)))
    products = compute(upper.shape[:1], lambda n: reduce("mul", [size], lambda i: upper[n, i, i]))
    return cast(reshape(products, batch), x.dtype)


def _eliminated(x: Tensor) -> Tensor:
    """Gaussian elimination that keeps the determinants: of two swapped rows, one is negated."""
    count, size, _ = x.shape

    def reference(array: Array) -> Array:
        a, each = array.copy(), np.arange(len(array))
        for k in range(a.shape[1]):
            best = k + np.nan_to_num(abs(a[:, k:, k]), nan=-1, posinf=np.inf).argmax(1)
            a[each, best], a[:, k] = -a[:, k], a[each, best]
            with np.errstate(all="ignore"):
                pivots = a[:, k, k, None]
                factors = np.where(pivots == 0, 0, a[:, k + 1 :, k] / pivots)
                a[:, k + 1 :, k:] -= factors[:, :, None] * a[:, k, None, k:]
        return a

    def write(loops: LoopBuilder, a: Writable, given: Readable) -> None:
        with loops.loop(count) as n:
            with loops.loop(size) as i, loops.loop(size) as j:
                a.store((n, i, j), given.load((n, i, j)))
            with loops.loop(size) as k:
                _swap_in_pivot(loops, a, n, k, size)
                pivot = a.load((n, k, k))
                with loops.loop(size - k - 1) as below, loops.when(pivot.ne(0)):
                    factor = loops.let(a.load((n, k + 1 + below, k)) / pivot)
                    with loops.loop(size - k) as j:
                        at = (n, k + 1 + below, k + j)
                        a.store(at, a.load(at) - factor * a.load((n, k, k + j)))

    return Procedure(x.type, (x,), reference, write)


def _swap_in_pivot(loops: LoopBuilder, a: Writable, n: Dim, k: Dim, size: Dim) -> None:
    best, largest = loops.variable(as_expr(k)), loops.variable(as_expr(-1, DType.FLOAT64))
    with loops.loop(size - k) as below:
        magnitude = abs(a.load((n, k + below, k)))
        with loops.when(magnitude > largest):
            loops.assign(best, as_expr(k + below))
            loops.assign(largest, magnitude)
    row = loops.index(best, size)
    with loops.loop(size) as j:
        old, new = a.load((n, k, j)), a.load((n, row, j))
        a.store((n, row, j), -old)
        a.store((n, k, j), new)
