"""Making `if` and `while` nodes, and the rules that their types obey.

The bodies that are handed in here are open: they read the values around them directly. Those
become operands of the node, and parameters of its bodies.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

from core_ir.builder import Builder
from core_ir.dim import Dim, Symbol, Symbolic, as_symbol, symbols
from core_ir.errors import ModelError, UnsupportedError
from core_ir.graph import BIND_SIZES, IF, WHILE, Constant, Function, Node, Origin, Value
from core_ir.rewrite import rewired, without_dead_nodes
from core_ir.types import DType, TensorType

__all__ = ["if_node", "while_node"]

NewSize: TypeAlias = Callable[[int, int], Symbolic]
"""Gives the symbol for an extent that only a run can tell, by the output's position and axis."""
T = TypeVar("T")
MAX_NESTING = 40
"""Protobuf itself reads no file whose subgraphs go deeper than 32."""
MAX_NESTED_LOOPS = 8
"""A loop's body is typed until its carried sizes settle, so each level may double the work."""


class MisfitError(ModelError):
    """An op does not fit the types of its operands. That is no fault in a branch never taken."""


def if_node(
    condition: Value, branches: Sequence[Function], names: Sequence[str], new_size: NewSize
) -> Node:
    """Make an `if` node. `branches` have no parameters, and `names` are those of the outputs."""
    arguments, (yes, no) = _closed(branches)
    local = {*yes.binders, *no.binders}
    sizes = _Sizes(new_size)
    outputs = []
    for position, (name, a, b) in enumerate(zip(names, yes.results, no.results, strict=True)):
        _require_alike(a.type, b.type, f"its branches give {a.type} and {b.type} for {name!r}")
        agreed = [
            x if x == y and local.isdisjoint(symbols(x)) else None
            for x, y in zip(a.shape, b.shape, strict=True)
        ]
        outputs.append(Value(name, sizes.filled(position, a.dtype, agreed)))
    return Node(IF, (condition, *arguments), tuple(outputs), sizes.attrs, bodies=(yes, no))


def fitting_branches(
    makers: Sequence[Callable[[], Function]],
    new_size: Callable[[str], Symbolic],
    origins: tuple[Origin, ...],
) -> list[Function]:
    """Make the branches of an `if`. One that does not fit its sizes fails any run that takes it."""
    made: list[Function | MisfitError] = []
    for make in makers:
        try:
            made.append(make())
        except MisfitError as error:
            made.append(error)
    errors = [branch for branch in made if isinstance(branch, MisfitError)]
    if len(errors) == len(made):
        raise errors[0]
    other = next(branch for branch in made if isinstance(branch, Function))
    return [
        branch
        if isinstance(branch, Function)
        else _failing(other, branch, new_size("unfit"), origins)
        for branch in made
    ]


def _failing(like: Function, error: Exception, size: Symbolic, at: tuple[Origin, ...]) -> Function:
    """A branch with the results of another, which all depend on a size that cannot be bound."""
    b = Builder(at)
    attrs = {"binds": (size,), "if_negative": f"the branch that is taken cannot run: {error}"}
    b.nodes.append(Node(BIND_SIZES, (b.add("Dims", values=(-1,), shape=(1,)),), (), attrs, at))
    never = b.add("Dims", values=(size,), shape=())
    results = []
    for value in like.results:
        shape = tuple(d if like.binders.keys().isdisjoint(symbols(d)) else 0 for d in value.shape)
        results.append(b.add("Expand", b.add("Cast", never, to=value.dtype), shape=shape))
    return b.function("unfit", (), results)


def while_node(
    condition: Value,
    initial: Sequence[Value],
    body_for: Callable[[Sequence[TensorType]], Function],
    trips: Callable[[Function], Dim | None],
    names: Sequence[str],
    new_size: NewSize,
) -> Node:
    """Make a `while` node, and find by iteration which extents of its carried values change.

    `body_for` makes the body for carried values of some types, which are its only parameters. It is
    asked again for as long as more extents turn out to change. `trips` tells how often that body
    runs, if it is known beforehand.
    """
    sizes = _Sizes(new_size)
    types = [value.type for value in initial]
    while True:
        body = body_for(types)
        changed = zip(types, body.results[1:], names, strict=False)
        wider = [_widened(sizes, i, old, new, name) for i, (old, new, name) in enumerate(changed)]
        if wider == types:
            break
        types = wider
    count = trips(body)
    fixed, (body,) = _closed([body])
    varying = {*body.binders, *symbols(*sizes.made.values())}
    for row in body.results[1 + len(initial) :]:
        steady = [dim if varying.isdisjoint(symbols(dim)) else None for dim in row.shape]
        types.append(sizes.filled(len(types), row.dtype, [count, *steady]))
    outputs = tuple(Value(name, type_) for name, type_ in zip(names, types, strict=True))
    attrs = {"carried": len(initial), **sizes.attrs}
    return Node(WHILE, (condition, *initial, *fixed), outputs, attrs, bodies=(body,))


class _Sizes:
    """The symbols that one node binds."""

    def __init__(self, new_size: NewSize) -> None:
        self._new_size = new_size
        self.made: dict[tuple[int, int], Symbolic] = {}

    @property
    def attrs(self) -> dict[str, tuple[Symbolic, ...]]:
        return {"binds": tuple(self.made[key] for key in sorted(self.made))} if self.made else {}

    def filled(self, position: int, dtype: DType, dims: Sequence[Dim | None]) -> TensorType:
        """An output's type, with a symbol for each None."""
        for axis, dim in enumerate(dims):
            if dim is None and (position, axis) not in self.made:
                self.made[position, axis] = self._new_size(position, axis)
        shape = (self.made[position, a] if dim is None else dim for a, dim in enumerate(dims))
        return TensorType(dtype, tuple(shape))


def _widened(sizes: _Sizes, position: int, old: TensorType, new: Value, name: str) -> TensorType:
    """The type of a carried value, with a symbol for each extent that a trip changes."""
    _require_alike(old, new.type, f"it carries {name!r} in as {old} and out as {new.type}")
    kept = [a if a == b else None for a, b in zip(old.shape, new.shape, strict=True)]
    return sizes.filled(position, old.dtype, kept)


def _require_alike(a: TensorType, b: TensorType, problem: str) -> None:
    if a.dtype != b.dtype:
        raise ModelError(problem)
    if len(a.shape) != len(b.shape):
        raise UnsupportedError(f"{problem}, and a rank cannot depend on the run")


def _closed(bodies: Sequence[Function]) -> tuple[list[Value], list[Function]]:
    """Closure conversion: what the bodies capture, and each body with parameters for that."""
    bodies = [without_dead_nodes(body) for body in bodies]
    captured = dict.fromkeys(
        value
        for body in bodies
        for value in (*body.readers, *body.results)
        if not (isinstance(value, Constant) or value in body.params or value in body.producers)
    )
    closed = []
    for body in bodies:
        inner = {value: replace(value) for value in captured}
        nodes = tuple(rewired(node, inner) for node in body.nodes)
        results = tuple(inner.get(value, value) for value in body.results)
        closed.append(Function(body.name, (*body.params, *inner.values()), nodes, results))
    return list(captured), closed


def crossings(node: Node) -> Iterator[tuple[Value, Value]]:
    """Each value that enters or leaves a body of `if` or `while`, and the one that it becomes."""
    for body in node.bodies:
        yield from zip(node.operands[1:], body.params, strict=True)
        if node.op == IF:
            yield from zip(body.results, node.outputs, strict=True)
        else:
            carried = body.params[: node.attrs["carried"]]
            yield from zip(body.results[1:], carried, strict=False)
            yield from zip(carried, node.outputs, strict=False)


def stacks(node: Node) -> list[tuple[Value, Value]]:
    """Each row that the body of a `while` gives, and its stack."""
    if node.op != WHILE:
        return []
    carried = node.attrs["carried"]
    return list(zip(node.bodies[0].results[1 + carried :], node.outputs[carried:], strict=True))


def conditions(node: Node) -> list[Value]:
    """The values that an `if` or a `while` tests."""
    return [node.operands[0], *(node.bodies[0].results[:1] if node.op == WHILE else ())]


def control_faults(node: Node) -> Iterator[str]:
    """What is wrong with an `if`, a `while` or a `bind_sizes`. Only the first fault counts."""
    binds = node.attrs.get("binds", ())
    if not isinstance(binds, tuple) or [size.dim for size in _plain(binds)] != list(binds):
        yield "binds must list distinct symbols"
    if not node.inputs or None in node.inputs:
        yield "an operand is missing"
    if node.op != BIND_SIZES:
        yield from _arity_faults(node)
        yield from _type_faults(node)
    elif [value.type for value in node.operands] != [TensorType(DType.INT64, (len(binds),))]:
        yield f"it takes one int64[{len(binds)}]"


def _plain(items: Sequence[object]) -> tuple[Symbol, ...]:
    return symbols(*(item for item in items if isinstance(item, Symbolic)))


def _arity_faults(node: Node) -> Iterator[str]:
    is_loop = node.op == WHILE
    if len(node.bodies) != (1 if is_loop else 2):
        yield f"it needs {'one body' if is_loop else 'two bodies'}"
    most = min(len(node.inputs) - 1, len(node.outputs))
    if is_loop and (type(count := node.attrs.get("carried")) is not int or not 0 <= count <= most):
        yield f"carried must be a number from 0 to {most}"
    wanted = len(node.inputs) - 1, len(node.outputs) + is_loop
    for body in node.bodies:
        if (len(body.params), len(body.results)) != wanted:
            yield f"the body {body.name!r} must take {wanted[0]} values and give {wanted[1]}"


def _type_faults(node: Node) -> Iterator[str]:
    for condition in conditions(node):
        if (condition.dtype, condition.type.size) != (DType.BOOL, 1):
            yield f"the condition {condition.name!r} must be one bool, not {condition.type}"
    extents = [dim for value in node.outputs for dim in value.shape]
    taken = Counter(as_symbol(dim) or dim for dim in extents if {*symbols(dim)} & {*node.binds})
    if taken != Counter(node.binds):
        yield "each symbol of binds must be one whole extent of the outputs, and in no other"
    carried = node.bodies[0].params[: node.attrs["carried"]] if node.op == WHILE else ()
    for old, new in crossings(node):
        may_bind = new in carried or (node.op == IF and new in node.outputs)
        if not _fits(old.type, new.type, node.binds if may_bind else ()):
            yield f"{old.name!r} is {old.type}, and cannot become {new.name!r}, a {new.type}"
    for row, stack in stacks(node):
        stacked = TensorType(row.dtype, (*stack.shape[:1], *row.shape))
        if not stack.rank or not _fits(stacked, stack.type, node.binds):
            yield f"rows of {row.type} cannot be stacked as {stack.type}"


def _fits(old: TensorType, new: TensorType, binds: Sequence[Symbol]) -> bool:
    """Whether a value of type `old` can become one of `new`, whose symbols of `binds` fit all."""
    return (old.dtype, len(old.shape)) == (new.dtype, len(new.shape)) and all(
        a == b or as_symbol(b) in binds for a, b in zip(old.shape, new.shape, strict=True)
    )


def nesting_faults(outer: T, bodies: Callable[[T], Iterable[tuple[bool, T]]]) -> Iterator[str]:
    """The limits on nesting that `outer` breaks.

    `bodies` gives those that lie directly inside one, each with whether it is a loop's.
    """
    pending = [(outer, 0, 0)]
    while pending:
        body, depth, loops = pending.pop()
        if depth > MAX_NESTING:
            yield f"control flow is nested more than {MAX_NESTING} deep"
        elif loops > MAX_NESTED_LOOPS:
            yield f"loops are nested more than {MAX_NESTED_LOOPS} deep"
        else:
            pending += [(inner, depth + 1, loops + is_loop) for is_loop, inner in bodies(body)]
