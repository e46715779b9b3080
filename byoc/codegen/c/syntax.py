"""How C spells types and numbers, and a writer of indented lines."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import numpy as np

from core_ir.expr import Scalar
from core_ir.types import DType

LINE_LENGTH = 100
INDENT = "    "

_IRREGULAR_TYPES = {
    DType.BOOL: "bool",
    DType.FLOAT16: "uint16_t",  # C99 has no such type, so a float16 is held as its bits
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
}


def value_type(dtype: DType) -> str:
    return _IRREGULAR_TYPES.get(dtype, f"{dtype}_t")


def pointer_type(dtype: DType, *, is_written: bool) -> str:
    return f"{'' if is_written else 'const '}{element_type(dtype)} *"


def element_type(dtype: DType) -> str:
    """The C type of an element in memory. A bool is a byte, which may hold any value there."""
    return "uint8_t" if dtype == DType.BOOL else value_type(dtype)


def literal(value: Scalar, dtype: DType) -> str:
    """A number as a C literal. A float has the fewest digits that read back as the same bits."""
    if dtype == DType.BOOL:
        return "true" if value else "false"
    if dtype == DType.FLOAT16:
        return f"{np.float16(value).view(np.uint16):#06x}"
    if dtype.is_integer and value == -(2**63):
        return f"({value + 1} - 1)"  # its magnitude is no int64
    if dtype.is_integer:
        return f"{value}{'u' if value >= 2**63 else ''}"
    if math.isfinite(value):
        return str(dtype.numpy.type(value)) + ("f" if dtype == DType.FLOAT32 else "")
    name = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return name if dtype == DType.FLOAT32 else f"(double){name}"


def is_identifier(text: object) -> bool:
    return isinstance(text, str) and text.isidentifier() and text.isascii()


def as_operand(text: str) -> str:
    """Bracket an expression unless it binds tightly. Binary operators have spaces around them."""
    depths = accumulate((c in "([") - (c in ")]") for c in text)
    is_loose = any(c == " " and depth == 0 for c, depth in zip(text, depths, strict=True))
    return f"({text})" if is_loose or text.startswith("-") else text


def listed(head: str, items: Sequence[str], tail: str = "") -> str:
    """Format a call or a signature: on one line if that fits, and else with an item on each."""
    line = f"{head}({', '.join(items)}){tail}"
    if len(line) <= LINE_LENGTH - len(INDENT):
        return line
    return f"{head}(\n" + ",\n".join(INDENT + item for item in items) + f"){tail}"


def mentions(code: str, name: str) -> bool:
    return re.search(rf"\b{name}\b", code) is not None


def function(signature: str, *statements: str) -> str:
    """The text of a C function, which casts to void the parameters that it does not use."""
    lines, code = Lines(), "\n".join(statements)
    names = re.findall(r"[ *](\w+)[,)]", signature)
    with lines.block(signature):
        lines.add(" ".join(f"(void){name};" for name in names if not mentions(code, name)))
        lines.add(code)
    return str(lines)


class Lines:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0

    def add(self, text: str) -> None:
        self._lines += [INDENT * self._depth + line for line in text.splitlines()]

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.add(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.add("}")

    def __str__(self) -> str:
        return "\n".join(self._lines)
