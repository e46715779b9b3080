"""GEMM by dot-product instructions: bytes summed in int32 (VNNI, SDOT), or bfloat16 in float32.

    copy A with its padding, and pack B, so that 2 or 4 steps along k make one word
    parallel for each tile, as in `gemm`:
      for each word along k:
        C += dot(broadcast(A[rows, word]), panel[word])
      store epilogue(C)                       # the zero points' terms, the bias, requantisation

`zero_points` has made quantised factors plain bytes. Floats are rounded as they are copied.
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
from core_ir.expr import Expr, apply, select
from core_ir.loops.builder import bfloat16_dot, byte_dot
from core_ir.ops.quantisation import limits
from core_ir.shapes import extents, index_over, size_of
from core_ir.types import DType, TensorType

_WORD = DType.INT32
_BFLOAT16_NAN = 0x7FC0
_OF_SIZE = {dtype.itemsize: dtype for dtype in (DType.INT8, DType.INT16, DType.INT32)}


def fits_byte_dot(parts: MatrixProduct, dot: ByteDot) -> bool:
    """Whether the factors have just the ranges of values that the CPU's dot product takes."""
    return bool(parts.source.inner_axes) and all(
        limits(factor.tensor.dtype)[0] - factor.zero == limits(dtype)[0]
        for factor, dtype in ((parts.left, dot.left), (parts.right, DType.INT8))
    )


def fits_bfloat16_dot(parts: MatrixProduct) -> bool:
    return bool(parts.source.inner_axes) and parts.source.tensor.dtype == DType.FLOAT32


def lower_byte_product(
    kernels: KernelList[Machine], group: FusionGroup, parts: MatrixProduct, dot: ByteDot
) -> None:
    """Add the kernels of a product of bytes."""
    parts = replace(parts, multiply_add=functools.partial(byte_dot, dot.left))
    # Compilers regroup a row of integer additions, and then run out of registers.
    _lower_over_words(
        kernels, group, parts if dot.length == 4 else replace(parts, unroll=1), dot.length
    )


def lower_bfloat16_product(
    kernels: KernelList[Machine], group: FusionGroup, parts: MatrixProduct
) -> None:
    """Add the kernels of a product of float32, whose factors are rounded to bfloat16."""
    _lower_over_words(kernels, group, replace(parts, multiply_add=bfloat16_dot), 2)


def _lower_over_words(
    kernels: KernelList[Machine], group: FusionGroup, parts: MatrixProduct, length: int
) -> None:
    channel, *taps = parts.source.inner_axes
    word = Symbol(channel.name + "_word", ceil_div(extents([channel])[0], length))
    left = _left_words(kernels, parts.left, channel, word, length)
    right = _right_words(kernels, parts, channel, word, length)
    over_words = replace(parts.source.reduce, axes=(word, *taps))
    source = replace(parts.source, reduce=over_words, factors=(left, right))
    lower_product(kernels, group, replace(parts, source=source, left=left, right=right))


def _narrowed(factor: Factor, element: Expr) -> Expr:
    """An element as an int32: a byte less its zero point, or the bits of the nearest bfloat16."""
    if factor.is_of_bytes:
        return factor.widened(element, _WORD)
    bits = element.bitcast(_WORD)
    rounded = apply("shr", bits + 0x7FFF + (apply("shr", bits, 16) & 1), 16)
    return select(element.eq(element), rounded, _BFLOAT16_NAN)


def _left_words(
    kernels: KernelList[Machine], factor: Factor, channel: Symbol, word: Symbol, length: int
) -> Factor:
    """Copy the left factor with its padding and with channels last, and read that as words.

    The elements are converted so that `length` of them make a word. Whatever fills up the last word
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
        return _narrowed(factor, factor.tensor.read(place, outside)).cast(part)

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
    bits = 8 if factor.is_of_bytes else 16

    def element(*index: Dim) -> Expr:
        *outer, k, column = index
        reads = (levels.read((*outer, k * length + n, column), factor.zero) for n in range(length))
        fields = (_narrowed(factor, read) & (1 << bits) - 1 for read in reads)
        shifted = (apply("shl", field, bits * n) for n, field in enumerate(fields))
        return functools.reduce(or_, shifted).cast(_OF_SIZE[length * bits // 8])

    axes = [*others, word, parts.column]
    words = compute(extents(axes), element)
    if not weights_under(words):
        materialise(kernels, words)
    return Factor(words, index_over(axes))
