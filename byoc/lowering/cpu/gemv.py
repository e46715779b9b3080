"""Matrix-vector products (GEMV): a few rows times a matrix that is read where it lies.

    parallel for each row, and each few columns:      # a reduction of `rows`, or of `columns`
      store epilogue(Σ row[k] * matrix[k, column])    # vectors run along k or along the columns

Packing the matrix would cost more than so few rows gain by it: in a decoder's attention, one query
meets all the keys. Weights that are kept as integers are dequantised in registers. If the number of
rows is open, the kernels of `gemm` are there too, and each run takes the ones that suit it.
"""

from dataclasses import dataclass, replace

from byoc.lowering.analysis.fusion import FusionGroup
from byoc.lowering.analysis.tensor_graph import (
    Accumulation,
    Factor,
    is_view,
    reduces,
    weights_under,
)
from byoc.lowering.cpu.accumulations import Epilogue
from byoc.lowering.cpu.columns import reduce_into
from byoc.lowering.cpu.gemm import as_product, lower_product
from byoc.lowering.cpu.machine import Machine
from byoc.lowering.cpu.rows import materialise
from byoc.lowering.emit.emitter import Emitter
from byoc.lowering.emit.region import KernelList
from byoc.lowering.emit.storage import row_major, through_view
from core_ir.compute import Computed, compute
from core_ir.dim import (
    Dim,
    Symbol,
    minimum,
    one_if_at_most,
    proves_at_most,
    stride,
    symbols,
)
from core_ir.expr import Expr, as_expr
from core_ir.shapes import extents, point_at, size_of
from core_ir.types import Shape

FEW_ROWS = 4
_SHALLOW = 8


@dataclass(frozen=True)
class VectorProduct:
    """A sum of products in which each element of `matrix` may meet only a few of `vector`."""

    source: Accumulation
    vector: Factor
    matrix: Factor

    @property
    def row_axes(self) -> list[Symbol]:
        return [axis for axis in self.source.axes if not self.matrix.uses(axis)]


def as_vector_product(source: Accumulation) -> VectorProduct | None:
    """Recognise a deep product of floats that may have few rows, and no weights to pack once."""
    factors, depth = source.factors, source.inner_axes
    is_plain = len(factors) == 2 and all(
        factor.outside is None
        and factor.tensor.dtype.is_float
        and all(stride(i, axis) is not None for i in factor.index for axis in depth)
        for factor in factors
    )
    if not is_plain or proves_at_most(size_of(depth), _SHALLOW):
        return None
    if parts := as_product(source):
        is_packed = weights_under(parts.right.tensor) is not None
        found = VectorProduct(source, parts.left, parts.right)
        return None if is_packed or proves_at_most(FEW_ROWS + 1, size_of(found.row_axes)) else found
    choices = (VectorProduct(source, *pair) for pair in (factors, factors[::-1]))
    return next((choice for choice in choices if not choice.row_axes), None)


def lower_vector_product(
    kernels: KernelList[Machine], group: FusionGroup, product: VectorProduct
) -> None:
    """Add the kernels for few rows and, if there may be more, those for many."""
    source, rows = product.source, size_of(product.row_axes)
    matrix = _recomputed(product.matrix)
    columns = [axis for axis in source.axes if axis not in product.row_axes]
    if proves_at_most(rows, FEW_ROWS):
        epilogue = Epilogue(kernels, group, source.tensor, next(reversed(columns), None))
        _lower_few(kernels, replace(product, matrix=matrix), rows, epilogue)
        kernels.storage.record(group.root, epilogue.output)
        return
    parts = as_product(source)
    assert parts is not None
    epilogue = Epilogue(kernels, group, source.tensor, parts.column)
    is_few = one_if_at_most(rows, FEW_ROWS)
    _lower_few(kernels, replace(product, matrix=matrix), minimum(rows, FEW_ROWS) * is_few, epilogue)
    with kernels.only_if(as_expr(rows) > FEW_ROWS):
        if matrix is not product.matrix:
            materialise(kernels, matrix.tensor, row_major(matrix.tensor))
        lower_product(kernels, group, replace(parts, right=matrix), epilogue.output)


def _lower_few(
    kernels: KernelList[Machine], product: VectorProduct, rows: Dim, epilogue: Epilogue
) -> None:
    """Add the reduction for the first `rows` rows, which lie just inside the batch."""
    source, vector, matrix = product.source, product.vector, product.matrix
    batch = [axis for axis in source.axes if vector.uses(axis) and matrix.uses(axis)]
    others = [axis for axis in source.axes if axis not in (*batch, *product.row_axes)]
    others += source.inner_axes

    def position(index: Shape) -> dict[Symbol, Dim]:
        row, rest = index[len(batch)], (*index[: len(batch)], *index[len(batch) + 1 :])
        return dict(zip((*batch, *others), rest, strict=True)) | point_at(product.row_axes, row)

    def term(*index: Dim) -> Expr:
        at = position(index)
        return vector.tensor[vector.at(at)] * matrix.tensor[matrix.at(at)]

    def finish(e: Emitter, index: Shape, total: Expr) -> None:
        epilogue.finish(e, position(index), total)

    terms = compute((*extents(batch), rows, *extents(others)), term)
    depth = tuple(range(terms.rank - len(source.inner_axes), terms.rank))
    reduce_into(kernels, "add", terms, depth, epilogue.output, finish)


def _recomputed(factor: Factor) -> Factor:
    """A factor that is worked out of weights alone, as a copy that is not in memory.

    The kernel that stored the original is dropped if nothing else reads it. A broadcast stays as it
    is: without it, the product would have other rows.
    """
    tensor, index = factor.tensor, factor.index
    while is_view(tensor):
        tensor, index = through_view(tensor, index)
    is_cheap = isinstance(tensor, Computed) and not reduces(tensor)
    is_of_weights = bool(tensor.sources) and all(map(weights_under, tensor.sources))
    is_broadcast = not set(symbols(*factor.index)) <= set(symbols(*index))
    return (
        Factor(replace(tensor), index)
        if is_cheap and is_of_weights and not is_broadcast
        else factor
    )
