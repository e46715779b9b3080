"""From an ONNX model to an IRModule, folding on the way so that shapes are known where needed."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from onnx import ModelProto, NodeProto, version_converter
from onnx.defs import OpSchema
from onnx.shape_inference import InferenceError

from byoc.frontend.broadcasting import Broadcaster
from byoc.frontend.contrib import CONTRIB_READERS
from byoc.frontend.control import CONTROL_READERS
from byoc.frontend.files import TensorReader, load_model
from byoc.frontend.functions import FunctionTable
from byoc.frontend.inputs import Signature, assumptions_of, equal_sizes, read_inputs
from byoc.frontend.opaque import Excerpts
from byoc.frontend.protos import (
    ELEMENT_TYPES,
    OLDEST_OPSET,
    ONNX_DOMAIN,
    domain_of,
    first_schema_from,
    formal_inputs,
    metadata_of,
    newest_opset,
    opsets_of,
    with_nested,
)
from byoc.frontend.queries import NO_BACKENDS, BackendQueries
from byoc.frontend.scope import ImportContext, Scope
from byoc.frontend.sequences import SEQUENCE_READERS
from byoc.frontend.topology import FileGraph, read_graph
from byoc.passes.fold import ConstantFolder
from core_ir.errors import ModelError, UnsupportedError
from core_ir.graph import MAIN, Constant, Function, IRModule
from core_ir.rewrite import without_dead_nodes
from core_ir.spelling import reader_of
from core_ir.traversal import post_order

_DEFAULTS_SINCE = 4
"""From this IR version on, an initializer that is also an input is only a default."""
_SELDOM_FED = ("Pad", "Resize", "Split", "Upsample", "Reduce")
"""These could take their pads or axes from a run, but a default is there by an exporter's habit."""
log = logging.getLogger(__name__)


def import_onnx(
    source: str | os.PathLike[str] | ModelProto,
    shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    freeze: bool = False,
    queries: BackendQueries = NO_BACKENDS,
) -> IRModule:
    """Read a model. `shapes` fixes its inputs' sizes, and `freeze` makes defaults constants."""
    path = None if isinstance(source, ModelProto) else Path(source)
    model = source if isinstance(source, ModelProto) else load_model(Path(source))
    if not model.graph.output:
        raise ModelError(f"{path or 'the model'} has no ONNX graph, or one with no outputs")
    model, opset = _in_supported_opset(model)
    graph = read_graph(model.graph)
    read = partial(_import, model, opset, graph, TensorReader(path), shapes or {}, queries)
    has_defaults = model.ir_version >= _DEFAULTS_SINCE and not freeze
    defaults = {v.name for v in model.graph.input if has_defaults and v.name in graph.initializers}
    try:
        return _read_freezing_static_inputs(read, graph, opset, defaults)
    except UnsupportedError as error:
        ops = _undefined_ops(graph, FunctionTable(model.functions), opset)
        listed = ", ".join(op if count == 1 else f"{op} ({count})" for op, count in ops.items())
        others = f"\nThe model's ops that have no definition: {listed}" if ops else ""
        raise UnsupportedError(f"{error}{others}") from None


def _read_freezing_static_inputs(
    read: Callable[[set[str]], IRModule], graph: FileGraph, opset: int, defaults: set[str]
) -> IRModule:
    """Read a model, freezing the defaults that an op must know at build time.
    Some exporters list every initializer as an input, axes and pads too."""
    if not (needed := _defaults_needed_at_build(graph, opset, graph.proto.node, defaults)):
        return read(defaults)
    with suppress(UnsupportedError):
        module = read(defaults)
        opaque = {origin for n in module.main.all_nodes if n.foreign for origin in n.origins}
        nodes = [node.proto for node in graph.nodes if node.origin in opaque]
        nodes += [n for n in with_nested(graph.proto.node) if n.op_type.startswith(_SELDOM_FED)]
        if not _defaults_needed_at_build(graph, opset, nodes, defaults):
            return module
    log.info("these inputs must be known now, and keep their defaults: %s", sorted(needed))
    return read(defaults - needed)


def _import(
    model: ModelProto,
    opset: int,
    graph: FileGraph,
    tensors: TensorReader,
    shapes: Mapping[str, Sequence[int]],
    queries: BackendQueries,
    replaceable: set[str],
) -> IRModule:
    """Read the graph into a module. `replaceable` names the initializers that stay inputs."""
    constants = graph.initializers.keys() - replaceable
    inputs = [value for value in model.graph.input if value.name not in constants]
    defaults = {
        v.name: Constant.of(v.name, graph.initializer(v.name, tensors))
        for v in inputs
        if v.name in graph.initializers
    }
    literals = [node.proto.output[0] for node in graph.nodes if node.is_constant]
    excerpts = Excerpts(model, tensors)

    def read(signature: Signature, broadcaster: Broadcaster) -> IRModule:
        taken = [*signature.sizes, *(size.name for size in signature.names)]
        folder = ConstantFolder([*graph.initializers, *literals], taken)
        context = ImportContext(
            opset, tensors, excerpts, folder, signature.sizes, broadcaster, queries
        )
        scope, params = Scope(context, graph), signature.params
        results = scope.outputs_for({param.name: param for param in params})
        for output, value in zip(model.graph.output, results, strict=True):
            if output.type.tensor_type.elem_type not in (0, ELEMENT_TYPES[value.dtype]):
                raise ModelError(f"the output {output.name!r} is {value.type}, not as declared")
        main = without_dead_nodes(Function(MAIN, params, tuple(scope.nodes), tuple(results)))
        names = tuple(output.name for output in model.graph.output)
        baked, metadata = frozenset(folder.baked), metadata_of(model)
        module = IRModule({MAIN: main}, names, defaults, baked, metadata=metadata)
        return context.random.with_inputs(module)

    return _read_learning_of_sizes(read, read_inputs(inputs, defaults, shapes))


def _read_learning_of_sizes(
    read: Callable[[Signature, Broadcaster], IRModule], signature: Signature
) -> IRModule:
    """Read a model, and again if its ops show how its open sizes are related in every run."""
    module = read(signature, broadcaster := Broadcaster(signature.names))
    assumed = assumptions_of(module.main) if len(signature.names) > 1 else ()
    equal, dominant = equal_sizes(signature.names, assumed), broadcaster.dominances(assumed)
    if not equal and not dominant:
        return module
    signature = signature.with_equal(equal)
    return read(signature, Broadcaster(signature.names, dominant))


def _in_supported_opset(model: ModelProto) -> tuple[ModelProto, int]:
    """The model and its ONNX opset, both converted if that is older than our readers."""
    if not model.opset_import and any(domain_of(n) == ONNX_DOMAIN for n in model.graph.node):
        raise ModelError("the model imports no opset for ONNX's own ops")
    newest = newest_opset(ONNX_DOMAIN)
    if (opset := opsets_of(model).get(ONNX_DOMAIN, newest)) > newest:
        raise UnsupportedError(
            f"the model has opset {opset}, and onnx knows none after {newest}:"
            " upgrade onnx, or export it with an older one"
        )
    if opset >= OLDEST_OPSET:
        return model, opset
    try:
        return version_converter.convert_version(model, OLDEST_OPSET), OLDEST_OPSET
    except (RuntimeError, ValueError, version_converter.ConvertError, InferenceError) as error:
        raise UnsupportedError(
            f"the model has opset {opset}, and ONNX cannot convert it to {OLDEST_OPSET}:"
            f" {str(error).rpartition('failed: ')[2]}"
        ) from None


def _undefined_ops(graph: FileGraph, functions: FunctionTable, opset: int) -> Counter[str]:
    """Count the ops that have no definition, in the graph and in the functions that it calls."""
    own = [node.proto for node in graph.nodes]
    called = {id(function): function for node in own for function in functions.needed_by(node)}
    return Counter(
        f"{domain_of(node)}::{node.op_type}".removeprefix(f"{ONNX_DOMAIN}::")
        for node in with_nested([*own, *(node for f in called.values() for node in f.node)])
        if not functions.called_by(node) and not _is_defined(_schema(node, opset))
        if f"{domain_of(node)}::{node.op_type}" not in CONTRIB_READERS
    )


def _defaults_needed_at_build(
    graph: FileGraph, opset: int, nodes: Iterable[NodeProto], defaults: Collection[str]
) -> set[str]:
    """Find the defaults that would give these nodes their axes, pads and the like at build time."""
    if not defaults:
        return set()
    every = with_nested(graph.proto.node)
    producers = {name: node for node in every for name in node.output if name}
    fed = {value.name for value in graph.proto.input}.difference(defaults)

    def sources(name: str) -> Sequence[str]:
        node = producers.get(name)
        return () if node is None or node.op_type in ("Shape", "Size") else node.input

    needed: set[str] = set()
    for name in {name for node in with_nested(nodes) for name in _attribute_inputs(node, opset)}:
        if fed.isdisjoint(roots := post_order([name], sources)):
            needed.update(root for root in roots if root in defaults)
    return needed


def _attribute_inputs(node: NodeProto, opset: int) -> Iterator[str]:
    if (schema := _schema(node, opset)) and (static := _static_inputs(schema.name)):
        named = zip(formal_inputs(schema, len(node.input)), node.input, strict=False)
        yield from (name for formal, name in named if formal.name in static)


def _schema(node: NodeProto, opset: int) -> OpSchema | None:
    return first_schema_from(node.op_type, opset) if domain_of(node) == ONNX_DOMAIN else None


def _static_inputs(op: str) -> frozenset[str] | None:
    try:
        return reader_of(op)[1]
    except UnsupportedError:
        return None


def _is_defined(schema: Any) -> bool:
    return schema is not None and (
        schema.name in ("Constant", *CONTROL_READERS, *SEQUENCE_READERS)
        or _static_inputs(schema.name) is not None
        or schema.has_function
        or schema.has_context_dependent_function
    )
