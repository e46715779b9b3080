"""Reading PyTorch's programs, through its ONNX exporter."""

from typing import Any, Protocol, cast, runtime_checkable

from byoc.frontend.source import Source
from core_ir.errors import UnsupportedError

_OPSET = 23
"""The first with Attention, which would otherwise be spelled out."""


@runtime_checkable
class ExportedProgram(Protocol):
    """`torch.export.ExportedProgram`, which is told apart without importing PyTorch."""

    def run_decompositions(self, table: Any, /) -> Any: ...


@runtime_checkable
class OnnxProgram(Protocol):
    """`torch.onnx.ONNXProgram`."""

    def initialize_inference_session(self) -> None: ...


def corrections() -> dict[Any, Any]:
    """Give decompositions of what the exporter gets wrong: it writes every batch or instance
    normalisation that tracks statistics as in evaluation mode."""
    import torch
    from torch._decomp import get_decompositions

    return dict(get_decompositions([torch.ops.aten._native_batch_norm_legit_functional.default]))


def export_to_onnx(program: Any, *arguments: Any, **options: Any) -> Any:
    """Export a module or an `ExportedProgram` to an `ONNXProgram`."""
    import torch

    try:
        return torch.onnx.export(
            program, *arguments, opset_version=_OPSET, verbose=False, **options
        )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ or error
        raise UnsupportedError(f"PyTorch cannot write the model as ONNX: {cause}") from error


def as_source(model: Source | ExportedProgram | OnnxProgram) -> Source:
    """Turn a program of PyTorch's into ONNX, and leave any other model as it is."""
    if isinstance(model, ExportedProgram):
        model = export_to_onnx(model.run_decompositions(corrections()))
    return cast(Any, model).model_proto if isinstance(model, OnnxProgram) else model
