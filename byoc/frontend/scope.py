"""Reading the nodes of one graph of the file: the model's own, or a subgraph."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from onnx import FunctionProto, TensorProto
from onnx.defs import OpSchema

from byoc.frontend.broadcasting import Broadcaster
from byoc.frontend.contrib import CONTRIB_READERS, Outputs, read_contrib
from byoc.frontend.control import CONTROL_READERS
from byoc.frontend.custom_ops import Definition, definition_of
from byoc.frontend.fallback import OpaqueGroup
from byoc.frontend.files import TensorReader, narrow_type
from byoc.frontend.functions import LAYERS, body_of, credited_to, schema_function
from byoc.frontend.opaque import Excerpts
from byoc.frontend.protos import (
    ONNX_DOMAIN,
    attributes,
    domain_of,
    error_context,
    first_schema_from,
    input_names,
    opsets_of,
    plain_attributes,
)
from byoc.frontend.qlinear import QLINEAR_OPS, qlinear_function
from byoc.frontend.queries import NO_BACKENDS, BackendQueries
from byoc.frontend.sequences import SEQUENCE_READERS, Items
from byoc.frontend.topology import FileGraph, FileNode
from byoc.passes.fold import ConstantFolder, is_too_long
from core_ir.builder import Builder, refusing_misfits
from core_ir.control import MisfitError
from core_ir.dim import Dim, Symbolic
from core_ir.errors import ModelError, UnsupportedError
from core_ir.graph import BIND_SIZES, MAIN, Constant, IRModule, Node, Value
from core_ir.ops.generate import DIMS
from core_ir.ops.random import RANDOM
from core_ir.rewrite import rewired
from core_ir.spelling import Results, Use, computed_reader_of, reader_of
from core_ir.types import Array, DType, Shape, TensorType
from json_runtime.format.program import ENTROPY, RANDOM_INPUTS, RUN_NUMBER

MAX_DEPTH = 64
_CONVERTERS = {
    f"{ONNX_DOMAIN}::Cast": ("bfloat16", "float8"),
    f"{ONNX_DOMAIN}::DequantizeLinear": ("int", "uint", "float8"),
    "com.microsoft::GatherBlockQuantized": ("int4", "uint4"),
}
"""The ops that may read weights of narrow types, each with how the names of those start."""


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
    excerpts: Excerpts
    folder: ConstantFolder
    sizes: Mapping[str, Dim]
    """What the file's names for the inputs' sizes stand for."""
    broadcaster: Broadcaster
    queries: BackendQueries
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
        self._group: OpaqueGroup | None = None
        self._named: dict[Dim, Symbolic] = dict(outer._named) if outer else {}
        """The symbols that stand for long formulas."""
        self.trips: tuple[Value, ...] = outer.trips if outer else ()
        """The number of the trip of each loop around it."""
        self._depth: int = outer._depth + 1 if outer else 0
        if self._depth > MAX_DEPTH:
            raise ModelError(f"functions and subgraphs are nested more than {MAX_DEPTH} deep")

    @property
    def is_main(self) -> bool:
        return self._outer is None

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
        for count, node in enumerate(self.graph.nodes, 1):
            with error_context(str(node.origin)):
                self._add(node)
            if self._group and (results := self._group.close(count)) is not None:
                self._values.update(results)
                self._group = None
        return [self.value(output.name) for output in self.graph.proto.output]

    def add(self, node: FileNode, op: str, *inputs: Value, **attrs: Any) -> Value:
        """Add one step of the work of `node`, and return its result."""
        builder = Builder((node.origin,))
        with _typing():
            result = builder.add(op, *inputs, **attrs)
        self.keep(builder.nodes)
        return self.folder.stand_in(result)

    def schema(self, node: FileNode) -> OpSchema:
        if domain_of(node.proto) != ONNX_DOMAIN:
            raise UnsupportedError(f"it belongs to the domain {node.proto.domain!r}")
        if (schema := first_schema_from(node.proto.op_type, self.context.opset)) is None:
            raise UnsupportedError(f"opset {self.context.opset} has no such op")
        given = {attribute.name for attribute in node.proto.attribute}
        if schema.since_version > self.context.opset and not given <= schema.attributes.keys():
            raise UnsupportedError(f"it is not the op that opset {schema.since_version} adds")
        return schema

    def keep(self, nodes: Sequence[Node]) -> None:
        """Fold these nodes, and add what remains of them."""
        self.nodes += [kept for node in nodes for kept in self.folder.visit(node)]

    def owner(self, name: str) -> Scope:
        """The scope whose graph defines a value: this one, or one around it."""
        is_own = name in self._values or name in self.graph.defined
        return self if is_own or not self._outer else self._outer.owner(name)

    def value(self, name: str) -> Value:
        if name in self._sequences:
            raise UnsupportedError(f"{name!r} is a sequence, which only the sequence ops can take")
        if name not in self._values:
            if (owner := self.owner(name)) is not self:
                return owner.value(name)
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
        if self._group and self._group.feeds(node):
            self._group.add(node)
            return
        try:
            if node.is_constant:
                self._define(node.proto.output[0], self._literal(node))
            elif domain_of(node.proto) == ONNX_DOMAIN and node.proto.op_type in SEQUENCE_READERS:
                self._on_sequences(node, self.schema(node))
            else:
                names = (*node.proto.input, *node.captures)
                self._add_expanded(node, [self._operand(node, n) if n else None for n in names])
        except UnsupportedError as error:
            if self._group:
                self._group.add(node)
            else:
                self._group = OpaqueGroup(self, node, str(error))

    def _operand(self, node: FileNode, name: str) -> Value:
        """Get an input of a node. Narrow weights that it only converts are read as a wider type."""
        tensor = self.owner(name).graph.initializers.get(name)
        kinds = _CONVERTERS.get(node.op, ())
        if not (isinstance(tensor, TensorProto) and narrow_type(tensor).startswith(kinds)):
            return self.value(name)
        data = self.context.tensors.widened(tensor, keeps_bits=node.proto.op_type != "Cast")
        self.folder.baked.add((widened := self.folder.constant(name, data)).name)
        return widened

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
        if function := self.context.excerpts.functions.called_by(node.proto):
            self._inline(node, function)
            return
        if node.op in QLINEAR_OPS:
            self._inline(node, qlinear_function(node.proto, inputs), is_standard=True)
            return
        if domain_of(node.proto) != ONNX_DOMAIN and (custom := definition_of(node.op)):
            self._add_custom(node, custom, list(inputs))
            return
        if node.op in CONTRIB_READERS:
            if not self._added_whole(node):
                self._add_contrib(node, inputs)
            return
        schema = self.schema(node)
        if read := CONTROL_READERS.get(schema.name):
            self._values.update(read(self, node, inputs[: len(node.proto.input)]))
            return
        if schema.name in LAYERS and self._added_whole(node):
            return
        try:
            self._add_defined(node, schema, inputs)
        except UnsupportedError:
            input_names(schema, inputs)
            attributes(node.proto, schema, self.context.tensors.array)
            opset = max(self.context.opset, schema.since_version)
            if not (function := schema_function(schema, opset, node.proto, inputs)):
                raise
            self._inline(node, function, is_standard=True)

    def _add_custom(self, node: FileNode, custom: Definition, inputs: list[Value | None]) -> None:
        """Add an op of a backend's own, as an opaque node with the types that its backend gives."""
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        with _typing():
            types = custom.types(inputs, plain_attributes(node.proto))
        if len(node.outputs) > len(types):
            raise ModelError(f"it cannot have {len(node.outputs)} outputs")
        group = OpaqueGroup(self, node, f"it is an op of the backend {custom.backend!r}")
        self._values.update(group.close_as(types))

    def _added_whole(self, node: FileNode) -> bool:
        """Add the node as an opaque one, if a backend wants it so and it can be typed so."""
        if self.context.queries.is_kept_whole(node.op, node.origin):
            with suppress(UnsupportedError):
                group = OpaqueGroup(self, node, "it is left whole for a target")
                if (results := group.close(self.graph.nodes.index(node) + 1)) is not None:
                    self._values.update(results)
                    return True
        return False

    def _inline(self, node: FileNode, function: FunctionProto, is_standard: bool = False) -> None:
        """Inline a call. The parts of a standard op keep the call's origin, and none is opaque."""
        if self._added_whole(node):
            return
        opset = opsets_of(function).get(ONNX_DOMAIN, self.context.opset)
        excerpts = self.context.excerpts.within(function)
        context = replace(self.context, opset=opset, excerpts=excerpts)
        body = body_of(node, function, self.graph.wanted)
        if is_standard:
            context = replace(context, queries=NO_BACKENDS)
            body = credited_to(node.origin, body)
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
        if len(node.outputs) > schema.max_output:
            raise ModelError(f"it cannot have {len(node.outputs)} outputs")
        use = self._use(node, schema.name, max(self.context.opset, schema.since_version), inputs)
        results = self._read(use, node, schema, inputs)
        results = [results] if isinstance(results, Value) else results
        if any(use.wanted[len(results) :]):
            raise UnsupportedError(f"its output {schema.outputs[len(results)].name!r} is read")
        self._keep_read(node, use, results)

    def _add_contrib(self, node: FileNode, inputs: Sequence[Value | None]) -> None:
        use, attrs = self._use(node, node.op, 1, inputs), plain_attributes(node.proto)
        with _typing():
            results = read_contrib(use, inputs, attrs)
        for name, result in itertools.zip_longest(node.outputs, results):
            if result is None and name in self.graph.wanted:
                raise UnsupportedError(f"its output {name!r} is read")
        self._keep_read(node, use, results)

    def _use(self, node: FileNode, op: str, opset: int, inputs: Sequence[Value | None]) -> Use:
        return Use(
            op,
            opset,
            tuple(filter(None, inputs)),
            tuple(name in self.graph.wanted for name in node.outputs),
            builder := Builder((node.origin,)),
            self.folder.known_elements,
            lambda position: self.folder.new_size(f"{node.outputs[0]}.{position}"),
            partial(self.context.random.draw, builder, self.trips),
            self.folder.constant,
            "".join(narrow_type(self.owner(n).graph.initializers.get(n)) for n in node.reads[:1]),
        )

    def _keep_read(self, node: FileNode, use: Use, results: Outputs) -> None:
        """Add the nodes that a reader has made, their results named as in the file."""
        made = {value for new in use.builder.nodes for value in new.outputs}
        given = [
            (name, value)
            for name, value in zip(node.outputs, results, strict=False)
            if name and value
        ]
        named = {value: replace(value, name=name) for name, value in given if value in made}
        self._values.update((name, named.get(value, value)) for name, value in given)
        self.keep([rewired(new, named) for new in use.builder.nodes])
        for name, _ in given:
            self._values[name] = self._with_short_sizes(node, self.value(name))

    def _with_short_sizes(self, node: FileNode, x: Value) -> Value:
        """Bind each extent whose formula has grown too long to a symbol, and reshape `x` to it."""
        for axis, dim in enumerate(x.shape):
            if is_too_long(dim) and dim not in self._named:
                size = self._named[dim] = self.folder.new_size(f"{x.name}.{axis}")
                self.context.broadcaster.note_formula(size.symbols[0], dim)
                formula = self.add(node, DIMS, values=(dim,), shape=(1,))
                self.nodes.append(
                    Node(BIND_SIZES, (formula,), (), {"binds": (size,)}, (node.origin,))
                )
        shape = tuple(self._named.get(dim, dim) for dim in x.shape)
        return x if shape == x.shape else self.add(node, "Reshape", x, shape=shape)

    def _read(
        self, use: Use, node: FileNode, schema: OpSchema, inputs: Sequence[Value | None]
    ) -> Results:
        """Call the op's reader with static inputs as attributes, or else its run-time reader."""
        read, static = reader_of(schema.name)
        attrs = attributes(node.proto, schema, self.context.tensors.array)
        named = list(zip(input_names(schema, inputs), inputs, strict=True))
        operands = [value for name, value in named if name not in static]
        broadcaster = self.context.broadcaster
        with _typing():
            try:
                fixed = {n: self.elements(value, n) for n, value in named if value and n in static}
                if use.op == "Expand":
                    return broadcaster.expand(use, use.inputs[0], fixed["shape"])
                return read(use, *broadcaster.operands(use, operands), **attrs | fixed)
            except UnsupportedError:
                if (read_computed := computed_reader_of(schema.name)) is None:
                    raise
            return read_computed(use, *inputs, **attrs)

    def elements(self, value: Value, role: str) -> tuple[Any, ...]:
        """The contents of an input that must be known at build time. `role` names it in errors."""
        if (elements := self.folder.elements(value)) is None:
            raise UnsupportedError(f"its input {role!r} is known only at run time")
        return elements


@contextmanager
def _typing() -> Iterator[None]:
    """Mark the errors of an op that is well formed, but does not fit its operands."""
    try:
        with refusing_misfits():
            yield
    except ModelError as error:
        raise MisfitError(error) from None
