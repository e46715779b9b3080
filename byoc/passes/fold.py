"""Constant folding: computing at build time the constants, and the arithmetic on sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from byoc.passes.float16 import READ_ROUNDED
from byoc.passes.partial_values import SIZE_TYPES, as_objects, is_traced, traced
from byoc.passes.retype import Retyper, size_names
from core_ir.builder import Builder
from core_ir.compute import Placeholder, Tensor
from core_ir.control import stacks
from core_ir.cost import at_sizes, operation_count
from core_ir.dim import MAX_SIZE, Dim, Symbolic, as_symbol, proves_at_most, proves_within
from core_ir.errors import ModelError, RunError
from core_ir.evaluate import evaluate_op
from core_ir.graph import BIND_SIZES, Constant, IRModule, Node, Value
from core_ir.names import UniqueNames
from core_ir.op import all_ops, find_op
from core_ir.ops.generate import DIMS
from core_ir.ops.layout import REARRANGEMENTS
from core_ir.rewrite import with_functions, without_dead_nodes
from core_ir.symbolic import MAX_ELEMENTS, evaluate_symbolically
from core_ir.traversal import post_order
from core_ir.types import Array, DType

MAX_GROWTH = 1 << 16
"""A folded node may give this many elements, or else as many as its operands hold."""
BUDGET, BUDGET_PER_ELEMENT = 1 << 26, 8
"""The elements that folding may make in all, and how many more for each of the model's own that it
reads. Without these, a short chain of doublings would fill the memory."""
MAX_OPERATIONS = 1 << 36
"""Of one folded node. A window over wide padding can ask for any number, in a few bytes."""
MAX_COMPUTED_SIZES = 1 << 12
"""The length of a vector whose elements become sizes at run time."""
MAX_FORMULA = 400
"""The characters in the formula of an extent. A longer one is bound to a symbol, since each layer
of a model may double it."""
_DEQUANTISERS = ("DequantizeLinear", "DequantizeFloat8", "DequantizeNBits")
"""These are not folded, so that quantised weights stay as small as they are."""


def fold_constants(module: IRModule) -> IRModule:
    """Replace each node whose results are known by constants or, if they are sizes, by `Dims`.
    Control flow whose condition is known goes too, and so do sizes that need no run to tell."""
    folder = ConstantFolder(
        [*module.constants, *module.defaults, *module.baked], size_names(module)
    )
    functions = {
        name: without_dead_nodes(folder.function(function)) if function.target is None else function
        for name, function in module.functions.items()
    }
    for node in (node for function in functions.values() for node in function.nodes):
        if error := folder.failures.get(node):
            raise ModelError(f"{node} fails whatever the inputs are: {error}")
    return replace(with_functions(module, functions), baked=module.baked | folder.baked)


class ConstantFolder(Retyper):
    """Folds the nodes of one module, which it must be given in dependency order."""

    def __init__(self, constant_names: Iterable[str], taken_sizes: Iterable[str]) -> None:
        super().__init__(taken_sizes, {})
        self.baked: set[str] = set()
        self.failures: dict[Node, RunError] = {}
        """These nodes are kept, since one in a branch or a loop may never run."""
        self._names = UniqueNames(constant_names)
        self._contents: dict[Value, tuple[Dim, ...]] = {}
        self._producers: dict[Value, Node] = {}
        """Of the small tensors whose elements may be known in part."""
        self._unrounded: dict[Value, Array] = {}
        self._counted: set[Value] = set()
        self._budget = BUDGET

    def constant(self, name: str, data: Array) -> Constant:
        """Make a constant. Its name gets a suffix if the module has it already."""
        return Constant.of(self._names.fresh(name), data)

    def elements(self, value: Value) -> tuple[Any, ...] | None:
        """The contents of `value`, if they are known. The caller is taken to rely on them."""
        if isinstance(value, Constant):
            self.baked.add(value.name)
        return self._peek(value)

    def _peek(self, value: Value) -> tuple[Any, ...] | None:
        if isinstance(value, Constant):
            return tuple(value.data.ravel().tolist())
        return () if value.type.size == 0 else self._contents.get(value)

    def known_elements(self, vector: Value) -> list[Any]:
        """The contents of a vector of a fixed length, with None for each unknown element."""
        if (elements := self.elements(vector)) is not None:
            return list(elements)
        if _count([vector]) > MAX_COMPUTED_SIZES:
            raise ModelError(
                f"{vector.name!r} holds {vector.type.size} sizes: the limit is {MAX_COMPUTED_SIZES}"
            )
        known: dict[Value, Array] = {}
        for value in post_order([vector], self._traced_operands):
            if node := self._producers.get(value):
                known[value] = traced(node, known)[node.outputs.index(value)]
            else:
                known[value] = as_objects(
                    self._peek(value) or [None] * _count([value]), value.shape
                )
        if any(element is not None for element in known[vector].flat):
            self.baked.update(value.name for value in known if isinstance(value, Constant))
        return list(known[vector].flat)

    def _traced_operands(self, value: Value) -> Sequence[Value]:
        return self._producers[value].operands if value in self._producers else ()

    def _branch(self, node: Node) -> list[Node]:
        condition, *arguments = node.operands
        if (known := self.elements(condition)) is None:
            return super()._branch(node)
        taken = self._body(node.bodies[0 if known[0] else 1], arguments, ())
        self._replace_outputs(node, taken.results)
        return list(taken.nodes)

    def _loop(self, node: Node) -> list[Node]:
        condition, *arguments = node.operands
        if not isinstance(condition, Constant) or self.elements(condition) != (False,):
            return super()._loop(node)
        empties = Builder(node.origins)
        for _, stack in stacks(node):
            row = [
                0 if as_symbol(d) in node.binds else self._substituted(d) for d in stack.shape[1:]
            ]
            empties.add("ConstantOfShape", shape=(0, *row), value=0, dtype=stack.dtype)
        self._replace_outputs(
            node, [*arguments[: node.attrs["carried"]], *(n.output for n in empties.nodes)]
        )
        return [kept for empty in empties.nodes for kept in self._simplify(empty)]

    def _replace_outputs(self, node: Node, results: Sequence[Value]) -> None:
        self._learn_extents(node, [value.type for value in results])
        self._replace(node.outputs, results)

    def _bind(self, node: Node) -> list[Node]:
        """Fold a node that binds known sizes."""
        known = self.elements(node.operands[0])
        if known is None or not all(map(_can_replace_a_symbol, known)):
            known = None
        for position, size in enumerate(node.binds):
            self._learn(size, size.dim if known is None else known[position])
        return [node] if known is None else []

    def _simplify(self, node: Node) -> list[Node]:
        for value in node.outputs:
            self._contents.pop(value, None)
            self._producers.pop(value, None)
        if node.op == BIND_SIZES:
            return self._bind(node)
        if node.op not in all_ops() or not all(value.type.is_static for value in node.outputs):
            return [node]
        if node.op in _DEQUANTISERS:
            return [node]
        is_numeric = all(isinstance(value, Constant) for value in node.operands)
        try:
            if is_numeric and not any(map(_is_symbolic, node.attrs.values())):
                return self._fold_numbers(node)
            return self._fold_sizes(node)
        except RunError as error:
            self.failures[node] = error
            return [node]

    def _fold_numbers(self, node: Node) -> list[Node]:
        if not self._can_afford(node):
            return [node]
        operands = [value.data if isinstance(value, Constant) else None for value in node.inputs]
        arrays = evaluate_op(node.op, operands, node.attrs)
        unrounded = self._in_excess_precision(node) or arrays
        for output, array, exact in zip(node.outputs, arrays, unrounded, strict=True):
            unchanged = [v for v, data in zip(node.inputs, operands, strict=True) if data is array]
            if unchanged and unchanged[0]:
                self._replacements[output] = unchanged[0]
            else:
                with np.errstate(over="ignore"):
                    self._define(output, exact.astype(array.dtype, copy=False))
                if exact.dtype != array.dtype:
                    self._unrounded[self._replacements[output]] = exact
                self.baked.update(value.name for value in node.operands)
        return []

    def _in_excess_precision(self, node: Node) -> Sequence[Array] | None:
        """A node's results with float32 for float16, as `float16` has the host compute them."""
        moves = node.op in (*REARRANGEMENTS, "Cast")
        halves = [value for value in node.operands if value.dtype == DType.FLOAT16]
        if node.op in READ_ROUNDED or not any(v in self._unrounded or not moves for v in halves):
            return None

        def widened(value: Value | None) -> Array | None:
            data = self._unrounded.get(value, value.data) if isinstance(value, Constant) else None
            return data.astype(np.float32) if data is not None and value in halves else data

        return evaluate_op(node.op, list(map(widened, node.inputs)), node.attrs)

    def _can_afford(self, node: Node) -> bool:
        """Whether folding a node stays within the limits on size and work. If so, charge for it."""
        made, operands = _count(node.outputs), dict.fromkeys(node.operands)
        self._budget += BUDGET_PER_ELEMENT * _count(v for v in operands if v not in self._counted)
        self._counted.update(operands)
        if made > min(self._budget, max(MAX_GROWTH, _count(operands))):
            return False
        if at_sizes(operation_count(node)) > MAX_OPERATIONS:
            return False
        self._budget -= made
        return True

    def _fold_sizes(self, node: Node) -> list[Node]:
        results = self._symbolic_results(node)
        if results is None:
            if (
                is_traced(node)
                and _count([*node.operands, *node.outputs]) <= 2 * MAX_COMPUTED_SIZES
            ):
                self._producers.update(dict.fromkeys(node.outputs, node))
            return [node]
        nodes = []
        for output, values in zip(node.outputs, results, strict=True):
            if _is_symbolic(values):
                self._contents[output] = values
                attrs = {"values": values, "shape": output.shape, "dtype": output.dtype}
                nodes.append(replace(node, op=DIMS, inputs=(), outputs=(output,), attrs=attrs))
            else:
                array = np.array(values).astype(output.dtype.numpy)
                self._define(output, array.reshape(np.array(output.shape, int)))
        self.baked.update(value.name for value in node.operands if isinstance(value, Constant))
        return nodes

    def _symbolic_results(self, node: Node) -> Sequence[tuple[Dim, ...]] | None:
        """Evaluate a node on sizes, if its operands and results are all a few known integers."""
        op = find_op(node.op)
        if op.is_composite:
            return None
        tensors = [Placeholder(value.type) if value else None for value in node.inputs]
        known: dict[Tensor, Sequence[Dim]] = {}
        for tensor, value in zip(filter(None, tensors), node.operands, strict=True):
            if isinstance(value, Constant) and value.data.size <= MAX_ELEMENTS:
                known[tensor] = value.data.ravel().tolist()
            elif value in self._contents:
                known[tensor] = self._contents[value]
            else:
                return None
        if node.op == "Mod" and not node.attrs["fmod"] and node.output.dtype in SIZE_TYPES:
            return _remainders(*(as_objects(known[tensor], tensor.shape) for tensor in known))
        return evaluate_symbolically(op.tensors(tensors, node.attrs), known)

    def _define(self, value: Value, data: Array) -> None:
        self._replacements[value] = constant = self.constant(value.name, data)
        self._counted.add(constant)


def _remainders(a: Array, b: Array) -> list[tuple[Dim, ...]] | None:
    """`a % b` on sizes. Mod's definition tests the sign of a remainder, which no proof can tell."""
    if not all(proves_at_most(1, divisor) for divisor in b.flat):
        return None
    results = tuple(x % y for x, y in np.broadcast(a, b))
    return None if any(map(is_too_long, results)) else [results]


def is_too_long(size: Dim) -> bool:
    return len(str(size)) > MAX_FORMULA


def _can_replace_a_symbol(size: Dim) -> bool:
    """Whether a size is short, and needs no run to check its range."""
    return not is_too_long(size) and proves_within(size, MAX_SIZE + 1)


def _count(values: Iterable[Value]) -> int:
    return sum(size for value in values if isinstance(size := value.type.size, int))


def _is_symbolic(attribute: object) -> bool:
    if isinstance(attribute, tuple):
        return any(map(_is_symbolic, attribute))
    return isinstance(attribute, Symbolic)
