"""Reading the nodes of one graph of the file: the model's own, or a subgraph."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import FunctionProto
from onnx.defs import OpSchema

from byoc.frontend.control import CONTROL_READERS
from byoc.frontend.files import TensorReader
from byoc.frontend.functions import (
    LAYERS,
    IsKeptWhole,
    body_of,
    credited_to,
    never,
    schema_function,
)
from byoc.frontend.opaque import OpaqueNodes, feeds_inference
from byoc.frontend.protos import (
    ONNX_DOMAIN,
    attributes,
    domain_of,
    error_context,
    input_names,
    opsets_of,
    schema_of,
)
from byoc.frontend.sequences import SEQUENCE_READERS, Items
from byoc.frontend.topology import FileGraph, FileNode
from byoc.passes.fold import ConstantFolder
from core_ir.builder import Builder, refusing_misfits
from core_ir.dim import Dim, Symbol, bounds, maximum, symbols
from core_ir.errors import ModelError, UnsupportedError
from core_ir.graph import MAIN, Constant, IRModule, Node, Value
from core_ir.ops.random import RANDOM
from core_ir.rewrite import rewired
from core_ir.spelling import Results, Use, computed_reader_of, reader_of
from core_ir.types import Array, DType, Shape, TensorType
from json_runtime.format.program import ENTROPY, RANDOM_INPUTS, RUN_NUMBER

MAX_DEPTH = 64
_BROADCASTING = frozenset(
    "Add Sub Mul Div Mod Pow Max Min Sum Mean Where And Or Xor BitwiseAnd BitwiseOr BitwiseXor"  # noqa: SIM905
    " BitShift Equal Less LessOrEqual Greater GreaterOrEqual".split()
)


class RandomSource:
    """The hidden inputs that the random ops of one model draw from."""

    def __init__(self) -> None:
        self._inputs = {name: Value(name, TensorType(DType.UINT64, ())) for name in RANDOM_INPUTS}
        self._streams = itertools.count()

    def draw(
        self, builder: Builder, trips: Sequence[Value], shape: Shape, seed: float | None
    ) -> Value:
        """Add a random node. `trips` has the trip's number of each loop around it."""
        key = self._inputs[ENTROPY if seed is None else RUN_NUMBER]
        return builder.add(RANDOM, key, *trips, shape=shape, seed=seed, stream=next(self._streams))

    def with_inputs(self, module: IRModule) -> IRModule:
        """Give the module a parameter for each hidden input that it reads."""
        main = module.main
        used = [value for value in self._inputs.values() if value in main.readers]
        for value in used:
            if value.name in {*module.constants, *module.baked, *(p.name for p in main.params)}:
                raise ModelError(f"a model with random ops cannot have a value {value.name!r}")
        zeros = {value.name: Constant.of(value.name, np.zeros((), np.uint64)) for value in used}
        main = replace(main, params=(*main.params, *used)) if used else main
        return replace(module, functions={MAIN: main}, defaults={**module.defaults, **zeros})


@dataclass(frozen=True)
class ImportContext:
    """What all the graphs of a model share."""

    opset: int
    tensors: TensorReader
    opaque: OpaqueNodes
    folder: ConstantFolder
    defaults: Mapping[str, Constant]
    input_sizes: frozenset[Symbol]
    is_kept_whole: IsKeptWhole = never
    nested_constants: dict[tuple[FileGraph, str], Constant] = field(default_factory=dict)
    """The body of a loop may be read more than once."""
    random: RandomSource = field(default_factory=RandomSource)


class Scope:
    """Reads one graph, and holds its values. Those of the graphs around it are read directly."""

    def __init__(
        self, context: ImportContext, graph: FileGraph, outer: Scope | None = None
    ) -> None:
        self.context = context
        self.folder = context.folder
        self.graph = graph
        self.nodes: list[Node] = []
        self._values: dict[str, Value] = {}
        self._sequences: dict[str, Items] = {}
        self._outer = outer
        self.trips: tuple[Value, ...] = outer.trips if outer else ()
        """The number of the trip of each loop around it."""
        self._depth: int = outer._depth + 1 if outer else 0
        if self._depth > MAX_DEPTH:
            raise ModelError(f"functions and subgraphs are nested more than {MAX_DEPTH} deep")

    def nested(self, graph: FileGraph) -> Scope:
        return Scope(self.context, graph, self)

    def run(self, arguments: Sequence[Value]) -> list[Value]:
        """Read the graph, given its inputs by position."""
        names = [value.name for value in self.graph.proto.input]
        if len(names) != len(arguments):
            raise ModelError(f"its subgraph needs {len(arguments)} inputs, not {len(names)}")
        return self.outputs_for(dict(zip(names, arguments, strict=True)))

    def outputs_for(self, inputs: Mapping[str, Value]) -> list[Value]:
        self._values.update(inputs)
        for node in self.graph.nodes:
            with error_context(f"{node.proto.op_type} {node.origin.node!r}"):
                self._add(node)
        return [self.value(output.name) for output in self.graph.proto.output]

    def add(self, node: FileNode, op: str, *inputs: Value, **attrs: Any) -> Value:
        """Add one step of the work of `node`, and return its result."""
        builder = Builder((node.origin,))
        result = builder.add(op, *inputs, **attrs)
        self.keep(builder.nodes)
        return self.folder.stand_in(result)

    def schema(self, node: FileNode) -> OpSchema:
        if domain_of(node.proto) != ONNX_DOMAIN:
            raise UnsupportedError(f"it belongs to the domain {node.proto.domain!r}")
        if (schema := schema_of(node.proto.op_type, self.context.opset)) is None:
            raise UnsupportedError(f"opset {self.context.opset} has no such op")
        return schema

    def keep(self, nodes: Sequence[Node]) -> None:
        """Fold these nodes, and add what remains of them."""
        self.nodes += [kept for node in nodes for kept in self.folder.visit(node)]

    def value(self, name: str) -> Value:
        if name in self._sequences:
            raise UnsupportedError(f"{name!r} is a sequence, which only the sequence ops can take")
        if name not in self._values:
            if self._outer and name not in self.graph.defined:
                return self._outer.value(name)
            self._define(name, self.graph.initializer(name, self.context.tensors))
        return self.folder.stand_in(self._values[name])

    def sequence(self, name: str) -> Items:
        if name not in self._sequences:
            raise ModelError(f"{name!r} is not a sequence")
        return tuple(map(self.folder.stand_in, self._sequences[name]))

    def _define(self, name: str, data: Array) -> None:
        """Define a constant. A subgraph's gets another name if one outside has the same."""
        known, key = self.context.nested_constants, (self.graph, name)
        if self._outer and key not in known:
            known[key] = self.folder.constant(name, data)
        self._values[name] = known[key] if self._outer else Constant.of(name, data)

    def _add(self, node: FileNode) -> None:
        """Read one node of the file: a constant, a sequence op, a defined op, or else opaque."""
        if node.is_constant:
            self._define(node.proto.output[0], self._literal(node))
            return
        if domain_of(node.proto) == ONNX_DOMAIN and node.proto.op_type in SEQUENCE_READERS:
            self._on_sequences(node, self.schema(node))
            return
        inputs = [self.value(n) if n else None for n in (*node.proto.input, *node.captures)]
        try:
            self._add_expanded(node, inputs)
        except UnsupportedError as error:
            self._add_opaque(node, inputs, str(error))

    def _add_opaque(self, node: FileNode, inputs: Sequence[Value | None], reason: str) -> None:
        opaque = self.context.opaque.make(node, inputs, reason, self.graph.declared)
        self._values.update((value.name, value) for value in opaque.outputs)
        self.folder.baked.update(v.name for v in opaque.operands if feeds_inference(v))
        self.nodes.append(opaque)

    def _on_sequences(self, node: FileNode, schema: OpSchema) -> None:
        needed, count = node.proto.input[: schema.min_input], len(node.proto.input)
        if len(list(filter(None, needed))) < schema.min_input or count > schema.max_input:
            raise ModelError(f"it cannot take the inputs {list(node.proto.input)}")
        if len(node.proto.output) != 1:
            raise ModelError(f"it cannot have {len(node.proto.output)} outputs")
        attrs = attributes(node.proto, schema, self.context.tensors.array)
        result = SEQUENCE_READERS[schema.name](self, node, **attrs)
        if isinstance(result, Value):
            self._values[node.proto.output[0]] = result
        else:
            self._sequences[node.proto.output[0]] = result

    def _add_expanded(self, node: FileNode, inputs: Sequence[Value | None]) -> None:
        """Add the node as ops that we define, or raise an `UnsupportedError`."""
        if function := self.context.opaque.functions.called_by(node.proto):
            self._inline(node, inputs, function)
            return
        schema = self.schema(node)
        if read := CONTROL_READERS.get(schema.name):
            self._values.update(read(self, node, inputs[: len(node.proto.input)]))
            return
        if schema.name in LAYERS and self._added_whole(node, inputs):
            return
        try:
            self._add_defined(node, schema, inputs)
        except UnsupportedError:
            input_names(schema, inputs)
            attributes(node.proto, schema, self.context.tensors.array)
            if not (function := schema_function(schema, self.context.opset, node.proto, inputs)):
                raise
            self._inline(node, inputs, function, is_standard=True)

    def _added_whole(self, node: FileNode, inputs: Sequence[Value | None]) -> bool:
        """Add the node as an opaque one, if a target wants it so and it can be typed so."""
        op = f"{domain_of(node.proto)}::{node.proto.op_type}"
        if self.context.is_kept_whole(op, node.origin):
            with suppress(UnsupportedError):
                self._add_opaque(node, inputs, "it is left whole for a target")
                return True
        return False

    def _inline(
        self,
        node: FileNode,
        inputs: Sequence[Value | None],
        function: FunctionProto,
        is_standard: bool = False,
    ) -> None:
        """Inline a call. The parts of a standard op keep the call's origin, and none is opaque."""
        if self._added_whole(node, inputs):
            return
        opset = opsets_of(function).get(ONNX_DOMAIN, self.context.opset)
        context = replace(self.context, opset=opset, opaque=self.context.opaque.within(function))
        body = body_of(node, function, self.graph.wanted)
        if is_standard:
            context, body = replace(context, is_kept_whole=never), credited_to(node.origin, body)
        callee = Scope(context, body, self)
        results = callee.outputs_for({name: self.value(name) for name in node.reads})
        for part in callee.nodes if is_standard else ():
            if part.foreign:
                raise UnsupportedError(f"ONNX defines it by {part.op}, but {part.foreign.reason}")
        self.nodes += callee.nodes
        names = [name for name in node.proto.output if name in self.graph.wanted]
        self._values.update(zip(names, results, strict=True))

    def _literal(self, node: FileNode) -> Array:
        attrs = attributes(node.proto, self.schema(node), self.context.tensors.array)
        if len(attrs) != 1:
            raise ModelError(f"it needs one value, not {len(attrs)}")
        ((kind, data),) = attrs.items()
        if "string" in kind:
            raise UnsupportedError("strings are not supported")
        dtype = None if kind == "value" else np.float32 if "float" in kind else np.int64
        return np.asarray(data, dtype)

    def _add_defined(
        self, node: FileNode, schema: OpSchema, inputs: Sequence[Value | None]
    ) -> None:
        """Add the nodes that the op's reader makes, their results named as in the file."""
        outputs = node.proto.output
        if len(outputs) > schema.max_output:
            raise ModelError(f"it cannot have {len(outputs)} outputs")
        use = Use(
            schema.name,
            self.context.opset,
            tuple(filter(None, inputs)),
            tuple(name in self.graph.wanted for name in outputs),
            builder := Builder((node.origin,)),
            self.folder.known_elements,
            lambda position: self.folder.new_size(f"{outputs[0]}.{position}"),
            partial(self.context.random.draw, builder, self.trips),
        )
        with refusing_misfits():
            results = self._read(use, node, schema, inputs)
        results = [results] if isinstance(results, Value) else results
        if any(use.wanted[len(results) :]):
            raise UnsupportedError(f"its output {schema.outputs[len(results)].name!r} is read")
        made = {value for new in use.builder.nodes for value in new.outputs}
        given = [(name, value) for name, value in zip(outputs, results, strict=False) if name]
        named = {value: replace(value, name=name) for name, value in given if value in made}
        self._values.update((name, named.get(value, value)) for name, value in given)
        self.keep([rewired(new, named) for new in use.builder.nodes])

    def _read(
        self, use: Use, node: FileNode, schema: OpSchema, inputs: Sequence[Value | None]
    ) -> Results:
        """Call the op's reader with static inputs as attributes, or else its run-time reader."""
        read, static = reader_of(schema.name)
        attrs = attributes(node.proto, schema, self.context.tensors.array)
        named = list(zip(input_names(schema, inputs), inputs, strict=True))
        operands = [value for name, value in named if name not in static]
        try:
            fixed = {n: self.elements(value, n) for n, value in named if value and n in static}
            return read(
                use, *expand_operands(use, operands, self.context.input_sizes), **attrs | fixed
            )
        except UnsupportedError:
            if (read_computed := computed_reader_of(schema.name)) is None:
                raise
        return read_computed(use, *inputs, **attrs)

    def elements(self, value: Value, role: str) -> tuple[Any, ...]:
        """The contents of an input that must be known at build time. `role` names it in errors."""
        if (elements := self.folder.elements(value)) is None:
            hint = ", unless the defaults are frozen" if value.name in self.context.defaults else ""
            raise UnsupportedError(f"its input {role!r} is known only at run time{hint}")
        return elements


def expand_operands(
    use: Use, operands: Sequence[Value | None], input_sizes: Collection[Symbol]
) -> Sequence[Value | None]:
    """Wrap an `Expand` around each operand that may have to broadcast at run time.

    In the IR only a literal 1 broadcasts. That keeps kernels simple, and suits the sizes of a
    model's inputs, which nearly always equal what they meet. `Expand` broadcasts any size.
    """
    if use.op not in _BROADCASTING or all(value.type.is_static for value in use.inputs):
        return operands

    def may_be_one(dim: Dim) -> bool:
        """Whether an extent may well be 1, as that of `x[-1:]`, or one that depends on data."""
        sizes = symbols(dim)
        return bool(sizes) and (bounds(dim)[1] <= 1 or any(s not in input_sizes for s in sizes))

    def widened(dim: Dim, from_back: int) -> Dim:
        met = [v.shape[from_back] for v in use.inputs if v.rank >= -from_back]
        firm = [other for other in met if other != 1 and not may_be_one(other)]
        return firm[0] if firm else reduce(maximum, filter(may_be_one, met), dim)

    def expanded(x: Value) -> Value:
        shape = tuple(widened(d, i) if may_be_one(d) else d for i, d in enumerate(x.shape, -x.rank))
        return x if shape == x.shape else use.builder.add("Expand", x, shape=shape)

    return list(map(expanded, use.inputs))
