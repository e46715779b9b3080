"""From text to a module.

module     = {constant | "baked" @name,+ | "outputs" name,+ | "state" name "=" name
             | "func" function}
constant   = "const" @name ":" type "=" (literal | "base64" string)
function   = name "(" (definition ["=" operand]),* ")" ["on" name] "{" {node} "return" operand,* "}"
node       = [definition,+ "="] name "(" (operand | "_" | name "=" literal),* ")" ["on" name]
             ["from" (name name),+] ["opaque" string string] {"body" function}
definition = %name ["~" name] [":" type ["on_device" name]]
operand    = %name ["~" name] | @name | dtype "(" literal ")"
type       = dtype "[" dim,* "]"
"""

import base64
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from core_ir.builder import Builder
from core_ir.dim import bounds
from core_ir.dim_text import parse_dim
from core_ir.errors import ModelError
from core_ir.graph import (
    BIND_SIZES,
    CALL,
    DEVICE_COPY,
    MAIN,
    ON_DEVICE,
    Constant,
    Foreign,
    Function,
    IRModule,
    Node,
    Origin,
    Value,
)
from core_ir.op import all_ops, find_op
from core_ir.text.literals import PLAIN_NAME, STRING, elements, name_text, parse_atom
from core_ir.types import HOST, MAX_REPEATS, Array, DType, TensorType
from core_ir.verify import result_types

T = TypeVar("T")

_BLANK = re.compile(r"(?:\s|#.*)*")
_PIECE = re.compile(rf"{STRING.pattern}|[^#\n]")
Label: TypeAlias = tuple[str, str]
"""A value's name, and the suffix that tells it from its namesakes."""
Scope: TypeAlias = dict[Label, Value]
Placed: TypeAlias = tuple[TensorType, str]
"""A value's type and its device."""


class Scanner:
    """A cursor over text, whose errors give a line and a column."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        self._advance(0)

    @property
    def is_done(self) -> bool:
        return self.position == len(self.text)

    def peek(self, mark: str) -> bool:
        return self.text.startswith(mark, self.position)

    def accept(self, mark: str) -> bool:
        """Pass over a punctuation mark or a whole word, if it is next."""
        word = PLAIN_NAME.match(self.text, self.position)
        if is_next := word[0] == mark if word else self.peek(mark):
            self._advance(self.position + len(mark))
        return is_next

    def expect(self, mark: str) -> None:
        if not self.accept(mark):
            raise self.unexpected(repr(mark))

    def name(self, what: str = "a name") -> str:
        """A plain or a quoted name."""
        found = PLAIN_NAME.match(self.text, self.position) or STRING.match(self.text, self.position)
        if not found:
            raise self.unexpected(what)
        with self.blaming():
            name: str = json.loads(found[0]) if self.peek('"') else found[0]
        self._advance(found.end())
        return name

    def phrase(self, convert: Callable[[str], T], what: str) -> T:
        """Convert the text up to the next comma, closing bracket or end of the line."""
        end, depth = self.position, 0
        while (piece := _PIECE.match(self.text, end)) and (depth or piece[0] not in ",)]}"):
            depth += (piece[0] == "(") - (piece[0] == ")")
            end = piece.end()
        if end == self.position:
            raise self.unexpected(what)
        with self.blaming():
            result = convert(self.text[self.position : end].rstrip())
        self._advance(end)
        return result

    def several(self, item: Callable[[], T]) -> list[T]:
        """One item or more, with commas between them."""
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def enclosed(self, brackets: str, item: Callable[[], T]) -> list[T]:
        """Any number of items, between "()" or "[]"."""
        self.expect(brackets[0])
        items = [] if self.peek(brackets[1]) else self.several(item)
        self.expect(brackets[1])
        return items

    def unexpected(self, wanted: str) -> ModelError:
        rest = self.text[self.position : self.position + 20].split()
        return self.error(f"expected {wanted}, found {repr(rest[0]) if rest else 'the end'}")

    def error(self, message: str, position: int | None = None) -> ModelError:
        before = self.text[: self.position if position is None else position]
        line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
        return ModelError(f"line {line}, column {column}: {message}")

    @contextmanager
    def blaming(self, position: int | None = None) -> Iterator[None]:
        """Raise an error in the block as a `ModelError` with a line and a column."""
        try:
            yield
        except (ModelError, ValueError, OverflowError) as error:
            raise self.error(str(error), position) from None

    def _advance(self, position: int) -> None:
        blank = _BLANK.match(self.text, position)
        assert blank
        self.position = blank.end()


def parse(text: str) -> IRModule:
    """The module that `text` spells, not yet verified. Errors give their line and column."""
    parser = _Parser(text)
    try:
        return parser.module()
    except RecursionError:
        raise parser.error("the nesting is too deep") from None


class _Parser(Scanner):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._constants: dict[str, Constant] = {}
        self._functions: dict[str, Function] = {}
        self._defaults: dict[str, Constant] = {}

    def module(self) -> IRModule:
        baked: list[str] = []
        output_names: list[str] = []
        states: dict[str, str] = {}
        while not self.is_done:
            start = self.position
            if self.accept("const"):
                self._declare(self._constants, self._constant(), start)
            elif self.accept("func"):
                self._declare(self._functions, self._function(), start)
            elif self.accept("baked"):
                baked += self.several(self._constant_name)
            elif self.accept("outputs"):
                output_names += self.several(self.name)
            elif self.accept("state"):
                name = self.name()
                self.expect("=")
                states[name] = self.name()
            else:
                raise self.unexpected("'const', 'func', 'baked', 'outputs' or 'state'")
        names = tuple(output_names)
        return IRModule(self._functions, names, self._defaults, frozenset(baked), states)

    def _declare(self, table: dict[str, Any], item: Constant | Function, start: int) -> None:
        if table.setdefault(item.name, item) is not item:
            raise self.error(f"{item.name!r} is defined twice", start)

    def _constant_name(self) -> str:
        self.expect("@")
        return self.name()

    def _constant(self) -> Constant:
        name = self._constant_name()
        self.expect(":")
        start, type_ = self.position, self._type()
        if not type_.is_static:
            raise self.error(f"a constant cannot have the symbolic type {type_}", start)
        self.expect("=")
        return Constant.of(name, self._contents(type_))

    def _contents(self, type_: TensorType) -> Array:
        start, shape = self.position, [dim for dim in type_.shape if isinstance(dim, int)]
        if self.accept("elided"):
            raise self.error("this constant's contents were elided from the text", start)
        contents = self._bytes() if self.accept("base64") else self._literal()
        with self.blaming(start):
            if isinstance(contents, bytes):
                flat = np.frombuffer(contents, type_.dtype.numpy)
            elif isinstance(contents, tuple):
                flat = elements(list(np.array(contents, object).flat), type_.dtype)
            elif math.prod(shape) > MAX_REPEATS:
                raise ValueError(f"one element cannot be repeated more than {MAX_REPEATS} times")
            else:
                return np.broadcast_to(elements([contents], type_.dtype)[0], shape)
            if flat.size != type_.size:
                raise ValueError(f"{type_} has {type_.size} elements, not {flat.size}")
            return flat.reshape(shape)

    def _bytes(self) -> bytes:
        start, encoded = self.position, self.name("a string")
        with self.blaming(start):
            return base64.b64decode(encoded, validate=True)

    def _literal(self) -> Any:
        if self.peek("["):
            return tuple(self.enclosed("[]", self._literal))
        return self.phrase(parse_atom, "a literal")

    def _type(self) -> TensorType:
        start, dtype = self.position, self._dtype("a type")
        shape = tuple(self.enclosed("[]", lambda: self.phrase(parse_dim, "a size")))
        if any(bounds(dim)[1] < 0 for dim in shape):
            raise self.error("a size cannot be negative", start)
        type_ = TensorType(dtype, shape)
        with self.blaming(start):
            type_.require_within_limits()
        return type_

    def _placed_type(self) -> Placed:
        return self._type(), self.name("a device") if self.accept(ON_DEVICE) else HOST

    def _dtype(self, what: str) -> DType:
        if (dtype := next(filter(self.accept, DType), None)) is None:
            raise self.unexpected(what)
        return dtype

    def _function(self) -> Function:
        scope: Scope = {}
        name = self.name()
        params = self.enclosed("()", lambda: self._param(scope, may_have_default=name == MAIN))
        target = self.name() if self.accept("on") else None
        self.expect("{")
        nodes = []
        while not self.accept("return"):
            if not self.peek("%") and not self.peek(BIND_SIZES):
                raise self.unexpected("a node or 'return'")
            nodes.append(self._node(scope) if self.peek("%") else self._application(scope))
        results = [] if self.peek("}") else self.several(lambda: self._operand(scope))
        self.expect("}")
        return Function(name, tuple(params), tuple(nodes), tuple(results), target)

    def _param(self, scope: Scope, may_have_default: bool) -> Value:
        start, label = self.position, self._label()
        self.expect(":")
        param = self._define(scope, label, self._placed_type(), start)
        if may_have_default and self.accept("="):
            self._defaults[param.name] = self._constant_operand()
        return param

    def _node(self, scope: Scope) -> Node:
        start = self.position
        heads = self.several(
            lambda: (self._label(), self._placed_type() if self.accept(":") else None)
        )
        self.expect("=")
        op_start, node = self.position, self._application(scope)
        with self.blaming(op_start):
            if node.op in all_ops():
                node = replace(node, attrs=find_op(node.op).complete(node.inputs, node.attrs))
            types = [type_ for _, type_ in heads if type_]
            if len(types) < len(heads):
                types = [(t, self._device_of(node)) for t in result_types(node, self._functions)]
            if len(types) != len(heads):
                raise ValueError(f"{node.op} has {len(types)} results, not {len(heads)}")
        outputs = (
            self._define(scope, label, written or inferred, start)
            for (label, written), inferred in zip(heads, types, strict=True)
        )
        return replace(node, outputs=tuple(outputs))

    def _device_of(self, node: Node) -> str:
        """The device of a well-typed node's results, where the text does not give it."""
        if node.op == DEVICE_COPY:
            return str(node.attrs["device"])
        like = self._functions[node.attrs["callee"]].results if node.op == CALL else node.operands
        return next((value.device for value in like if not isinstance(value, Constant)), HOST)

    def _application(self, scope: Scope) -> Node:
        """Parse all of a node but its outputs."""
        inputs: list[Value | None] = []
        attrs: dict[str, Any] = {}
        op = self.name("an op")
        self.enclosed("()", lambda: self._argument(scope, inputs, attrs))
        target = self.name() if self.accept("on") else None
        origins = self.several(self._origin) if self.accept("from") else []
        foreign = (
            Foreign(reason=self.name(), proto=self._bytes()) if self.accept("opaque") else None
        )
        bodies = []
        while self.accept("body"):
            bodies.append(self._function())
        return Node(op, tuple(inputs), (), attrs, tuple(origins), tuple(bodies), foreign, target)

    def _argument(self, scope: Scope, inputs: list[Value | None], attrs: dict[str, Any]) -> None:
        start = self.position
        if self.peek("%") or self.peek("@") or any(self.peek(f"{dtype}(") for dtype in DType):
            inputs.append(self._operand(scope))
        elif self.accept("_"):
            inputs.append(None)
        elif (name := self.name("an operand or an attribute")) in attrs:
            raise self.error(f"the attribute {name!r} is given twice", start)
        elif self.accept("="):
            attrs[name] = self._literal()
        else:
            raise self.error(f"expected an operand or an attribute, found {name!r}", start)

    def _origin(self) -> Origin:
        return Origin(op=self.name("an ONNX op"), node=self.name("the name of an ONNX node"))

    def _operand(self, scope: Scope) -> Value:
        if not self.peek("%"):
            return self._constant_operand()
        start, label = self.position, self._label()
        if label not in scope:
            raise self.error(f"{_shown(label)} is not defined", start)
        return scope[label]

    def _constant_operand(self) -> Constant:
        start = self.position
        if self.peek("@"):
            if (name := self._constant_name()) not in self._constants:
                raise self.error(f"@{name_text(name)} is not defined", start)
            return self._constants[name]
        dtype = self._dtype("an operand")
        self.expect("(")
        element = self.phrase(lambda text: elements([parse_atom(text)], dtype), "a number")
        self.expect(")")
        return Builder().scalar(element.item(), dtype)

    def _label(self) -> Label:
        self.expect("%")
        return self.name(), self.name() if self.accept("~") else ""

    def _define(self, scope: Scope, label: Label, placed: Placed, start: int) -> Value:
        if label in scope:
            raise self.error(f"{_shown(label)} is defined twice", start)
        type_, device = placed
        scope[label] = Value(label[0], type_, device=device)
        return scope[label]


def _shown(label: Label) -> str:
    name, suffix = label
    return f"%{name_text(name)}" + (f"~{name_text(suffix)}" if suffix else "")
