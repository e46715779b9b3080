"""Giving types to opaque nodes, so that a fallback can take whatever it runs.

    a result has        so
    a type              the node is one opaque node
    unknown sizes       one node gives the sizes, `bind_sizes` binds them, and a second gives it
    an unknown rank,    the node absorbs its readers, until all that is read of them has a rank
    or no tensor type

The first of two nodes gives the other results too. Each of the two is the whole op by itself, so
any tool can run it alone. A backend that runs both keeps the results from the one to the other.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, TypeProto, helper

from byoc.frontend.opaque import Excerpt, feeds_inference
from byoc.frontend.partial_types import PartialType
from byoc.frontend.protos import error_context, plain_attributes, value_info
from byoc.frontend.topology import FileNode
from core_ir.dim import Dim, Symbol, evaluate, substitute, symbols
from core_ir.errors import ModelError, UnsupportedError
from core_ir.graph import BIND_SIZES, Attrs, Constant, Foreign, Node, Value
from core_ir.types import DType, TensorType

if TYPE_CHECKING:
    from byoc.frontend.scope import Scope

OWN_DOMAIN = "byoc"
"""That of an opaque node which is not simply a node of the file, so that no pattern matches it."""
MEASURES, COLLECTS = "measures", "collects"
"""Attributes that pair two such nodes: a key for each of the first's last outputs, which are
shapes, and the same keys for the outputs of the second."""

_Types: TypeAlias = dict[str, PartialType]
_LEAST_TRIAL_SIZE, _MOST_TRIAL_ELEMENTS = 33, 1 << 24
_GROWTH = 1.125
"""A group is typed anew once it has grown by this much, which keeps the work linear."""


class OpaqueGroup:
    """Nodes of one graph that become one opaque node. It is open until they can be typed."""

    def __init__(self, scope: Scope, first: FileNode, reason: str) -> None:
        self._scope, self._queries = scope, scope.context.queries
        self._first, self._reason = first, reason
        self._nodes: list[FileNode] = []
        self._values: dict[str, Value] = {}
        self._held: dict[str, TensorProto] = {}
        self._made: dict[str, None] = {}
        self._next_try = self._next_size = 0
        """It cannot close until the node at this position is read, nor tries at a smaller size."""
        try:
            self.add(first)
        except UnsupportedError:
            raise UnsupportedError(reason) from None

    def feeds(self, node: FileNode) -> bool:
        return any(name in self._made for name in node.reads)

    def add(self, node: FileNode) -> None:
        self._include(node)
        self._made.update(dict.fromkeys(filter(None, node.outputs)))

    def _include(self, node: FileNode) -> None:
        """Add a node, after copies of those that make what it reads and the IR cannot hold."""
        for name in node.reads:
            if name in self._made or name in self._values or name in self._held:
                continue
            try:
                self._values[name] = self._scope.value(name)
            except UnsupportedError:
                graph = self._scope.owner(name).graph
                if isinstance(tensor := graph.initializers.get(name), TensorProto):
                    self._held[name] = tensor
                elif name not in graph.producers or not self._queries.result_types:
                    raise
                elif graph.producers[name] not in self._nodes:
                    self._include(graph.producers[name])
        self._nodes.append(node)

    def close(self, count: int) -> dict[str, Value] | None:
        """Add the group to its scope and return its results, if all that are needed have ranks.
        `count` says how many of the graph's nodes have been read."""
        graph = self._scope.graph
        has_more = count < len(graph.nodes)
        if has_more and (count <= self._next_try or len(self._nodes) < self._next_size):
            return None
        with error_context(str(self._first.origin)):
            needed = [name for name in self._made if graph.last_reads.get(name, -1) >= count]
            excerpt = self._scope.context.excerpts.of(
                self._nodes, self._values, self._held.values()
            )
            types, can_run = self._types(excerpt, needed, self._scope.is_main and not has_more)
            untyped = [
                n for n in needed if types[n].problem and not (can_run and types[n].has_rank)
            ]
            if not untyped:
                outputs = {n: t for n, t in types.items() if n in needed or not t.problem}
                return self._add_nodes(excerpt, outputs)
            if not (can_run and has_more):
                raise UnsupportedError(self._refusal(untyped[0], types[untyped[0]]))
        self._next_try = max(graph.last_reads[name] for name in untyped)
        self._next_size = int(len(self._nodes) * _GROWTH)
        return None

    def close_as(self, types: Sequence[TensorType]) -> dict[str, Value]:
        """Add a group of one node whose results' types are known, and return those results."""
        excerpt = self._scope.context.excerpts.of(self._nodes, self._values, self._held.values())
        named = zip(self._first.outputs, types, strict=False)
        return self._add_nodes(excerpt, {n: PartialType(t.dtype, t.shape) for n, t in named if n})

    def _refusal(self, name: str, type_: PartialType) -> str:
        extents = [dim for value in self._values.values() for dim in value.shape]
        is_open = self._scope.context.broadcaster.follows_from_inputs
        may_help = type_.dtype and symbols(*extents) and all(map(is_open, extents))
        advice = ". If that follows from the inputs' open sizes, give their shapes" * bool(may_help)
        return f"{self._reason}, and its output {name!r} cannot be typed: {type_.problem}{advice}"

    def _types(self, excerpt: Excerpt, needed: Sequence[str], is_last: bool) -> tuple[_Types, bool]:
        """Type the results, and say whether a backend can tell the rest of their sizes in a run.

        The evidence is, in order: ONNX's inference, the backend's, and the file's declarations.
        """
        names = list(self._made) if len(self._nodes) == 1 else needed
        sizes = {str(dim): dim for value in self._values.values() for dim in value.shape}

        def read(protos: Mapping[str, TypeProto], sizes: Mapping[str, Dim] = sizes) -> _Types:
            return {name: PartialType.of(protos.get(name), sizes) for name in names}

        def is_whole(types: _Types) -> bool:
            return not any(types[name].problem for name in needed)

        types = read(_inferred_by_onnx(probe := excerpt.probe(names)))
        declared = read(self._scope.graph.declared, sizes | dict(self._scope.context.sizes))
        ask = self._queries.result_types
        if is_whole(types) or (told := ask and ask(probe, None)) is None:
            return _merged(types, declared), False
        types = _merged(types, read(told))
        believed = _merged(types, declared)
        if is_whole(believed) and len(self._nodes) == 1:
            is_kept = self._queries.keeps_declared_sizes(self._first.origin)
            if is_whole(types) or is_kept or self._is_confirmed(excerpt, believed, needed):
                return believed, True
        types = _merged(types, {name: t.without_sizes() for name, t in declared.items()})
        if is_last and not all(types[name].has_rank for name in needed):
            tried = read(self._trial(excerpt, needed, _trial_sizes(self._values.values())))
            types = _merged(types, {name: t.without_sizes() for name, t in tried.items()})
        return types, True

    def _is_confirmed(self, excerpt: Excerpt, types: _Types, needed: Sequence[str]) -> bool:
        """Whether a trial run gives these sizes, and no operand is of a kind to steer it."""
        fed = [value for value in self._values.values() if not isinstance(value, Constant)]
        if self._first.subgraphs or any(v.dtype in (DType.INT32, DType.INT64) for v in fed):
            return False
        tried = self._trial(excerpt, needed, sizes := _trial_sizes(fed))
        return all(
            PartialType.of(tried.get(name), {}).shape
            == tuple(substitute(dim, sizes) for dim in types[name].completed().shape)
            for name in needed
        )

    def _trial(
        self, excerpt: Excerpt, outputs: Sequence[str], sizes: Mapping[Symbol, int]
    ) -> Mapping[str, TypeProto]:
        """Run the nodes on ones, and give their results' types. If that fails, give none."""
        feeds = {}
        for name, value in excerpt.operands.items():
            shape = [evaluate(dim, sizes) for dim in value.shape]
            if isinstance(value, Constant):
                feeds[name] = value.data
            elif min(shape, default=0) >= 0 and math.prod(shape) <= _MOST_TRIAL_ELEMENTS:
                feeds[name] = np.ones(shape, value.dtype.numpy)
            else:
                return {}
        ask = self._queries.result_types
        return (ask and ask(excerpt.probe(outputs), feeds)) or {}

    def _add_nodes(self, excerpt: Excerpt, types: _Types) -> dict[str, Value]:
        scope, first = self._scope, self._first
        scope.folder.baked.update(v.name for v in self._values.values() if feeds_inference(v))
        typed = [Value(name, t.completed()) for name, t in types.items() if not t.problem]
        late = {name: type_ for name, type_ in types.items() if type_.problem}
        is_plain = not late and len(self._nodes) == 1 and not self._held
        op = first.op if is_plain else f"{OWN_DOMAIN}::{first.proto.op_type}"
        if not late:
            attrs = plain_attributes(first.proto) if is_plain else {}
            scope.nodes.append(self._node(op, excerpt, excerpt.model, typed, attrs))
            return {value.name: value for value in typed}
        measuring, shapes, binders, collected = copy(excerpt.model), [], [], []
        origins = tuple(node.origin for node in self._nodes)
        for name, type_ in late.items():
            rank = len(type_.shape or ())
            shapes.append(Value(f"{name}#shape", TensorType(DType.INT64, (rank,))))
            measuring.graph.node.append(helper.make_node("Shape", [name], [shapes[-1].name]))
            binds = tuple(scope.folder.new_size(f"{name}.{axis}") for axis in range(rank))
            binders.append(Node(BIND_SIZES, (shapes[-1],), (), {"binds": binds}, origins))
            collected.append(Value(name, type_.completed(binds)))
        keys = tuple(f"{first.origin.node}/{name}" for name in late)
        scope.nodes += [
            self._node(op, excerpt, measuring, [*typed, *shapes], {MEASURES: keys}),
            *binders,
            self._node(op, excerpt, excerpt.model, collected, {COLLECTS: keys}),
        ]
        return {value.name: value for value in (*typed, *collected)}

    def _node(
        self, op: str, excerpt: Excerpt, model: ModelProto, outputs: Sequence[Value], attrs: Attrs
    ) -> Node:
        model = copy(model)
        model.graph.output.extend(value_info(value.name, value.type) for value in outputs)
        foreign = Foreign(model.SerializeToString(deterministic=True), self._reason)
        origins = tuple(dict.fromkeys(node.origin for node in self._nodes))
        return Node(op, excerpt.inputs, tuple(outputs), attrs, origins, foreign=foreign)


def _inferred_by_onnx(probe: ModelProto) -> dict[str, TypeProto]:
    try:
        inferred = onnx.shape_inference.infer_shapes(probe, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise ModelError(str(error).strip()) from None
    return {output.name: output.type for output in inferred.graph.output}


def _merged(types: _Types, others: _Types) -> _Types:
    return {name: type_.or_else(others[name]) for name, type_ in types.items()}


def _trial_sizes(values: Iterable[Value]) -> dict[Symbol, int]:
    """Give each open size another value, so that no two agree by chance."""
    sizes = symbols(*(dim for value in values for dim in value.shape))
    return {size: _LEAST_TRIAL_SIZE + 2 * i for i, size in enumerate(sizes)}
