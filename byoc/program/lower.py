"""Lowering `main` to a Program: each region's calls are spliced in, and control is kept."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from msgspec.structs import replace

from byoc.generated import Argument, KernelCall, NamedConstant, Param, Result, Temporary
from byoc.passes.state import blank_shape
from byoc.program.memory import BufferHints, bufferise
from core_ir.builder import infer
from core_ir.dim import Dim, bounds, proves_at_most
from core_ir.errors import ModelError
from core_ir.graph import (
    BIND_SIZES,
    CALL,
    DEVICE_COPY,
    IF,
    UPDATE,
    WHILE,
    Constant,
    Function,
    IRModule,
    Node,
    Value,
    plain_update,
)
from core_ir.types import HOST, MAX_BYTES, DType, TensorType
from json_runtime.format import program
from json_runtime.format.program import Check, Relation
from json_runtime.format.records import tensor_fields, to_size

_Owner: TypeAlias = Value | tuple[Node, Temporary]
"""What a buffer belongs to. Each call of a region has temporaries of its own."""
_Condition = tuple[Dim, Relation, Dim]


def lower(
    module: IRModule,
    calls: Mapping[str, Sequence[KernelCall]],
    constants: Mapping[str, TensorType],
    share_memory: bool = True,
) -> program.Program:
    """Lower `main`, given the `calls` of every region and the types of their `constants`.

    Without `share_memory`, every tensor stays a register of its own.
    """
    lowering = _Lowering(module, calls, constants)
    draft = lowering.main()
    return bufferise(draft, lowering.hints) if share_memory else draft


class _Lowering:
    def __init__(
        self,
        module: IRModule,
        calls: Mapping[str, Sequence[KernelCall]],
        constants: Mapping[str, TensorType],
    ) -> None:
        self.hints = BufferHints()
        self._module, self._calls, self._constants = module, calls, constants
        self._buffers: list[program.Buffer] = []
        self._positions: dict[_Owner, int] = {}
        """In the body that is being lowered: one function may be the body of several nodes."""
        self._constant_positions: dict[tuple[str, str], int] = {}

    def main(self) -> program.Program:
        main = self._module.main
        for param in main.params:
            default = self._module.defaults.get(param.name)
            fallback = default.name if default else None
            spec = program.Input(
                *tensor_fields(param.type), param.name, fallback, device=param.device
            )
            self._positions[param] = self._add(spec)
        copied = list(self._add_outputs(main))
        instructions = [*self._instructions(main)]
        instructions += [copy for value, to in copied for copy in self._copies(value, to)]
        states = tuple(_state_pairs(self._module))
        return program.Program(tuple(self._buffers), tuple(instructions), states=states)

    def _add_outputs(self, main: Function) -> Iterator[tuple[Value, int]]:
        """Add the outputs. Yield the results to copy, whose memory may be something else's."""
        states = {position: param for param, position in self._module.state_results.items()}
        for n, (name, result) in enumerate(
            zip(self._module.result_names, main.results, strict=True)
        ):
            device = states[n].device if n in states else HOST
            position = self._add(program.Output(*tensor_fields(result.type), name, device=device))
            producer = main.producers.get(result)
            if n in states and _update_of(states[n], result, main):
                continue
            if producer is None or producer.op in (IF, WHILE, UPDATE) or result in self._positions:
                yield result, position
            else:
                self._positions[result] = position

    def _copies(self, value: Value, output: int) -> list[program.Copy]:
        """Copy a value into an output, through the host if both are on a device."""
        source = self._value(value, HOST)
        if HOST in (self._buffers[source].device, self._buffers[output].device):
            return [program.Copy((source, output))]
        between = self._add(program.Register(*tensor_fields(value.type)))
        return [program.Copy((source, between)), program.Copy((between, output))]

    def _instructions(self, function: Function) -> Iterator[program.Instruction]:
        for node in function.nodes:
            if node.op == CALL and node.attrs["callee"] in self._calls:
                yield from self._region(node)
            elif node.op == DEVICE_COPY:
                source = self._value(node.operands[0], HOST)
                yield program.Copy((source, self._value(node.output, HOST)))
            elif node.op == UPDATE:
                yield from self._update(node)
            elif node.op in (BIND_SIZES, IF, WHILE):
                yield self._control(node)
            else:
                raise ModelError(f"{node} is in no region, so the module is not partitioned")

    def _region(self, node: Node) -> Iterator[program.Instruction]:
        name = node.attrs["callee"]
        yield from checks_of(self._module.functions[name])
        if node.device != HOST:
            yield program.Open(node.device, name, self._module.functions[name].origins)
        yield from (self._call(node, call) for call in self._calls[name])
        if node.device != HOST:
            yield program.Close(node.device)

    def _call(self, node: Node, call: KernelCall) -> program.Call:
        known = len(self._buffers)
        buffers = tuple(self._argument(node, argument) for argument in call.arguments)
        self.hints.add(call, buffers, first_new=known)
        return program.Call(
            call.symbol, buffers, tuple(map(to_size, call.dims)), tuple(call.origins)
        )

    def _update(self, node: Node) -> Iterator[program.Instruction]:
        plain, axis = plain_update(node), node.attrs["axis"]
        yield from checks_of(Function("update", (), (plain,), ()))
        state, *operands = (self._value(value, HOST) for value in node.operands)
        if plain.op == "TensorScatter":
            self._positions[node.output], wraps = state, node.attrs["mode"] == "circular"
            yield program.Update((state, *operands), axis, 0, wraps, True, node.origins)
            return
        memory, (*scattered, appended) = node.outputs[1], operands
        view = program.View(*tensor_fields(memory.type), state, device=memory.device)
        state = self._positions[memory] = self._add(view)
        start, end = (to_size(value.shape[axis]) for value in (node.operands[0], plain.output))
        yield program.Update((state, appended), axis, start, origins=node.origins)
        if scattered:
            buffers = state, *scattered
            yield program.Update(buffers, axis, 0, False, True, node.origins, end, in_use=start)

    def _control(self, node: Node) -> program.Control:
        condition, *others = node.operands
        params = node.bodies[0].params if node.bodies else ()
        devices = [param.device for param in params]
        operands = (self._value(condition, HOST), *map(self._value, others, devices))
        results = [HOST] * (node.op == WHILE) + [output.device for output in node.outputs]
        bodies = tuple(self._body(body, results) for body in node.bodies)
        outputs = tuple(self._value(output, HOST) for output in node.outputs)
        binds, origins = tuple(symbol.text for symbol in node.binds), node.origins
        if node.op == WHILE:
            return program.While(operands, outputs, bodies, binds, origins, node.attrs["carried"])
        if node.op == IF:
            return program.If(operands, outputs, bodies, binds, origins)
        cause = str(node.attrs.get("if_negative", ""))
        return program.BindSizes(operands, outputs, bodies, binds, origins, cause)

    def _body(self, body: Function, devices: Sequence[str]) -> program.Body:
        outer, self._positions = self._positions, {}
        params = tuple(self._value(param, HOST) for param in body.params)
        instructions = tuple(self._instructions(body))
        results = tuple(map(self._value, body.results, devices))
        self._positions = outer
        return program.Body(params, instructions, results)

    def _argument(self, node: Node, argument: Argument) -> int:
        match argument:
            case Param(position):
                return self._value(node.operands[position], node.device)
            case Result(position):
                return self._value(node.outputs[position], node.device)
            case NamedConstant(name):
                return self._constant(name, node.device)
            case Temporary(nbytes, alignment):
                type_ = TensorType(DType.UINT8, (nbytes,))
                position = self._register((node, argument), type_, "", node.device)
                self.hints.alignments[position] = alignment
                return position

    def _value(self, value: Value, reader: str) -> int:
        """The position of a value's buffer. `reader` is the device that a constant is wanted on."""
        if isinstance(value, Constant):
            return self._constant(value.name, reader)
        return self._register(value, value.type, value.name, value.device)

    def _constant(self, name: str, device: str) -> int:
        if (name, device) not in self._constant_positions:
            buffer = program.Constant(*tensor_fields(self._constants[name]), name, device=device)
            self._constant_positions[name, device] = self._add(buffer)
        return self._constant_positions[name, device]

    def _register(self, owner: _Owner, type_: TensorType, name: str, device: str) -> int:
        if owner not in self._positions:
            buffer = program.Register(*tensor_fields(type_), name, device=device)
            self._positions[owner] = self._add(buffer)
        return self._positions[owner]

    def _add(self, buffer: program.Buffer) -> int:
        self._buffers.append(buffer)
        return len(self._buffers) - 1


def _update_of(state: Value, result: Value, main: Function) -> Node | None:
    """The node that makes a state's next value in its memory, if any."""
    node = main.producers.get(result)
    return node if node and node.op == UPDATE and node.operands[0] is state else None


def _state_pairs(module: IRModule) -> Iterator[program.StatePair]:
    main = module.main
    for param, position in module.state_results.items():
        blank = blank_shape(module, param)
        shape = tuple(extent if isinstance(extent, int) else 1 for extent in blank)
        like = tuple((axis, *each) for axis, each in enumerate(blank) if isinstance(each, tuple))
        pair = program.StatePair(main.params.index(param), position, shape, like)
        if update := _update_of(param, main.results[position], main):
            pair = replace(pair, in_place=True)
            for memory in update.outputs[1:]:
                axis = update.attrs["axis"]
                pair = replace(pair, axis=axis, room=str(memory.shape[axis]))
        yield pair


def checks_of(region: Function) -> list[Check]:
    """Make the run-time checks of what a region assumes of sizes, each at its first node."""
    needs: dict[_Condition, Node] = {}
    for function in region.with_bodies() if region.sizes else ():
        for node in function.nodes:
            for condition in _conditions(node):
                needs.setdefault(condition, node)
    return [
        Check(to_size(a), relation, to_size(b), node.origins)
        for (a, relation, b), node in needs.items()
    ]


def _conditions(node: Node) -> Iterator[_Condition]:
    if not node.bodies and not node.foreign:
        yield from infer(node.op, node.inputs, node.attrs).assumptions
    for extent in dict.fromkeys(extent for output in node.outputs for extent in output.shape):
        if not proves_at_most(0, extent):
            yield 0, "<=", extent
    for output in node.outputs:  # one that is never stored would overflow its loops unnoticed
        if bounds(output.type.nbytes)[1] > MAX_BYTES:
            yield output.type.nbytes, "bytes within", MAX_BYTES
