"""Reading dimensions back from text.

sum     = product {("+" | "-") product}
product = factor {("*" | "//") factor}
factor  = integer | name | JSON string | "-" factor | "(" sum ")"
        | ("min" | "max") "(" sum "," sum ")"
"""

import json
import re

from core_ir.dim import Dim, maximum, minimum, symbol
from core_ir.errors import ModelError

_TOKEN = re.compile(r'[0-9]+|[A-Za-z_][A-Za-z0-9_]*|"(?:[^"\\]|\\.)*"|//|\S')
_FUNCTIONS = {"min": minimum, "max": maximum}
_END = ""


def parse_dim(text: str) -> Dim:
    """The inverse of `str(dim)`, for the sizes of a model. Any other text is a `ModelError`."""
    parser = _DimParser(text)
    try:
        dim = parser.sum()
        parser.expect(_END)
    except RecursionError:
        raise ModelError(f"the size {text[:40]!r}... is nested too deeply") from None
    except ValueError as error:
        raise ModelError(f"{text!r} is not a size: {error}") from None
    return dim


class _DimParser:
    def __init__(self, text: str) -> None:
        self._pending = [_END, *reversed(_TOKEN.findall(text))]

    def sum(self) -> Dim:
        dim = self._product()
        while self._pending[-1] in ("+", "-"):
            dim = dim + self._product() if self._pending.pop() == "+" else dim - self._product()
        return dim

    def expect(self, wanted: str) -> None:
        if (token := self._pending.pop()) != wanted:
            raise ValueError(f"expected {_shown(wanted)}, found {_shown(token)}")

    def _product(self) -> Dim:
        dim = self._factor()
        while self._pending[-1] in ("*", "//"):
            dim = dim * self._factor() if self._pending.pop() == "*" else dim // self._factor()
        return dim

    def _factor(self) -> Dim:
        token = self._pending.pop()
        if token == "-":
            return -self._factor()
        if token == "(":
            return self._sum_until(")")
        if token in _FUNCTIONS:
            self.expect("(")
            return _FUNCTIONS[token](self._sum_until(","), self._sum_until(")"))
        if token.startswith('"'):
            return symbol(json.loads(token))
        if token.isascii() and token.isdigit():
            return int(token)
        if token.isascii() and token.isidentifier():
            return symbol(token)
        raise ValueError(f"expected a number or a name, found {_shown(token)}")

    def _sum_until(self, closer: str) -> Dim:
        dim = self.sum()
        self.expect(closer)
        return dim


def _shown(token: str) -> str:
    return "the end" if token == _END else repr(token)
