"""Quantised weights of exported C stay in flash, as the integers that they are."""

import numpy as np
import pytest

import byoc
from support.onnx_cases import assert_same, parse_onnx, run_in_onnxruntime
from support.sanitized import run_sanitized


def noise(*shape, dtype="int8"):
    return np.random.default_rng(len(shape)).integers(-100, 100, shape).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "weights", "nodes"),
    [
        ("1,256", (256, 256), "r = MatMul(a, b)"),
        ("3,256", (256, 256), "r = Gemm <transB = 1> (a, b)"),
        ("1,32,4,4", (32, 32, 3, 3), "r = Conv <pads = [1, 1, 1, 1]> (a, b)"),
    ],
)
def test_weights_stay_bytes_beside_wider_activations(tmp_path, shape, weights, nodes):
    model = parse_onnx(
        f"""(int16[{shape}] x) => (float[] r) {{
            a = DequantizeLinear(x, step)
            b = DequantizeLinear <axis = 0> (w, steps)
            {nodes}
        }}""",
        opset=21,
        w=noise(*weights),
        step=np.float32(0.5),
        steps=(2.0 ** (noise(weights[0]) % 3)).astype("float32"),
    )
    feeds = {"x": noise(*map(int, shape.split(",")), dtype="int16")}
    assert_same(run_sanitized(model, feeds, tmp_path), run_in_onnxruntime(model, feeds))
    metadata = byoc.export_c(model, tmp_path).metadata
    assert metadata["workspace_bytes"] <= 4 * feeds["x"].size
    assert metadata["constant_bytes"] < 1.1 * np.prod(weights)
