"""What schedules need to know about a CPU."""

from dataclasses import dataclass

from core_ir.loops.instruction_sets import InstructionSet
from core_ir.types import DType

CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class ByteDot:
    """How a CPU does the loop IR's `byte_dot`."""

    left: DType
    """The type of the bytes that it multiplies with int8 ones."""
    length: int
    """How many products go into each lane: 4 in one instruction, or else 2 and then an addition."""


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    """The width of a vector register. 0 asks for scalar code."""
    registers: int
    """How many vector registers there are."""
    cache_bytes: int
    """The size of the largest cache that one core has to itself."""
    allows_winograd: bool = False
    """Whether convolutions may trade larger weights and rounding errors for speed."""
    saves_memory: bool = False
    """Whether to forgo the schedules that pad or pack a copy of an operand."""
    byte_dot: ByteDot | None = None
    instruction_sets: tuple[InstructionSet, ...] = ()
    """The microcontrollers' cores for each of which a quantised layer gets a variant."""
    has_float16: bool = False
    """Whether it converts vectors of float16 in an instruction."""
    rounds_to_bfloat16: bool = False
    """Whether the products of `gemm` round float32 factors to bfloat16, for `bfloat16_dot`."""

    def lanes(self, *dtypes: DType) -> int:
        """How many elements to process at once in a loop over these types."""
        return max(1, self.vector_bytes // max(4, *(dtype.itemsize for dtype in dtypes)))
