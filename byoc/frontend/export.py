"""Writing a function of the IR as an ONNX model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, reduce
from typing import Any

import numpy as np
import onnx
from onnx import (
    AttributeProto,
    FunctionProto,
    ModelProto,
    NodeProto,
    TensorProto,
    helper,
    inliner,
    numpy_helper,
    version_converter,
)
from onnx.defs import OpSchema

from byoc.frontend.functions import rename_values
from byoc.frontend.opaque import MAX_INFERENCE_ELEMENTS, feeds_inference
from byoc.frontend.protos import (
    ELEMENT_TYPES,
    IR_VERSION,
    OLDEST_OPSET,
    ONNX_DOMAIN,
    domain_of,
    error_context,
    formal_inputs,
    opset_imports,
    opsets_of,
    schema_of,
    takes,
    value_info,
    with_nested,
)
from core_ir.dim import Atom, Dim, Symbol, Symbolic, as_symbol, terms
from core_ir.errors import UnsupportedError
from core_ir.graph import EXECUTOR_OPS, Constant, Function, Node, Value
from core_ir.names import UniqueNames
from core_ir.ops.generate import DIMS
from core_ir.rewrite import expand_composites, inline_fused
from core_ir.spelling import Contents, earliest_opset, in_onnx_ops, onnx_attributes
from core_ir.types import Array, DType, Shape, TensorType

_SIZE = TensorType(DType.INT64, (1,))
BASE_OPSET = 20
"""What defined ops are written in, unless one of the nodes needs a later opset."""


def to_onnx(
    function: Function, *, embed_up_to: float = MAX_INFERENCE_ELEMENTS
) -> tuple[ModelProto, dict[str, Array]]:
    """Write a function as an ONNX model. Return it, and its external initializers by name.

    The inputs and outputs are the function's, by position, and then comes an `int64[1]` input for
    each of `hidden_sizes`. Constants of at most `embed_up_to` elements are inside the model, and so
    is any that an opaque node may take its shape from.
    """
    for node in function.nodes:
        if node.op in EXECUTOR_OPS:
            raise UnsupportedError(f"cannot write {node.shown} as ONNX: only an executor runs it")
    hidden = hidden_sizes(function)
    function = expand_composites(inline_fused(function), lambda node: first_opset(node) is None)
    function = replace(function, nodes=tuple(n for old in function.nodes for n in in_onnx_ops(old)))
    exporter = _Exporter(function, hidden, embed_up_to)
    for node in function.nodes:
        with error_context(f"cannot write {node} as ONNX"):
            exporter.add(node)
    return exporter.finish(), exporter.outside


def hidden_sizes(function: Function) -> list[Symbol]:
    """The symbolic sizes that a function uses, and that no parameter has as a whole extent."""
    shown = {as_symbol(dim) for param in function.params for dim in param.shape}
    return [size for size in function.sizes if size not in shown]


class _Exporter:
    def __init__(self, function: Function, hidden: Sequence[Symbol], embed_up_to: float) -> None:
        self.function = function
        self.builder = builder = _GraphBuilder()
        self.opsets = {ONNX_DOMAIN: max(map(_needed_opset, function.nodes), default=BASE_OPSET)}
        self.functions: dict[tuple[str, str, str], FunctionProto] = {}
        self.node_names = UniqueNames()
        self.outside: dict[str, Array] = {}
        shown = {
            v.name for n in function.nodes if n.foreign for v in n.operands if feeds_inference(v)
        }
        for name, constant in function.constants.items():
            builder.names.fresh(name)
            if name in shown or constant.data.size <= embed_up_to:
                builder.initializers.append(numpy_helper.from_array(constant.data, name))
            else:
                builder.initializers.append(_external(constant))
                self.outside[name] = constant.data
        values = (*function.params, *function.results, *function.producers)
        variables = dict.fromkeys(value for value in values if not isinstance(value, Constant))
        self.names = {value: builder.names.fresh(value.name) for value in variables}
        for param in function.params:
            builder.learn_sizes(self.names[param], param.shape)
        self.inputs = [value_info(self.names[param], param.type) for param in function.params]
        self.inputs += [value_info(builder.input_for(size), _SIZE) for size in hidden]

    def name(self, value: Value | None) -> str:
        return "" if value is None else self.names.get(value, value.name)

    def add(self, node: Node) -> None:
        if node.foreign:
            self._add_foreign(node, ModelProto.FromString(node.foreign.proto))
        elif node.op == DIMS:
            sizes = self.builder.tensor(Contents(node.output.type, node.attrs["values"]))
            self._append("Identity", [sizes], [self.name(node.output)])
        else:
            self._add_defined(node)

    def _append(self, op: str, inputs: Sequence[str], outputs: Sequence[str]) -> NodeProto:
        self.builder.nodes.append(helper.make_node(op, inputs, outputs))
        return self.builder.nodes[-1]

    def _add_defined(self, node: Node) -> None:
        schema = schema_of(node.op, self.opsets[ONNX_DOMAIN])
        if schema is None or not _fits(schema, node):
            raise UnsupportedError(f"no opset has it for {[str(v.type) for v in node.operands]}")
        attrs = dict(onnx_attributes(node))
        inputs = [self.name(value) for value in node.inputs]
        for position, formal in enumerate(schema.inputs):
            if formal.name in attrs or position == len(inputs):
                given = attrs.pop(formal.name, None)
                name = "" if given is None else self.builder.tensor(_as_contents(given))
                inputs.insert(position, name)
        attrs = {name: a for name, a in attrs.items() if a is not None}
        while inputs and not inputs[-1]:
            inputs.pop()
        proto = self._append(node.op, inputs, [self.name(value) for value in node.outputs])
        proto.name = self.node_names.fresh(node.origins[0].node if node.origins else node.op)
        proto.attribute.extend(_attribute(schema, n, a) for n, a in attrs.items() if a != ())

    def _add_foreign(self, node: Node, model: ModelProto) -> None:
        model = in_opset(model, self.opsets[ONNX_DOMAIN])
        graph = model.graph
        ours, theirs = (*node.operands, *node.outputs), (*graph.input, *graph.output)
        names = {"": ""} | {t.name: self.name(v) for t, v in zip(theirs, ours, strict=True)}
        rename_values(
            graph, cache(lambda old: names[old] if old in names else self.builder.names.fresh(old))
        )
        for proto in graph.node:
            proto.name = self.node_names.fresh(proto.name or proto.op_type)
        self.builder.nodes += graph.node
        self.builder.initializers += graph.initializer
        self.functions |= {(f.domain, f.name, f.overload): f for f in model.functions}
        self.opsets = opsets_of(model) | self.opsets

    def finish(self) -> ModelProto:
        outputs: dict[str, TensorType] = {}
        for value in self.function.results:
            name = self.name(value)
            if name in outputs or value not in self.function.producers:
                name = self._append("Identity", [name], [self.builder.names.fresh(name)]).output[0]
            outputs[name] = value.type
        opaque = [v for node in self.function.nodes if node.foreign for v in node.outputs]
        graph = helper.make_graph(
            self.builder.nodes,
            self.function.name,
            self.inputs,
            [value_info(name, type_) for name, type_ in outputs.items()],
            self.builder.initializers,
            value_info=[
                value_info(n, v.type) for v in opaque if (n := self.name(v)) not in outputs
            ],
        )
        return helper.make_model(
            graph,
            ir_version=IR_VERSION,
            opset_imports=opset_imports(self.opsets),
            functions=list(self.functions.values()),
        )


def _external(constant: Constant) -> TensorProto:
    tensor = TensorProto(
        name=constant.name,
        data_type=ELEMENT_TYPES[constant.dtype],
        dims=constant.data.shape,
        data_location=TensorProto.EXTERNAL,
    )
    tensor.external_data.add(key="location", value="constants")
    return tensor


def _as_contents(given: Contents | tuple[Any, ...]) -> Contents:
    if isinstance(given, Contents):
        return given
    return Contents(TensorType(DType.INT64, (len(given),)), given)


def _attribute(schema: OpSchema, name: str, value: Any) -> AttributeProto:
    kind = schema.attributes[name].type
    if isinstance(value, Contents):
        value = numpy_helper.from_array(_as_array(value))
    elif isinstance(value, tuple) and any(isinstance(item, Symbolic) for item in value):
        raise UnsupportedError(f"its attribute {name!r} is symbolic: {list(value)}")
    elif kind == OpSchema.AttrType.INT:
        value = ELEMENT_TYPES[DType(value)] if isinstance(value, str) else int(value)
    elif kind == OpSchema.AttrType.FLOAT:
        value = float(value)
    return helper.make_attribute(name, value)


def _fits(schema: OpSchema, node: Node) -> bool:
    """Whether this version of the op has the node's attributes, and takes its operands."""
    names = {*schema.attributes, *(formal.name for formal in schema.inputs)}
    attrs = onnx_attributes(node)
    formals = formal_inputs(schema, len(node.inputs), without=attrs)
    is_typed = all(takes(f, v) for f, v in zip(formals, node.inputs, strict=True) if v)
    return is_typed and names.issuperset(attrs)


def first_opset(node: Node) -> int | None:
    """The earliest opset that a defined node can be written in."""
    opsets = range(max(BASE_OPSET, earliest_opset(node)), onnx.defs.onnx_opset_version() + 1)
    return next((n for n in opsets if (s := schema_of(node.op, n)) and _fits(s, node)), None)


def _needed_opset(node: Node) -> int:
    """The earliest opset that a node can be written in, and still mean the same."""
    if not node.foreign:
        return first_opset(node) or BASE_OPSET
    model = ModelProto.FromString(node.foreign.proto)
    own = opsets_of(model).get(ONNX_DOMAIN, OLDEST_OPSET)
    versions = [version or own for version in _versions(model, own)]
    return own if model.functions else max([OLDEST_OPSET, *versions])


def _versions(model: ModelProto, opset: int, but: str = "") -> list[int | None]:
    """The version that each of a model's ONNX ops has in an opset."""
    nodes = with_nested([*model.graph.node, *(n for f in model.functions for n in f.node)])
    ops = [n.op_type for n in nodes if domain_of(n) == ONNX_DOMAIN and n.op_type != but]
    schemas = [schema_of(op, opset) for op in ops]
    return [schema.since_version if schema else None for schema in schemas]


def means_the_same(model: ModelProto, opset: int) -> bool:
    """Whether each of a model's ops has the same version in another opset, or is an Identity."""
    own = opsets_of(model).get(ONNX_DOMAIN, opset)
    return _versions(model, own, but="Identity") == _versions(model, opset, but="Identity")


def in_opset(model: ModelProto, opset: int) -> ModelProto:
    """Convert a model to another opset, if any of its ops differs there."""
    if means_the_same(model, opset):
        return model
    own = opsets_of(model)[ONNX_DOMAIN]
    try:
        return version_converter.convert_version(inliner.inline_local_functions(model), opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise UnsupportedError(
            f"ONNX cannot take it from opset {own} to {opset}: {error}"
        ) from None


class _GraphBuilder:
    """An ONNX graph while it is written, with the arithmetic that computes its symbolic sizes."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.names = UniqueNames([""])
        self._sources: dict[Symbol, tuple[str, int]] = {}
        self._sizes: dict[Dim, str] = {}

    def learn_sizes(self, name: str, shape: Shape) -> None:
        """Note that the symbols in `shape` can be read off the value `name`."""
        for axis, dim in enumerate(shape):
            if symbol := as_symbol(dim):
                self._sources.setdefault(symbol, (name, axis))

    def input_for(self, size: Symbol) -> str:
        """Name an input, an int64 vector of one element, that gives a size."""
        self._sizes[size.dim] = self.names.fresh(size.name)
        return self._sizes[size.dim]

    def tensor(self, contents: Contents) -> str:
        """Add a value that holds `contents`, and return its name."""
        if not any(isinstance(element, Symbolic) for element in contents.elements):
            return self._literal(_as_array(contents))
        flat = self._add("Concat", *map(self._size, contents.elements), axis=0)
        shaped = self._add("Reshape", flat, self._literal(np.array(contents.type.shape, np.int64)))
        return self._add("Cast", shaped, to=ELEMENT_TYPES[contents.type.dtype])

    def _add(self, op: str, *inputs: str, **attrs: Any) -> str:
        name = self.names.fresh("size")
        self.nodes.append(helper.make_node(op, inputs, [name], **attrs))
        return name

    def _literal(self, array: Array) -> str:
        self.initializers.append(numpy_helper.from_array(array, self.names.fresh("literal")))
        return self.initializers[-1].name

    def _size(self, dim: Dim) -> str:
        """Add the nodes that compute a size, as an int64 vector of one element."""
        if isinstance(dim, int):
            return self._literal(np.array([dim], np.int64))
        if dim not in self._sizes:
            products = [
                self._chain("Mul", [self._size(coefficient), *map(self._atom, monomial)])
                for monomial, coefficient in terms(dim)
            ]
            self._sizes[dim] = self._chain("Add", products)
        return self._sizes[dim]

    def _chain(self, op: str, names: Sequence[str]) -> str:
        return reduce(lambda a, b: self._add(op, a, b), names)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            if atom not in self._sources:
                return self._sizes[atom.dim]
            name, axis = self._sources[atom]
            return self._add("Shape", name, start=axis, end=axis + 1)
        left, right = self._size(atom.left), self._size(atom.right)
        if atom.kind != "//":
            return self._add(atom.kind.title(), left, right)
        # ONNX's Div rounds towards zero, but its Mod is that of a floor division.
        return self._add("Div", self._add("Sub", left, self._add("Mod", left, right)), right)


def _as_array(contents: Contents) -> Array:
    flat = np.array(contents.elements, contents.type.dtype.numpy)
    return flat.reshape(np.array(contents.type.shape, int))
