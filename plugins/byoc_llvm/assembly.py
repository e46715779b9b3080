"""Writing LLVM's assembly language: typed operands, and the text of one function."""

import itertools
import struct
from dataclasses import dataclass

from core_ir.provisional import Scalar
from core_ir.types import DType

_FLOATS = {DType.FLOAT16: "half", DType.FLOAT32: "float", DType.FLOAT64: "double"}


@dataclass(frozen=True)
class Type:
    """An LLVM scalar or vector type."""

    dtype: DType
    lanes: int = 1

    @property
    def element(self) -> str:
        if self.dtype == DType.BOOL:
            return "i1"
        return _FLOATS.get(self.dtype, f"i{self.bits}")

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def suffix(self) -> str:
        """How the name of an overloaded intrinsic spells it."""
        element = f"f{self.bits}" if self.dtype.is_float else self.element
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    @property
    def in_memory(self) -> "Type":
        """The type in memory: a bool is a bit in a register, and a byte there."""
        return Type(DType.UINT8, self.lanes) if self.dtype == DType.BOOL else self

    def of(self, dtype: DType) -> "Type":
        return Type(dtype, self.lanes)

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"


@dataclass(frozen=True)
class LlvmValue:
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


INDEX = Type(DType.INT64)


def constant(type_: Type, value: Scalar) -> LlvmValue:
    """A constant with exactly this value in every lane."""
    text = f"0x{struct.pack('>d', value).hex()}" if type_.dtype.is_float else str(int(value))
    return LlvmValue(type_, text if type_.lanes == 1 else f"splat ({type_.element} {text})")


class FunctionText:
    """The body of one function, and the declarations that it needs."""

    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.block = "entry"
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        """Add an instruction that has no result."""
        self._lines.append(f"  {instruction}")

    def named(self, instruction: str) -> str:
        """Add an instruction, and return the name of its result."""
        name = self.fresh("%t")
        self.do(f"{name} = {instruction}")
        return name

    def value(self, type_: Type, instruction: str) -> LlvmValue:
        return LlvmValue(type_, self.named(instruction))

    def allocate(self, type_: object, alignment: int) -> str:
        """Add an `alloca` to the entry block, and return its name."""
        name = self.fresh("%slot")
        self._allocations.append(f"  {name} = alloca {type_}, align {alignment}")
        return name

    def call(self, result: Type, function: str, *arguments: object) -> LlvmValue:
        return self.value(result, self._call(str(result), function, arguments))

    def call_void(self, function: str, *arguments: object) -> None:
        self.do(self._call("void", function, arguments))

    def start(self, label: str) -> None:
        """Begin a basic block."""
        self._lines.append(f"{label}:")
        self.block = label

    def __str__(self) -> str:
        return "\n".join(["entry:", *self._allocations, *self._lines])

    def _call(self, result: str, function: str, arguments: tuple[object, ...]) -> str:
        types = (str(a.type) if isinstance(a, LlvmValue) else str(a).split()[0] for a in arguments)
        self.declarations[f"declare {result} @{function}({', '.join(types)})"] = None
        return f"call {result} @{function}({', '.join(map(str, arguments))})"
