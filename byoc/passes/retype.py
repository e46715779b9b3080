"""Shape propagation: carrying what is learnt about sizes through a function and its bodies."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from core_ir.control import MisfitError, fitting_branches, if_node, stacks, while_node
from core_ir.dim import MAX_SIZE, Dim, Symbol, Symbolic, as_symbol, substitute, symbol
from core_ir.errors import ModelError, OptionError, UnsupportedError
from core_ir.graph import FUSED, IF, ON_DEVICE, WHILE, Function, IRModule, Node, Value
from core_ir.names import UniqueNames
from core_ir.op import all_ops
from core_ir.types import TensorType
from core_ir.verify import result_types


def fix_shapes(module: IRModule, shapes: Mapping[str, Sequence[int]]) -> IRModule:
    """Give inputs these shapes. A size that they fix is fixed wherever else it appears."""
    sizes = _solve({param.name: param.type for param in module.main.params}, shapes)
    retyper = Retyper(size_names(module), sizes)
    try:
        functions = {name: retyper.function(f) for name, f in module.functions.items()}
    except ModelError as error:
        raise OptionError(f"the given shapes do not suit {error}") from None
    return replace(module, functions=functions)


def _solve(
    inputs: Mapping[str, TensorType], shapes: Mapping[str, Sequence[int]]
) -> Mapping[Symbol, Dim]:
    """Find the value of each symbolic size, from the shapes that the user gave for the inputs."""
    sizes: dict[Symbol, Dim] = {}
    for name, shape in shapes.items():
        if name not in inputs:
            raise OptionError(f"there is no input {name!r}: the inputs are {list(inputs)}")
        if not _is_shape(shape):
            raise OptionError(f"{shape!r} is not a shape for the input {name!r}")
        for dim, size in zip(inputs[name].shape, shape, strict=False):
            if unknown := as_symbol(dim):
                sizes.setdefault(unknown, int(size))
    for name, shape in shapes.items():
        if (fixed := Retyper((), sizes).substituted_type(inputs[name])).shape != tuple(shape):
            raise OptionError(
                f"the input {name!r} cannot have the shape {list(shape)}: it is {inputs[name]}"
                + ("" if fixed == inputs[name] else f", which comes to {fixed}")
            )
    return sizes


def _is_shape(shape: object) -> bool:
    return isinstance(shape, Collection) and all(
        isinstance(size, int | np.integer) and 0 <= size <= MAX_SIZE for size in shape
    )


def size_names(module: IRModule) -> list[str]:
    functions = module.functions.values()
    bound = [size for f in functions for node in f.all_nodes for size in node.binds]
    return [size.name for size in (*bound, *(size for f in functions for size in f.sizes))]


class Retyper:
    """Substitutes sizes and infers types again, node by node in dependency order.
    A value whose type stays as it is keeps its identity."""

    def __init__(self, taken_sizes: Iterable[str], sizes: Mapping[Symbol, Dim]) -> None:
        self._size_names = UniqueNames(taken_sizes)
        self._sizes = dict(sizes)
        self._replacements: dict[Value, Value] = {}

    def new_size(self, wish: str) -> Symbolic:
        return symbol(self._size_names.fresh(wish))

    def stand_in(self, value: Value) -> Value:
        """What has taken the place of `value`, or else itself."""
        while value in self._replacements:
            value = self._replacements[value]
        return value

    def function(self, function: Function) -> Function:
        params = [_with_type(param, self.substituted_type(param.type)) for param in function.params]
        return self._body(function, params, params)

    def visit(self, old: Node) -> list[Node]:
        """Return the nodes that replace one. A loop's body is visited until its types settle."""
        for value in old.outputs:
            self._replacements.pop(value, None)
        inputs = tuple(value and self.stand_in(value) for value in old.inputs)
        node = old if inputs == old.inputs else replace(old, inputs=inputs)
        if node.op in (IF, WHILE):
            return self._branch(node) if node.op == IF else self._loop(node)
        is_same = all(a.type == b.type for a, b in zip(old.operands, node.operands, strict=True))
        if is_same and not (self._sizes and any(size in self._sizes for size in node.sizes)):
            return self._simplify(node)
        return self._simplify(self._retyped(node))

    def _simplify(self, node: Node) -> list[Node]:
        """Return what replaces a typed node that is no control flow. Subclasses fold it."""
        return [node]

    def _retyped(self, node: Node) -> Node:
        """Infer a node's types anew where that can be done: sizes assumed equal may now differ."""
        attrs = {
            name: a if name == "binds" else self._substituted(a) for name, a in node.attrs.items()
        }
        node = replace(node, attrs=attrs)
        if node.op == FUSED:
            (body,) = node.bodies
            params = list(map(_with_type, body.params, (value.type for value in node.operands)))
            node = replace(node, bodies=(self._body(body, params, params),))
        if node.op not in (FUSED, ON_DEVICE) and node.op not in all_ops():
            return self._with_output_types(
                node, [self.substituted_type(value.type) for value in node.outputs]
            )
        try:
            return self._with_output_types(node, result_types(node, {}))
        except ModelError as error:
            raise MisfitError(f"{node}: {error}") from None

    def _with_output_types(self, node: Node, types: Sequence[TensorType]) -> Node:
        outputs = tuple(map(_with_type, node.outputs, types))
        self._replace(node.outputs, outputs)
        return replace(node, outputs=outputs)

    def _body(
        self, body: Function, arguments: Sequence[Value], params: Sequence[Value]
    ) -> Function:
        """Visit a body with `arguments` in place of its parameters, and give it new `params`."""
        self._replace(body.params, arguments)
        nodes = tuple(kept for node in body.nodes for kept in self.visit(node))
        results = tuple(map(self.stand_in, body.results))
        return replace(body, params=tuple(params), nodes=nodes, results=results)

    def _branch(self, node: Node) -> list[Node]:
        condition, *arguments = node.operands
        makers = [partial(self._body, body, arguments, ()) for body in node.bodies]
        branches = fitting_branches(makers, self.new_size, node.origins)
        names = [value.name for value in node.outputs]
        return self._rebuilt(node, partial(if_node, condition, branches, names))

    def _loop(self, node: Node) -> list[Node]:
        (body,), count, (condition, *arguments) = node.bodies, node.attrs["carried"], node.operands

        def body_for(types: Sequence[TensorType]) -> Function:
            carried = list(map(_with_type, body.params, types))
            self._learn_extents(node, [value.type for value in carried])
            return self._body(body, [*carried, *arguments[count:]], carried)

        lengths = [stack.shape[0] for _, stack in stacks(node)]
        trips = next(
            (self._substituted(n) for n in lengths if as_symbol(n) not in node.binds), None
        )
        names = [value.name for value in node.outputs]
        make = partial(while_node, condition, arguments[:count], body_for, lambda _: trips, names)
        return self._rebuilt(node, make)

    def _rebuilt(self, old: Node, make: partial[Node]) -> list[Node]:
        """Rebuild a control node with `make`, keeping its outputs and the sizes it binds."""

        def new_size(position: int, axis: int) -> Symbolic:
            output = old.outputs[position]
            size = as_symbol(output.shape[axis])
            return (
                size.dim if size and size in old.binds else self.new_size(f"{output.name}.{axis}")
            )

        try:
            node = make(new_size)
        except (ModelError, UnsupportedError) as error:
            raise type(error)(f"{old}: {error}") from None
        types = [value.type for value in node.outputs]
        self._learn_extents(old, types)
        return [
            self._with_output_types(replace(node, outputs=old.outputs, origins=old.origins), types)
        ]

    def _learn_extents(self, node: Node, types: Sequence[TensorType]) -> None:
        """Learn the sizes that a node binds from the types that its first outputs now have."""
        for output, type_ in zip(node.outputs, types, strict=False):
            for old, new in zip(output.shape, type_.shape, strict=True):
                if (size := as_symbol(old)) and size in node.binds:
                    self._learn(size, new)

    def _learn(self, size: Symbol, value: Dim) -> None:
        self._sizes.pop(size, None)
        if value != size.dim:
            self._sizes[size] = value

    def _replace(self, olds: Sequence[Value], news: Sequence[Value]) -> None:
        for old, new in zip(olds, news, strict=True):
            self._replacements.pop(old, None)
            if new is not old:
                self._replacements[old] = new

    def substituted_type(self, type_: TensorType) -> TensorType:
        return replace(type_, shape=self._substituted(type_.shape))

    def _substituted(self, attribute: Any) -> Any:
        if isinstance(attribute, tuple):
            return tuple(map(self._substituted, attribute))
        return substitute(attribute, self._sizes) if isinstance(attribute, Symbolic) else attribute


def _with_type(value: Value, type_: TensorType) -> Value:
    return value if value.type == type_ else replace(value, type=type_)
