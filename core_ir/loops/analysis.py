"""Analyses of the loop IR, dead code elimination, and what every renderer decides alike."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from core_ir.dim import (
    Dim,
    Operation,
    Symbol,
    bounds,
    one_if_at_most,
    symbols,
    terms,
)
from core_ir.expr import Apply, Expr, IndexValue, Literal, walk
from core_ir.loops import ir
from core_ir.traversal import post_order

_VERY_MANY = 1 << 20


def statements(block: ir.Block) -> Iterator[ir.Statement]:
    """Every statement, nested ones included, in the order written."""
    for statement in block:
        yield statement
        if isinstance(statement, ir.For | ir.If | ir.While | ir.Grid):
            yield from statements(statement.body)


def expressions(block: ir.Block) -> list[Expr]:
    """Every expression, once."""
    roots = (x for s in statements(block) for x in vars(s).values() if isinstance(x, Expr))
    return post_order(roots, lambda expr: expr.operands)


def read_in(block: ir.Block) -> Iterator[ir.Buffer]:
    """The buffers that a block may read."""
    return _accessed(block, is_written=False)


def written_in(block: ir.Block) -> Iterator[ir.Buffer]:
    """The buffers that a block may write."""
    return _accessed(block, is_written=True)


def _accessed(block: ir.Block, *, is_written: bool) -> Iterator[ir.Buffer]:
    for part in (*statements(block), *expressions(block)):
        if isinstance(part, ir.Load | ir.Store) and isinstance(part, ir.Store) == is_written:
            yield part.buffer
        elif isinstance(part, ir.CopyBytes):
            yield (part.target if is_written else part.source)[0]
        elif isinstance(part, ir.Invoke):
            yield from (buffer for buffer, _ in part.addresses)


def dims_in(block: ir.Block) -> list[Dim]:
    """A block's offsets, its loops' extents, and the indices that it takes the values of."""
    dims: list[Dim] = []
    for part in (*statements(block), *expressions(block)):
        if isinstance(part, ir.Load | ir.Store | ir.Prefetch):
            dims.append(part.offset)
        elif isinstance(part, ir.CopyBytes):
            dims += [part.target[1], part.source[1]]
        elif isinstance(part, ir.For):
            dims.append(part.extent)
        elif isinstance(part, IndexValue):
            dims.append(part.dim)
    return dims


def sizes_in(block: ir.Block) -> tuple[Symbol, ...]:
    """The symbols of the model that a block needs the values of."""
    return tuple(symbol for symbol in symbols(*dims_in(block)) if symbol.extent is None)


def without_dead_code(block: ir.Block) -> ir.Block:
    """Drop the definitions that nothing reads, and prefetches, which source code has no use for."""
    return _live_statements(block, set())


def _live_statements(block: ir.Block, used: set[object]) -> ir.Block:
    """The live statements, found backwards. `used` holds what the code that follows reads."""
    kept: list[ir.Statement] = []
    for statement in reversed(block):
        match statement:
            case ir.Prefetch():
                continue
            case ir.Define(name) | ir.DefineIndex(name) | ir.Allocate(name) if name not in used:
                continue
            case ir.While():
                statement = replace(statement, body=_live_statements(statement.body, used))
            case ir.For() | ir.If() | ir.Grid():
                if not (body := _live_statements(statement.body, used)):
                    continue
                statement = replace(statement, body=body)
        kept.append(statement)
        _note_uses(statement, used)
    return tuple(reversed(kept))


def _note_uses(statement: ir.Statement, used: set[object]) -> None:
    roots = (field for field in vars(statement).values() if isinstance(field, Expr))
    for part in (statement, *(expr for root in roots for expr in walk(root))):
        match part:
            case ir.Variable():
                used.add(part)
            case ir.Load() | ir.Store():
                used.update((part.buffer, *symbols(part.offset)))
            case ir.For():
                used.update(symbols(part.extent))
            case ir.CopyBytes(target, source, nbytes):
                used.update((target[0], source[0], *symbols(target[1], source[1], nbytes)))
            case ir.Invoke():
                for buffer, offset in part.addresses:
                    used.update((buffer, *symbols(offset)))
            case IndexValue():
                used.update(symbols(part.dim))


class Messages:
    """The table that a failing kernel's status points into."""

    def __init__(self) -> None:
        self._statuses: dict[str, int] = {}

    def status(self, message: str) -> int:
        """The status that a kernel returns to fail with this message. The first is 1."""
        return self._statuses.setdefault(message, len(self._statuses) + 1)

    @property
    def table(self) -> tuple[str, ...]:
        return tuple(self._statuses)


def parallel_loop(kernel: ir.Kernel) -> ir.For | None:
    """The loop that goes to the thread pool: a parallel one that is the kernel's whole body."""
    match kernel.body:
        case (ir.For(is_parallel=True) as loop,):
            return loop
    return None


def statements_run(block: ir.Block) -> Dim | None:
    """At most how many statements a block runs, by the model's sizes. None if nothing bounds it."""
    definitions = {s.variable: s.value for s in statements(block) if isinstance(s, ir.Define)}

    def times(statement: ir.For | ir.If) -> Dim:
        if isinstance(statement, ir.For):
            return bounds(statement.extent)[1] if _has_index(statement.extent) else statement.extent
        holds = _indicator(statement.condition, definitions)
        return 1 if holds is None else holds

    def count(block: ir.Block) -> Dim:
        return sum(times(s) * count(s.body) if isinstance(s, ir.For | ir.If) else 1 for s in block)

    if any(isinstance(statement, ir.While | ir.CopyBytes) for statement in statements(block)):
        return None
    total = count(block)
    return total if all(abs(coefficient) < _VERY_MANY for _, coefficient in terms(total)) else None


def _indicator(condition: Expr, definitions: Mapping[ir.Variable, Expr]) -> Dim | None:
    """A size that is 1 where a condition holds and else 0, if that only bounds a model's size."""
    match condition:
        case ir.Variable(is_mutable=False) if condition in definitions:
            return _indicator(definitions[condition], definitions)
        case Apply(function="not", arguments=(opposite,)):
            holds = _indicator(opposite, definitions)
            return None if holds is None else 1 - holds
        case Apply(_, "le", (IndexValue(dim=size), Literal(value=most))) if not _has_index(size):
            return one_if_at_most(size, int(most))
    return None


def _has_index(dim: Dim) -> bool:
    return any(symbol.extent is not None for symbol in symbols(dim))


def is_unsigned_division(division: Operation) -> bool:
    """Whether a floor division can be the machine's own, which truncates and may trap."""
    return bounds(division.left)[0] >= 0 and bounds(division.right)[0] > 0
