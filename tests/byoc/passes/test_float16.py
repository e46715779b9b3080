import numpy as np
import pytest

import byoc
from byoc.frontend import import_onnx
from byoc.passes.float16 import widen_float16
from core_ir.evaluate import evaluate
from core_ir.verify import verify
from support.onnx_cases import assert_same, parse_onnx

X = np.float16([[700, 1, -2, 3]])
NORMALISED = [(X / np.linalg.norm(X.astype(float))).astype(np.float16)]
NORM = """(float16[1, 4] x) => (float16[1, 4] y) {{
    s = Mul(x, x) {between} d = Sqrt(t) y = Div(x, d) }}"""
PLAIN = NORM.format(between="t = ReduceSum(s)")


def widened(text, **initializers):
    verify(module := widen_float16(import_onnx(parse_onnx(text, **initializers))))
    return module


@pytest.mark.parametrize(
    "between",
    [
        "t = ReduceSum(s)",
        "m = Transpose(s) t = ReduceSum(m)",
        "w = Cast <to = 1> (s) r = ReduceSum(w) t = Cast <to = 10> (r)",
        "w = Cast <to = 1> (s) h = Cast <to = 10> (w) v = Cast <to = 1> (h)"
        " r = ReduceSum(v) t = Cast <to = 10> (r)",
    ],
)
def test_an_intermediate_may_pass_the_largest_float16(between):
    assert_same(evaluate(widened(NORM.format(between=between)), {"x": X}), NORMALISED)


def test_a_float32_model_that_rounds_on_purpose_still_does():
    module = widened(
        "(float[2] x) => (float[2] y) { h = Cast <to = 10> (x) y = Cast <to = 1> (h) }"
    )
    assert evaluate(module, {"x": np.float32([1e5, 1.0001])})[0].tolist() == [np.inf, 1]


def test_a_guard_against_overflow_sees_what_would_overflow():
    text = """(float16[1, 4] x) => (float16[1, 4] y) {
        s = Mul(x, x) over = IsInf(s) y = Where(over, most, s) }"""
    module = widened(text, opset=20, most=np.array(65504, np.float16))
    assert evaluate(module, {"x": X})[0].tolist() == [[65504, 1, 4, 9]]


def test_a_table_is_not_converted_to_be_looked_up():
    text = "(int64[1] i) => (float16[1, 4] y) { row = Gather(table, i) y = Exp(row) }"
    assert [n.op for n in widened(text, table=X).main.nodes] == ["Gather", "Cast", "Exp", "Cast"]


@pytest.mark.parametrize("host", ["llvm", "c"])
def test_the_hosts_keep_float32(host):
    with byoc.load(byoc.partition_and_build(parse_onnx(PLAIN), host=host)) as model:
        assert_same(model.run({"x": X}), NORMALISED)


@pytest.mark.parametrize(("targets", "reference"), [([], "evaluator"), (["json"], "onnxruntime")])
def test_verify_allows_either_precision(targets, reference):
    with pytest.warns(byoc.ByocWarning, match="'y' depends on whether float16 intermediates"):
        assert byoc.verify(parse_onnx(PLAIN), targets, inputs={"x": X}, reference=reference)


def test_constants_are_folded_in_float32_too():
    text = """(float16[1, 4] x) => (float16[1, 4] y) {
        s = Mul(c, c) m = Transpose(s) t = ReduceSum(m) d = Sqrt(t) y = Div(x, d) }"""
    module = import_onnx(parse_onnx(text, c=X))
    assert [node.op for node in module.main.nodes] == ["Div"]
    assert_same(evaluate(module, {"x": X}), NORMALISED)
