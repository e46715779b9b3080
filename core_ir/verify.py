"""The rules that every module obeys, between any two passes."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from graphlib import CycleError, TopologicalSorter
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints
from weakref import WeakSet

import numpy as np

from core_ir.builder import infer
from core_ir.control import conditions, control_faults, crossings, nesting_faults, stacks
from core_ir.dim import Symbol, Symbolic, symbols
from core_ir.errors import ModelError
from core_ir.graph import (
    BIND_SIZES,
    CALL,
    DEVICE_COPY,
    EXECUTOR_OPS,
    FUSED,
    IF,
    MAIN,
    ON_DEVICE,
    UPDATE,
    WHILE,
    Constant,
    Function,
    IRModule,
    Node,
    Value,
    plain_update,
)
from core_ir.op import all_ops, find_op
from core_ir.types import HOST, TensorType

__all__ = ["verify"]

Faults = Iterator[str]

_sound_nodes: WeakSet[Node] = WeakSet()
"""Most nodes outlive most passes, and only a call depends on anything outside itself."""
_DeviceUse = tuple[Value, str]
"""A value, and the device that it must be on."""


def verify(module: IRModule) -> None:
    """Raise a `ModelError` that says which rule is broken, and where."""
    for fault in _faults(module):
        raise ModelError(fault)


def _faults(module: IRModule) -> Faults:
    for outer in module.functions.values():
        yield from nesting_faults(outer, _bodies)
        for function in outer.with_bodies():
            where = f"function {outer.name!r}"
            where += "" if function is outer else f", body {function.name!r}"
            for function_rule in _FUNCTION_RULES:
                yield from (f"{where}: {fault}" for fault in function_rule(function))
            for node in function.nodes:
                if (fault := _fault_of(node, module)) is not None:
                    yield f"{where}: {node.shown}: {fault}"
    for module_rule in _MODULE_RULES:
        yield from module_rule(module)


def _bodies(function: Function) -> Iterator[tuple[bool, Function]]:
    return ((node.op == WHILE, body) for node in function.nodes for body in node.bodies)


def _fault_of(node: Node, module: IRModule) -> str | None:
    """The first rule that a node breaks, or None. Sound nodes are remembered."""
    if node in _sound_nodes:
        return None
    fault = next((fault for rule in _NODE_RULES for fault in rule(node, module)), None)
    if fault is None and node.op != CALL:
        _sound_nodes.add(node)
    return fault


def result_types(node: Node, functions: Mapping[str, Function]) -> tuple[TensorType, ...]:
    """The types that follow from all of a node but its outputs, or a `ModelError`."""
    if node.foreign or node.op in (IF, WHILE, UPDATE):
        kind = "an opaque node" if node.foreign else repr(node.op)
        raise ModelError(f"the result types of {kind} must be given")
    if node.op in (DEVICE_COPY, ON_DEVICE):
        if len(node.inputs) != 1 or not isinstance(node.attrs.get("device"), str):
            raise ModelError(f"{node.op} needs one operand and the name of a device")
        return _types(node.operands)
    if node.op in (CALL, FUSED):
        callee = _callee(node, functions)
        if None in node.inputs or _types(node.operands) != _types(callee.params):
            given, taken = _listed(_types(node.operands)), _listed(_types(callee.params))
            raise ModelError(f"{callee.name!r} takes {taken}, not {given}")
        return _types(callee.results)
    attrs = find_op(node.op).complete(node.inputs, node.attrs)
    for name, attribute in attrs.items():
        if not _has_type(attribute, _annotations(node.op)[name]):
            raise ModelError(f"the attribute {name!r} cannot be {attribute!r}")
    return infer(node.op, node.inputs, attrs).types


def _callee(node: Node, functions: Mapping[str, Function]) -> Function:
    if node.op == FUSED:
        if len(node.bodies) != 1 or not isinstance(node.attrs.get("rule"), str):
            raise ModelError("a fused node needs one body and the name of its rule")
        return node.bodies[0]
    if (name := node.attrs.get("callee", "")) not in functions:
        raise ModelError(f"there is no function called {name!r}")
    return functions[name]


@cache
def _annotations(op: str) -> Mapping[str, Any]:
    return get_type_hints(find_op(op).definition)


def _has_type(attribute: object, annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return any(_has_type(attribute, choice) for choice in arguments)
    if origin is Literal:
        return attribute in arguments
    if origin is tuple:
        return isinstance(attribute, tuple) and all(_has_type(x, arguments[0]) for x in attribute)
    if annotation is bool:
        return attribute in (0, 1)
    return isinstance(attribute, (int, float) if annotation is float else annotation)


def _is_well_formed(node: Node, module: IRModule) -> Faults:
    if bool(node.outputs) == (node.op == BIND_SIZES):
        yield "it cannot have a result" if node.outputs else "it has no result"
    if node.inputs and node.inputs[-1] is None:
        yield "an omitted operand cannot come last"
    if node.bodies and node.op not in (FUSED, IF, WHILE):
        yield "it cannot have a body"
    if ("::" in node.op) != (node.foreign is not None):
        yield "an op is spelled with its domain if and only if the node is opaque"
    for name, attribute in node.attrs.items():
        if not _is_attribute(attribute):
            yield f"the attribute {name!r} cannot be a {type(attribute).__name__}"


def _is_attribute(attribute: object) -> bool:
    if isinstance(attribute, tuple):
        return all(map(_is_attribute, attribute))
    return attribute is None or isinstance(attribute, int | float | str | Symbolic)


def _is_well_typed(node: Node, module: IRModule) -> Faults:
    if node.foreign:
        return
    if node.op in (IF, WHILE, BIND_SIZES):
        yield from control_faults(node)
        return
    if node.op == UPDATE:
        yield from _update_faults(node, module)
        return
    try:
        expected = result_types(node, module.functions)
    except ModelError as error:
        yield str(error)
        return
    if expected != _types(node.outputs):
        yield f"it gives {_listed(expected)}, not {_listed(_types(node.outputs))}"


def _update_faults(node: Node, module: IRModule) -> Faults:
    results = {"Concat": 2, "CacheUpdate": 2, "TensorScatter": 1}
    if len(node.outputs) != results.get(str(node.attrs.get("op"))):
        yield "it must be a Concat or a CacheUpdate with two results, or a TensorScatter with one"
    yield from _is_well_typed(plain_update(node), module)
    state = node.inputs[0]
    if (
        state is None
        or state.name not in module.states
        or module.main.readers.get(state) != (node,)
    ):
        yield "it must be the only reader of a state"


def _has_every_attribute(node: Node, module: IRModule) -> Faults:
    if node.op in all_ops():
        for name in find_op(node.op).complete(node.inputs, node.attrs):
            if name not in node.attrs:
                yield f"the attribute {name!r} is missing"


def _defines_values_once(function: Function) -> Faults:
    outputs = [value for node in function.nodes for value in node.outputs]
    for value, count in Counter([*function.params, *outputs]).items():
        if isinstance(value, Constant):
            yield f"the constant {value.name!r} is a parameter or the output of a node"
        if count > 1:
            yield f"the value {value.name!r} is defined twice"


def _defines_values_before_use(function: Function) -> Faults:
    defined = set(function.params)

    def missing(values: Sequence[Value]) -> list[str]:
        return [v.name for v in values if v not in defined and not isinstance(v, Constant)]

    for node in function.nodes:
        yield from (f"{node.shown}: {name!r} is not yet defined" for name in missing(node.operands))
        defined.update(node.outputs)
    yield from (f"the result {name!r} is not defined" for name in missing(function.results))


def _keeps_to_the_limits(function: Function) -> Faults:
    """Check the sizes of parameters and opaque results. Typing checks those of defined ops."""
    opaque = (value for node in function.nodes if node.foreign for value in node.outputs)
    for value in (*function.params, *opaque):
        try:
            value.type.require_within_limits()
        except ModelError as error:
            yield f"{value.name!r}: {error}"


def _is_proper_region(function: Function) -> Faults:
    if function.target is not None:
        for node in function.nodes:
            if node.op in EXECUTOR_OPS:
                yield f"a region cannot hold {node.shown}"
        for result, count in Counter(function.results).items():
            if count > 1 or result not in function.producers:
                yield f"a region must compute its result {result.name!r}, and return it once"


def _lists_functions_by_name(module: IRModule) -> Faults:
    for name, function in module.functions.items():
        if name != function.name:
            yield f"the function {function.name!r} is listed as {name!r}"


def _has_no_recursion(module: IRModule) -> Faults:
    callees = {
        name: [n.attrs["callee"] for f in function.with_bodies() for n in f.nodes if n.op == CALL]
        for name, function in module.functions.items()
    }
    try:
        TopologicalSorter(callees).prepare()
    except CycleError as error:
        yield f"the function {error.args[1][0]!r} calls itself"


def _binds_sizes_before_use(module: IRModule) -> Faults:
    if (main := module.functions.get(MAIN)) is None:
        return
    given = symbols(*(dim for param in main.params for dim in param.shape))
    for size, count in Counter([*given, *(s for n in main.all_nodes for s in n.binds)]).items():
        if count > 1:
            yield f"the size {size.text} is bound twice"
    yield from _unbound_sizes(main, set(given), module)


def _unbound_sizes(function: Function, known: set[Symbol], module: IRModule) -> Faults:
    for node in function.nodes:
        for body in node.bodies if node.op in (IF, WHILE) else ():
            carried = symbols(*(dim for param in body.params for dim in param.shape))
            yield from _unbound_sizes(body, known.union(carried), module)
        inside = module.functions[node.attrs["callee"]].sizes if node.op == CALL else ()
        for size in (*node.sizes, *inside):
            if size not in known:
                yield f"{node.shown}: the size {size.text} has no value here"
        known.update(node.binds)


def _uses_values_where_they_are(module: IRModule) -> Faults:
    if MAIN in module.functions:
        yield from (f"function {MAIN!r}: {fault}" for fault in port_faults(module))
    for name, function in module.functions.items():
        yield from (f"function {name!r}: {f}" for f in device_faults(function, module.functions))


def _has_one_constant_per_name(module: IRModule) -> Faults:
    functions = [f for outer in module.functions.values() for f in outer.with_bodies()]
    values = [value for function in functions for value in (*function.readers, *function.results)]
    first: dict[str, Constant] = {}
    for value in (*values, *module.defaults.values()):
        if isinstance(value, Constant):
            if value.type != TensorType.of(value.data):
                yield f"the constant {value.name!r} does not hold a {value.type}"
            if not _is_equal(first.setdefault(value.name, value), value):
                yield f"two different constants are called {value.name!r}"


def _is_equal(a: Constant, b: Constant) -> bool:
    bits = f"u{a.dtype.itemsize}"
    return a is b or (a.type == b.type and np.array_equal(a.data.view(bits), b.data.view(bits)))


def _has_a_proper_interface(module: IRModule) -> Faults:
    main = module.functions.get(MAIN, Function(MAIN, (), (), ()))
    for name, count in Counter(param.name for param in main.params).items():
        if count > 1:
            yield f"two inputs are called {name!r}"
    if module.output_names and len(module.output_names) != len(main.results):
        yield f"there are {len(module.output_names)} output names for {len(main.results)} results"
    inputs = {param.name: param.type for param in main.params}
    for name, default in module.defaults.items():
        if name not in inputs or not _can_stand_for(default.type, inputs[name]):
            yield f"there is no input {name!r} that can default to a {default.type}"
    for name, output in module.states.items():
        if name not in inputs or output not in module.result_names:
            yield f"there is no input {name!r} and output {output!r} to be state"


def _can_stand_for(actual: TensorType, declared: TensorType) -> bool:
    return (actual.dtype, len(actual.shape)) == (declared.dtype, len(declared.shape)) and all(
        a == d or isinstance(d, Symbolic) for a, d in zip(actual.shape, declared.shape, strict=True)
    )


def _types(values: Sequence[Value]) -> tuple[TensorType, ...]:
    return tuple(value.type for value in values)


def _listed(types: Sequence[TensorType]) -> str:
    return f"({', '.join(map(str, types))})"


# In each table, a rule may rely on those before it.
_NODE_RULES: tuple[Callable[[Node, IRModule], Faults], ...] = (
    _is_well_formed,
    _is_well_typed,
    _has_every_attribute,
)
_FUNCTION_RULES: tuple[Callable[[Function], Faults], ...] = (
    _defines_values_once,
    _defines_values_before_use,
    _keeps_to_the_limits,
    _is_proper_region,
)
_MODULE_RULES: tuple[Callable[[IRModule], Faults], ...] = (
    _lists_functions_by_name,
    _has_no_recursion,
    _binds_sizes_before_use,
    _has_a_proper_interface,
    _uses_values_where_they_are,
    _has_one_constant_per_name,
)


def port_faults(module: IRModule) -> Iterator[str]:
    """The inputs and outputs that are not on the host or, for a state, where that lives."""
    main = module.main
    homes = {position: param.device for param, position in module.state_results.items()}
    ends = [(param, HOST) for param in main.params if param.name not in module.states]
    ends += [(result, homes.get(n, HOST)) for n, result in enumerate(main.results)]
    yield from _misplaced("the model's caller", ends)


def device_faults(function: Function, callees: Mapping[str, Function]) -> Iterator[str]:
    """The values of a well-typed function, or of its bodies, that are on the wrong device.

    Inside a region, all is on the one device of its parameters and results.
    """
    boundary = (*function.params, *function.results)
    if function.target is not None:
        yield from _misplaced("the region", [(v, boundary[-1].device) for v in boundary])
        return
    for node in function.all_nodes:
        if node.op == DEVICE_COPY and [node.operands[0].device, node.device].count(HOST) != 1:
            yield f"{node.shown} must copy from the host to a device, or back"
        yield from _misplaced(node, _device_uses(node, callees))


def _misplaced(user: Node | str, uses: list[_DeviceUse]) -> Iterator[str]:
    for value, device in uses:
        if value.device != device and not isinstance(value, Constant):
            who = user if isinstance(user, str) else user.shown
            yield f"{value.name!r} is on {value.device}, but {who} needs it on {device}"


def _device_uses(node: Node, callees: Mapping[str, Function]) -> list[_DeviceUse]:
    """Each value that a node reads or defines, with the device that it must be on."""
    if node.op == DEVICE_COPY:
        return [(node.output, node.attrs["device"])]
    if node.op == BIND_SIZES:
        return [(node.operands[0], HOST)]
    if node.op in (IF, WHILE):
        on_host = [*conditions(node), *(value for pair in stacks(node) for value in pair)]
        return [(v, HOST) for v in on_host] + [(old, new.device) for old, new in crossings(node)]
    if node.op == UPDATE:
        state, starts = node.operands[0], node.operands[2:3]
        on_host = [*starts, *(v for v in node.operands if v.device != state.device)]
        return [(v, HOST) for v in on_host] + [(v, state.device) for v in node.outputs]
    ours = (*node.operands, *node.outputs)
    if node.op == CALL:
        callee = callees[node.attrs["callee"]]
        theirs = (*callee.params, *callee.results)
        return [(value, inner.device) for value, inner in zip(ours, theirs, strict=True)]
    return [(value, node.device) for value in ours]
