"""The statements of one C function, from those of the loop IR."""

import itertools
from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from byoc.codegen.c.arithmetic import RELATIONS, Arithmetic
from byoc.codegen.c.syntax import Lines, as_operand, element_type, listed, literal, value_type
from core_ir.dim import Atom, Dim, Operation, Symbol, symbols, terms
from core_ir.errors import UnsupportedError
from core_ir.expr import Apply, Expr, IndexValue, Literal, walk
from core_ir.loops import ir
from core_ir.loops.analysis import Messages, dims_in, is_unsigned_division
from core_ir.types import DType

_LONGEST_EXPRESSION = 72
"""A longer one gets a name, which keeps lines readable and their nesting within C's limits."""


def index_dtype_of(kernel: ir.Kernel) -> DType:
    """int32 if that holds a kernel's indices: GPUs and microcontrollers have no wider unit."""
    fits = not kernel.sizes and all(_magnitude(dim) < 2**31 for dim in dims_in(kernel.body))
    return DType.INT32 if fits else DType.INT64


def _magnitude(dim: Dim) -> int:
    """A bound on every intermediate value in the computation of `dim`."""
    total = inner = 0
    for monomial, coefficient in terms(dim):
        term = abs(coefficient)
        for atom in monomial:
            term *= max(1, *map(abs, atom.bounds))
            if isinstance(atom, Operation):
                inner = max(inner, _magnitude(atom.left), _magnitude(atom.right))
        total += term
    return max(total, inner)


class FunctionBody:
    """Renders loop IR as the body of one C function, into `lines`.

    A dialect of C overrides `statement`, `expression`, `loop`, `fail` and
    `index_dtype`. The symbolic `sizes` go by the names in `size_names`.
    """

    index_dtype = DType.INT64

    def __init__(self, sizes: Sequence[Symbol], arithmetic: Arithmetic, messages: Messages) -> None:
        self.lines = Lines()
        self.size_names = [f"n{position}" for position in range(len(sizes))]
        self._arithmetic, self.messages = arithmetic, messages
        self._atoms: ChainMap[Atom, str] = ChainMap(dict(zip(sizes, self.size_names, strict=True)))
        self._numbers = itertools.count()

    def block(self, block: ir.Block) -> None:
        for statement in block:
            self.statement(statement)

    def statement(self, statement: ir.Statement) -> None:
        """Write one statement. An override passes on those that C can express."""
        add = self.lines.add
        match statement:
            case ir.Define(variable, value):
                type_ = ("" if variable.is_mutable else "const ") + self.type_of(variable)
                add(f"{type_} {variable.name} = {self._value(value)};")
            case ir.DefineIndex(index, value):
                self.define_index(index, self._value(value))
            case ir.DefineBuffer(buffer, address):
                type_, value_ = f"{element_type(buffer.dtype)} *", as_operand(self._value(address))
                add(f"{type_}const {buffer.name} = ({type_})(intptr_t){value_};")
            case ir.Assign(variable, value):
                add(f"{variable.name} = {self._value(value)};")
            case ir.Allocate(buffer, size):
                add(f"{element_type(buffer.dtype)} {buffer.name}[{max(size, 1)}];")
            case ir.Store(buffer, offset, value, None):
                add(f"{buffer.name}[{self.index(offset)}] = {self._value(value)};")
            case ir.Store(buffer, offset, value, Expr() as mask):
                self.statement(ir.If(mask, (ir.Store(buffer, offset, value),)))
            case ir.CopyBytes(target, source, nbytes):
                arguments = self._pointer(target), self._pointer(source), self.index(nbytes)
                add(listed("memcpy", arguments, ";"))
            case ir.For():
                self.loop(statement, "0", self.index(statement.extent))
            case ir.If(condition, body):
                with self.nested(f"if ({self._value(condition)})"):
                    self.block(body)
            case ir.While(condition, body):
                with self.nested(f"while ({condition.name})"):
                    self.block(body)
            case ir.Fail(message):
                self.fail(message)

    def expression(self, expr: Expr, operands: list[str]) -> str:
        """The C for the root of `expr`, given the C for each of its operands."""
        match expr:
            case Literal():
                return literal(expr.value, expr.dtype)
            case IndexValue():
                return self.index(expr.dim)
            case ir.Variable(lanes=1):
                return expr.name
            case ir.Load(lanes=1):
                element = f"{expr.buffer.name}[{self.index(expr.offset)}]"
                element += " != 0" if expr.dtype == DType.BOOL else ""
                return f"{as_operand(operands[0])} ? {element} : 0" if operands else element
            case ir.Invoke():
                return self._invocation(expr, *operands)
            case Apply(lanes=1):
                return self._apply(expr, operands)
        raise UnsupportedError("C99 has no vectors: lower for a Machine whose vector_bytes is 0")

    def type_of(self, expr: Expr) -> str:
        return value_type(expr.dtype)

    def loop(self, loop: ir.For, begin: str, end: str) -> None:
        """Write a `for` loop that runs from the C value `begin` up to `end`."""
        i = loop.index.name
        self._hoist_divisions(loop.body)
        with self.nested(f"for ({value_type(self.index_dtype)} {i} = {begin}; {i} < {end}; {i}++)"):
            self._atoms[loop.index] = i
            self.block(loop.body)

    def define_index(self, index: Symbol, value: str) -> None:
        """Declare an index with this C value, for the rest of the current block."""
        self.lines.add(f"const {value_type(self.index_dtype)} {index.name} = {value};")
        self._atoms[index] = index.name

    def fail(self, message: str) -> None:
        """Write the code that ends the kernel with the status of this message."""
        self.lines.add(f"return {self.messages.status(message)};")

    @contextmanager
    def nested(self, head: str) -> Iterator[None]:
        """Open a block after `head`. The indices that are named in it end with it."""
        self._atoms = self._atoms.new_child()
        with self.lines.block(head):
            yield
        self._atoms = self._atoms.parents

    def index(self, dim: Dim) -> str:
        """The C for a size or an index. Each division, min and max is computed once."""
        return literal(dim, DType.INT64) if isinstance(dim, int) else dim.spelled(self._atom, " * ")

    def _hoist_divisions(self, block: ir.Block) -> None:
        """Divide by open sizes ahead of a loop. On a GPU that is a call, which spills registers."""
        for atom in (a for dim in dims_in(block) for monomial, _ in terms(dim) for a in monomial):
            if not isinstance(atom, Operation) or atom.kind != "//" or not symbols(atom.right):
                continue
            if all(symbol in self._atoms for symbol in symbols(atom.left, atom.right)):
                self._atom(atom)

    def _invocation(self, invoke: ir.Invoke, function: str) -> str:
        type_ = f"int32_t (*)({', '.join(['void *'] * len(invoke.addresses))})"
        pointers = list(map(self._pointer, invoke.addresses))
        return listed(f"(({type_})(intptr_t){as_operand(function)})", pointers)

    def _pointer(self, address: ir.Address) -> str:
        buffer, offset = address
        return buffer.name if offset == 0 else f"{buffer.name} + {as_operand(self.index(offset))}"

    def _atom(self, atom: Atom) -> str:
        """The C name of a symbol or an operation in an index, defined on first use."""
        if atom not in self._atoms:
            assert not isinstance(atom, Symbol), f"{atom} is used outside its scope"
            operands = [self.index(atom.left), self.index(atom.right)]
            if atom.kind == "//" and is_unsigned_division(atom):
                text = " / ".join(map(as_operand, operands))
            else:
                function = "floor_div" if atom.kind == "//" else atom.kind
                text = self._arithmetic.apply(function, self.index_dtype, operands)
            self._atoms[atom] = self._named(value_type(self.index_dtype), text)
        return self._atoms[atom]

    def _value(self, root: Expr) -> str:
        """The C for a whole expression. Common and long subexpressions get names."""
        parts = walk(root)
        uses = Counter(operand for part in parts for operand in part.operands)
        texts: dict[Expr, str] = {}
        for part in parts:
            text = self.expression(part, [texts[operand] for operand in part.operands])
            is_shared = uses[part] > 1 and not isinstance(part, Literal | ir.Variable)
            is_long = uses[part] > 0 and len(text) > _LONGEST_EXPRESSION
            texts[part] = self._named(self.type_of(part), text) if is_shared or is_long else text
        return texts[root]

    def _apply(self, expr: Apply, operands: list[str]) -> str:
        source = expr.arguments[0].dtype
        match expr.function, expr.arguments:
            case "select", _:
                return "{} ? {} : {}".format(*map(as_operand, operands))
            case "cast", _:
                return self._arithmetic.cast(operands[0], source, expr.dtype)
            case "bitcast", _:
                return self._arithmetic.bitcast(operands[0], source, expr.dtype)
            case relation, (IndexValue(), Literal()) | (Literal(), IndexValue()) if (
                relation in RELATIONS
            ):
                return f" {RELATIONS[relation]} ".join(operands)
            case "eq", (ir.Variable(dtype=DType.INT32), Literal()):
                return " == ".join(operands)
        return self._arithmetic.apply(expr.function, source, operands)

    def _named(self, type_: str, text: str) -> str:
        """Define a C constant with this value, and return its name."""
        name = f"t{next(self._numbers)}"
        self.lines.add(f"const {type_} {name} = {text};")
        return name
