"""Reading PTX: its functions, their nested scopes, and its variables."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from core_ir.errors import UnsupportedError

_IGNORED = re.compile(
    r"//[^\n]*|/\*.*?\*/|\.(?:version|target|address_size|file|loc|pragma)\s[^\n]*", re.DOTALL
)
_PIECE = re.compile(
    r"""\s*(?:(?P<brace>[{}])
    | (?P<label>[\w$]+):(?!:)
    | (?:\.(?:visible|weak|extern)\s+)*\.(?:entry|func)\s*(?:\((?P<results>[^)]*)\))?
      \s*(?P<function>[\w$]+)\s*(?:\((?P<parameters>[^)]*)\))?(?P<directives>[^{;]*);?
    | (?P<statement>[^;]*);)""",
    re.VERBOSE,
)
_STATEMENT = re.compile(r"(?:@(!?[%\w$]+)\s+)?(\S+)\s*(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,]+")
_VARIABLE = re.compile(
    r"(?:\.(?:visible|weak|extern) )*\.(?P<space>global|const|shared|local|param)"
    r"(?: \.align (?P<alignment>\d+))? \.[bsuf](?P<bits>\d+)(?: \.ptr.* \.align \d+)?"
    r" (?P<name>[\w$]+)(?P<extents>(?:\[\d*\])*)(?: = \{?(?P<values>[^{}]*)\}?)?"
)


class Statement(NamedTuple):
    guard: str | None
    opcode: str
    operands: list[str]
    text: str


class Label(NamedTuple):
    name: str


class PtxVariable(NamedTuple):
    name: str
    space: str
    alignment: int
    item_bytes: int
    nbytes: int
    """0 for dynamic shared memory."""
    values: list[str]


@dataclass
class PtxScope:
    registers: list[str] = field(default_factory=list)
    variables: list[PtxVariable] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)


Item: TypeAlias = Statement | Label | PtxScope


class PtxFunction(NamedTuple):
    results: list[PtxVariable]
    parameters: list[PtxVariable]
    most_threads: int | None
    body: PtxScope


class PtxModule(NamedTuple):
    variables: list[PtxVariable]
    functions: dict[str, PtxFunction]


def parse(text: str) -> PtxModule:
    scopes, functions, header = [PtxScope()], {}, None
    for piece in _PIECE.finditer(_IGNORED.sub("", text).rstrip()):
        if piece["function"]:
            header = piece
        elif piece["label"]:
            scopes[-1].items.append(Label(piece["label"]))
        elif piece["brace"] == "{":
            scopes.append(PtxScope())
            scopes[-2].items.append(scopes[-1])
        elif piece["brace"] == "}":
            if header is None or len(scopes) == 1:
                raise UnsupportedError("the simulator cannot read the PTX: a brace is astray")
            body = scopes.pop()
            if len(scopes) == 1:
                functions[header["function"]] = _function(header, body)
        elif statement := " ".join(piece["statement"].split()):
            _add(scopes[-1], statement)
    return PtxModule(scopes[0].variables, functions)


def elements(operand: str) -> list[str]:
    """The elements of a vector or a list. Any other operand is its own only element."""
    return [each for each in operand.strip("{}()").split(",") if each]


def _function(header: re.Match[str], body: PtxScope) -> PtxFunction:
    results, parameters = (
        [_variable(" ".join(each.split())) for each in elements((header[part] or "").strip())]
        for part in ("results", "parameters")
    )
    bound = re.search(r"\.(?:max|req)ntid([\s\d,]+)", header["directives"])
    most_threads = math.prod(map(int, bound[1].split(","))) if bound else None
    return PtxFunction(results, parameters, most_threads, body)


def _add(scope: PtxScope, text: str) -> None:
    """Add a declaration or an instruction to a scope."""
    if text.startswith(".reg"):
        for name, count in re.findall(r"[ ,]([%\w$]+)(?:<(\d+)>)?", text):
            scope.registers += [f"{name}{i}" for i in range(int(count))] if count else [name]
    elif text.startswith("."):
        scope.variables.append(_variable(text))
    else:
        found = _STATEMENT.fullmatch(text)
        assert found is not None
        operands = _OPERAND.findall(found[3].replace(" ", ""))
        scope.items.append(Statement(found[1], found[2], operands, text))


def _variable(text: str) -> PtxVariable:
    if not (found := _VARIABLE.fullmatch(text)):
        raise UnsupportedError(f"the simulator lacks the declaration `{text[:80]}`")
    item_bytes = int(found["bits"]) // 8
    count = math.prod(int(each or 0) for each in re.findall(r"\[(\d*)\]", found["extents"]))
    values = elements((found["values"] or "").replace(" ", ""))
    alignment = int(found["alignment"] or item_bytes)
    return PtxVariable(
        found["name"], found["space"], alignment, item_bytes, count * item_bytes, values
    )
