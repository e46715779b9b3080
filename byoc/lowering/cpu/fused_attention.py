"""Fused attention: a product, a pass over its rows and a second product, strip-mined as one kernel.

    pack K and V into panels
    parallel for each head, and each strip of 12 queries:
      scores = Q[strip] @ K'                  # the microkernel of `gemm`
      weights = softmax(scores)               # or any other kernel of `rows`
      store epilogue(weights @ V)

The two strips stay on the thread's stack and so in its cache, and take no room in the workspace.
Unlike FlashAttention's, a strip has whole rows, so the softmax needs no running rescaling.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from byoc.lowering.analysis.fusion import FusionGroup, Rows
from byoc.lowering.analysis.tensor_graph import (
    is_pointwise_read,
    readers_of,
    reduced_axes,
    weights_under,
)
from byoc.lowering.cpu.gemm import MatrixProduct, ProductSchedule, as_product, choose_tiling
from byoc.lowering.cpu.machine import Machine
from byoc.lowering.cpu.rows import RowKernel
from byoc.lowering.emit.nests import IterationSpace
from byoc.lowering.emit.region import KernelList
from byoc.lowering.emit.storage import Strip
from core_ir.compute import Computed, Tensor, stages
from core_ir.dim import Symbol, ceil_div, minimum, product, proves_at_most
from core_ir.expr import as_expr
from core_ir.loops.ir import DefineIndex
from core_ir.shapes import unflatten

_HEIGHT = 12
"""The usual heights of register tiles divide it."""
LONGEST_ROW = 4096
"""Two strips lie on the stack."""


def fuse_attention(
    groups: Sequence[FusionGroup], kept: Collection[Tensor], machine: Machine
) -> list[FusionGroup]:
    """Merge each chain of product, rows and product whose intermediates would not stay in cache."""
    readers = readers_of(stages(kept))
    by_root = {group.root: group for group in groups if group.root not in kept}
    chained: dict[FusionGroup, FusionGroup | None] = {}
    for last in groups:
        parts = _batched_product(last)
        middle = parts and by_root.get(parts.left.tensor)
        if not (parts and middle and _reads_whole_rows(parts, middle, readers[middle.root])):
            continue
        if not _is_worthwhile(middle.root, machine):
            continue
        for source in (source for member in middle.members for source in member.sources):
            first = by_root.get(source)
            if first and first not in chained and _feeds(first, middle, readers[source]):
                chained |= {first: None, middle: None, last: replace(last, before=(first, middle))}
                break
    return list(filter(None, (chained.get(group, group) for group in groups)))


def lower_attention(kernels: KernelList[Machine], group: FusionGroup) -> None:
    """Add the one kernel of a chain that `fuse_attention` has merged."""
    first, middle = group.before
    *outer, rows, _ = middle.root.shape
    start = Symbol("strip", rows - _HEIGHT + 1)
    scores, weights = (Strip.of(each.root, start.dim, _HEIGHT) for each in group.before)
    before, after = _batched_product(first), _batched_product(group)
    assert before is not None
    assert after is not None
    tilings = [choose_tiling(parts, kernels.machine, _HEIGHT) for parts in (before, after)]
    scoring = ProductSchedule(kernels, first, before, tilings[0], scores)
    with _in_strip(kernels, middle.root, weights):
        mixing = ProductSchedule(kernels, group, after, tilings[1])
    grid = (*outer, ceil_div(rows, _HEIGHT))
    with (
        kernels.kernel(mixing.epilogue.output) as e,
        e.loop(product(grid), is_parallel=True) as task,
    ):
        *batch, number = unflatten(task, grid)
        e.emit(DefineIndex(start, as_expr(minimum(number * _HEIGHT, rows - _HEIGHT))))
        e.allocate(scores)
        e.allocate(weights)
        scoring.emit_strip(e, batch, start.dim)
        with _in_strip(kernels, first.root, scores):
            passes = RowKernel(kernels, middle, IterationSpace.of(kernels.storage, middle), weights)
            passes.emit_strip(e, batch, start.dim, _HEIGHT)
        mixing.emit_strip(e, batch, start.dim)
    kernels.storage.record(group.root, mixing.epilogue.output)


@contextmanager
def _in_strip(kernels: KernelList[Machine], tensor: Tensor, strip: Strip) -> Iterator[None]:
    """For the length of the block, read `tensor` from a strip."""
    kernels.storage.record(tensor, strip)
    yield
    kernels.storage.forget(tensor)


def _batched_product(group: FusionGroup) -> MatrixProduct | None:
    """Recognise a product of floats whose last two axes are its rows and columns.

    One with weights does not count: they would not stay in cache from one strip to the next.
    """
    parts = as_product(group.accumulation) if group.accumulation else None
    if parts is None or (tensor := parts.source.tensor).rank < 2 or not tensor.dtype.is_float:
        return None
    is_plain = parts.column == tensor.axes[-1] and parts.row_axes[-1:] == [tensor.axes[-2]]
    return parts if is_plain and not weights_under(parts.right.tensor) else None


def _reads_whole_rows(parts: MatrixProduct, middle: FusionGroup, readers: Sequence[Tensor]) -> bool:
    """Whether `parts` is attention's second product: the only reader of the softmax, row by row."""
    source, shape = parts.source, middle.root.shape
    return (
        middle.rows == Rows(shape, (len(shape) - 1,))
        and list(readers) == [source.tensor]
        and source.tensor.shape[:-1] == shape[:-1]
        and parts.left.index == (*source.tensor.index[:-1], *(a.dim for a in source.inner_axes))
        and parts.left.outside is None
        and parts.right.tensor is not middle.root
    )


def _is_worthwhile(between: Tensor, machine: Machine) -> bool:
    """Whether the scores are too large for the cache, and their rows short enough for the stack."""
    *_, rows, length = between.shape
    return (
        isinstance(length, int)
        and length <= LONGEST_ROW
        and proves_at_most(2 * _HEIGHT, rows)
        and not proves_at_most(between.type.nbytes, machine.cache_bytes // 2)
    )


def _feeds(first: FusionGroup, middle: FusionGroup, readers: Sequence[Tensor]) -> bool:
    """Whether `first` is attention's first product: only the softmax reads it, row by row."""

    def is_aligned(reader: Tensor) -> bool:
        return isinstance(reader, Computed) and (
            bool(reduced_axes(reader))
            or all(is_pointwise_read(reader, r) for r in reader.reads if r.tensor is first.root)
        )

    parts = _batched_product(first)
    return (
        parts is not None
        and parts.source.tensor.shape == first.root.shape == middle.root.shape
        and all(reader in middle.aligned and is_aligned(reader) for reader in readers)
    )
