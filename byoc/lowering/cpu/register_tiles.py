"""What the microkernels of products and of attention share: rows of vectors, and their product."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from core_ir.dim import Dim
from core_ir.expr import Expr, as_expr, multiply_add
from core_ir.loops.builder import LoopBuilder, splat
from core_ir.loops.ir import Buffer, Load, Store, Variable
from core_ir.types import DType


@dataclass(frozen=True)
class VectorRows:
    """Rows of so many vectors each, in registers or one after another in a buffer."""

    vectors: int
    lanes: int

    def filled(self, e: LoopBuilder, value: float) -> list[Variable]:
        """Make a row of float32 registers."""
        start = splat(as_expr(value, DType.FLOAT32), self.lanes)
        return [e.variable(start) for _ in range(self.vectors)]

    def offset(self, row: Dim, vector: Dim) -> Dim:
        return (row * self.vectors + vector) * self.lanes

    def vector(self, e: LoopBuilder, buffer: Buffer, row: Dim, vector: Dim) -> Expr:
        return e.let(Load(buffer.dtype, buffer, self.offset(row, vector), lanes=self.lanes))

    def load(self, e: LoopBuilder, buffer: Buffer, row: Dim) -> list[Expr]:
        return [self.vector(e, buffer, row, n) for n in range(self.vectors)]

    def store(self, e: LoopBuilder, buffer: Buffer, row: Dim, values: Sequence[Expr]) -> None:
        for n, value in enumerate(values):
            e.emit(Store(buffer, self.offset(row, n), value))


def add_outer_product(
    e: LoopBuilder,
    elements: Iterable[Expr],
    vectors: Sequence[Expr],
    sums: Sequence[Sequence[Variable]],
    multiply_add: Callable[[Expr, Expr, Expr], Expr] = multiply_add,
) -> None:
    """Add to each row of a tile its own element times a row of vectors."""
    for element, row in zip(elements, sums, strict=True):
        spread = e.let(splat(element, row[0].lanes))
        for vector, total in zip(vectors, row, strict=True):
            e.assign(total, multiply_add(spread, vector, total))
