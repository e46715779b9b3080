"""Making nodes whose result types follow from their ops' definitions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from core_ir.compute import Placeholder
from core_ir.errors import ModelError
from core_ir.expr import Scalar
from core_ir.graph import ON_DEVICE, Attrs, Constant, Function, Node, Origin, Value
from core_ir.op import Op, find_op
from core_ir.shapes import Assumption, recording_assumptions
from core_ir.types import DType, TensorType


@dataclass(frozen=True)
class Inferred:
    """What an op's definition says about one use of it."""

    types: tuple[TensorType, ...]
    assumptions: tuple[Assumption, ...]
    """What could not be proved about sizes, and must hold at run time."""


class Builder:
    """Collects nodes in order. Each gets the `origins` that are set when it is added."""

    def __init__(self, origins: tuple[Origin, ...] = ()) -> None:
        self.nodes: list[Node] = []
        self.origins = origins

    def add(self, op: str, /, *inputs: Value | None, **attrs: Any) -> Value:
        """Add a node that has one result, and return that."""
        return self.node(op, inputs, attrs).output

    def node(
        self, op: str, inputs: Iterable[Value | None], attrs: Attrs, names: Sequence[str] = ()
    ) -> Node:
        """Add a node. Its results take `names`, as far as those go."""
        operands = list(inputs)
        while operands and operands[-1] is None:
            operands.pop()
        attrs = find_op(op).complete(operands, attrs)
        outputs = tuple(
            Value(names[i] if i < len(names) else self._label(op), type_)
            for i, type_ in enumerate(infer(op, operands, attrs).types)
        )
        self.nodes.append(Node(op, tuple(operands), outputs, attrs, self.origins))
        return self.nodes[-1]

    def on_device(self, x: Value, device: str) -> Value:
        """Ask that `x` be computed and kept on a device. Use the result in its place."""
        result = Value(x.name, x.type)
        self.nodes.append(Node(ON_DEVICE, (x,), (result,), {"device": device}, self.origins))
        return result

    def _label(self, op: str) -> str:
        """A name for an op's result. A part of an ONNX node must not pass for a file's tensor."""
        return f"_{op.lower()}" if self._stands_for_onnx() else op.lower()

    def _stands_for_onnx(self) -> bool:
        return bool(self.origins)

    def scalar(self, value: Scalar, dtype: DType) -> Constant:
        """A constant of rank 0, named after its contents."""
        data = np.array(value, dtype.numpy)
        return Constant.of(f"{dtype}({data.item()!r})", data)

    def expand(self, op: Op, inputs: Sequence[Value | None], attrs: Attrs) -> tuple[Value, ...]:
        """Add the parts of a composite op, and return its results."""
        results = op.definition(self, *inputs, **attrs)
        return (results,) if isinstance(results, Value) else tuple(results)

    def function(self, name: str, params: Iterable[Value], results: Iterable[Value]) -> Function:
        return Function(name, tuple(params), tuple(self.nodes), tuple(results))


_CACHE_ENTRIES = 4096
_inferred: dict[object, Inferred] = {}


def infer(op: str, inputs: Sequence[Value | None], attrs: Attrs) -> Inferred:
    """Type one use of a defined op, or raise a `ModelError` that says why it has no type."""
    types = tuple(value.type if value else None for value in inputs)
    key = (op, types, repr(attrs))  # by repr, since 1, 1.0 and True are equal
    if (inferred := _inferred.get(key)) is None:
        if len(_inferred) >= _CACHE_ENTRIES:
            _inferred.clear()
        with refusing_misfits():
            inferred = _run_definition(find_op(op), types, attrs)
        for type_ in inferred.types:
            type_.require_within_limits()
        _inferred[key] = inferred
    return inferred


@contextmanager
def refusing_misfits() -> Iterator[None]:
    """Turn Python's errors in an op's definition or reader into a `ModelError`.

    Neither can foresee every way to misuse the op.
    """
    try:
        yield
    except (ValueError, LookupError, ArithmeticError) as error:
        raise ModelError(f"its operands and attributes do not fit together: {error}") from error


def _run_definition(op: Op, types: Sequence[TensorType | None], attrs: Attrs) -> Inferred:
    with recording_assumptions() as assumed:
        if not op.is_composite:
            tensors = op.tensors([Placeholder(t) if t else None for t in types], attrs)
            return Inferred(tuple(tensor.type for tensor in tensors), tuple(assumed))
        parts = Builder()
        results = parts.expand(op, [Value("operand", t) if t else None for t in types], attrs)
    for part in parts.nodes:
        assumed += infer(part.op, part.inputs, part.attrs).assumptions
    return Inferred(tuple(value.type for value in results), tuple(dict.fromkeys(assumed)))
