"""Opening a model in onnxruntime itself."""

import os
from typing import Any

CPU_PROVIDER = "CPUExecutionProvider"


def onnxruntime_session(model: bytes | str | os.PathLike[str], options: Any) -> Any:
    """Make a session of onnxruntime's own class, even if a program has put ours in its place."""
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    return InferenceSession(model, options, [CPU_PROVIDER])
