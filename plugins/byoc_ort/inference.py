"""Asking onnxruntime for the types of a model's outputs. It knows its own ops, as ONNX does not."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy

import numpy as np
from onnx import ModelProto, TensorProto, TypeProto, ValueInfoProto, helper
from onnxruntime import InferenceSession

from core_ir.errors import UnsupportedError
from core_ir.types import Array


def inferred_types(
    model: ModelProto, open_: Callable[[ModelProto], InferenceSession]
) -> dict[str, TypeProto]:
    """The types that onnxruntime infers when it opens a model."""
    outputs = open_(model).get_outputs()
    # A scalar and a tensor of unknown rank look alike, but their shapes have different lengths.
    doubtful = [o.name for o in outputs if o.type.startswith("tensor") and not o.shape]
    unranked = set()
    if doubtful:
        model = copy(model)
        model.graph.node.extend(helper.make_node("Shape", [n], [f"{n}#shape"]) for n in doubtful)
        model.graph.output.extend(ValueInfoProto(name=f"{name}#shape") for name in doubtful)
        shapes = open_(model).get_outputs()[len(outputs) :]
        unranked = {name for name, o in zip(doubtful, shapes, strict=True) if o.shape != [0]}
    return {o.name: _type(o.type, None if o.name in unranked else o.shape) for o in outputs}


def observed_types(session: InferenceSession, feeds: Mapping[str, Array]) -> dict[str, TypeProto]:
    """The types of the outputs in one run."""
    given = {i.name: np.asarray(feeds[i.name], order="C") for i in session.get_inputs()}
    try:
        results = session.run(None, given)
    except Exception as error:  # onnxruntime's errors have no base class of their own
        raise UnsupportedError(str(error)) from None
    outputs = zip(session.get_outputs(), results, strict=True)
    return {o.name: _type(o.type, getattr(result, "shape", None)) for o, result in outputs}


def _type(spelling: str, shape: Sequence[int | str | None] | None) -> TypeProto:
    """Read a type such as "tensor(float)". Of any but a tensor's, it says only that it is none."""
    kind, _, element = spelling.removesuffix(")").partition("(")
    if kind != "tensor":
        return helper.make_sequence_type_proto(TypeProto())
    return helper.make_tensor_type_proto(TensorProto.DataType.Value(element.upper()), shape)
