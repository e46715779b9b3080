"""From an ONNX model to an IRModule, folding on the way so that shapes are known where needed."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto, NodeProto, TensorShapeProto, ValueInfoProto
from onnx.defs import OpSchema

from byoc.frontend.control import CONTROL_READERS
from byoc.frontend.files import TensorReader, load_model
from byoc.frontend.functions import FunctionTable, IsKeptWhole, never
from byoc.frontend.opaque import OpaqueNodes
from byoc.frontend.protos import (
    ELEMENT_TYPES,
    OLDEST_OPSET,
    ONNX_DOMAIN,
    domain_of,
    dtype_of,
    error_context,
    formal_inputs,
    opsets_of,
    schema_of,
    with_nested,
)
from byoc.frontend.scope import ImportContext, Scope
from byoc.frontend.sequences import SEQUENCE_READERS
from byoc.frontend.topology import FileGraph, read_graph
from byoc.passes.fold import ConstantFolder
from byoc.passes.retype import fix_shapes
from core_ir.dim import Dim, as_symbol, symbol, symbols
from core_ir.errors import ModelError, UnsupportedError
from core_ir.graph import MAIN, Constant, Function, IRModule, Value
from core_ir.rewrite import without_dead_nodes
from core_ir.spelling import reader_of
from core_ir.traversal import post_order
from core_ir.types import TensorType

_DEFAULTS_SINCE = 4
"""From this IR version on, an initializer that is also an input is only a default."""
log = logging.getLogger(__name__)

_ANONYMOUS = ("", "?", "-1", "None")
"""What exporters call a size that they know nothing of. Two of these need not be equal."""


def import_onnx(
    source: str | os.PathLike[str] | ModelProto,
    shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    freeze: bool = False,
    is_kept_whole: IsKeptWhole = never,
) -> IRModule:
    """Read a model. `shapes` fixes its inputs' sizes, and `freeze` makes defaults constants."""
    path = None if isinstance(source, ModelProto) else Path(source)
    model = source if isinstance(source, ModelProto) else load_model(Path(source))
    if not model.graph.output:
        raise ModelError(f"{path or 'the model'} has no ONNX graph, or one with no outputs")
    opset, graph = _supported_opset(model), read_graph(model.graph)
    read = partial(_import, model, opset, graph, TensorReader(path), shapes or {}, is_kept_whole)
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
    try:
        module = read(defaults)
    except UnsupportedError:
        if not (needed := _defaults_needed_at_build(graph, opset, graph.proto.node, defaults)):
            raise
    else:
        opaque = {origin for n in module.main.all_nodes if n.foreign for origin in n.origins}
        nodes = [node.proto for node in graph.nodes if node.origin in opaque]
        if not (nodes and (needed := _defaults_needed_at_build(graph, opset, nodes, defaults))):
            return module
    log.info("these inputs must be known now, and keep their defaults: %s", sorted(needed))
    return read(defaults - needed)


def _import(
    model: ModelProto,
    opset: int,
    graph: FileGraph,
    tensors: TensorReader,
    shapes: Mapping[str, Sequence[int]],
    is_kept_whole: IsKeptWhole,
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
    params, sizes = read_inputs(inputs, defaults, shapes)
    literals = [node.proto.output[0] for node in graph.nodes if node.is_constant]
    folder = ConstantFolder([*graph.initializers, *literals], sizes)
    opaque, open_sizes = OpaqueNodes(model, tensors, sizes), frozenset(symbols(*sizes.values()))
    context = ImportContext(opset, tensors, opaque, folder, defaults, open_sizes, is_kept_whole)
    scope = Scope(context, graph)
    results = scope.outputs_for({param.name: param for param in params})
    for output, value in zip(model.graph.output, results, strict=True):
        if output.type.tensor_type.elem_type not in (0, ELEMENT_TYPES[value.dtype]):
            raise ModelError(f"the output {output.name!r} is {value.type}, not as declared")
    module = IRModule(
        {MAIN: without_dead_nodes(Function(MAIN, params, tuple(scope.nodes), tuple(results)))},
        output_names=tuple(output.name for output in model.graph.output),
        defaults=defaults,
        baked=frozenset(folder.baked),
    )
    return context.random.with_inputs(module)


def _supported_opset(model: ModelProto) -> int:
    """The model's ONNX opset, if it is supported. A model of custom ops alone needs none."""
    opset = opsets_of(model).get(ONNX_DOMAIN)
    if opset is None and any(domain_of(node) == ONNX_DOMAIN for node in model.graph.node):
        raise ModelError("the model imports no opset for ONNX's own ops")
    newest = onnx.defs.onnx_opset_version()
    if opset is not None and not OLDEST_OPSET <= opset <= newest:
        advice = "convert it with onnx.version_converter"
        advice = "upgrade onnx, or export it with an older one" if opset > newest else advice
        raise UnsupportedError(
            f"the model has opset {opset}, not {OLDEST_OPSET} to {newest}: {advice}"
        )
    return opset or OLDEST_OPSET


def read_inputs(
    inputs: Sequence[ValueInfoProto],
    defaults: Mapping[str, Constant],
    shapes: Mapping[str, Sequence[int]],
) -> tuple[tuple[Value, ...], dict[str, Dim]]:
    """Make the parameters, and find what each named size stands for once `shapes` is applied."""
    declared = []
    for value in inputs:
        known = defaults[value.name].shape if value.name in defaults else shapes.get(value.name)
        with error_context(f"the input {value.name!r}"):
            declared.append(Value(value.name, _declared_type(value, known)))
    signature = IRModule({MAIN: Function(MAIN, tuple(declared), (), ())})
    params = fix_shapes(signature, shapes).main.params
    sizes = {
        named.name: fixed
        for before, after in zip(declared, params, strict=True)
        for dim, fixed in zip(before.shape, after.shape, strict=True)
        if (named := as_symbol(dim))
    }
    return params, sizes


def _declared_type(value: ValueInfoProto, known_shape: Sequence[Dim] | None) -> TensorType:
    if value.type.WhichOneof("value") not in ("tensor_type", None):
        raise UnsupportedError("it is not a tensor")
    tensor = value.type.tensor_type
    dtype, dims = dtype_of(tensor.elem_type), list(tensor.shape.dim)
    if not tensor.HasField("shape"):
        if known_shape is None:
            raise UnsupportedError("the model does not tell its rank, so its shape must be given")
        dims = [TensorShapeProto.Dimension() for _ in known_shape]
    type_ = TensorType(dtype, tuple(_dim(d, f"{value.name}.{i}") for i, d in enumerate(dims)))
    type_.require_within_limits()
    return type_


def _dim(dim: TensorShapeProto.Dimension, name_if_none: str) -> Dim:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return symbol(name_if_none if dim.dim_param in _ANONYMOUS else dim.dim_param)


def _undefined_ops(graph: FileGraph, functions: FunctionTable, opset: int) -> Counter[str]:
    """Count the ops that have no definition, in the graph and in the functions that it calls."""
    own = [node.proto for node in graph.nodes]
    called = {id(function): function for node in own for function in functions.needed_by(node)}
    return Counter(
        f"{domain_of(node)}::{node.op_type}".removeprefix(f"{ONNX_DOMAIN}::")
        for node in with_nested([*own, *(node for f in called.values() for node in f.node)])
        if not functions.called_by(node) and not _is_defined(_schema(node, opset))
    )


def _defaults_needed_at_build(
    graph: FileGraph, opset: int, nodes: Iterable[NodeProto], defaults: Collection[str]
) -> set[str]:
    """Find the defaults that would give these nodes their axes, pads and the like at build time."""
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
    return schema_of(node.op_type, opset) if domain_of(node) == ONNX_DOMAIN else None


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
