"""A node of the file, held to ONNX's own description of its op."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from onnx import AttributeProto, NodeProto, helper
from onnx.defs import OpSchema

from byoc.frontend.files import TensorReader
from byoc.frontend.protos import ELEMENT_TYPES, dtype_of, element_name
from core_ir.errors import ModelError, UnsupportedError
from core_ir.graph import Value

_ELEMENT_TYPE_ATTRIBUTES = ("to", "dtype", "stash_type", "output_datatype")
_PLAIN = (
    *(AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING),
    *(AttributeProto.INTS, AttributeProto.FLOATS, AttributeProto.STRINGS),
)


def plain_attributes(node: NodeProto) -> dict[str, Any]:
    """The attributes that are numbers, strings or lists of those."""
    return {a.name: _plain(a) for a in node.attribute if a.type in _PLAIN}


def _plain(attribute: AttributeProto) -> Any:
    def decoded(value: object) -> object:
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    value = helper.get_attribute_value(attribute)
    return tuple(map(decoded, value)) if isinstance(value, list) else decoded(value)


def attributes(node: NodeProto, schema: OpSchema, tensors: TensorReader) -> dict[str, Any]:
    """Every attribute that has a value, the opset's defaults included, but for subgraphs."""
    declared = schema.attributes
    given = {name: a.default_value for name, a in declared.items() if a.default_value.type}
    for attribute in node.attribute:
        if attribute.name not in declared:
            raise ModelError(f"there is no attribute {attribute.name!r} in this opset")
        expected: Any = declared[attribute.name].type
        if attribute.type != expected.value:
            raise ModelError(f"the attribute {attribute.name!r} must be of type {expected.name}")
        given[attribute.name] = attribute
    for name in sorted(declared):
        if declared[name].required and name not in given:
            raise ModelError(f"the attribute {name!r} is missing")
    return {
        name: _converted(name, given[name], tensors)
        for name in sorted(given)
        if given[name].type != AttributeProto.GRAPH
    }


def _converted(name: str, attribute: AttributeProto, tensors: TensorReader) -> Any:
    if attribute.type == AttributeProto.TENSOR:
        return tensors.array(attribute.t)
    if attribute.type not in _PLAIN:
        raise UnsupportedError(f"the attribute {name!r} is not a number, a string or a tensor")
    if name == "output_dtype":  # its default, 0, stands for no type
        return dtype_of(attribute.i) if attribute.i else None
    return dtype_of(attribute.i) if name in _ELEMENT_TYPE_ATTRIBUTES else _plain(attribute)


def input_names(schema: OpSchema, inputs: Sequence[Value | None]) -> list[str]:
    """What ONNX calls each of these inputs, which must be of the number and types that it takes."""
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise ModelError(f"it cannot take {len(inputs)} inputs")
    formals = formal_inputs(schema, len(inputs))
    for formal, value in zip(formals, inputs, strict=True):
        if value is None:
            if formal.option != OpSchema.FormalParameterOption.Optional:
                raise ModelError(f"its input {formal.name!r} is missing")
        elif not takes(formal, value):
            raise ModelError(f"its input {formal.name!r} cannot be {value.type} in this opset")
    return [formal.name for formal in formals]


def formal_inputs(
    schema: OpSchema, count: int, without: Collection[str] = ()
) -> list[OpSchema.FormalParameter]:
    """The first `count` inputs, but for those that have become attributes. A variadic one comes
    last, and repeats."""
    formals = [formal for formal in schema.inputs if formal.name not in without]
    return (formals + formals[-1:] * count)[:count]


def takes(formal: OpSchema.FormalParameter, value: Value) -> bool:
    return f"tensor({element_name(ELEMENT_TYPES[value.dtype])})" in formal.types
