"""State: inputs that are the last run's outputs, and updating them in place."""

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import cast

from core_ir.builder import Builder
from core_ir.dim import Dim, Symbolic, symbol, symbols
from core_ir.errors import OptionError
from core_ir.graph import MAIN, UPDATE, Function, IRModule, Node, Value
from core_ir.names import UniqueNames
from core_ir.rewrite import rewired, with_functions
from core_ir.types import TensorType
from json_runtime.plugin.errors import suggest


def successors(name: str, patterns: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each pattern that matches an input's name, with the name of the output that it gives.

    A `*` matches any text, which then takes the place of the same `*` in the output's pattern.
    """
    for pattern, output in patterns.items():
        if match := re.fullmatch("(.*)".join(map(re.escape, pattern.split("*"))), name, re.DOTALL):
            pieces = zip(output.split("*"), (*match.groups(), ""), strict=True)
            yield pattern, "".join(piece + filling for piece, filling in pieces)


def checked_patterns(patterns: object) -> Mapping[str, str]:
    """Check the option `state`."""
    if not isinstance(patterns, Mapping) or not all(
        isinstance(name, str) for pair in patterns.items() for name in pair
    ):
        raise OptionError(f"state must be a dict of output names by input, not {patterns!r:.60}")
    for pattern, output in patterns.items():
        if pattern.count("*") != output.count("*"):
            raise OptionError(f"the state {pattern!r} and {output!r} must have as many * each")
    return dict(patterns)


def mark_state(module: IRModule, patterns: Mapping[str, str]) -> IRModule:
    """Fill in `IRModule.states`, or say why the patterns do not fit the model."""
    main, states, unused = module.main, dict(module.states), dict(patterns)
    outputs = module.result_names
    for param in main.params:
        for pattern, name in successors(param.name, patterns):
            unused.pop(pattern, None)
            what = f"the state {param.name!r}"
            if name not in outputs:
                hint = suggest(name, outputs, "It has")
                raise OptionError(f"{what} needs an output {name!r}, and there is none. {hint}")
            if states.setdefault(param.name, name) != name:
                raise OptionError(f"{what} cannot be both {states[param.name]!r} and {name!r}")
    for pattern in unused:
        hint = suggest(pattern, [param.name for param in main.params], "It has")
        raise OptionError(f"the model has no input {pattern!r} to be state. {hint}")
    return replace(module, output_names=outputs, states=states) if states else module


def check_state(module: IRModule) -> None:
    """Raise unless each state's output can be its next value. Simplifying may settle that."""
    if len(set(module.states.values())) < len(module.states):
        raise OptionError("each state needs an output of its own")
    for param, position in module.state_results.items():
        what, output = f"the state {param.name!r}", module.main.results[position].type
        if param.name in module.defaults:
            raise OptionError(f"{what} has a default value, which a state cannot have")
        if not _can_follow(output, param.type):
            name = module.states[param.name]
            raise OptionError(f"{what} is {param.type}, but its output {name!r} is {output}")


def blank_shape(module: IRModule, state: Value) -> list[int | tuple[int, int]]:
    """The shape of a state that starts blank. An extent may be that of an input, on some axis.

    An extent that runs change starts at 0, and one that nothing tells is 1.
    """
    fed = {
        extent: (index, axis)
        for index, param in enumerate(module.main.params)
        for axis, extent in enumerate(param.shape)
        if param.name not in module.states
    }

    def first(old: Dim, new: Dim) -> int | tuple[int, int]:
        if isinstance(old, int) or isinstance(new, int):
            return old if isinstance(old, int) else cast(int, new)
        grows = not set(symbols(old)).isdisjoint(symbols(new))
        return fed.get(old) or (None if grows else fed.get(new)) or int(old == new)

    following = module.main.results[module.state_results[state]]
    return list(map(first, state.shape, (*following.shape, *state.shape[following.rank :])))


def _can_follow(output: TensorType, state: TensorType) -> bool:
    return (output.dtype, len(output.shape)) == (state.dtype, len(state.shape)) and all(
        new == old or isinstance(old, Symbolic)
        for new, old in zip(output.shape, state.shape, strict=True)
    )


def update_in_place(module: IRModule, spared: Container[str] = ()) -> IRModule:
    """Turn each op that appends to a state or scatters into it into an `UPDATE`.

    It must be the only reader of the old value, and its origins must not be among `spared`.
    """
    main, updater = module.main, _Updater(module.main)
    results = list(main.results)
    updates: dict[Node, int] = {}
    for param, position in module.state_results.items():
        node = main.producers.get(results[position])
        is_free = node and not any(origin.node in spared for origin in node.origins)
        if node and is_free and updater.can_update(param, node):
            updates[node] = position
    nodes: list[Node] = []
    for node in main.nodes:
        plain = rewired(node, updater.read_as)
        nodes += updater.update(plain) if node in updates else [plain]
    returned = tuple(
        result if position in updates.values() else updater.read_as.get(result, result)
        for position, result in enumerate(results)
    )
    return with_functions(module, {MAIN: replace(main, nodes=tuple(nodes), results=returned)})


class _Updater:
    def __init__(self, main: Function) -> None:
        self.read_as: dict[Value, Value] = {}
        """What the readers of a state that grows take in its place: a slice of its memory."""
        self._main = main
        self._given = {*symbols(*(dim for param in main.params for dim in param.shape))}
        bound = (size for node in main.all_nodes for size in node.binds)
        self._names = UniqueNames(size.name for size in (*self._given, *bound))
        self._rooms: dict[Dim, Symbolic] = {}
        """By length. States that share a room also share their readers' kernels."""
        self._blanks: dict[TensorType, Value] = {}

    def can_update(self, state: Value, node: Node) -> bool:
        is_only_reader = self._main.readers.get(state) == (node,) and state not in node.inputs[1:]
        if not is_only_reader or state in self._main.returned:
            return False
        if node.op == "CacheUpdate" or (node.op == "Concat" and len(node.inputs) == 2):
            return self._given.issuperset(symbols(*node.output.shape))
        return node.op == "TensorScatter"

    def update(self, node: Node) -> list[Node]:
        attrs, following = {"op": node.op, **node.attrs}, node.output
        if node.op == "TensorScatter":
            return [replace(node, op=UPDATE, attrs=attrs)]
        length = following.shape[axis := node.attrs["axis"]]
        if length not in self._rooms:
            self._rooms[length] = symbol(self._names.fresh("room"))
            attrs["binds"] = (self._rooms[length],)
        shape = (*following.shape[:axis], self._rooms[length], *following.shape[axis + 1 :])
        memory = Value(f"_{following.name}", TensorType(following.dtype, shape))
        before, after = Builder(node.origins), Builder(node.origins)
        blank = [self._blank(before, node)] if node.op == "CacheUpdate" else []
        inputs, outputs = (*node.inputs, *blank), (following, memory)
        update = replace(node, op=UPDATE, inputs=inputs, outputs=outputs, attrs=attrs)
        rows = after.add("Slice", memory, axes=(axis,), starts=(0,), ends=(length,), steps=(1,))
        self.read_as[following] = named = replace(rows, name=following.name)
        return [*before.nodes, update, replace(after.nodes[0], outputs=(named,))]

    def _blank(self, builder: Builder, node: Node) -> Value:
        """The zeros by which a CacheUpdate lengthens its cache."""
        old, new, axis = node.operands[0].shape, node.output.shape, node.attrs["axis"]
        shape = (*new[:axis], new[axis] - old[axis], *new[axis + 1 :])
        if (type_ := TensorType(node.output.dtype, shape)) not in self._blanks:
            zeros = builder.add("ConstantOfShape", shape=shape, value=0, dtype=type_.dtype)
            self._blanks[type_] = zeros
        return self._blanks[type_]
