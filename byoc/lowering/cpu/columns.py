"""A reduction down the columns of a large matrix, split in two (rfactor) to stream its rows.

    parallel for each band of 16 rows:        # kernel 1
      for each vector of columns:
        partial[band] = combine(the band's rows)
    reduce the partial totals, by `rows`      # kernel 2

Whole columns at a time would take a few cache lines from each page, which no CPU prefetches well.
"""

import itertools

from byoc.lowering.analysis.fusion import FusionGroup, Rows
from byoc.lowering.analysis.tensor_graph import reduced_axes
from byoc.lowering.cpu.machine import Machine
from byoc.lowering.cpu.rows import Finish, RowKernel, lower_rows, materialise
from byoc.lowering.emit.emitter import Emitter
from byoc.lowering.emit.nests import IterationSpace, constantly, contiguous_run, natural_order
from byoc.lowering.emit.region import KernelList
from byoc.lowering.emit.storage import BufferLayout
from core_ir.compute import Combiner, Computed, Reduce, Tensor, compute, reduce, reduce_axes
from core_ir.dim import Dim, ceil_div, minimum, proves_at_most
from core_ir.expr import Expr
from core_ir.shapes import point_at, size_of
from core_ir.types import Shape

_BAND = 16
"""A core's prefetcher follows about twice as many streams."""
_NARROW_VECTORS = 4
"""`rows` takes so many at once, if there are other matrices for its threads to share."""


def lower_reduction(kernels: KernelList[Machine], group: FusionGroup) -> None:
    """Add the kernels of a group with reductions: in bands, if it has just one and that pays."""
    reductions = [member for member in group.members if reduced_axes(member)]
    space, root = IterationSpace.of(kernels.storage, group), group.root
    match reductions:
        case [Computed(body=Reduce(combiner=combiner), sources=(terms,)) as reduction] if (
            root.shape == reduction.shape and _is_wide(kernels.machine, space, group)
        ):
            order = group.wanted_order or natural_order(kernels.storage, root, space)
            output = kernels.storage.place(root, order)
        case _:
            lower_rows(kernels, group, group.wanted_order, space)
            return

    def finish(e: Emitter, index: Shape, total: Expr) -> None:
        with e.given({reduction: constantly(total)}):
            e.store(output, index, e.element(root, index))

    reduce_into(kernels, combiner, terms, reduced_axes(reduction), output, finish)
    kernels.storage.record(root, output)


def reduce_into(
    kernels: KernelList[Machine],
    combiner: Combiner,
    terms: Tensor,
    axes: tuple[int, ...],
    output: BufferLayout,
    finish: Finish,
) -> None:
    """Add the kernels that reduce `terms` along `axes`, and have `finish` write `output`."""
    group = _reducing(combiner, terms, axes)
    space = IterationSpace.of(kernels.storage, group)
    if _is_wide(kernels.machine, space, group):
        partials = _by_bands(combiner, terms, axes, space)
        materialise(kernels, partials, space.input_order)
        group = _reducing(combiner, partials, axes[:1])
        space = IterationSpace.of(kernels.storage, group)
    RowKernel(kernels, group, space, output, finish=finish).emit()


def _reducing(combiner: Combiner, terms: Tensor, axes: tuple[int, ...]) -> FusionGroup:
    totals = reduce_axes(combiner, terms, axes)
    return FusionGroup([totals], rows=Rows(terms.shape, axes), aligned={totals})


def _is_wide(machine: Machine, space: IterationSpace, group: FusionGroup) -> bool:
    """Whether the kept axes that lie innermost may be long, in an input too large for the cache."""
    if not (group.rows and space.accesses and machine.vector_bytes):
        return False
    reduced, axes = [space.axes[axis] for axis in group.rows.axes], space.input_axes
    run = axes[len(axes) - contiguous_run(axes, [space.input_offset]) :]
    columns = list(itertools.takewhile(lambda axis: axis not in reduced, reversed(run)))
    matrices = size_of(
        a for a in axes if a not in (*reduced, *columns) and isinstance(a.extent, int)
    )
    narrow = machine.lanes(group.root.dtype) * (1 if matrices == 1 else _NARROW_VECTORS)
    held = space.largest_input[0].type
    return not (
        proves_at_most(size_of(columns), narrow)
        or proves_at_most(size_of(reduced), 2 * _BAND)
        or proves_at_most(held.nbytes, machine.cache_bytes // 2)
    )


def _by_bands(
    combiner: Combiner, terms: Tensor, axes: tuple[int, ...], space: IterationSpace
) -> Tensor:
    """The total of each band. The first reduced axis numbers the bands, and the others are 1."""
    reduced = [axis for axis in space.input_axes if space.axes.index(axis) in axes]
    rows = size_of(reduced)
    shape = [1 if axis in axes else extent for axis, extent in enumerate(terms.shape)]
    shape[axes[0]] = ceil_div(rows, _BAND)

    def element(*index: Dim) -> Expr:
        first, kept = index[axes[0]] * _BAND, dict(zip(space.axes, index, strict=True))

        def term(row: Dim) -> Expr:
            return terms[space.index_in(terms, kept | point_at(reduced, first + row))]

        return reduce(combiner, [minimum(_BAND, rows - first)], term)

    return compute(shape, element)
