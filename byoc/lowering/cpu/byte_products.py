"""The schedule for matrix products of bytes.

A few bytes along the depth are taken as one word, and multiplied by `byte_dot`. What is left
is a product of words, with the tiles and panels of any other.
"""

from dataclasses import replace
from functools import partial, reduce
from operator import or_

from byoc.lowering.analysis.fusion import FusionGroup
from byoc.lowering.analysis.tensor_graph import Factor, extents, weights_under
from byoc.lowering.cpu.gemm import MatrixProduct, lower_product
from byoc.lowering.cpu.machine import ByteDot, CpuKernelList
from byoc.lowering.cpu.operands import reach, rearranged
from byoc.lowering.cpu.rows import materialise
from byoc.lowering.emit.storage import BufferLayout, row_major
from core_ir.compute import Placeholder, compute
from core_ir.dim import Dim, Symbol, ceil_div, substitute, symbols
from core_ir.expr import Expr, apply
from core_ir.loops.builder import byte_dot
from core_ir.ops.quantisation import limits
from core_ir.types import DType, TensorType

_WORD = DType.INT32
_OF_SIZE = {dtype.itemsize: dtype for dtype in (DType.INT8, DType.INT16, DType.INT32)}


def suits(parts: MatrixProduct, dot: ByteDot) -> bool:
    """Whether the factors have just the values that the instruction takes."""
    return bool(parts.source.inner_axes) and all(
        limits(factor.tensor.dtype)[0] - factor.zero == limits(dtype)[0]
        for factor, dtype in ((parts.left, dot.left), (parts.right, DType.INT8))
    )


def lower_byte_product(
    plan: CpuKernelList, group: FusionGroup, parts: MatrixProduct, dot: ByteDot
) -> None:
    channel, *taps = parts.source.inner_axes
    word = Symbol(channel.name + "_word", ceil_div(extents([channel])[0], dot.length))
    left = _left_words(plan, parts.left, channel, word, dot.length)
    right = _right_words(plan, parts, channel, word, dot.length)
    over_words = replace(parts.source.reduce, axes=(word, *taps))
    source = replace(parts.source, reduce=over_words, factors=(left, right))
    words = MatrixProduct(source, left, right, parts.column, partial(byte_dot, dot.left))
    # Compilers regroup a row of integer additions, and then run out of registers.
    lower_product(plan, group, words if dot.length == 4 else replace(words, unroll=1))


def _left_words(
    plan: CpuKernelList, factor: Factor, channel: Symbol, word: Symbol, length: int
) -> Factor:
    """Copy the bytes with their padding and with channels last, widened so that `length` of them
    make a word, and read that memory as words. Whatever fills up the last word meets zeros."""
    along = [axis for axis, i in enumerate(factor.index) if channel in symbols(i)]
    spans = {a: span for a, span in enumerate(reach(factor)) if a not in along}
    indexing = symbols(*(factor.index[axis] for axis in along))
    groups = [s for s in indexing if s.extent is not None and s != channel]
    shape = (*extents(groups), *(stop - start for start, stop in spans.values()))
    (words,) = extents([word])
    part = _OF_SIZE[_WORD.itemsize // length]
    is_ragged = words * length != channel.extent
    outside = 0 if factor.outside is None and is_ragged else factor.outside

    def element(*index: Dim) -> Expr:
        at = dict(zip(groups, index, strict=False)) | {channel: index[-1]}
        place = [substitute(i, at) for i in factor.index]
        for (axis, (start, _)), i in zip(spans.items(), index[len(groups) : -1], strict=True):
            place[axis] = start + i
        return factor.widened(factor.tensor.read(place, outside), _WORD).cast(part)

    copy = compute((*shape, words * length), element)
    materialise(plan, copy, row_major(copy))
    memory = plan.storage.locate(copy, copy.index)[0].argument
    tensor = Placeholder(TensorType(_WORD, (*shape, words)))
    plan.storage.record(tensor, BufferLayout(memory, tensor.type, row_major(tensor)))
    shifted = (factor.index[axis] - start for axis, (start, _) in spans.items())
    return Factor(tensor, (*(s.dim for s in groups), *shifted, _index(word)))


def _right_words(
    plan: CpuKernelList, parts: MatrixProduct, channel: Symbol, word: Symbol, length: int
) -> Factor:
    factor = parts.right
    others = [*parts.batch_axes, *(a for a in parts.source.inner_axes if a != channel)]
    levels = rearranged(factor, [*others, channel, parts.column])

    def element(*index: Dim) -> Expr:
        *outer, k, column = index
        reads = (levels.read((*outer, k * length + n, column), factor.zero) for n in range(length))
        low_bytes = (factor.widened(read, _WORD) & 0xFF for read in reads)
        shifted = (apply("shl", byte, 8 * n) for n, byte in enumerate(low_bytes))
        return reduce(or_, shifted).cast(_OF_SIZE[length])

    axes = [*others, word, parts.column]
    words = compute(extents(axes), element)
    if not weights_under(words):
        materialise(plan, words)
    return Factor(words, tuple(map(_index, axes)))


def _index(axis: Symbol) -> Dim:
    return 0 if axis.extent == 1 else axis.dim
