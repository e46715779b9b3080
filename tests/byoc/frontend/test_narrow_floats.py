"""Weights of bfloat16 and of 8-bit floats."""

import math

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import byoc
from byoc.frontend.export import to_onnx
from byoc.frontend.importer import import_onnx
from core_ir.ops.quantisation import FLOAT8_FORMATS
from support.host import assert_close
from support.onnx_cases import parse_onnx, run_in_onnxruntime

RANDOM = np.random.default_rng(0)


def of_type(name):
    return helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name.upper()))


def with_weights(text, **weights):
    model = parse_onnx(text, 21)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def run(model, feeds):
    artifact = byoc.partition_and_build(model, fallback=None)
    with byoc.load(artifact) as loaded:
        return loaded.run(feeds), artifact.report.constant_bytes


@pytest.mark.parametrize("kind", FLOAT8_FORMATS)
def test_every_8_bit_float_has_its_value(kind):
    every = np.arange(256, dtype="u1").view(of_type(f"float8{kind}"))
    model = with_weights("(float s) => (float[] y) { y = DequantizeLinear(w, s) }", w=every)
    written, _ = to_onnx(import_onnx(model).main, embed_up_to=math.inf)
    feeds = {"s": np.array(2, "f4")}
    for (got,) in (run(model, feeds)[0], run_in_onnxruntime(written, feeds)):
        np.testing.assert_array_equal(got, every.astype("f4") * 2, strict=True)


@pytest.mark.parametrize(
    ("kind", "decoding", "size"),
    [("float8e4m3fn", "DequantizeLinear(w, s, z)", 1), ("bfloat16", "Cast <to = 1> (w)", 2)],
)
def test_a_products_weights_stay_narrow(kind, decoding, size):
    w, scales = RANDOM.standard_normal((300, 256)).astype(of_type(kind)), np.ones(256, "f4")
    text = f"(float[n, 300] x) => (float[] y) {{ real = {decoding} y = MatMul(x, real) }}"
    for rows in (1, 9):
        x = RANDOM.standard_normal((rows, 300), "f4")
        outputs, stored = run(with_weights(text, w=w, s=scales, z=np.zeros(256, w.dtype)), {"x": x})
        assert_close(outputs, [x @ w.astype("f4")])
        assert stored < 1.05 * size * w.size


def test_a_zero_point_of_8_bit_floats_is_not_ignored():
    one = np.ones((), of_type("float8e5m2"))
    model = with_weights("(float s) => (float[] y) { y = DequantizeLinear(w, s, w) }", w=one)
    with pytest.raises(byoc.UnsupportedError, match="must be 0"):
        run(model, {})
