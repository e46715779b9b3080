"""3x3 convolutions of stride 1, by Winograd's minimal filtering F(m x m, 3 x 3), for m of 2 or 4.

    U = G g G'                                    # the filter transform, at build time
    parallel for each tile of m x m results:      # kernel 1: the input transform
      for each vector of channels:
        V = B' d B                                # d is the tile's patch, m + 2 on a side
    for each of the (m + 2)^2 points:             # kernel 2: a batch of GEMMs, by `gemm`
      M[point] = V[point] @ U[point]              # tiles x channels, times channels x filters
    parallel for each tile:                       # kernel 3: the output transform
      for each vector of filters:
        store epilogue(A' M A)

For 4x4 results that takes 36 multiplications in place of 144. See Lavin and Gray, "Fast Algorithms
for Convolutional Neural Networks" (2016).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from byoc.lowering.analysis.fusion import FusionGroup
from byoc.lowering.analysis.tensor_graph import as_accumulation, weights_under
from byoc.lowering.cpu.accumulations import Epilogue, channels_last, rearranged
from byoc.lowering.cpu.gemm import MatrixProduct, lower_product
from byoc.lowering.cpu.machine import Machine
from byoc.lowering.emit.emitter import Emitter
from byoc.lowering.emit.nests import scalar_nest, vector_loop
from byoc.lowering.emit.region import KernelList
from byoc.lowering.emit.storage import row_major
from core_ir.compute import Placeholder, Tensor, Weights, compute, reduce
from core_ir.dim import Dim, Symbol, ceil_div, evaluate, product, stride
from core_ir.expr import Expr, apply
from core_ir.graph import Constant
from core_ir.reference import evaluate_tensors
from core_ir.shapes import extents, flatten, size_of
from core_ir.types import Array, DType, Shape, TensorType

_TAPS = 3
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""Where polynomials are evaluated, besides infinity, by the side of a tile of results. Points
near 1 in size keep the rounding errors small."""

# The cost model, in scalar multiply-adds.
_COST_PER_WEIGHT = 10
"""Of fetching a weight from main memory, which overlaps with the arithmetic."""
_COST_PER_POINT = 24
"""Of transforming one channel of one point, with its trip through the caches."""
_ASSUMED_SIDE_TIMES_CHANNELS = 4096
"""Stands in for an open height or width: networks halve those as they double the channels."""
_WORTHWHILE = 0.8
"""A smaller gain is not worth the larger weights and errors."""


@dataclass(frozen=True)
class Convolution:
    """A product that slides a 3x3 window, and the size of tile that suits it."""

    parts: MatrixProduct
    channel: Symbol
    taps: tuple[Symbol, ...]
    side: int

    @property
    def span(self) -> int:
        return self.side + _TAPS - 1

    @property
    def grid(self) -> Shape:
        """The batch, and the tiles down and across."""
        *batch, height, width = extents(self.parts.row_axes)
        return (*batch, ceil_div(height, self.side), ceil_div(width, self.side))


def as_winograd(parts: MatrixProduct) -> Convolution | None:
    """Recognise a 3x3 convolution of stride 1 that the transforms would speed up, and choose m."""
    inner, image = parts.source.inner_axes, parts.left
    if len(inner) != 3 or len(parts.row_axes) < 2 or parts.batch_axes:
        return None
    channel, *taps = inner
    slides = all(
        tap.extent == _TAPS
        and all(stride(i, tap) == stride(i, axis) in (0, 1) for i in image.index)
        for tap, axis in zip(taps, parts.row_axes[-2:], strict=True)
    )
    is_plain = image.tensor.dtype == DType.FLOAT32 and image.outside == 0
    if not (slides and is_plain and weights_under(parts.right.tensor)):
        return None
    channels, filters = (evaluate(d, {}) for d in extents([channel, parts.column]))
    height, width = (
        side if isinstance(side, int) else max(_ASSUMED_SIDE_TIMES_CHANNELS // channels, 1)
        for side in extents(parts.row_axes[-2:])
    )
    batch = size_of(parts.row_axes[:-2])
    images = batch if isinstance(batch, int) else 1

    def cost(side: int) -> int:
        tiles = images * -(-height // side) * -(-width // side)
        products = channels * filters * max(tiles, _COST_PER_WEIGHT)
        return (side + _TAPS - 1) ** 2 * (products + tiles * (channels + filters) * _COST_PER_POINT)

    side = min(_POINTS, key=cost)
    direct = _TAPS**2 * channels * filters * max(images * height * width, _COST_PER_WEIGHT)
    return (
        Convolution(parts, channel, (*taps,), side) if cost(side) < _WORTHWHILE * direct else None
    )


def lower_winograd(kernels: KernelList[Machine], group: FusionGroup, conv: Convolution) -> None:
    """Add the three kernels: the input transform, the batch of products, the output transform."""
    for_image, for_filter, for_result = _matrices(conv.side)
    patches = _transform_image(kernels, conv, for_image)
    filters = _transform_filters(kernels, conv, for_filter)
    points, channels, columns = filters.shape
    sums = compute(
        (points, patches.shape[0], columns),
        lambda point, tile, column: reduce(
            "add", [channels], lambda c: patches[tile, point, c] * filters[point, c, column]
        ),
    )
    source = as_accumulation(sums)
    assert source is not None
    products = FusionGroup([sums], source)
    lower_product(
        kernels,
        products,
        MatrixProduct(source, source.factors[0], source.factors[1], sums.axes[-1]),
    )
    _transform_sums(kernels, group, conv, sums, for_result)


def _matrices(side: int) -> tuple[Array, Array, Array]:
    """The transforms B', G and A', by Toom and Cook's construction, with monic rows in B'."""
    points = _POINTS[side]

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    others = [[q for q in points if q != p] for p in points]
    for_image = np.array([[*np.poly(roots)[::-1], 0] for roots in others] + [np.poly(points)[::-1]])
    scales = [np.prod([p - q for q in roots]) for p, roots in zip(points, others, strict=True)]
    return for_image, powers(_TAPS) / np.array([*scales, 1])[:, None], powers(side).T


def _transform_filters(kernels: KernelList[Machine], conv: Convolution, matrix: Array) -> Tensor:
    weights = weights_under(conv.parts.right.tensor)
    assert weights is not None
    filters = rearranged(conv.parts.right, [*conv.taps, conv.channel, conv.parts.column])
    (data,) = evaluate_tensors([filters], {weights: weights.constant.data})
    points = np.kron(matrix, matrix) @ data.reshape(_TAPS**2, -1).astype(np.float64)
    made = Constant.of(
        weights.constant.name, points.astype(np.float32).reshape(-1, *data.shape[2:])
    )
    return Weights(made.type, made)


def _transform_image(kernels: KernelList[Machine], conv: Convolution, matrix: Array) -> Tensor:
    """Add the kernel of the input transform. Its result is indexed by tile, point and channel."""
    image = channels_last(kernels, conv.parts.left, conv.channel)
    channels = size_of([conv.channel])
    # The spare point keeps the rows of a matrix product from sharing a cache set.
    patches = Placeholder(
        TensorType(DType.FLOAT32, (product(conv.grid), conv.span**2 + 1, channels))
    )
    output = kernels.storage.place(patches, row_major(patches))
    axes, span = (*conv.taps, conv.channel), range(conv.span)
    with kernels.kernel(output) as e:
        for tile, corner, channel in _tiles(e, kernels, conv, channels):
            at = [
                [corner | dict(zip(axes, (down, across, channel), strict=True)) for across in span]
                for down in span
            ]
            patch = [[e.read(image.tensor, image.at(p), outside=0) for p in row] for row in at]
            for down, across, value in _transform_patch(e, matrix, patch):
                e.store(output, (tile, down * conv.span + across, channel), value)
    kernels.storage.record(patches, output)
    return patches


def _transform_sums(
    kernels: KernelList[Machine], group: FusionGroup, conv: Convolution, sums: Tensor, matrix: Array
) -> None:
    """Add the kernel of the output transform, with the group's epilogue."""
    column, spatial = conv.parts.column, conv.parts.row_axes[-2:]
    epilogue = Epilogue(kernels, group, conv.parts.source.tensor, column)
    with kernels.kernel(epilogue.output, writes_once=True) as e:
        for tile, corner, channel in _tiles(e, kernels, conv, sums.shape[-1]):
            points = [e.element(sums, (point, tile, channel)) for point in range(conv.span**2)]
            patch = [points[n : n + conv.span] for n in range(0, len(points), conv.span)]
            for *steps, value in _transform_patch(e, matrix, patch):
                at = {axis: corner[axis] + n for axis, n in zip(spatial, steps, strict=True)}
                with e.when(e.within(list(zip(at.values(), extents(spatial), strict=True)))):
                    epilogue.finish(e, corner | at | {column: channel}, value)
    kernels.storage.record(group.root, epilogue.output)


def _tiles(
    e: Emitter, kernels: KernelList[Machine], conv: Convolution, channels: Dim
) -> Iterator[tuple[Dim, dict[Symbol, Dim], Dim]]:
    """Loop over tiles and vectors of channels. Yields a tile's number and its first result too."""
    for index in scalar_nest(e, conv.grid, is_parallel=True):
        *batch, down, across = index
        first = (*batch, down * conv.side, across * conv.side)
        corner = dict(zip(conv.parts.row_axes, first, strict=True))
        for channel in vector_loop(e, channels, kernels.machine.lanes(DType.FLOAT32)):
            yield flatten(index, conv.grid), corner, channel


def _transform_patch(
    e: Emitter, matrix: Array, patch: Sequence[Sequence[Expr]]
) -> Iterator[tuple[int, int, Expr]]:
    """The elements of `matrix @ patch @ matrix.T`, with their rows and columns."""
    columns = [_matrix_times(e, matrix, column) for column in zip(*patch, strict=True)]
    for down, row in enumerate(zip(*columns, strict=True)):
        for across, value in enumerate(_matrix_times(e, matrix, row)):
            yield down, across, value


def _matrix_times(e: Emitter, matrix: Array, vector: Sequence[Expr]) -> list[Expr]:
    """Emit a constant matrix times a vector, with common subexpressions shared.

    Rows for opposite points differ only in the signs of their odd terms, so even and odd terms are
    summed apart.
    """
    results = []
    for row in matrix.tolist():
        halves = [
            [(c, x) for c, x in zip(row[n::2], vector[n::2], strict=True) if c] for n in (0, 1)
        ]
        results.append(e.let(_combination([_normalised(e, h) for h in halves if h])))
    return results


def _normalised(e: Emitter, terms: list[tuple[float, Expr]]) -> tuple[float, Expr]:
    """A sum of terms, as a factor times a sum whose last coefficient is 1."""
    factor = terms[-1][0]
    scaled = tuple((c / factor, x) for c, x in terms)
    return factor, e.shared(scaled, lambda: _combination(scaled))


def _combination(terms: Sequence[tuple[float, Expr]]) -> Expr:
    """A linear combination, with no multiplication for a coefficient of 1 or -1."""
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for c, x in rest:
        total = total + x if c == 1 else total - x if c == -1 else apply("fma", x, c, total)
    return total
