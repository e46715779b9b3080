"""Device planning: where nodes must run, each value's device, and the copies between devices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from core_ir.control import conditions
from core_ir.errors import ModelError
from core_ir.graph import (
    BIND_SIZES,
    CALL,
    DEVICE_COPY,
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
)
from core_ir.ops.generate import DIMS
from core_ir.rewrite import rewired, with_functions
from core_ir.symbolic import MAX_ELEMENTS
from core_ir.traversal import post_order
from core_ir.types import HOST
from json_runtime.plugin.devices import can_copy


def plan_devices(module: IRModule, devices: Mapping[str, str]) -> IRModule:
    """Plan a partitioned module, given the device of each target.

    A value stays where it was computed, and is copied at most once to each other device, just
    before its first use there. What a body needs from outside is copied before the body is entered.
    """
    if _is_planned(module, devices):
        return module
    homes = {region.name: devices[str(region.target)] for region in module.regions}
    planner = _DevicePlanner(module.main, homes)
    main, positions = module.main, module.state_results
    # A state is like a value that a loop carries: it lives where its next value is computed.
    states = {p: _expected_home(main.results[n], main, homes) or HOST for p, n in positions.items()}
    params = tuple(planner.define(param, states.get(param, HOST)) for param in main.params)
    planner.run()
    ends = {positions[param]: device for param, device in states.items()}
    results = planner.results([ends.get(n, HOST) for n in range(len(main.results))])
    main = replace(main, params=params, nodes=tuple(planner.nodes), results=results)
    regions = {region.name: _region_on(region, homes[region.name]) for region in module.regions}
    return with_functions(module, {MAIN: main, **regions})


def requests(function: Function) -> dict[Value, Node]:
    """For each value whose device the user chose, the `on_device` that says so."""
    asked: dict[Value, Node] = {}
    subject: dict[Value, Value] = {}
    for node in function.all_nodes:
        if node.op == ON_DEVICE:
            value = subject[node.output] = subject.get(node.operands[0], node.operands[0])
            first = node if isinstance(value, Constant) else asked.setdefault(value, node)
            if first.attrs["device"] != node.attrs["device"]:
                raise ModelError(f"{request_text(first, value)}, but {request_text(node, value)}")
    return asked


def request_text(request: Node, value: Value) -> str:
    return f"{request.shown} wants {value.name!r} on {request.attrs['device']}"


def _is_planned(module: IRModule, devices: Mapping[str, str]) -> bool:
    return all(
        node.op != ON_DEVICE and (node.op != CALL or node.device == devices[str(node.target)])
        for node in module.main.all_nodes
    )


def _region_on(region: Function, device: str) -> Function:
    if device == region.results[0].device:
        return region
    moved = {value: replace(value, device=device) for value in (*region.params, *region.results)}
    return replace(
        region,
        params=tuple(moved[value] for value in region.params),
        nodes=tuple(rewired(node, moved) for node in region.nodes),
        results=tuple(moved[value] for value in region.results),
    )


@dataclass
class _Captures:
    """What the bodies of one node take from the function around them, in the order of need."""

    outer: _DevicePlanner
    operands: list[Value]


class _DevicePlanner:
    """Plans one function. Its methods take the values of the old one, and give new ones."""

    def __init__(
        self, function: Function, homes: Mapping[str, str], captures: _Captures | None = None
    ) -> None:
        self.function = function
        self.homes = homes
        self.nodes: list[Node] = []
        self._captures = captures
        self._requests = requests(function)
        self._originals: dict[Value, Value] = {}
        self._copies: dict[tuple[Value, str], Value] = {}
        self._outside: dict[Value, Value] = {}
        """What each parameter that is passed from outside stands for there."""
        self._params: dict[Value, Value] = {}
        """The parameter for each of the captured operands."""

    def define(self, old: Value, device: str) -> Value:
        self._originals[old] = replace(old, device=device)
        return self._originals[old]

    def home(self, old: Value) -> str | None:
        """The device that a value is computed on. None for a constant, which is on any."""
        if self._captures and old in self._outside:
            return self._captures.outer.home(self._outside[old])
        original = self._originals.get(old, old)
        return None if isinstance(original, Constant) else original.device

    def on(self, old: Value, device: str) -> Value:
        """Get a value on a device, copying or capturing it if that has not been done."""
        if self._captures and old in self._outside:
            operand = self._captures.outer.on(self._outside[old], device)
            if operand not in self._captures.operands and not isinstance(operand, Constant):
                self._captures.operands.append(operand)
            return operand if isinstance(operand, Constant) else self._param(operand)
        return self._copied(self._originals.get(old, old), device)

    def results(self, devices: Sequence[str]) -> tuple[Value, ...]:
        return tuple(map(self.on, self.function.results, devices))

    def run(self) -> None:
        plans = {CALL: self._call, IF: self._branch, WHILE: self._loop}
        plans |= {ON_DEVICE: self._request, UPDATE: self._update}
        for node in self.function.nodes:
            if node.op == DEVICE_COPY:
                self._alias(node.output, node.operands[0])
            elif node.op in plans:
                plans[node.op](node)
            else:
                self._add(node, [self.on(value, HOST) for value in node.operands], [])

    def _param(self, operand: Value) -> Value:
        return self._params.setdefault(operand, replace(operand))

    def _copied(self, original: Value, device: str) -> Value:
        if original.device == device or isinstance(original, Constant):
            return original
        if (original, device) not in self._copies:
            source = original if device == HOST else self._copied(original, HOST)
            copy = self._copies[original, device] = replace(original, device=device)
            self.nodes.append(Node(DEVICE_COPY, (source,), (copy,), {"device": device}))
        return self._copies[original, device]

    def _alias(self, new_name: Value, old: Value) -> None:
        if old in self._outside:
            self._outside[new_name] = self._outside[old]
        else:
            self._originals[new_name] = self._originals.get(old, old)

    def _add(self, node: Node, inputs: Sequence[Value], devices: Sequence[str]) -> None:
        outputs = tuple(map(self.define, node.outputs, devices))
        self.nodes.append(replace(node, inputs=tuple(inputs), outputs=outputs))

    def _call(self, node: Node) -> None:
        device = self.homes[node.attrs["callee"]]
        for value in node.outputs:
            if (request := self._requests.get(value)) and request.attrs["device"] != device:
                raise ModelError(
                    f"{request_text(request, value)}, but {node.shown} gives it on {device}"
                )
        self._add(node, [self.on(v, device) for v in node.operands], [device] * len(node.outputs))

    def _update(self, node: Node) -> None:
        """Plan an update. Rows stay on the state's device, if that can copy within itself."""
        state, starts = self._originals[node.operands[0]], node.operands[2:3]

        def operand(value: Value) -> Value:
            stays = value not in starts and self.home(value) == state.device != HOST
            return self.on(value, state.device if stays and can_copy(state.device) else HOST)

        inputs = [state, *map(operand, node.operands[1:])]
        self._add(node, inputs, [state.device] * len(node.outputs))

    def _request(self, node: Node) -> None:
        self._originals[node.output] = self.on(node.operands[0], node.attrs["device"])

    def _branch(self, node: Node) -> None:
        condition, captures = self.on(node.operands[0], HOST), _Captures(self, [])
        planners = [self._enter(body, captures, node.operands[1:]) for body in node.bodies]
        for planner in planners:
            planner.run()
        homes = [[planner.home(v) for v in planner.function.results] for planner in planners]
        devices = [_agreed(pair) for pair in zip(*homes, strict=True)]
        results = [planner.results(devices) for planner in planners]
        bodies = tuple(p._body((), r) for p, r in zip(planners, results, strict=True))
        self._add(replace(node, bodies=bodies), [condition, *captures.operands], devices)

    def _loop(self, node: Node) -> None:
        (body,), count, captures = node.bodies, node.attrs["carried"], _Captures(self, [])
        starts, ends = node.operands[1 : 1 + count], body.results[1 : 1 + count]
        carried = [
            _expected_home(end, body, self.homes) or self.home(start) or HOST
            for start, end in zip(starts, ends, strict=True)
        ]
        inputs = list(map(self.on, node.operands, [HOST, *carried]))
        planner = self._enter(body, captures, node.operands[1 + count :])
        params = tuple(map(planner.define, body.params, carried))
        planner.run()
        devices = [*carried, *[HOST] * (len(node.outputs) - count)]
        body = planner._body(params, planner.results([HOST, *devices]))
        self._add(replace(node, bodies=(body,)), [*inputs, *captures.operands], devices)

    def _enter(
        self, body: Function, captures: _Captures, passed: Sequence[Value]
    ) -> _DevicePlanner:
        """Make the planner of a body, whose last parameters stand for the values `passed`."""
        planner = _DevicePlanner(body, self.homes, captures)
        planner._outside.update(zip(reversed(body.params), reversed(passed), strict=False))
        return planner

    def _body(self, carried: tuple[Value, ...], results: tuple[Value, ...]) -> Function:
        assert self._captures
        params = (*carried, *map(self._param, self._captures.operands))
        return Function(self.function.name, params, tuple(self.nodes), results)


def _expected_home(value: Value, function: Function, homes: Mapping[str, str]) -> str | None:
    """Where a value of a function that is not planned yet will be computed, if it is computed."""
    node = function.producers.get(value)
    if node is None:
        return None
    if node.op == UPDATE:  # with the first region that reads it, or else with the new rows
        readers = (n for n in function.readers.get(node.outputs[-1], ()) if n.op == CALL)
        home = next((homes[reader.attrs["callee"]] for reader in readers), None)
        return home or _expected_home(node.operands[1], function, homes)
    if node.op not in (IF, WHILE):
        return homes[node.attrs["callee"]] if node.op == CALL else str(node.attrs["device"])
    position = node.outputs.index(value)
    if node.op == WHILE and position >= node.attrs["carried"]:
        return HOST
    position += node.op == WHILE
    found = [_expected_home(body.results[position], body, homes) for body in node.bodies]
    return _agreed(found) if any(found) else None


def _agreed(homes: Sequence[str | None]) -> str:
    """The one device that all of these name, or else the host."""
    distinct = set(filter(None, homes))
    return distinct.pop() if len(distinct) == 1 else HOST


@dataclass(frozen=True)
class DeviceConstraint:
    """The device that a node must run on, whoever would like to have it, and why."""

    device: str
    reason: str
    binds_host: bool = True
    """Whether it holds even for the backend that is the host."""


_SIZE_ARITHMETIC = DeviceConstraint(
    HOST, "arithmetic on sizes and conditions stays on the host", binds_host=False
)


def device_constraints(function: Function) -> dict[Node, DeviceConstraint]:
    """Find the nodes that must run on a certain device. What the user asks for comes first."""
    producers = {value: node for node in function.all_nodes for value in node.outputs}
    found = dict.fromkeys(_size_arithmetic(function, producers), _SIZE_ARITHMETIC)
    for value, request in requests(function).items():
        if value in producers:
            found[producers[value]] = DeviceConstraint(
                request.attrs["device"], request_text(request, value)
            )
    return found


def _size_arithmetic(function: Function, producers: dict[Value, Node]) -> list[Node]:
    """Find the nodes that write sizes as tensors, and the small ones that feed control flow."""

    def steps(values: Sequence[Value]) -> list[Node]:
        nodes = [producers[value] for value in values if value in producers]
        return [node for node in nodes if all(map(_is_small, (*node.operands, *node.outputs)))]

    nodes = function.all_nodes
    read = [value for node in nodes if node.op in (IF, WHILE) for value in conditions(node)]
    read += [node.operands[0] for node in nodes if node.op == BIND_SIZES]
    written = [node for node in nodes if node.op == DIMS]
    return post_order([*written, *steps(read)], lambda node: steps(node.operands))


def _is_small(value: Value) -> bool:
    size = value.type.size
    return isinstance(size, int) and size <= (1 if value.dtype.is_float else MAX_ELEMENTS)
