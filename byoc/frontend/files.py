"""Reading a model's files: telling their format, parsing ONNX, and mapping external tensors."""

from __future__ import annotations

import math
import mmap
import os
import re
import warnings
from collections.abc import Sequence
from copy import copy
from pathlib import Path

import numpy as np
import onnx
from google.protobuf import json_format, message, text_format
from numpy.typing import DTypeLike
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from byoc.frontend.protos import dtype_of, error_context
from core_ir.errors import ModelError
from core_ir.ops.quantisation import FLOAT8_FORMATS
from core_ir.types import MAX_REPEATS, Array, TensorType
from json_runtime.system.files import HEAD_BYTES, LFS_POINTER, opened, other_kind, reason_of

IR_TEXT = "ir"
_MAX_PROTOBUF_BYTES = 2**31 - 1
_COMMENTS = rb"(\xef\xbb\xbf)?(\s|#[^\n]*\n)*"
_STARTS = {
    "protobuf": rb"\x08",
    IR_TEXT: _COMMENTS + rb"(const\s+@|baked\s+@|outputs\s|func\s)",
    "json": rb'\s*\{\s*"',
    "onnxtxt": _COMMENTS + rb"<\s*\w+\s*:",
    "textproto": _COMMENTS + rb"ir_version\s*:",
}
_PARSE_ERRORS = (
    message.DecodeError,
    text_format.ParseError,
    json_format.ParseError,
    onnx.parser.ParseError,
    RecursionError,
    ValueError,
)
_DETAIL_SHOWN = 300
_NARROW_TYPES: dict[str, DTypeLike] = {
    **dict.fromkeys(["INT4", "INT2"], np.int8),
    **dict.fromkeys(["UINT4", "UINT2"], np.uint8),
    **dict.fromkeys(
        ["BFLOAT16", *(f"FLOAT8{kind.upper()}" for kind in FLOAT8_FORMATS)], np.float32
    ),
}
"""The types that only weights may have, each with one of the IR's that holds its values."""
_PACKED_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}


def format_of(path: Path) -> str:
    """Tell a file's format by its start, or else its suffix: `IR_TEXT`, or ONNX's name for it."""
    head = contents_of(path, HEAD_BYTES)
    if is_artifact(head):
        raise ModelError(f"{path} is an artifact: run it, or give the model that it was built from")
    if kind := other_kind(head):
        raise ModelError(f"{path} is not an ONNX model, but {kind}")
    by_start = (name for name, start in _STARTS.items() if re.match(start, head))
    by_suffix = onnx.serialization.registry.get_format_from_file_extension(path.suffix)
    return next(by_start, IR_TEXT if path.suffix == ".ir" else by_suffix or "protobuf")


def is_artifact(head: bytes) -> bool:
    """Tell an artifact by the start of its file."""
    return head.startswith(b"PK\3\4") and b"manifest.json" in head[:64]


def load_model(path: Path) -> onnx.ModelProto:
    """Parse a file, and leave its external data where it is."""
    if (format_ := format_of(path)) == IR_TEXT:
        raise ModelError(f"{path} is not an ONNX model, but the IR's text")
    if format_ == "protobuf" and path.stat().st_size > _MAX_PROTOBUF_BYTES:
        raise ModelError(
            f"{path} is over 2 GB: a model that large keeps its weights in other files"
        )
    return parse_model(contents_of(path), str(path), format_)


def parse_model(data: bytes, name: str, format_: str = "protobuf") -> onnx.ModelProto:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The onnxtxt format is experimental")
            return onnx.load_model_from_string(data, format_)
    except _PARSE_ERRORS as error:
        raise ModelError(
            f"{name} is not an ONNX model, or is cut short: {_detail(error)}"
        ) from None


def contents_of(path: Path, limit: int = -1) -> bytes:
    try:
        with opened(path) as file:
            return file.read(limit)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {reason_of(error)}") from None


def _detail(error: Exception) -> str:
    if isinstance(error, RecursionError) or "MaxDepth" in str(error):
        return "it is nested too deeply for protobuf"
    said = error.args[0] if isinstance(error, onnx.parser.ParseError) else error
    text = said.decode(errors="replace") if isinstance(said, bytes) else str(said)
    lines = [line for line in text.splitlines() if not line.startswith("Error context")]
    return " ".join(lines)[:_DETAIL_SHOWN]


class TensorReader:
    """Reads the tensors of one model as arrays. Those in external files are mapped, not copied."""

    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._files: dict[str, mmap.mmap | bytes] = {}

    def array(self, tensor: TensorProto) -> Array:
        with error_context(f"the tensor {tensor.name!r}"):
            type_ = _type_of(tensor.data_type, tensor.dims)
            nbytes = math.prod(tensor.dims) * type_.dtype.itemsize
            try:
                if tensor.data_location != TensorProto.EXTERNAL:
                    return numpy_helper.to_array(tensor)
                data = self._external(tensor, nbytes)
                return np.frombuffer(data, type_.dtype.numpy).reshape(tensor.dims)
            except ValueError as error:
                # ONNX appends guesses at the cause to what NumPy says.
                detail = str(error).partition(" Failed to")[0]
                raise ModelError(f"its data is not that of a {type_}: {detail}") from None

    def dense(self, sparse: SparseTensorProto) -> Array:
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        with error_context(f"the sparse tensor {sparse.values.name!r}"):
            type_ = _type_of(sparse.values.data_type, sparse.dims)
            if math.prod(sparse.dims) > MAX_REPEATS:
                raise ModelError(f"a {type_} has more than {MAX_REPEATS} elements")
            array = np.zeros(sparse.dims, values.dtype)
            shape = array.shape if indices.ndim == 2 else (array.size,)
            try:
                coordinates = indices.reshape(values.size, len(shape)).T
                array.flat[np.ravel_multi_index(tuple(coordinates), shape)] = values
            except (ValueError, TypeError) as error:
                raise ModelError(f"its indices do not suit a {type_}: {error}") from None
            return array

    def embed(self, tensor: TensorProto) -> None:
        """Move a tensor's data into the message, if it is outside."""
        if tensor.data_location == TensorProto.EXTERNAL:
            with error_context(f"the tensor {tensor.name!r}"):
                tensor.raw_data = bytes(self._external(tensor, _nbytes(tensor)))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")

    def widened(self, tensor: TensorProto, keeps_bits: bool) -> Array:
        """Read a tensor that has a `narrow_type`: integers as bytes, and floats as float32.
        If it `keeps_bits`, 8-bit floats become their bytes instead."""
        self.embed(tensor := copy(tensor))
        try:
            array = numpy_helper.to_array(tensor)
        except ValueError as error:
            raise ModelError(f"the data of {tensor.name!r} does not fill it: {error}") from None
        if keeps_bits and narrow_type(tensor).startswith("float8"):
            return array.view(np.uint8)
        return array.astype(_NARROW_TYPES[_type_name(tensor)])

    def _external(self, tensor: TensorProto, nbytes: int) -> memoryview:
        if not nbytes:
            return memoryview(b"")
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        try:
            start, length = (int(entries.get(key, 0)) for key in ("offset", "length"))
        except ValueError as error:
            raise ModelError(f"its place in {location!r} is no number: {error}") from None
        end = start + (length or nbytes)  # some writers give 0 for a length that they leave out
        if location not in self._files:
            self._files[location] = _mapped(self._path_of(location))
        file = self._files[location]
        if not 0 <= start <= end <= len(file):
            raise ModelError(f"it is bytes {start} to {end} of {location!r}, which has {len(file)}")
        return memoryview(file)[start:end]

    def _path_of(self, location: str) -> Path:
        if self._model_path is None:
            raise ModelError(f"its data is in {location!r}: pass the model's path, not its proto")
        path = self._model_path.parent / location
        # Download caches link a model and its data into another folder, which is then its own too.
        folders = [self._model_path.parent.resolve(), self._model_path.resolve().parent]
        if not any(Path(os.path.realpath(path)).is_relative_to(folder) for folder in folders):
            raise ModelError(f"its data is in {location!r}, outside the model's folder")
        return path


def narrow_type(tensor: object) -> str:
    """Name the type of a tensor that only weights may have. Anything else gives ""."""
    name = _type_name(tensor) if isinstance(tensor, TensorProto) else ""
    return name.lower() if name in _NARROW_TYPES else ""


def _type_name(tensor: TensorProto) -> str:
    is_known = tensor.data_type in TensorProto.DataType.values()
    return str(TensorProto.DataType.Name(tensor.data_type)) if is_known else "UNDEFINED"


def _nbytes(tensor: TensorProto) -> int:
    """The bytes of a tensor of any of ONNX's types."""
    if (name := _type_name(tensor)) == "UNDEFINED":
        raise ModelError(f"{tensor.data_type} is not an element type")
    bits = _PACKED_BITS.get(name) or 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return -(-math.prod(tensor.dims) * bits // 8)


def _type_of(code: int, dims: Sequence[int]) -> TensorType:
    type_ = TensorType(dtype_of(code), tuple(dims))
    if any(dim < 0 for dim in dims):
        raise ModelError(f"its shape {list(dims)} has a negative dimension")
    type_.require_within_limits()
    return type_


def _mapped(path: Path) -> mmap.mmap | bytes:
    try:
        with opened(path) as file:
            if (head := file.read(len(LFS_POINTER))) == LFS_POINTER:
                raise ModelError(f"the file of its data, {path}, is {other_kind(head)}")
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if head else b""
    except FileNotFoundError:
        raise ModelError(f"the file of its data, {path}, is missing") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {reason_of(error)}") from None
