"""How ONNX spells an op, declared beside its definition. Nothing here imports onnx.

Most ops declare nothing: their operands and attributes are ONNX's own. A reader brings any other
spelling to the canonical form, and a writer takes it back. An ONNX op that is only another name
for ours, such as Upsample, has a reader and no definition.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeAlias

from core_ir.builder import Builder
from core_ir.channels_last import (
    CHANNELS_LAST,
    between_transpositions,
    is_channels_last,
    transposer,
)
from core_ir.dim import Dim, Symbolic, evaluate
from core_ir.errors import ModelError, UnsupportedError
from core_ir.graph import BIND_SIZES, Attrs, Node, Value
from core_ir.op import Definition, all_ops, find_op
from core_ir.shapes import normal_axis
from core_ir.types import Array, DType, Shape, TensorType

Results: TypeAlias = Value | Sequence[Value]


@dataclass(frozen=True)
class Contents:
    """A small tensor known at build time: its numbers or `Dim`s, in row-major order."""

    type: TensorType
    elements: tuple[Any, ...]

    @classmethod
    def scalar(cls, value: Any, dtype: DType = DType.INT64) -> Contents:
        return cls(TensorType(dtype, ()), (value,))


@dataclass(frozen=True)
class Use:
    """One node of an ONNX file, as its reader sees it."""

    op: str
    opset: int
    inputs: tuple[Value, ...]
    """All the inputs that are present, those that became attributes too."""
    wanted: tuple[bool, ...]
    """For each output that the node lists, whether anything reads it."""
    builder: Builder
    known: Callable[[Value], Sequence[Dim | None]]
    """The elements of an integer vector, with None for each that only a run can tell."""
    new_size: Callable[[int], Symbolic]
    """Makes a symbol, which is named after the node's result and a number."""
    random: Callable[[Shape, float | None], Value]
    """Adds a Random node, given its shape and its seed."""
    constant: Callable[[str, Array], Value]
    """Makes a constant, whose name gets a suffix if the model has it already."""
    narrow_type: str
    """The file's type of the first input, as in "int4", if that has been read as a wider one."""

    def bind(self, sizes: Value, **attrs: str) -> tuple[Symbolic, ...]:
        """A new symbol for each element of an int64 scalar or vector."""
        count = evaluate(sizes.type.size, {})
        vector = sizes if sizes.rank == 1 else self.builder.add("Reshape", sizes, shape=(count,))
        binds = tuple(map(self.new_size, range(count)))
        node = Node(BIND_SIZES, (vector,), (), {"binds": binds, **attrs}, self.builder.origins)
        self.builder.nodes.append(node)
        return binds

    def emit(self, *operands: Value | None, **attrs: Any) -> Sequence[Value]:
        """Add the op of the same name. ONNX has no bool, so flags arrive as integers."""
        for name, parameter in find_op(self.op).signature.parameters.items():
            if name in attrs and isinstance(parameter.default, bool):
                attrs[name] = flag(name, attrs[name])
        return self.builder.node(self.op, operands, attrs).outputs


def flag(name: str, value: int) -> bool:
    """Check that an attribute is 0 or 1, as a bool. Runtimes disagree on any other number."""
    if value not in (0, 1):
        raise ModelError(f"{name} must be 0 or 1, not {value}")
    return bool(value)


def fixed(name: str, value: Dim) -> int:
    """Check that an input of ONNX's is a number, where a symbolic size is not supported."""
    if not isinstance(value, int):
        raise UnsupportedError(f"its {name} is {value}")
    return value


Reader: TypeAlias = Callable[..., Results]
"""`read(use, *operands, **attrs)` adds the nodes for one use, and returns its results.

It gets the defaults of the file's opset. An input of ONNX's that it names among its keyword-only
parameters arrives there, as a flat tuple of numbers and `Dim`s; most were attributes of the same
name in older opsets. It raises `ModelError` for an invalid use, and `UnsupportedError` for one that
it cannot express, which then stays opaque.
"""
Writer: TypeAlias = Callable[[Node], Attrs]
"""Gives ONNX's attributes for a node. Those named like one of ONNX's inputs become that input:
each is `Contents`, a tuple that stands for an int64 vector, or None."""

_READERS: dict[str, Reader] = {}
_COMPUTED_READERS: dict[str, Reader] = {}
_WRITERS: dict[str, Writer] = {}
_OPSETS: dict[str, Callable[[Node], int]] = {}
_STAND_INS: dict[str, Callable[[Builder, Node], Value]] = {}


def reads(*ops: str) -> Callable[[Definition], Definition]:
    """Declare the `Reader` of these ONNX ops."""
    return lambda reader: _register(_READERS, ops, reader)


def reads_computed(*ops: str) -> Callable[[Definition], Definition]:
    """Declare the `Reader` for uses whose shapes depend on data. Every input is an operand."""
    return lambda reader: _register(_COMPUTED_READERS, ops, reader)


def writes(*ops: str) -> Callable[[Definition], Definition]:
    """Declare the `Writer` of these ops."""
    return lambda writer: _register(_WRITERS, ops, writer)


def needs_opset(*ops: str) -> Callable[[Definition], Definition]:
    """Declare the earliest opset for a node, where its types and attributes do not show it."""
    return lambda earliest: _register(_OPSETS, ops, earliest)


def written_as(*ops: str) -> Callable[[Definition], Definition]:
    """For primitive ops that ONNX lacks, declare `f(builder, node)`, which adds ONNX's own."""
    return lambda stand_in: _register(_STAND_INS, ops, stand_in)


def in_onnx_ops(node: Node) -> list[Node]:
    """The node as ones that ONNX has: channels first, and as `written_as` declares."""
    builder = Builder(node.origins)
    if is_channels_last(node):
        apply = partial(builder.add, node.op, **{**node.attrs, CHANNELS_LAST: False})
        between_transpositions(node.op, transposer(builder), apply, *node.inputs)
    elif node.op in all_ops() and node.op in _STAND_INS:
        _STAND_INS[node.op](builder, node)
    else:
        return [node]
    *parts, last = (part for made in builder.nodes for part in in_onnx_ops(made))
    return [*parts, replace(last, outputs=node.outputs)]


@cache
def reader_of(op: str) -> tuple[Reader, frozenset[str]]:
    """How to read an op of ONNX's own domain, and the names that it takes as attributes."""
    if op not in all_ops() and op not in _READERS:
        raise UnsupportedError("there is no definition of this op")
    parameters = inspect.signature(_READERS.get(op) or find_op(op).definition).parameters
    names = frozenset(name for name, p in parameters.items() if p.kind == p.KEYWORD_ONLY)
    return _READERS.get(op, _read_plainly), names


def computed_reader_of(op: str) -> Reader | None:
    """The reader for the uses of an op whose shapes depend on data, if it has one."""
    return _COMPUTED_READERS.get(op) if op in all_ops() or op in _READERS else None


def onnx_attributes(node: Node) -> Attrs:
    """A defined node's attributes as ONNX spells them."""
    writer = _WRITERS.get(find_op(node.op).name)
    return writer(node) if writer else node.attrs


def earliest_opset(node: Node) -> int:
    """The first opset that can express a defined node, if its op declares one, or else 0."""
    earliest = _OPSETS.get(find_op(node.op).name)
    return earliest(node) if earliest else 0


def other_spellings() -> dict[str, Reader]:
    """The ONNX ops that are read as other ops."""
    defined = all_ops()
    return {op: reader for op, reader in _READERS.items() if op not in defined}


def _read_plainly(use: Use, first: Value, *rest: Value | None, **attrs: Any) -> Results:
    """The default reader: it keeps ONNX's operands and attributes, but normalises `axis`."""
    if "axis" in attrs:
        attrs["axis"] = normal_axis(attrs["axis"], first.rank)
    return use.emit(first, *rest, **attrs)


def _register(table: dict[str, Any], ops: Sequence[str], function: Definition) -> Definition:
    table.update(dict.fromkeys(ops, function))
    return function
