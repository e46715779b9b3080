"""Reading If, Loop and Scan. Each reader returns the values of the outputs, by their names."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from byoc.frontend.protos import attributes, input_names
from byoc.frontend.topology import FileNode
from core_ir.builder import Builder
from core_ir.control import NewSize, fitting_branches, if_node, while_node
from core_ir.dim import Dim, maximum
from core_ir.errors import ModelError, UnsupportedError
from core_ir.graph import Constant, Function, Node, Value
from core_ir.ops.generate import DIMS
from core_ir.shapes import normal_axis
from core_ir.types import DType, Shape, TensorType

if TYPE_CHECKING:
    from byoc.frontend.scope import Scope

Inputs: TypeAlias = Sequence[Value | None]
Outputs: TypeAlias = Mapping[str, Value]
Trip: TypeAlias = Callable[["Scope", Value, Sequence[Value]], list[Value]]
"""Fills the scope of a loop's body, given the trip's number and the carried values. It returns
whether to go on, the carried values and the rows."""

_SCAN_WITHOUT_BATCH = 9
_TRUE = Builder().scalar(True, DType.BOOL)
_ZERO, _ONE = (Builder().scalar(number, DType.INT64) for number in (0, 1))


def _read_if(scope: Scope, node: FileNode, inputs: Inputs) -> Outputs:
    _attributes(scope, node, inputs)
    (condition,) = (_shaped(scope, node, value, ()) for value in inputs if value)
    wanted = {name: i for i, name in enumerate(node.proto.output) if name in scope.graph.wanted}

    def branch(kind: str) -> Function:
        inner = scope.nested(node.subgraphs[f"{kind}_branch"])
        results = _require_count(inner.run(()), len(node.proto.output))
        return Function(kind, (), tuple(inner.nodes), tuple(results[i] for i in wanted.values()))

    if (known := scope.folder.elements(condition)) is not None:
        taken = branch("then" if known[0] else "else")
        scope.nodes += taken.nodes
        return dict(zip(wanted, taken.results, strict=True))
    names = list(wanted)
    makers = [partial(branch, kind) for kind in ("then", "else")]
    branches = fitting_branches(makers, scope.folder.new_size, (node.origin,))
    made = if_node(condition, branches, names, _new_size(scope, names))
    return dict(zip(names, _added(scope, node, made), strict=True))


def _read_loop(scope: Scope, node: FileNode, inputs: Inputs) -> Outputs:
    _attributes(scope, node, inputs)
    limit, condition = (value and _shaped(scope, node, value, ()) for value in inputs[:2])
    declared = [v.type.tensor_type.shape.dim for v in node.subgraphs["body"].proto.input[:2]]

    def trip(inner: Scope, number: Value, carried: Sequence[Value]) -> list[Value]:
        given = zip((number, _TRUE), declared, strict=False)
        steering = [_shaped(inner, node, value, (1,) * len(dims)) for value, dims in given]
        return _require_count(inner.run([*steering, *carried]), 1 + len(node.proto.output))

    initial = list(filter(None, inputs[2:]))
    outputs = _loop(scope, node, limit, condition or _TRUE, initial, trip)
    return dict(zip(node.proto.output, outputs, strict=True))


def _read_scan(scope: Scope, node: FileNode, inputs: Inputs) -> Outputs:
    attrs, has_batch = _attributes(scope, node, inputs), scope.context.opset < _SCAN_WITHOUT_BATCH
    if has_batch and inputs[0]:
        raise UnsupportedError("its sequences have lengths of their own")
    operands = list(filter(None, inputs))
    if not 0 <= (count := len(operands) - attrs["num_scan_inputs"]) < len(operands):
        raise ModelError(f"it cannot scan {attrs['num_scan_inputs']} of {len(operands)} inputs")
    outputs = (_scan_each_batch if has_batch else _scan)(scope, node, operands, count, attrs)
    return dict(zip(node.proto.output, outputs, strict=True))


def _scan_each_batch(
    scope: Scope, node: FileNode, operands: Sequence[Value], count: int, attrs: Mapping[str, Any]
) -> Sequence[Value]:
    if any(x.rank == 0 for x in operands):
        raise ModelError("each of its inputs needs a batch axis")
    batch = operands[0].shape[0]
    operands = [_shaped(scope, node, x, (batch, *x.shape[1:])) for x in operands]
    attrs = {"scan_input_directions": attrs["directions"]} if "directions" in attrs else {}

    def trip(inner: Scope, number: Value, _: Sequence[Value]) -> list[Value]:
        rows = [inner.add(node, "Gather", x, number) for x in operands]
        return [_TRUE, *_scan(inner, node, rows, count, attrs)]

    return _loop(scope, node, scope.add(node, DIMS, values=(batch,), shape=()), _TRUE, (), trip)


def _scan(
    scope: Scope, node: FileNode, operands: Sequence[Value], count: int, attrs: Mapping[str, Any]
) -> Sequence[Value]:
    """Read a Scan as a loop. The first `count` operands are carried, and the rest are scanned."""
    scanned = _with_axes(operands[count:], attrs, "input")
    length = min((x.shape[axis] for x, axis, _ in scanned), key=lambda n: not isinstance(n, int))
    sequences = []
    for x, axis, is_reversed in scanned:
        x = _shaped(scope, node, x, (*x.shape[:axis], length, *x.shape[axis + 1 :]))
        sequences.append((_reversed(scope, node, x, axis) if is_reversed else x, axis))

    def trip(inner: Scope, number: Value, carried: Sequence[Value]) -> list[Value]:
        rows = [inner.add(node, "Gather", x, number, axis=axis) for x, axis in sequences]
        return [_TRUE, *_require_count(inner.run([*carried, *rows]), len(node.proto.output))]

    limit = scope.add(node, DIMS, values=(length,), shape=())
    looped = _loop(scope, node, limit, _TRUE, operands[:count], trip)
    outputs = list(looped[:count])
    for x, axis, is_reversed in _with_axes(looped[count:], attrs, "output"):
        x = _reversed(scope, node, x, 0) if is_reversed else x
        perm = (*range(1, axis + 1), 0, *range(axis + 1, x.rank))
        outputs.append(scope.add(node, "Transpose", x, perm=perm) if axis else x)
    return outputs


def _with_axes(
    values: Sequence[Value], attrs: Mapping[str, Any], side: str
) -> list[tuple[Value, int, bool]]:
    """Each of a Scan's sequences, with its axis and whether it runs backwards."""
    axes, directions = lists = [
        attrs.get(f"scan_{side}_{what}", (0,) * len(values)) for what in ("axes", "directions")
    ]
    if any(len(given) != len(values) for given in lists) or {*directions} - {0, 1}:
        raise ModelError(f"it needs an axis, and a direction of 0 or 1, for each scan {side}")
    listed = zip(values, axes, directions, strict=True)
    return [(x, normal_axis(axis, x.rank), direction == 1) for x, axis, direction in listed]


def _loop(
    scope: Scope,
    node: FileNode,
    limit: Value | None,
    condition: Value,
    initial: Sequence[Value],
    trip: Trip,
) -> Sequence[Value]:
    """Add a `while` that carries the number of the trip before the loop's own values."""
    if len(node.proto.output) < len(initial):
        raise ModelError(f"it needs an output for each of its {len(initial)} carried values")
    graph = node.subgraphs["body"]
    labels = ["trip", *(value.name for value in initial)]
    can_stop = True

    def is_due(where: Scope, number: Value, wish: Value) -> Value:
        if limit is None:
            return wish
        is_early = where.add(node, "Less", number, limit)
        return is_early if _is_true(scope, wish) else where.add(node, "And", wish, is_early)

    def body_for(types: Sequence[TensorType]) -> Function:
        nonlocal can_stop
        inner, params = scope.nested(graph), tuple(map(Value, labels, types))
        inner.trips += params[:1]
        wish, *results = trip(inner, params[0], params[1:])
        wish = _shaped(inner, node, wish, ())
        can_stop = not _is_true(scope, wish)
        following = inner.add(node, "Add", params[0], _ONE)
        results = [is_due(inner, following, wish), following, *results]
        return Function("trip", params, tuple(inner.nodes), tuple(results))

    def trips(_: Function) -> Dim | None:
        if limit is None or can_stop or not _is_true(scope, condition):
            return None
        elements = scope.folder.elements(limit)
        return maximum(elements[0], 0) if elements else None

    names, first = ["trips", *node.proto.output], is_due(scope, _ZERO, condition)
    made = while_node(first, [_ZERO, *initial], body_for, trips, names, _new_size(scope, names))
    return _added(scope, node, made)[1:]


def _attributes(scope: Scope, node: FileNode, inputs: Inputs) -> Mapping[str, Any]:
    schema = scope.schema(node)
    input_names(schema, inputs)
    return attributes(node.proto, schema, scope.context.tensors.array)


def _require_count(results: list[Value], count: int) -> list[Value]:
    if len(results) != count:
        raise ModelError(f"its subgraph needs {count} outputs, not {len(results)}")
    return results


def _is_true(scope: Scope, condition: Value) -> bool:
    return isinstance(condition, Constant) and scope.folder.elements(condition) == (True,)


def _shaped(scope: Scope, node: FileNode, x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else scope.add(node, "Reshape", x, shape=shape)


def _reversed(scope: Scope, node: FileNode, x: Value, axis: int) -> Value:
    last = x.shape[axis] - 1
    return scope.add(node, "Slice", x, axes=(axis,), starts=(last,), ends=(-1,), steps=(-1,))


def _new_size(scope: Scope, names: Sequence[str]) -> NewSize:
    return lambda position, axis: scope.folder.new_size(f"{names[position]}.{axis}")


def _added(scope: Scope, node: FileNode, made: Node) -> Sequence[Value]:
    scope.nodes.append(replace(made, origins=(node.origin,)))
    return made.outputs


CONTROL_READERS: Mapping[str, Callable[[Scope, FileNode, Inputs], Outputs]] = {
    "If": _read_if,
    "Loop": _read_loop,
    "Scan": _read_scan,
}
