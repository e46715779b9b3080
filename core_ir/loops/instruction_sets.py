"""Variants of a kernel for several instruction sets, of which the C compiler keeps one."""

from dataclasses import dataclass

from core_ir.expr import Apply, Expr
from core_ir.loops import ir
from core_ir.loops.analysis import expressions, statements
from core_ir.types import DType


@dataclass(frozen=True)
class InstructionSet:
    """What a microcontroller's core can do with bytes and with vectors."""

    name: str
    dot_bytes: int
    """How many pairs of bytes one `dot` multiplies."""
    tiles: tuple[tuple[int, int], ...]
    """The register tiles of a product, as rows by columns, that its registers hold."""
    lanes: int = 1
    """How many numbers of up to 32 bits make a vector."""
    vector_operations: frozenset[str] = frozenset()
    """What it can do with those, as `vector_operation` names it."""

    def can_run(self, block: ir.Block) -> bool:
        """Whether it has every operation on vectors that a block uses."""
        used = map(vector_operation, [*statements(block), *expressions(block)])
        return self.vector_operations.issuperset(filter(None, used))


def vector_operation(part: ir.Statement | Expr) -> str | None:
    """Name an operation on vectors with its types, as in "add int32". Anything else has no name."""
    match part:
        case ir.Store(value=value, mask=mask) if value.lanes > 1:
            return f"{'store' if mask is None else 'masked_store'} {value.dtype}"
        case ir.Shuffle():
            return f"{'lane' if part.lanes == 1 else 'shuffle'} {part.dtype}"
        case Expr(lanes=1):
            return None
        case ir.Load(mask=mask):
            return f"{'load' if mask is None else 'masked_load'} {part.dtype}"
        case ir.Vector(elements=elements):
            return f"{'splat' if len(elements) == 1 else 'vector'} {part.dtype}"
        case Apply(function="cast" | "bitcast", arguments=(source,)):
            return f"{part.function} {source.dtype} {part.dtype}"
        case Apply():
            return f"{part.function} {part.arguments[-1].dtype}"
    return None


@dataclass(frozen=True, eq=False)
class Targets(Expr):
    """Whether the kernel is being compiled for this instruction set: the condition of a variant."""

    instruction_set: InstructionSet


def dot(a: Expr, b: Expr, total: Expr) -> Expr:
    """Add to the int32 `total` the products of the lanes of `a` and `b`, which are int8."""
    return Apply(DType.INT32, "dot", (a, b, total))
