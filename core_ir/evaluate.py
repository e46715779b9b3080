"""Running the graph IR in NumPy, at any stage of a build. This is what its programs mean."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from core_ir.builder import Builder, infer
from core_ir.compute import Placeholder, Tensor
from core_ir.control import stacks
from core_ir.dim import MAX_SIZE, Symbol, Symbolic, as_symbol, substitute
from core_ir.dim import evaluate as evaluate_dim
from core_ir.errors import InputError, ModelError, RunError, UnsupportedError
from core_ir.graph import (
    BIND_SIZES,
    CALL,
    DEVICE_COPY,
    FUSED,
    IF,
    ON_DEVICE,
    UPDATE,
    WHILE,
    Attrs,
    Constant,
    Function,
    IRModule,
    Node,
    Value,
    plain_update,
)
from core_ir.op import find_op
from core_ir.reference import evaluate_tensors
from core_ir.shapes import require_extent_broadcasts, same
from core_ir.types import Array, TensorType
from core_ir.verify import device_faults, port_faults


def evaluate(module: IRModule, feeds: Mapping[str, Array]) -> list[Array]:
    """Run a model. Its outputs are row-major, and the caller's own."""
    for fault in port_faults(module):
        raise ModelError(fault)
    names = [param.name for param in module.main.params]
    given = {name: default.data for name, default in module.defaults.items()} | dict(feeds)
    for name in [*given, *names]:
        if name not in names:
            raise InputError(f"the model has no input {name!r}")
        if name not in given:
            raise InputError(f"the input {name!r} is missing")
    return evaluate_function(module.main, [given[name] for name in names], module.functions)


def evaluate_function(
    function: Function,
    arguments: Sequence[Array],
    callees: Mapping[str, Function] | None = None,
    sizes: Mapping[Symbol, int] | None = None,
) -> list[Array]:
    """Run a function. `sizes` has those that do not follow from the shapes of its arguments."""
    for fault in device_faults(function, callees or {}):
        raise ModelError(fault)
    arrays = [np.asarray(argument) for argument in arguments]
    run = Evaluator(callees or {}, _bind_sizes(function.params, arrays, dict(sizes or {})))
    return [np.array(result, order="C") for result in run.function(function, arrays)]


def evaluate_op(op: str, arrays: Sequence[Array | None], attrs: Attrs) -> list[Array]:
    """Apply a defined op, with no symbols in `attrs`. Results may be views of the operands."""
    definition = find_op(op)
    attrs = definition.complete(arrays, attrs)
    if definition.is_composite:
        parts = Builder()
        operands = [None if array is None else Constant.of("operand", array) for array in arrays]
        results = parts.expand(definition, operands, attrs)
        return Evaluator({}, {}).function(parts.function(op, (), results), ())
    tensors = [None if array is None else Placeholder(TensorType.of(array)) for array in arrays]
    known: dict[Tensor, Array] = {
        tensor: array
        for tensor, array in zip(tensors, arrays, strict=True)
        if tensor is not None and array is not None
    }
    return evaluate_tensors(definition.tensors(tensors, attrs), known)


def _bind_sizes(
    params: Sequence[Value], arrays: Sequence[Array], sizes: dict[Symbol, int]
) -> dict[Symbol, int]:
    """Give symbols their values from the arrays' shapes, and check each array's type."""
    for param, array in zip(params, arrays, strict=True):
        for dim, size in zip(param.shape, array.shape, strict=False):
            if (symbol := as_symbol(dim)) is not None:
                sizes.setdefault(symbol, size)
    for param, array in zip(params, arrays, strict=True):
        shape = tuple(substitute(dim, sizes) for dim in param.shape)
        if (array.dtype, array.shape) != (param.dtype.numpy, shape):
            given = f"{array.dtype}{list(array.shape)}"
            raise InputError(f"the input {param.name!r} must be {param.type}, not {given}")
    return sizes


class Evaluator:
    """Interprets functions in NumPy, for one run, and holds the values of its symbols so far.

    A subclass may take over `node`.
    """

    def __init__(self, callees: Mapping[str, Function], sizes: dict[Symbol, int]) -> None:
        self.callees = callees
        self.sizes = sizes

    def function(self, function: Function, arguments: Sequence[Array]) -> list[Array]:
        alive = dict(zip(function.params, arguments, strict=True))
        results = set(function.results)

        def array(value: Value) -> Array:
            return value.data if isinstance(value, Constant) else alive[value]

        for node in function.nodes:
            outputs = self.node(node, [array(value) if value else None for value in node.inputs])
            alive.update(zip(node.outputs, outputs, strict=True))
            for value in (*node.operands, *node.outputs):
                if value not in results and function.readers.get(value, (node,))[-1] is node:
                    alive.pop(value, None)
        return [array(value) for value in function.results]

    def node(self, node: Node, arrays: Sequence[Array | None]) -> list[Array]:
        operands = [array for array in arrays if array is not None]
        if node.op in (CALL, FUSED):
            body = self.callees[node.attrs["callee"]] if node.op == CALL else node.bodies[0]
            return self.function(body, operands)
        if node.op in (DEVICE_COPY, ON_DEVICE):
            return operands
        if node.op in (IF, WHILE, BIND_SIZES):
            run = {IF: self._branch, WHILE: self._loop, BIND_SIZES: self._bind}[node.op]
            return run(node, operands[0], operands[1:])
        if node.op == UPDATE:
            return self._update(node, arrays)
        if node.foreign:
            raise UnsupportedError(f"cannot evaluate {node}: {node.foreign.reason}")
        try:
            for a, relation, b in infer(node.op, node.inputs, node.attrs).assumptions:
                require = same if relation == "==" else require_extent_broadcasts
                require(self._fixed(a), self._fixed(b), f"the sizes {a} and {b}")
            attrs = {name: self._fixed(value) for name, value in node.attrs.items()}
            return evaluate_op(node.op, arrays, attrs)
        except (ModelError, RunError) as error:
            raise RunError(f"{node}: {error}") from None

    def _update(self, node: Node, arrays: Sequence[Array | None]) -> list[Array]:
        """Its memory gets one spare row, so that a reader which ignores the room goes wrong."""
        (value,), axis = self.node(plain_update(node), arrays), node.attrs["axis"]
        self.sizes.update(dict.fromkeys(node.binds, value.shape[axis] + 1))
        spare = [(0, int(i == axis)) for i in range(value.ndim)]
        return [value, np.pad(value, spare)][: len(node.outputs)]

    def _branch(self, node: Node, condition: Array, arguments: list[Array]) -> list[Array]:
        results = self.function(node.bodies[0 if condition.item() else 1], arguments)
        self._take_extents(node, results)
        return results

    def _loop(self, node: Node, condition: Array, arguments: list[Array]) -> list[Array]:
        count = node.attrs["carried"]
        carried, fixed = arguments[:count], arguments[count:]
        trips: list[list[Array]] = []
        self._take_extents(node, carried)
        while condition.item():
            condition, *results = self.function(node.bodies[0], [*carried, *fixed])
            carried = results[:count]
            trips.append(results[count:])
            self._take_extents(node, carried)
        for position, (_, stack) in enumerate(stacks(node)):
            carried.append(self._stacked(node, stack, [rows[position] for rows in trips]))
        self._take_extents(node, carried)
        return carried

    def _stacked(self, node: Node, stack: Value, rows: list[Array]) -> Array:
        if len(shapes := list(dict.fromkeys(row.shape for row in rows))) > 1:
            raise RunError(f"{node}: cannot stack rows of the shapes {shapes[0]} and {shapes[1]}")
        if rows:
            return np.stack(rows)
        shape = [0 if as_symbol(dim) in node.binds else self._fixed(dim) for dim in stack.shape]
        return np.empty([0, *shape[1:]], stack.dtype.numpy)

    def _take_extents(self, node: Node, arrays: Sequence[Array]) -> None:
        """Give the node's symbols their values from the first few of its outputs."""
        for output, array in zip(node.outputs, arrays, strict=False):
            for dim, extent in zip(output.shape, array.shape, strict=True):
                if (size := as_symbol(dim)) is not None and size in node.binds:
                    self.sizes[size] = extent
                elif self._fixed(dim) != extent:
                    raise RunError(f"{node}: {output.name!r} is {array.shape}, not {output.type}")

    def _bind(self, node: Node, values: Array, _: list[Array]) -> list[Array]:
        for size, value in zip(node.binds, values.tolist(), strict=True):
            if value < 0 and (cause := node.attrs.get("if_negative")):
                raise RunError(f"{node}: {cause}")
            if not 0 <= value <= MAX_SIZE:
                raise RunError(f"{node}: the size {size.text} cannot be {value}")
            self.sizes[size] = value
        return []

    def _fixed(self, attribute: Any) -> Any:
        """An attribute or a size, with each symbol replaced by its value."""
        if isinstance(attribute, tuple):
            return tuple(map(self._fixed, attribute))
        return evaluate_dim(attribute, self.sizes) if isinstance(attribute, Symbolic) else attribute
