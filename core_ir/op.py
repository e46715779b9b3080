"""How an op is declared, and the table of all ops.

A definition is a function. Its positional parameters are the op's operands and its keyword-only
parameters are the attributes, with their defaults.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeVar

from core_ir.channels_last import CHANNELS_LAST, IMAGE_OPERANDS, in_both_layouts
from core_ir.compute import Tensor
from core_ir.errors import ModelError
from core_ir.graph import Attrs

Definition = TypeVar("Definition", bound=Callable[..., Any])

_OPS: dict[str, Op] = {}


class Implied(str):
    """The default of an attribute that an op gained after a release.

    A node leaves that attribute out at its default, so older plugins see the nodes that they did.
    """

    __slots__ = ()


@dataclass(frozen=True)
class Op:
    name: str
    definition: Callable[..., Any]
    is_composite: bool

    @cached_property
    def signature(self) -> inspect.Signature:
        """The operands and attributes, without a composite's builder."""
        parameters = list(inspect.signature(self.definition).parameters.values())
        return inspect.Signature(parameters[self.is_composite :])

    def complete(self, operands: Sequence[object], attrs: Attrs) -> Attrs:
        """Check that a use fits the signature, and return its attributes with their defaults."""
        try:
            bound = self.signature.bind(*operands, **attrs)
        except TypeError as error:
            raise ModelError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        for name, operand in bound.arguments.items():
            omitted = any(x is None for x in (operand if isinstance(operand, tuple) else [operand]))
            is_optional = self.signature.parameters[name].default is None
            if omitted and not is_optional and name not in bound.kwargs:
                raise ModelError(f"{self.name}: the operand {name!r} is missing")
        return {name: a for name, a in bound.kwargs.items() if not self._is_implied(name, a)}

    def _is_implied(self, name: str, attribute: object) -> bool:
        default = self.signature.parameters[name].default
        return (isinstance(default, Implied) or name == CHANNELS_LAST) and attribute == default

    def tensors(self, operands: Sequence[Tensor | None], attrs: Attrs) -> tuple[Tensor, ...]:
        """The results of a primitive op."""
        results = self.definition(*operands, **attrs)
        return (results,) if isinstance(results, Tensor) else tuple(results)


def primitive(name: str, doc: str | None = None) -> Callable[[Definition], Definition]:
    """Declare an op by its elements: `f(*tensors, **attrs)` returns one tensor or several."""
    return lambda definition: _register(name, definition, doc, is_composite=False)


def composite(name: str) -> Callable[[Definition], Definition]:
    """Declare an op by simpler ones: `f(builder, *values, **attrs)` returns one value or more."""
    return lambda definition: _register(name, definition, None, is_composite=True)


@cache
def all_ops() -> Mapping[str, Op]:
    importlib.import_module("core_ir.ops")
    return _OPS


def find_op(name: str) -> Op:
    if name not in all_ops():
        raise ModelError(f"there is no op called {name!r}")
    return _OPS[name]


def _register(name: str, definition: Definition, doc: str | None, is_composite: bool) -> Definition:
    assert name not in _OPS, f"{name} is defined twice"
    definition.__doc__ = doc or definition.__doc__
    has_layouts = name in IMAGE_OPERANDS
    defined = in_both_layouts(name, definition, is_composite) if has_layouts else definition
    _OPS[name] = Op(name, defined, is_composite)
    return definition
