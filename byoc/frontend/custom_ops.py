"""The ops that backends define in their own domains: finding one, typing a use, and running it."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np

from byoc import registry
from byoc.backend import CustomOp
from core_ir.builder import Builder, refusing_misfits
from core_ir.dim import Dim, Symbolic
from core_ir.errors import ModelError, PluginError
from core_ir.evaluate import Evaluator
from core_ir.graph import Attrs, Constant, Node, Origin, Value
from core_ir.names import UniqueNames
from core_ir.rewrite import defining
from core_ir.types import Array, DType, TensorType
from json_runtime.plugin.errors import blaming, summary

T = TypeVar("T")


class _PartsBuilder(Builder):
    """Collects the parts of a custom op, which may have constants of their own."""

    def __init__(self, origins: tuple[Origin, ...] = (), names: UniqueNames | None = None) -> None:
        super().__init__(origins)
        self._names = names or UniqueNames()

    def constant(self, name: str, data: Array) -> Constant:
        return Constant.of(self._names.fresh(name), data)


@dataclass(frozen=True)
class Definition:
    """A custom op with the name of its backend, which is blamed for its functions' faults."""

    backend: str
    op: CustomOp

    @property
    def has_reference(self) -> bool:
        return bool(self.op.reference or self.op.expansion)

    @property
    def signature(self) -> inspect.Signature:
        """The operands and attributes, without an expansion's builder."""
        function = self.op.types or partial(cast(Callable[..., Any], self.op.expansion), None)
        return inspect.signature(function)

    def types(self, inputs: Sequence[Value | None], attrs: Attrs) -> list[TensorType]:
        """Type one use, or raise a `ModelError` that says why it has no type."""
        if self.op.types is None:
            return [result.type for result in self._expand(_PartsBuilder(), inputs, attrs)]
        given = self._call("typing", self.op.types, inputs, attrs, TensorType)
        with blaming(self.backend, f"typing {self.op.name}"):
            types = [TensorType(DType(t.dtype), tuple(map(_extent, t.shape))) for t in given]
        for type_ in types:
            if any(isinstance(dim, int) and dim < 0 for dim in type_.shape):
                raise ModelError(f"its result would be {type_}")
            type_.require_within_limits()
        return types

    def parts(self, node: Node, constant_names: UniqueNames) -> list[Node]:
        """Expand a node into defined ops that read its inputs and define its outputs."""
        builder = _PartsBuilder(node.origins, constant_names)
        results = self._expand(builder, node.inputs, node.attrs)[: len(node.outputs)]
        self._require_types("expansion", [v.type for v in results], [v.type for v in node.outputs])
        return defining(builder, results, node.outputs)

    def evaluate(self, arrays: Sequence[Array | None], attrs: Attrs) -> list[Array]:
        """Compute one use by the op's reference or, if it has none, by its expansion."""
        operands = [None if array is None else Constant.of("operand", array) for array in arrays]
        if self.op.reference is None:
            results = self._expand(parts := _PartsBuilder(), operands, attrs)
            return Evaluator({}, {}).function(parts.function(self.op.name, (), results), ())
        read_only = [operand and operand.data for operand in operands]
        given = self._call(
            "evaluating", self.op.reference, read_only, attrs, np.ndarray, np.generic
        )
        computed = list(map(np.asarray, given))
        self._require_types("reference", map(TensorType.of, computed), self.types(operands, attrs))
        return computed

    def _expand(
        self, builder: Builder, inputs: Sequence[Value | None], attrs: Attrs
    ) -> list[Value]:
        assert self.op.expansion is not None
        return self._call("expanding", self.op.expansion, [builder, *inputs], attrs, Value)

    def _require_types(
        self, function: str, given: Iterable[TensorType], wanted: Iterable[TensorType]
    ) -> None:
        got, expected = (", ".join(map(str, types)) for types in (given, wanted))
        if got != expected:
            subject = f"the {function} that {self.backend!r} has for {self.op.name}"
            raise PluginError(f"{subject} gives {got}, not {expected}")

    def _call(
        self,
        doing: str,
        function: Callable[..., Any],
        arguments: Sequence[object],
        attrs: Attrs,
        kind: type[T],
        *others: type,
    ) -> list[T]:
        """Call one of the op's functions, which must give one result of a kind, or several.
        A use that does not fit its signature, or that it refuses, is the model's fault."""
        try:
            inspect.signature(function).bind(*arguments, **attrs)
        except TypeError as error:
            raise ModelError(
                f"it does not fit the definition in {self.backend!r}: {error}"
            ) from None
        with blaming(self.backend, f"{doing} {self.op.name}"):
            try:
                with refusing_misfits():
                    given = function(*arguments, **attrs)
            except ModelError as error:
                if function is self.op.reference:  # the use was typed, so it is valid
                    raise PluginError(summary(error.__cause__ or error)) from error
                refusal = error
            else:
                results: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
                if not results or not all(isinstance(r, (kind, *others)) for r in results):
                    raise PluginError(f"it gave {given!r:.60}, not one {kind.__name__} or more")
                return results
        raise refusal


def _extent(dim: Any) -> Dim:
    return dim if isinstance(dim, Symbolic) else operator.index(dim)


def definition_of(op: str) -> Definition | None:
    """Find an op, such as "acme::Repeat", among those of all backends, whether targets or not."""
    found = [
        Definition(plugin.name, custom)
        for plugin in registry.plugins()
        for custom in (plugin.backend.custom_ops if plugin.backend else ())
        if custom.name == op
    ]
    if rival := next((other for other in found if other.op != found[0].op), None):
        raise PluginError(
            f"the backends {found[0].backend!r} and {rival.backend!r} define {op} differently"
        )
    return found[0] if found else None


def expander_of(node: Node) -> Definition | None:
    """The definition by which an opaque node can be expanded, if it has one."""
    definition = definition_of(node.op) if node.foreign else None
    return definition if definition and definition.op.expansion else None


class CustomEvaluator(Evaluator):
    """The evaluator, which also runs the custom ops that have a reference or an expansion."""

    def node(self, node: Node, arrays: Sequence[Array | None]) -> list[Array]:
        if definition := reference_for(node):
            return definition.evaluate(arrays, node.attrs)[: len(node.outputs)]
        return super().node(node, arrays)


def reference_for(node: Node) -> Definition | None:
    """The definition by which an opaque node can be evaluated, if it has one."""
    definition = definition_of(node.op) if node.foreign else None
    return definition if definition and definition.has_reference else None
