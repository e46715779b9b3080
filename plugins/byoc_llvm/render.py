"""A kernel of the loop IR as an LLVM module."""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from byoc_llvm.assembly import (
    INDEX,
    FunctionText,
    LlvmValue,
    Type,
    apply,
    bfloat16_dot,
    byte_dot,
    cast,
    constant,
    small_byte_dot,
)
from byoc_llvm.compiler import function_attributes
from byoc_llvm.cpu import Cpu, Level
from core_ir.dim import Atom, Dim, Symbol, Symbolic, terms
from core_ir.loops import ir
from core_ir.provisional import (
    BFLOAT16_DOT,
    BYTE_DOTS,
    SMALL_BYTE_DOT,
    Apply,
    Expr,
    IndexValue,
    Literal,
    Messages,
    expanded,
    is_unsigned_division,
    needs_libm,
    parallel_loop,
    statements_run,
)
from core_ir.types import DType
from json_runtime.native import Context

ENTRY = "byoc_kernel"
"""The name that the kernel is rendered under. The caller gives it its own."""
_WORTH_THREADS = 4096
"""Fewer statements are done before other threads would have picked them up."""


@dataclass(frozen=True)
class Rendered:
    text: str
    messages: tuple[str, ...]


def render(kernel: ir.Kernel, cpu: Cpu) -> Rendered:
    """Render a kernel as three functions: its body, a task that calls it, and the entry point."""
    body = _Body(kernel, cpu.level)
    if loop := parallel_loop(kernel):
        body.loop(loop, "%begin", "%end")
        entry = _parallel_entry(kernel, cpu.level, loop)
    else:
        body.block(kernel.body)
        entry = _serial_entry(kernel)
    body.f.do("ret i32 0")
    parameters = [
        f"ptr {'' if buffer in kernel.overlapping else 'noalias '}%{buffer.name}"
        for buffer in kernel.buffers
    ]
    parameters += [f"i64 %size{n}" for n in range(len(kernel.sizes))]
    functions = {
        f"internal i32 @body({', '.join(parameters)}, i64 %begin, i64 %end)": body.f,
        "internal i32 @task(ptr %closure, i64 %begin, i64 %end)": _task(kernel),
        f"i32 @{ENTRY}(ptr %buffers, ptr %sizes, ptr %context)": entry,
    }
    parts = [f"define {head} #0 {{\n{text}\n}}" for head, text in functions.items()]
    parts += [*body.f.declarations, f"attributes #0 = {{ nounwind {function_attributes(cpu)} }}"]
    return Rendered("\n\n".join(parts) + "\n", body.messages.table)


def _task(kernel: ir.Kernel) -> FunctionText:
    """The function that unpacks the closure, so that `body` can declare its buffers `noalias`."""
    f = FunctionText()
    buffers, sizes = (_item(f, "ptr", "%closure", n) for n in range(2))
    arguments = [f"ptr {_item(f, 'ptr', buffers, n)}" for n in range(len(kernel.buffers))]
    arguments += [f"i64 {_item(f, 'i64', sizes, n)}" for n in range(len(kernel.sizes))]
    status = f.named(f"call i32 @body({', '.join(arguments)}, i64 %begin, i64 %end)")
    f.do(f"ret i32 {status}")
    return f


def _serial_entry(kernel: ir.Kernel) -> FunctionText:
    f = FunctionText()
    if kernel.is_raw:
        start = "@body(ptr %buffers, ptr %sizes, ptr %context"
    else:
        start = f"@task(ptr {_closure(f)}"
    f.do(f"ret i32 {f.named(f'call i32 {start}, i64 0, i64 1)')}")
    return f


def _parallel_entry(kernel: ir.Kernel, level: Level, loop: ir.For) -> FunctionText:
    """The entry point that hands a loop's tasks to the context's thread pool.

    Where open sizes turn out to give it little work, it does that on the caller's thread.
    """
    body = _Body(kernel, level)
    f = body.f
    for n, size in enumerate(kernel.sizes):
        body.names[size] = _item(f, "i64", "%sizes", n)
    field = f.named(f"getelementptr i8, ptr %context, i64 {Context.parallel_for.offset}")
    closure, count = _closure(f), body.index(loop.extent)
    if isinstance(work := statements_run((loop,)), Symbolic):
        is_little = f.named(f"icmp ult i64 {body.index(work)}, {_WORTH_THREADS}")
        with body.when(LlvmValue(Type(DType.BOOL), is_little)):
            f.do(f"ret i32 {f.named(f'call i32 @task(ptr {closure}, i64 0, i64 {count})')}")
            f.start(f.fresh("unreachable"))
    arguments = f"ptr %context, ptr @task, ptr {closure}, i64 {count}"
    status = f.named(f"call i32 {f.named(f'load ptr, ptr {field}')}({arguments})")
    f.do(f"ret i32 {status}")
    return f


def _closure(f: FunctionText) -> str:
    """Put the buffers and the sizes in one struct on the stack, and return its address."""
    closure = f.allocate("[2 x ptr]", 8)
    for n, pointer in enumerate(("%buffers", "%sizes")):
        f.do(f"store ptr {pointer}, ptr {f.named(f'getelementptr ptr, ptr {closure}, i64 {n}')}")
    return closure


def _item(f: FunctionText, type_: str, array: str, position: int) -> str:
    """Load one element of an array."""
    address = f.named(f"getelementptr {type_}, ptr {array}, i64 {position}")
    return f.named(f"load {type_}, ptr {address}")


class _Body:
    """Renders statements and expressions of the loop IR into one LLVM function."""

    def __init__(self, kernel: ir.Kernel, level: Level) -> None:
        self.f, self.level = FunctionText(), level
        self.messages = Messages()
        self.names: ChainMap[object, str] = ChainMap(
            {size: f"%size{n}" for n, size in enumerate(kernel.sizes)}
            | {buffer: f"%{buffer.name}" for buffer in kernel.buffers}
        )
        """The registers in scope, by the variable, index or address that they hold."""

    def block(self, block: ir.Block) -> None:
        for statement in block:
            self._statement(statement, {})

    def loop(self, loop: ir.For, begin: str, end: str) -> None:
        f = self.f
        top, step, after = f.fresh("loop"), f.fresh("step"), f.fresh("after")
        counter, following = f.fresh("%i"), f.fresh("%next")
        before = f.block
        f.do(f"br i1 {f.named(f'icmp slt i64 {begin}, {end}')}, label %{top}, label %{after}")
        f.start(top)
        f.do(f"{counter} = phi i64 [{begin}, %{before}], [{following}, %{step}]")
        with self._scope():
            self.names[loop.index] = counter
            self.block(loop.body)
        f.do(f"br label %{step}")
        f.start(step)
        f.do(f"{following} = add nuw nsw i64 {counter}, 1")
        f.do(f"br i1 {f.named(f'icmp slt i64 {following}, {end}')}, label %{top}, label %{after}")
        f.start(after)

    def index(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return str(dim)
        if dim not in self.names:
            total = None
            for monomial, coefficient in terms(dim):
                term = str(coefficient)
                for atom in monomial:
                    factor = self._atom(atom)
                    term = factor if term == "1" else self.f.named(f"mul nsw i64 {factor}, {term}")
                total = self.f.named(f"add nsw i64 {total}, {term}") if total else term
            self.names[dim] = total or "0"
        return self.names[dim]

    def _atom(self, atom: Atom) -> str:
        if atom not in self.names:
            assert not isinstance(atom, Symbol), f"{atom} is used outside its scope"
            a, b = (LlvmValue(INDEX, self.index(dim)) for dim in (atom.left, atom.right))
            if atom.kind != "//":
                result = apply(self.f, atom.kind, INDEX, [a, b]).name
            elif is_unsigned_division(atom):
                result = self.f.named(f"udiv {a}, {b.name}")
            else:
                result = self._floor_divide(a, b)
            self.names[atom] = result
        return self.names[atom]

    def _floor_divide(self, a: LlvmValue, b: LlvmValue) -> str:
        f = self.f
        quotient, rest = (apply(f, name, INDEX, [a, b]) for name in ("div", "rem"))
        is_negative = f.named(f"icmp slt i64 {f.named(f'xor {a}, {b.name}')}, 0")
        was_rounded_up = f.named(f"and i1 {is_negative}, {f.named(f'icmp ne {rest}, 0')}")
        return f.named(f"add {quotient}, {f.named(f'sext i1 {was_rounded_up} to i64')}")

    def _statement(self, statement: ir.Statement, done: dict[Expr, LlvmValue]) -> None:
        f = self.f
        match statement:
            case ir.Define(variable, value) if variable.is_mutable:
                self.names[variable] = f.allocate(_type(variable), 64)
                self._statement(ir.Assign(variable, value), done)
            case ir.Define(name, value) | ir.DefineIndex(name, value):
                self.names[name] = self._value(value, done).name
            case ir.DefineBuffer(buffer, pointer):
                self.names[buffer] = f.named(f"inttoptr {self._value(pointer, done)} to ptr")
            case ir.Assign(variable, value):
                f.do(f"store {self._value(value, done)}, ptr {self.names[variable]}")
            case ir.Allocate(buffer, size):
                element = Type(buffer.dtype).in_memory
                self.names[buffer] = f.allocate(f"[{size} x {element}]", 64)
            case ir.Store():
                self._store(statement, done)
            case ir.CopyBytes(target, source, nbytes):
                pointers = (f"ptr {self._address(*address)}" for address in (target, source))
                length = f"i64 {self.index(nbytes)}"
                f.call_void("llvm.memcpy.p0.p0.i64", *pointers, length, "i1 false")
            case ir.Prefetch(buffer, offset):
                address = f"ptr {self._address(buffer, offset)}"
                f.call_void("llvm.prefetch.p0", address, "i32 0", "i32 2", "i32 1")
            case ir.For():
                self.loop(statement, "0", self.index(statement.extent))
            case ir.If(condition, body):
                with self.when(self._value(condition, done)):
                    self.block(body)
            case ir.While():
                self._repeat(statement)
            case ir.Fail(message):
                f.do(f"ret i32 {self.messages.status(message)}")
                f.start(f.fresh("unreachable"))

    def _repeat(self, loop: ir.While) -> None:
        top = self.f.fresh("while")
        self.f.do(f"br label %{top}")
        self.f.start(top)
        with self.when(self._value(loop.condition, {})):
            self.block(loop.body)
            self.f.do(f"br label %{top}")
            self.f.start(self.f.fresh("unreachable"))

    def _store(self, store: ir.Store, done: dict[Expr, LlvmValue]) -> None:
        value = self._value(store.value, done)
        value = cast(self.f, value, value.type.in_memory.dtype)
        address, alignment = self._address(store.buffer, store.offset), store.buffer.dtype.itemsize
        if store.mask is None:
            self.f.do(f"store {value}, ptr {address}, align {alignment}")
        else:
            name, mask = f"llvm.masked.store.{value.type.suffix}.p0", self._value(store.mask, done)
            if self.level.has_narrowing_stores and not value.type.dtype.is_float:
                mask = _opaque_mask(self.f, mask)
            self.f.call_void(name, value, f"ptr align {alignment} {address}", mask)

    def _value(self, expr: Expr, done: dict[Expr, LlvmValue]) -> LlvmValue:
        if expr not in done:
            done[expr] = self._compute(expr, done)
        return done[expr]

    def _compute(self, expr: Expr, done: dict[Expr, LlvmValue]) -> LlvmValue:
        """Emit the instructions of one expression. `done` holds those of this statement so far."""
        f, type_ = self.f, _type(expr)
        match expr:
            case Literal():
                return constant(type_, expr.value)
            case IndexValue():
                return LlvmValue(INDEX, self.index(expr.dim))
            case ir.Variable(is_mutable=True):
                return f.value(type_, f"load {type_}, ptr {self.names[expr]}")
            case ir.Variable():
                return LlvmValue(type_, self.names[expr])
            case ir.Load():
                return cast(f, self._load(expr, done), expr.dtype)
            case ir.Vector(elements=(element,)):
                return self._in_all_lanes(element, expr.lanes, done)
            case ir.Vector():
                vector = LlvmValue(type_, "poison")
                for lane, element in enumerate(expr.elements):
                    scalar = self._value(element, done)
                    vector = f.value(type_, f"insertelement {vector}, {scalar}, i32 {lane}")
                return vector
            case ir.Invoke():
                return self._invoke(expr, done)
            case ir.Shuffle():
                return self._shuffle(expr, [self._value(v, done) for v in expr.vectors])
        assert isinstance(expr, Apply)
        if (simpler := expanded(expr)) is not None:
            value, rare = self._value(simpler, done), needs_libm(expr)
            return value if rare is None else self._from_libm_where(rare, expr, value, done)
        operands = [self._in_all_lanes(a, expr.lanes, done) for a in expr.arguments]
        if expr.function in BYTE_DOTS.values():
            return byte_dot(f, self.level, *operands)
        if expr.function == BFLOAT16_DOT:
            return bfloat16_dot(f, *operands)
        if expr.function == SMALL_BYTE_DOT:
            return small_byte_dot(f, self.level, *operands)
        return apply(f, expr.function, type_, operands)

    def _from_libm_where(
        self, rare: Expr, expr: Apply, usual: LlvmValue, done: dict[Expr, LlvmValue]
    ) -> LlvmValue:
        """Take `expr` from libm in the `rare` lanes, behind a branch that is seldom taken."""
        f, mask, bits = self.f, self._value(rare, done), f"i{expr.lanes}"
        operands = [self._in_all_lanes(a, expr.lanes, done) for a in expr.arguments]
        is_any = f"icmp ne {bits} {f.named(f'bitcast {mask} to {bits}')}, 0"
        skipped = f.block
        with self.when(f.value(Type(DType.BOOL), is_any)):
            exact = apply(f, expr.function, usual.type, operands)
            mixed, taken = apply(f, "select", usual.type, [mask, exact, usual]), f.block
        choices = f"[{mixed.name}, %{taken}], [{usual.name}, %{skipped}]"
        return f.value(usual.type, f"phi {usual.type} {choices}")

    def _invoke(self, invoke: ir.Invoke, done: dict[Expr, LlvmValue]) -> LlvmValue:
        function = self.f.named(f"inttoptr {self._value(invoke.function, done)} to ptr")
        pointers = ", ".join(f"ptr {self._address(*address)}" for address in invoke.addresses)
        return self.f.value(_type(invoke), f"call i32 {function}({pointers})")

    def _in_all_lanes(self, expr: Expr, lanes: int, done: dict[Expr, LlvmValue]) -> LlvmValue:
        """The value of an expression, splat to `lanes` if it is a scalar."""
        type_ = Type(expr.dtype, lanes)
        if isinstance(expr, Literal):
            return constant(type_, expr.value)
        value = self._value(expr, done)
        if expr.lanes == lanes:
            return value
        first = self.f.value(type_, f"insertelement {type_} poison, {value}, i32 0")
        picks = constant(type_.of(DType.INT32), 0)
        return self.f.value(type_, f"shufflevector {first}, {type_} poison, {picks}")

    def _shuffle(self, expr: ir.Shuffle, vectors: list[LlvmValue]) -> LlvmValue:
        first, last = vectors[0], vectors[-1]
        if expr.lanes == 1:
            return self.f.value(_type(expr), f"extractelement {first}, i32 {expr.picks[0]}")
        picks = f"<{expr.lanes} x i32> <{', '.join(f'i32 {pick}' for pick in expr.picks)}>"
        return self.f.value(_type(expr), f"shufflevector {first}, {last}, {picks}")

    def _load(self, load: ir.Load, done: dict[Expr, LlvmValue]) -> LlvmValue:
        f, type_ = self.f, _type(load).in_memory
        address, alignment = self._address(load.buffer, load.offset), load.dtype.itemsize
        plain = f"load {type_}, ptr {address}, align {alignment}"
        if load.mask is None:
            return f.value(type_, plain)
        mask, zero = self._value(load.mask, done), constant(type_, 0)
        if load.mask.lanes > 1:
            name = f"llvm.masked.load.{type_.suffix}.p0"
            return f.call(type_, name, f"ptr align {alignment} {address}", mask, zero)
        skipped = f.block
        with self.when(mask):
            loaded, taken = f.named(plain), f.block
        return f.value(type_, f"phi {type_} [{loaded}, %{taken}], [{zero.name}, %{skipped}]")

    def _address(self, buffer: ir.Buffer, offset: Dim) -> str:
        """An element's address: a base that neighbouring accesses share, plus a displacement."""
        element = Type(buffer.dtype).in_memory
        displacement = dict(terms(offset)).get((), 0)
        base, varying = self.names[buffer], offset - displacement
        if isinstance(varying, Symbolic):
            if (buffer, varying) not in self.names:
                instruction = f"getelementptr {element}, ptr {base}, i64 {self.index(varying)}"
                self.names[buffer, varying] = self.f.named(instruction)
            base = self.names[buffer, varying]
        return self.f.named(f"getelementptr {element}, ptr {base}, i64 {displacement}")

    @contextmanager
    def when(self, condition: LlvmValue) -> Iterator[None]:
        then, after = self.f.fresh("then"), self.f.fresh("after")
        self.f.do(f"br {condition}, label %{then}, label %{after}")
        self.f.start(then)
        with self._scope():
            yield
        self.f.do(f"br label %{after}")
        self.f.start(after)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents


def _opaque_mask(f: FunctionText, mask: LlvmValue) -> LlvmValue:
    """The same mask, with a value that LLVM cannot see.

    Where LLVM 22 finds that a narrowing store has one lane, it writes that lane at its old width,
    and so past its end.
    """
    bits = f"i{mask.type.lanes}"
    word = f.named(f"zext {bits} {f.named(f'bitcast {mask} to {bits}')} to i64")
    word = f.named(f'call i64 asm "", "=r,0"(i64 {word}) nounwind memory(none)')
    return f.value(
        mask.type, f"bitcast {bits} {f.named(f'trunc i64 {word} to {bits}')} to {mask.type}"
    )


def _type(expr: Expr) -> Type:
    return Type(expr.dtype, expr.lanes)
