"""The graph IR: immutable modules of functions, each a list of nodes in dependency order.

Values and nodes compare by identity. All that a pass decides is written here, never beside it.

A size symbol gets its value from an input's shape, or from the one node that lists it in
`attrs["binds"]`. It is visible from there on: to later nodes, their bodies and the regions that
they call, but not outside the body that binds it. A node that uses it depends on its binder.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from core_ir.dim import Symbol, Symbolic, symbols
from core_ir.types import HOST, Array, ModelMetadata, Origin, TensorType, Typed

__all__ = ["Constant", "Function", "IRModule", "Node", "Origin", "Value"]

Attrs: TypeAlias = Mapping[str, Any]
"""Each is None, a bool, int, float, str, `DType` or `Symbolic`, or a tuple of those."""

MAIN = "main"
CALL = "call"
"""The op that runs the module's function `attrs["callee"]`."""
FUSED = "fused"
"""The op that runs its one body: the nodes that the rule `attrs["rule"]` matched. The body's
parameters are named after the pattern's captures."""

IF = "if"
"""`if(condition, *arguments, binds=...)` runs its first body on the arguments if the condition
holds, and else its second. The condition is one bool on the host. The outputs are the results of
the body that ran: where the two differ in an extent, the output has a symbol of `binds`, which
takes that extent."""
WHILE = "while"
"""`while(condition, *carried, *fixed, carried=count, binds=...)` runs its one body for as long as
the condition, one bool on the host, holds.

    body(*carried, *fixed) -> (condition, *carried, *rows)
    outputs: (*carried, *stacks)

A carried output has the type of the body's parameter. An extent of it that changes is a symbol of
`binds`: before each trip and after the last, these all take the carried values' extents at once.
A stack is the rows of all trips along a new first axis. Rows and stacks are on the host, and rows
that differ in shape fail the run. Each extent of a stack is a symbol of `binds`, which takes it (0
if there was no trip), or else a size known before the loop, which it must equal."""
BIND_SIZES = "bind_sizes"
"""`bind_sizes(sizes, binds=...)` has no output. It gives each symbol of `binds` its element of
`sizes`, an int64 vector on the host. One outside `0..MAX_SIZE` fails the run."""
DEVICE_COPY = "device_copy"
"""`device_copy(x, device=...)` gives `x` on another device. One of the two is the host."""
ON_DEVICE = "on_device"
"""`on_device(x, device=...)` gives `x`, and asks that it be computed and kept on that device.
Planning devices turns it into `Value.device`, so no executor meets it."""
UPDATE = "update"
"""`update(state, *operands, op=..., **attrs)` gives what that op does, a Concat, a TensorScatter or
a CacheUpdate, in the memory of `state`: a parameter of `main` that nothing else reads. The operands
are on the host, and a CacheUpdate has one more: the zeros that lengthen the state. The result of a
state that grows is only returned. Readers slice a second one: the same memory, whose extent on the
axis is a symbol for its room. The first node with that symbol `binds` it."""
EXECUTOR_OPS = (IF, WHILE, BIND_SIZES, DEVICE_COPY, ON_DEVICE, UPDATE)
"""No backend is offered these. A partitioned `main`, like each body in it, holds nothing but these
and calls of regions."""


@dataclass(frozen=True, eq=False)
class Value(Typed):
    """A tensor that a parameter or a node defines. Its name is a label and need not be unique."""

    name: str
    type: TensorType
    device: str = field(default=HOST, kw_only=True)
    """Whose memory holds it. Only a `DEVICE_COPY` changes device: a value that enters or leaves a
    region or a body is on the same one on both sides."""


@dataclass(frozen=True, eq=False)
class Constant(Value):
    """A tensor known at build time, visible in every function.

    Within a module, a name stands for one constant. `data` is read-only, and may be strided or
    mapped from a file. Any device may read it, whatever `device` says: it is uploaded at load.
    """

    data: Array = field(repr=False)

    @classmethod
    def of(cls, name: str, data: Array) -> Constant:
        view = np.asarray(data).view()
        view.flags.writeable = False
        return cls(name, TensorType.of(view), view)


@dataclass(frozen=True)
class Foreign:
    """What an opaque node keeps of its ONNX form, so that a plugin can still claim it."""

    proto: bytes = field(repr=False)
    """A serialised `ModelProto` holding this node alone, its opsets and the functions it needs.
    The graph's inputs and outputs are the IR node's, by position, omitted operands left out."""
    reason: str
    """Why it has no definition."""


@dataclass(frozen=True, eq=False)
class Node:
    """One application of an op.

    `op` is a defined op such as "Conv", `CALL`, `FUSED`, one of `EXECUTOR_OPS`, or an opaque op,
    which is spelled with its domain: "com.acme::Fuse". An omitted optional operand is None, and
    never comes last.
    """

    op: str
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...]
    attrs: Attrs = field(default_factory=dict)
    origins: tuple[Origin, ...] = ()
    bodies: tuple[Function, ...] = ()
    """Nested functions. They capture nothing: all that they read but constants is in `inputs`."""
    foreign: Foreign | None = None
    target: str | None = None
    """Where the partitioner placed it."""

    @property
    def operands(self) -> tuple[Value, ...]:
        """The inputs that are present."""
        return tuple(value for value in self.inputs if value is not None)

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def device(self) -> str:
        """Where a call or a defined op runs."""
        return self.outputs[0].device

    @property
    def binds(self) -> tuple[Symbol, ...]:
        """The sizes that get their values here."""
        return symbols(*self.attrs.get("binds", ())) if self.op in EXECUTOR_OPS else ()

    @cached_property
    def sizes(self) -> tuple[Symbol, ...]:
        """The sizes that must have values before it runs."""
        dims = [dim for value in (*self.operands, *self.outputs) for dim in value.shape]
        used = symbols(*dims, *_symbolic_parts(tuple(self.attrs.values())))
        inner = [size for body in self.bodies for size in body.sizes]
        own = self.binds
        return tuple(size for size in dict.fromkeys([*used, *inner]) if size not in own)

    @property
    def shown(self) -> str:
        """The node by its ONNX name or, if it has none, by its result's."""
        is_named = self.origins or not self.outputs
        return str(self) if is_named else f"{self} of {self.outputs[0].name!r}"

    def __str__(self) -> str:
        """The node as messages name it."""
        return f"{self.op} {self.origins[0].node!r}" if self.origins else self.op


def plain_update(update: Node) -> Node:
    """The node that an `UPDATE` stands for."""
    attrs = {name: value for name, value in update.attrs.items() if name not in ("op", "binds")}
    inputs = update.inputs[:-1] if update.attrs["op"] == "CacheUpdate" else update.inputs
    return Node(update.attrs["op"], inputs, update.outputs[:1], attrs, update.origins)


def _symbolic_parts(attribute: object) -> Iterator[Symbolic]:
    if isinstance(attribute, tuple):
        for item in attribute:
            yield from _symbolic_parts(item)
    elif isinstance(attribute, Symbolic):
        yield attribute


@dataclass(frozen=True, eq=False)
class Function:
    """A graph. One with a `target` is a region, which that target's codegen compiles."""

    name: str
    params: tuple[Value, ...]
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]
    target: str | None = None

    @cached_property
    def producers(self) -> Mapping[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @cached_property
    def readers(self) -> Mapping[Value, tuple[Node, ...]]:
        """The nodes that read each value, once each. A value that none reads is absent."""
        readers: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in dict.fromkeys(node.operands):
                readers.setdefault(value, []).append(node)
        return {value: tuple(nodes) for value, nodes in readers.items()}

    @cached_property
    def returned(self) -> frozenset[Value]:
        return frozenset(self.results)

    @cached_property
    def constants(self) -> Mapping[str, Constant]:
        """The constants that it reads or returns, nested bodies included."""
        return {
            value.name: value
            for function in self.with_bodies()
            for value in (*function.readers, *function.results)
            if isinstance(value, Constant)
        }

    @cached_property
    def binders(self) -> Mapping[Symbol, Node]:
        return {size: node for node in self.nodes for size in node.binds}

    @cached_property
    def sizes(self) -> tuple[Symbol, ...]:
        """The sizes that it uses and does not bind."""
        used = symbols(*(dim for param in self.params for dim in param.shape))
        used += tuple(size for node in self.nodes for size in node.sizes)
        return tuple(size for size in dict.fromkeys(used) if size not in self.binders)

    @cached_property
    def origins(self) -> tuple[Origin, ...]:
        return tuple(dict.fromkeys(origin for node in self.nodes for origin in node.origins))

    @cached_property
    def all_nodes(self) -> tuple[Node, ...]:
        """Its nodes in order, each `IF` and `WHILE` followed by those of its bodies."""
        nodes: list[Node] = []
        for node in self.nodes:
            nodes.append(node)
            if node.op in (IF, WHILE):
                nodes += [inner for body in node.bodies for inner in body.all_nodes]
        return tuple(nodes)

    def sources(self, node: Node) -> list[Node]:
        """Those of its nodes that define the operands of `node`, or bind its sizes."""
        found = [self.producers.get(value) for value in node.operands]
        found += [self.binders.get(size) for size in node.sizes] if self.binders else []
        return list(dict.fromkeys(filter(None, found)))

    def with_bodies(self) -> Iterator[Function]:
        """This function, then every function nested in it."""
        pending = [self]
        while pending:
            function = pending.pop()
            yield function
            pending += [body for node in function.nodes for body in node.bodies][::-1]


@dataclass(frozen=True, eq=False)
class IRModule:
    """A whole model, whose entry is `main`, or the regions of one target."""

    functions: Mapping[str, Function]
    output_names: tuple[str, ...] = ()
    """What the model calls the results of `main`. Empty means the values' own names."""
    defaults: Mapping[str, Constant] = field(default_factory=dict)
    """The values of those parameters of `main` that the caller may leave out, by their names."""
    baked: frozenset[str] = frozenset()
    """The constants whose values a pass has relied on, so that `load` cannot replace them."""
    states: Mapping[str, str] = field(default_factory=dict)
    """For each parameter of `main` that is the last run's result, by name, that output's name.
    Only these parameters and results may be on a device."""
    metadata: ModelMetadata = field(default_factory=ModelMetadata)
    """What the model's file says of itself. No pass reads it."""

    @property
    def main(self) -> Function:
        return self.functions[MAIN]

    @property
    def result_names(self) -> tuple[str, ...]:
        return self.output_names or tuple(result.name for result in self.main.results)

    @property
    def state_results(self) -> dict[Value, int]:
        """For each parameter that is state, the position of its result."""
        params = (param for param in self.main.params if param.name in self.states)
        return {param: self.result_names.index(self.states[param.name]) for param in params}

    @property
    def regions(self) -> tuple[Function, ...]:
        return tuple(f for f in self.functions.values() if f.target is not None)

    @cached_property
    def constants(self) -> Mapping[str, Constant]:
        """The constants that its functions read."""
        return {name: c for f in self.functions.values() for name, c in f.constants.items()}
