"""Quantised GEMM: products of bytes, summed in int32 by dot-product instructions (VNNI, SDOT).

    copy A with its padding, and pack B, so that 2 or 4 steps along k make one word
    parallel for each tile, as in `gemm`:
      for each word along k:
        C += byte_dot(broadcast(A[rows, word]), panel[word])
      store epilogue(C)                       # the zero points' terms, the bias, requantisation

`zero_points` has made the factors plain bytes.
"""

import functools
from dataclasses import replace
from operator import or_

from byoc.lowering.analysis.fusion import FusionGroup
from byoc.lowering.analysis.tensor_graph import (
    Factor,
    weights_under,
)
from byoc.lowering.cpu.accumulations import read_ranges, rearranged
from byoc.lowering.cpu.gemm import MatrixProduct, lower_product
from byoc.lowering.cpu.machine import ByteDot, Machine
from byoc.lowering.cpu.rows import materialise
from byoc.lowering.emit.region import KernelList
from byoc.lowering.emit.storage import BufferLayout, row_major
from core_ir.compute import (
    Placeholder,
    compute,
)
from core_ir.dim import Dim, Symbol, ceil_div, substitute, symbols
from core_ir.expr import Expr, apply
from core_ir.loops.builder import byte_dot
from core_ir.ops.quantisation import limits
from core_ir.shapes import extents, index_over, size_of
from core_ir.types import DType, TensorType

_WORD = DType.INT32
_OF_SIZE = {dtype.itemsize: dtype for dtype in (DType.INT8, DType.INT16, DType.INT32)}


def fits_byte_dot(parts: MatrixProduct, dot: ByteDot) -> bool:
    """Whether the factors have just the ranges of values that the CPU's dot product takes."""
    return bool(parts.source.inner_axes) and all(
        limits(factor.tensor.dtype)[0] - factor.zero == limits(dtype)[0]
        for factor, dtype in ((parts.left, dot.left), (parts.right, DType.INT8))
    )


def lower_byte_product(
    kernels: KernelList[Machine], group: FusionGroup, parts: MatrixProduct, dot: ByteDot
) -> None:
    """Add the kernels of a product of bytes, as a GEMM over words of a few bytes each."""
    channel, *taps = parts.source.inner_axes
    word = Symbol(channel.name + "_word", ceil_div(extents([channel])[0], dot.length))
    left = _left_words(kernels, parts.left, channel, word, dot.length)
    right = _right_words(kernels, parts, channel, word, dot.length)
    over_words = replace(parts.source.reduce, axes=(word, *taps))
    source = replace(parts.source, reduce=over_words, factors=(left, right))
    words = MatrixProduct(source, left, right, parts.column, functools.partial(byte_dot, dot.left))
    # Compilers regroup a row of integer additions, and then run out of registers.
    lower_product(kernels, group, words if dot.length == 4 else replace(words, unroll=1))


def _left_words(
    kernels: KernelList[Machine], factor: Factor, channel: Symbol, word: Symbol, length: int
) -> Factor:
    """Copy the left factor with its padding and with channels last, and read that as words.

    The bytes are widened so that `length` of them make a word. Whatever fills up the last word
    meets zeros.
    """
    along = [axis for axis, i in enumerate(factor.index) if channel in symbols(i)]
    spans = {a: span for a, span in enumerate(read_ranges(factor)) if a not in along}
    indexing = symbols(*(factor.index[axis] for axis in along))
    groups = [s for s in indexing if s.extent is not None and s != channel]
    shape = (*extents(groups), *(stop - start for start, stop in spans.values()))
    words = size_of([word])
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
    materialise(kernels, copy, row_major(copy))
    memory = kernels.storage.locate(copy, copy.index)[0].argument
    tensor = Placeholder(TensorType(_WORD, (*shape, words)))
    kernels.storage.record(tensor, BufferLayout(memory, tensor.type, row_major(tensor)))
    shifted = (factor.index[axis] - start for axis, (start, _) in spans.items())
    return Factor(tensor, (*(s.dim for s in groups), *shifted, *index_over([word])))


def _right_words(
    kernels: KernelList[Machine], parts: MatrixProduct, channel: Symbol, word: Symbol, length: int
) -> Factor:
    """The right factor with `length` consecutive channels in each word, the first one lowest."""
    factor = parts.right
    others = [*parts.batch_axes, *(a for a in parts.source.inner_axes if a != channel)]
    levels = rearranged(factor, [*others, channel, parts.column])

    def element(*index: Dim) -> Expr:
        *outer, k, column = index
        reads = (levels.read((*outer, k * length + n, column), factor.zero) for n in range(length))
        low_bytes = (factor.widened(read, _WORD) & 0xFF for read in reads)
        shifted = (apply("shl", byte, 8 * n) for n, byte in enumerate(low_bytes))
        return functools.reduce(or_, shifted).cast(_OF_SIZE[length])

    axes = [*others, word, parts.column]
    words = compute(extents(axes), element)
    if not weights_under(words):
        materialise(kernels, words)
    return Factor(words, index_over(axes))
