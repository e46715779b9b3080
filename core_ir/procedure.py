"""Tensors whose elements are no expression of their index, so that their loops are written out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from core_ir.compute import Tensor
from core_ir.expr import Expr
from core_ir.types import Array, Shape


class Readable(Protocol):
    def load(self, index: Shape) -> Expr: ...


class Writable(Readable, Protocol):
    def store(self, index: Shape, value: Expr) -> None: ...


@dataclass(frozen=True, eq=False)
class Procedure(Tensor):
    """A tensor with two definitions, which must agree. It gets a kernel of its own."""

    operands: tuple[Tensor, ...]
    reference: Callable[..., Array]
    """`reference(*arrays)` gives its elements in NumPy, or raises a `RunError`."""
    write: Callable[..., None]
    """`write(loops, output, *operands)` adds scalar statements to a `LoopBuilder`. They store every
    element of an `Writable`, and load from each `Readable` at any index."""

    @property
    def sources(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(self.operands))
