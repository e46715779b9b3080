"""The loop IR as text, for people to read. Nothing parses it."""

from collections.abc import Iterable, Iterator

from core_ir.expr import Apply, Expr, IndexValue, Literal
from core_ir.loops import ir
from core_ir.loops.instruction_sets import Targets

__all__ = ["kernel_text"]

_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "and": "&",
    "or": "|",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
}


def kernel_text(name: str, kernel: ir.Kernel) -> str:
    parameters = [
        *(f"{b.name}: {b.dtype}" for b in kernel.buffers),
        *(s.text for s in kernel.sizes),
    ]
    text = "\n".join([f"kernel {name}({', '.join(parameters)}):", *_lines(kernel.body), ""])
    return text.replace("$", "")  # how a `Dim` marks an index


def _lines(block: ir.Block) -> Iterator[str]:
    for statement in block:
        yield f"  {_head(statement)}"
        if isinstance(statement, ir.For | ir.If | ir.While | ir.Grid):
            yield from (f"  {line}" for line in _lines(statement.body))


def _head(statement: ir.Statement) -> str:
    """A statement's own line, without its body."""
    match statement:
        case ir.Define(variable, value):
            return f"{'var' if variable.is_mutable else 'let'} {variable.name} = {_value(value)}"
        case ir.DefineIndex(index, value):
            return f"index {index.name} = {_value(value)}"
        case ir.DefineBuffer(buffer, address):
            return f"buffer {buffer.name}: {buffer.dtype} at {_value(address)}"
        case ir.Assign(variable, value):
            return f"{variable.name} = {_value(value)}"
        case ir.Allocate(buffer, size):
            return f"local {buffer.name}: {buffer.dtype}[{size}]"
        case ir.Share(buffer, size, offset):
            place = "" if offset is None else f" at {offset}"
            return f"shared {buffer.name}: {buffer.dtype}[{size}]{place}"
        case ir.Store(buffer, offset, value, mask):
            return f"{_at((buffer, offset))} = {_value(value)}{_where(mask)}"
        case ir.CopyBytes(target, source, nbytes):
            return f"copy {nbytes} bytes from {_at(source)} to {_at(target)}"
        case ir.Prefetch(buffer, offset):
            return f"prefetch {_at((buffer, offset))}"
        case ir.For(index, _, is_parallel):
            return f"{'parallel' if is_parallel else 'for'} {index.name} < {index.extent}:"
        case ir.If(condition):
            return f"if {_value(condition)}:"
        case ir.While(condition):
            return f"while {condition.name}:"
        case ir.Fail(message):
            return f"fail {message!r}"
        case ir.Combine(variable, combiner):
            return f"combine {variable.name} by {combiner}"
        case ir.Barrier():
            return "barrier"
        case ir.Grid(block, thread, team, _, shared):
            extents = f"{block.name} < {block.extent}, {thread.name} < {thread.extent}"
            return f"grid {extents}, teams of {team}{_sharing(shared)}:"
        case ir.Launch(kernel, blocks, threads, shared):
            return f"launch {kernel} on {blocks} blocks of {threads}{_sharing(shared)}"


def _value(expr: Expr) -> str:
    match expr:
        case Literal():
            return str(expr.value)
        case IndexValue():
            return str(expr.dim)
        case ir.Variable():
            return expr.name
        case ir.Load():
            lanes = "" if expr.lanes == 1 else f"x{expr.lanes}"
            return f"{_at((expr.buffer, expr.offset))}{lanes}{_where(expr.mask)}"
        case Apply(function="cast" | "bitcast"):
            return _call(f"{expr.function}_{expr.dtype}", expr.arguments)
        case Apply() if expr.function in _OPERATORS:
            return f" {_OPERATORS[expr.function]} ".join(map(_operand, expr.arguments))
        case Apply():
            return _call(expr.function, expr.arguments)
        case Targets():
            return f"targets({expr.instruction_set.name})"
        case ir.Exchange():
            return f"exchange({_value(expr.value)}, {expr.distance})"
        case ir.Shuffle():
            return f"{_call('shuffle', expr.vectors)}{list(expr.picks)}"
        case ir.Invoke():
            return f"invoke {_operand(expr.function)}({', '.join(map(_at, expr.addresses))})"
    return _call(f"vector{expr.lanes}", expr.operands)


def _operand(expr: Expr) -> str:
    text = _value(expr)
    is_infix = isinstance(expr, Apply) and expr.function in _OPERATORS
    return f"({text})" if is_infix or (isinstance(expr, IndexValue) and " " in text) else text


def _call(function: str, arguments: Iterable[Expr]) -> str:
    return f"{function}({', '.join(map(_value, arguments))})"


def _at(address: ir.Address) -> str:
    return f"{address[0].name}[{address[1]}]"


def _where(mask: Expr | None) -> str:
    return "" if mask is None else f" where {_operand(mask)}"


def _sharing(nbytes: int) -> str:
    return f", sharing {nbytes} bytes" if nbytes else ""
