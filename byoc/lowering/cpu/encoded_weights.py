"""Weights that stay narrow in memory, packed as one stream of 32-bit words for `encoded_gemm`.

    for each panel of columns:
      for each block along the depth:
        for each word of the block: that word of every column
        the scale of every column, and then its zero point     # for levels

A word holds two 16-bit floats, or 32 / bits levels. Levels are dealt out to its four bytes in turn,
so that one shift and one mask give four consecutive ones, as a dot product of bytes wants them.
Float32 weights are encoded too where 16 bits hold each exactly, as when they were trained so.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import or_
from typing import TypeVar, cast

import numpy as np

from byoc.generated import derived_name
from byoc.lowering.analysis.tensor_graph import Contraction, tensor_graph, weights_under
from byoc.lowering.cpu.machine import Machine
from core_ir.compute import (
    Computed,
    Read,
    Tensor,
    Weights,
    compute,
    pointwise,
    reduce_axes,
    reshape,
)
from core_ir.dim import Dim, product, proves_at_most
from core_ir.expr import Expr, apply, as_expr
from core_ir.graph import Constant, Function, Node
from core_ir.op import find_op
from core_ir.ops.narrow import ACTIVATION_LEVELS, LEAST_STEP, unpacked_levels
from core_ir.reference import evaluate_tensors
from core_ir.types import Array, DType

WORD, SINGLE = DType.INT32, DType.FLOAT32
_HALF_BLOCK = 16
"""The 16-bit floats of a block. They share nothing, so it only sets how far loops are unrolled."""
_LONGEST_BLOCK = 1024
"""A decoded block of a panel lies on the stack."""
_DEEPEST = 1 << 15
"""A longer sum would drift, as those of its blocks are not compensated."""
_LEAST_ENCODED = 1 << 16
"""Fewer floats stay in cache, and gain nothing by being narrow."""
_SAMPLE = 256
_Number = TypeVar("_Number", bound=Dim)


@dataclass(frozen=True)
class Encoding:
    """How the weights of one column and one block lie in words."""

    bits: int
    """Of one weight: 16 for a float, and fewer for a level."""
    block: int = _HALF_BLOCK
    has_zeros: bool = False
    is_bfloat16: bool = False
    meets_bytes: bool = False
    """Whether its levels are multiplied as integers, with rows that are rounded to int8."""

    @property
    def has_levels(self) -> bool:
        return self.bits < 16

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def words(self) -> int:
        return self.block // self.per_word

    @property
    def slots(self) -> int:
        """The words of a block, with its scale and its zero point."""
        return self.words + self.has_levels + self.has_zeros

    @property
    def middle(self) -> int:
        """The zero point, where none is stored."""
        return 1 << self.bits - 1

    def shift(self, field: _Number) -> _Number:
        """Where a word's weight of this number starts."""
        start = field % 4 * 8 + field // 4 * self.bits if self.has_levels else field * 16
        return cast(_Number, start)

    def repeated(self, level: int, fields: int) -> Expr:
        """A word that has this level in the first so many of its fields."""
        word = sum(level << self.shift(field) for field in range(fields))
        return as_expr(np.uint32(word).astype(np.int32).item(), WORD)

    def level(self, word: Expr, field: Dim) -> Expr:
        return apply("shr", word, self.shift(field)) & (1 << self.bits) - 1

    def decode(self, word: Expr, field: Dim, zero: Expr | None = None) -> Expr:
        """A weight as a float32. A level is counted from its zero point, and not scaled."""
        shift, below = self.shift(field), 32 - self.bits
        if self.is_bfloat16:
            return (apply("shl", word, below - shift) & -(1 << below)).bitcast(SINGLE)
        if not self.has_levels:
            return apply("shr", word, shift).cast(DType.INT16).bitcast(DType.FLOAT16).cast(SINGLE)
        if zero is not None:
            return self.level(word, field).cast(SINGLE) - zero
        signed = word ^ self.repeated(self.middle, self.per_word)
        return apply("shr", apply("shl", signed, below - shift), below).cast(SINGLE)


@dataclass(frozen=True, eq=False)
class EncodedProduct(Contraction):
    """Rows times encoded weights.

    The operands are the stream, [panels, blocks, slots, columns], and the rows in blocks. Rows of
    int8 are followed by the scale and the sum of each of their blocks.
    """

    encoding: Encoding


@dataclass(frozen=True)
class _Stream:
    weights: Weights
    encoding: Encoding

    def slot(self, column: Expr, block: Dim, slot: Dim) -> Expr:
        width = self.weights.shape[3]
        return self.weights[column / width, block, slot, apply("rem", column, width)]

    def field(self, column: Expr, k: Dim) -> tuple[Expr, Dim]:
        """The word that holds a weight, and the weight's number in it."""
        block, per_word = self.encoding.block, self.encoding.per_word
        return self.slot(column, k // block, k % block // per_word), k % per_word

    def value(self, column: Expr, k: Dim) -> Expr:
        return self.encoding.decode(*self.field(column, k))

    def scale(self, column: Expr, block: Dim) -> Expr:
        return self.slot(column, block, self.encoding.words).bitcast(SINGLE)

    def byte(self, column: Expr, position: Dim) -> Expr:
        """A byte of levels as the file packs it."""
        bits = self.encoding.bits
        fields = (self.field(column, position * (8 // bits) + n) for n in range(8 // bits))
        levels = (apply("shl", self.encoding.level(*f), n * bits) for n, f in enumerate(fields))
        return functools.reduce(or_, levels).cast(DType.UINT8)


_Lookup = Callable[[Expr, Dim], Expr]


class WeightEncoder:
    """Defines the regions' products whose weights can be encoded, and the lookups in those."""

    def __init__(self, regions: Sequence[Function], machine: Machine) -> None:
        self._machine = machine
        self._streams: dict[object, _Stream | None] = {}
        self._rounded: dict[tuple[Tensor, int], tuple[Tensor, ...]] = {}
        gathered = (n.operands[0] for region in regions for n in region.nodes if n.op == "Gather")
        self._tables = {v.name: v.data for v in gathered if isinstance(v, Constant) and v.rank == 2}
        self._lookups: dict[str, _Lookup] = {}
        rows = {len(table) for table in self._tables.values() if table.size >= _LEAST_ENCODED}
        for region in regions:  # an embedding comes before the product that it is tied to
            read = (v for node in region.nodes if node.op != "Gather" for v in node.operands)
            if any(isinstance(v, Constant) and rows.intersection(v.shape) for v in read):
                tensor_graph(region, whole=self)

    def __call__(self, node: Node, operands: Sequence[Tensor | None]) -> Tensor | None:
        match node.op, operands:
            case "Gather", [Weights() as table, _] if table.constant.name in self._lookups:
                return self._looked_up(node, table, operands)
            case "MatMul", [Tensor() as x, Tensor(rank=2) as matrix] if (
                _can_be_rows(x) and not self._machine.rounds_to_bfloat16
            ):
                if (key := node.inputs[1]) not in self._streams:
                    self._streams[key] = self._floats(matrix)
                return self._product(x, matrix.shape[1], self._streams[key], False)
            case "MatMulNBits", [Tensor() as x, Tensor() as levels, *others] if _can_be_rows(x):
                stream = self._levels(node, levels, *others)
                return self._product(x, levels.shape[0], stream, node.attrs["rounds_activations"])
        return None

    def _looked_up(
        self, node: Node, table: Weights, operands: Sequence[Tensor | None]
    ) -> Tensor | None:
        match find_op(node.op).tensors(operands, node.attrs):
            case [Computed(body=Read(index=(Expr() as row, k))) as rows] if not isinstance(k, Expr):
                return replace(rows, body=self._lookups[table.constant.name](row, k))
        return None

    def _product(
        self, x: Tensor, columns: Dim, stream: _Stream | None, rounds: bool
    ) -> Tensor | None:
        if stream is None:
            return None
        encoding = stream.encoding
        rows: tuple[Tensor, ...] = (_in_blocks(x, encoding.block),)
        if rounds:
            rows = self._rounded.setdefault((x, encoding.block), _rounded(rows[0]))
            if not encoding.meets_bytes:
                rows = (pointwise(lambda level, step: level.cast(SINGLE) * step, *rows[:2]),)
        return EncodedProduct.of((*x.shape[:-1], columns), (stream.weights, *rows), encoding)

    def _floats(self, matrix: Tensor) -> _Stream | None:
        """Encode a matrix of float32, if it is large and constant, and loses nothing by that."""
        source, size = weights_under(matrix), matrix.type.size
        if source is None or not isinstance(size, int) or size < _LEAST_ENCODED:
            return None
        columns = _evaluated(matrix).T
        formats = [(_as_bfloat16, True), (_as_float16, False)][: 1 + self._machine.has_float16]
        for narrowed, is_bfloat16 in formats:
            if narrowed(columns[:_SAMPLE, :_SAMPLE]) is None or (bits := narrowed(columns)) is None:
                continue
            padded = np.pad(np.ascontiguousarray(bits), ((0, 0), (0, -bits.shape[1] % _HALF_BLOCK)))
            words = padded.view(np.int32).reshape(len(bits), -1, _HALF_BLOCK // 2)
            stream = self._stream(source, Encoding(16, is_bfloat16=is_bfloat16), [words])
            self._tie(columns, stream.value)
            return stream
        return None

    def _levels(self, node: Node, levels: Tensor, *others: Tensor | None) -> _Stream | None:
        """Encode the weights of a MatMulNBits, if they are constant and their blocks are words."""
        tensors = [levels, *filter(None, others)]
        sources = list(filter(None, map(weights_under, tensors)))
        bits, block = node.attrs["bits"], node.attrs["block_size"]
        dot = self._machine.byte_dot if node.attrs["rounds_activations"] else None
        meets_bytes = dot is not None and (dot.length == 4 or bits < 8)
        encoding = Encoding(bits, block, has_zeros=len(tensors) > 2, meets_bytes=meets_bytes)
        is_fit = encoding.block % encoding.per_word == 0 and encoding.block <= _LONGEST_BLOCK
        if not is_fit or len(sources) < len(tensors) or levels.type.size == 0:
            return None
        if (key := (node.inputs[1:], encoding)) not in self._streams:
            packed, scales, *zeros = map(_evaluated, tensors)
            zeros = [unpacked_levels(z, encoding.bits)[:, : scales.shape[1]] for z in zeros]
            reals = (each.astype(np.float32).view(np.int32)[..., None] for each in (scales, *zeros))
            stream = self._stream(sources[0], encoding, [_dealt(packed, encoding), *reals])
            self._tie(packed.reshape(len(packed), -1), stream.byte)
            self._tie(scales, stream.scale)
            self._streams[key] = stream
        return self._streams[key]

    def _stream(self, source: Weights, encoding: Encoding, parts: list[Array]) -> _Stream:
        """Interleave words, each part [columns, blocks, slots], into panels."""
        # A tile of integers has two sums for each result, and so half the width.
        vectors = 4 if self._machine.registers >= 32 and not encoding.meets_bytes else 2
        width, first = vectors * self._machine.lanes(SINGLE), 0
        columns, blocks, _ = parts[0].shape
        whole, rest = divmod(columns, width)
        data = np.zeros((whole + (rest > 0), blocks, encoding.slots, width), np.int32)
        for part in parts:
            place = data[:, :, first : (first := first + part.shape[2])].transpose(0, 3, 1, 2)
            place[:whole] = part[: whole * width].reshape(whole, width, *part.shape[1:])
            place[whole:, :rest] = part[whole * width :]
        made = Constant.of(derived_name(source.constant.name, data), data)
        return _Stream(Weights(made.type, made), encoding)

    def _tie(self, rows: Array, lookup: _Lookup) -> None:
        """Have each table that equals these rows read from a stream, so that it is stored once."""
        for name, table in self._tables.items():
            is_alike = (table.dtype, table.shape) == (rows.dtype, rows.shape)
            if is_alike and table[0].tobytes() == rows[0].tobytes() and np.array_equal(table, rows):
                self._lookups[name] = lookup


def _can_be_rows(x: Tensor) -> bool:
    return x.dtype == SINGLE and x.type.size != 0 and proves_at_most(x.shape[-1], _DEEPEST)


def _evaluated(tensor: Tensor) -> Array:
    return evaluate_tensors([tensor], {})[0]


def _as_bfloat16(values: Array) -> Array | None:
    """The bits of float32 values as bfloat16, or None if any would be lost."""
    bits = values.view(np.uint32)
    return None if bits.astype(np.uint16).any() else (bits >> 16).astype(np.uint16)


def _as_float16(values: Array) -> Array | None:
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    return halves.view(np.uint16) if np.array_equal(halves, values) else None


def _dealt(packed: Array, encoding: Encoding) -> Array:
    """The words of packed levels, with each field moved to its place in the encoding."""
    words = np.ascontiguousarray(packed).view(np.uint32)
    dealt = np.zeros_like(words)
    for field in range(encoding.per_word):
        dealt |= (words >> field * encoding.bits & 2**encoding.bits - 1) << encoding.shift(field)
    return dealt.view(np.int32)


def _in_blocks(x: Tensor, block: int) -> Tensor:
    """`x` as [rows, blocks, block], with zeros to fill up the last."""
    *outer, depth = x.shape
    padded = x
    if missing := -depth % block:
        padded = compute((*outer, depth + missing), lambda *index: x.read(index, outside=0))
    return reshape(padded, (product(outer), (depth + missing) // block, block))


def _rounded(blocks: Tensor) -> tuple[Tensor, ...]:
    """Activations as MatMulNBits rounds them: their int8 levels, and each block's step and sum."""

    def step(largest: Expr) -> Expr:
        return apply("max", largest / ACTIVATION_LEVELS, LEAST_STEP)

    def level(x: Expr, step: Expr) -> Expr:
        return apply("round", x / step).cast(DType.INT8)

    steps = pointwise(step, reduce_axes("max", pointwise(abs, blocks), [2]))
    levels = pointwise(level, blocks, steps)
    return levels, steps, reduce_axes("add", pointwise(lambda x: x.cast(WORD), levels), [2])
