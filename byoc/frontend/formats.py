"""Telling which form a model's file has, and parsing those that are ONNX."""

import re
import warnings
from pathlib import Path

import onnx
from google.protobuf import json_format, message, text_format

from core_ir.errors import ModelError
from json_runtime.system.files import HEAD_BYTES, opened, other_kind, reason_of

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


def format_of(path: Path) -> str:
    """`IR_TEXT`, or ONNX's name for one of its formats: by the file's start, or else its suffix."""
    head = contents_of(path, HEAD_BYTES)
    if head.startswith(b"PK\3\4") and b"manifest.json" in head[:64]:
        raise ModelError(f"{path} is an artifact: run it, or give the model that it was built from")
    if kind := other_kind(head):
        raise ModelError(f"{path} is not an ONNX model, but {kind}")
    by_start = (name for name, start in _STARTS.items() if re.match(start, head))
    by_suffix = onnx.serialization.registry.get_format_from_file_extension(path.suffix)
    return next(by_start, IR_TEXT if path.suffix == ".ir" else by_suffix or "protobuf")


def contents_of(path: Path, limit: int = -1) -> bytes:
    try:
        with opened(path) as file:
            return file.read(limit)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {reason_of(error)}") from None


def load_model(path: Path) -> onnx.ModelProto:
    """Parse a file, and leave its external data where it is."""
    if (format_ := format_of(path)) == IR_TEXT:
        raise ModelError(f"{path} is not an ONNX model, but the IR's text")
    if format_ == "protobuf" and path.stat().st_size > _MAX_PROTOBUF_BYTES:
        raise ModelError(
            f"{path} is over 2 GB: a model that large keeps its weights in other files"
        )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The onnxtxt format is experimental")
            return onnx.load_model_from_string(contents_of(path), format_)
    except _PARSE_ERRORS as error:
        raise ModelError(
            f"{path} is not an ONNX model, or is cut short: {_detail(error)}"
        ) from None


def _detail(error: Exception) -> str:
    if isinstance(error, RecursionError) or "MaxDepth" in str(error):
        return "it is nested too deeply for protobuf"
    said = error.args[0] if isinstance(error, onnx.parser.ParseError) else error
    text = said.decode(errors="replace") if isinstance(said, bytes) else str(said)
    lines = [line for line in text.splitlines() if not line.startswith("Error context")]
    return " ".join(lines)[:_DETAIL_SHOWN]
