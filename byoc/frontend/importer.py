"""From an ONNX model to an IRModule, folding on the way so that shapes are known where needed."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import onnx
from onnx import ModelProto

from byoc.frontend.files import Tensors
from byoc.frontend.formats import load_model
from byoc.frontend.functions import Functions, IsKeptWhole, never
from byoc.frontend.inputs import read_inputs
from byoc.frontend.opaque import OpaqueNodes
from byoc.frontend.protos import (
    ELEMENT_TYPES,
    OLDEST_OPSET,
    ONNX_DOMAIN,
    domain_of,
    opsets_of,
)
from byoc.frontend.scope import ImportContext, Scope
from byoc.frontend.survey import defaults_as_attributes, undefined_ops
from byoc.frontend.topology import FileGraph, read_graph
from byoc.passes.fold import Folder
from core_ir.dim import symbols
from core_ir.errors import ModelError, UnsupportedError
from core_ir.graph import MAIN, Constant, Function, IRModule
from core_ir.rewrite import without_dead_nodes

_DEFAULTS_SINCE = 4
"""From this IR version on, an initializer that is also an input is only a default."""

log = logging.getLogger(__name__)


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
    read = partial(_import, model, opset, graph, Tensors(path), shapes or {}, is_kept_whole)
    has_defaults = model.ir_version >= _DEFAULTS_SINCE and not freeze
    defaults = {v.name for v in model.graph.input if has_defaults and v.name in graph.initializers}
    try:
        return _with_enough_frozen(read, graph, opset, defaults)
    except UnsupportedError as error:
        ops = undefined_ops(graph, Functions(model.functions), opset)
        listed = ", ".join(op if count == 1 else f"{op} ({count})" for op, count in ops.items())
        others = f"\nThe model's ops that have no definition: {listed}" if ops else ""
        raise UnsupportedError(f"{error}{others}") from None


def _with_enough_frozen(
    read: Callable[[set[str]], IRModule], graph: FileGraph, opset: int, defaults: set[str]
) -> IRModule:
    """Some exporters list every initializer as an input, axes and pads too. Those that an op must
    know at build time become constants, and so can no longer be fed."""
    try:
        module = read(defaults)
    except UnsupportedError:
        if not (needed := defaults_as_attributes(graph, opset, graph.proto.node, defaults)):
            raise
    else:
        opaque = {origin for n in module.main.all_nodes if n.foreign for origin in n.origins}
        nodes = [node.proto for node in graph.nodes if node.origin in opaque]
        if not (nodes and (needed := defaults_as_attributes(graph, opset, nodes, defaults))):
            return module
    log.info("these inputs must be known now, and keep their defaults: %s", sorted(needed))
    return read(defaults - needed)


def _import(
    model: ModelProto,
    opset: int,
    graph: FileGraph,
    tensors: Tensors,
    shapes: Mapping[str, Sequence[int]],
    is_kept_whole: IsKeptWhole,
    replaceable: set[str],
) -> IRModule:
    """`replaceable` names the initializers that stay inputs."""
    constants = graph.initializers.keys() - replaceable
    inputs = [value for value in model.graph.input if value.name not in constants]
    defaults = {
        v.name: Constant.of(v.name, graph.initializer(v.name, tensors))
        for v in inputs
        if v.name in graph.initializers
    }
    params, sizes = read_inputs(inputs, defaults, shapes)
    literals = [node.proto.output[0] for node in graph.nodes if node.is_constant]
    folder = Folder([*graph.initializers, *literals], sizes)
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
    """A model of custom ops alone need not import ONNX's own."""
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
