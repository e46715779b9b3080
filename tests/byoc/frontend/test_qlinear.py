"""Models from onnxruntime's quantiser, in both of its formats, and its QLinear ops one by one."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import byoc
from byoc.driver import configure
from core_ir.evaluate import evaluate
from core_ir.ops.quantised import QUANTISED_OPS
from core_ir.pattern import const, op, value
from support.backends import backend, only, registered
from support.onnx_cases import run_in_onnxruntime
from support.quantised import Qdq, assert_nearly_same

DETECTOR = """<ir_version: 10, opset_import: ["": 17]>
detector (float[1, 3, 16, 16] x) => (float[1, 6, 8, 8] boxes, float[1, 5] classes)
<int64[2] halves = {4, 4}, float[4] twice = {1, 1, 2, 2}, int64[8] rim = {0, 0, 0, 0, 0, 0, 1, 1}>
{
    stem = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w0)  gate = Sigmoid(stem)
    silu = Mul(stem, gate)
    left, right = Split<axis = 1>(silu, halves)
    inner = Conv<pads = [1, 1, 1, 1]>(right, w1)  leaky = LeakyRelu<alpha = 0.1>(inner)
    skip = Add(right, leaky)
    block = Concat<axis = 1>(left, skip)
    padded = Pad(block, rim)  down = Conv<strides = [2, 2]>(padded, w2)  deep = Relu(down)
    pooled = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(deep)
    up = Resize<mode = "nearest">(pooled, , twice)
    neck = Concat<axis = 1>(up, block)
    head = Conv(neck, w3)  boxes = Sigmoid(head)
    mean = GlobalAveragePool(deep)  flat = Flatten(mean)
    logits = Gemm<transB = 1>(flat, w4, b4)  classes = Softmax(logits)
}"""
WEIGHTS = {
    "w0": (8, 3, 3, 3),
    "w1": (4, 4, 3, 3),
    "w2": (8, 8, 3, 3),
    "w3": (6, 16, 1, 1),
    "w4": (5, 8),
    "b4": (5,),
}


def quantised_detector(path, form):
    from onnxruntime import quantization

    random, model = np.random.default_rng(0), onnx.parser.parse_model(DETECTOR)
    for name, shape in WEIGHTS.items():
        array = random.normal(0, 0.3, shape).astype("float32")
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    feeds = {"x": random.normal(size=(1, 3, 16, 16)).astype("float32")}

    class Samples(quantization.CalibrationDataReader):
        left = iter([feeds])

        def get_next(self):
            return next(self.left, None)

    form = quantization.QuantFormat[form]
    quantization.quantize_static(model, path, Samples(), form, per_channel=True)
    return onnx.load(path), feeds


def test_a_quantised_detector_is_one_region_with_no_float_inside(tmp_path):
    model, feeds = quantised_detector(tmp_path / "model.onnx", "QDQ")
    with registered(backend("npu", only(*QUANTISED_OPS, "Flatten"))):
        (region,) = byoc.partition_and_build(model, ["npu"]).lowered["npu"].regions
        assert byoc.verify(model, ["npu"], inputs=feeds)
    assert {value.dtype for value in (*region.params, *region.producers)} == {"int8"}
    assert [node.op for node in region.nodes].count("QConv") == 4


@pytest.mark.slow
def test_both_formats_of_a_detector_have_the_same_groups(tmp_path):
    (qdq, _), (linear, feeds) = (
        quantised_detector(tmp_path / f"{form}.onnx", form) for form in ("QDQ", "QOperator")
    )
    assert {"QGemm", "QLinearMul", "QLinearConcat"} < {node.op_type for node in linear.graph.node}
    ours, theirs = ({n.op for n in configure().read(m).main.nodes} for m in (qdq, linear))
    assert ours - {"QPad", "QResize", "QMaxPool", "QSlice"} <= theirs
    assert byoc.verify(linear, inputs=feeds, fallback=None)


def grid(m, scale=0.02, zero=-5):
    return m.constant(scale), m.constant(zero + m.middle, m.dtype)


def operand(m, *shape, **options):
    return m.feed(m.levels(*shape)), *grid(m, **options)


def unary(name, shape=(2, 3, 6, 6), scale=0.011, **attrs):
    return lambda m: (f"QLinear{name}", [*operand(m, *shape), *grid(m, scale, 3)], attrs)


def binary(name):
    return lambda m: (name, [*operand(m, 5, 9), *operand(m, 9, scale=0.013), *grid(m, 0.031)], {})


def gemm(bias, is_quantised=True, **attrs):
    def make(m):
        a, b = (
            (7, 12)[:: -1 if attrs.get("transA") else 1],
            (12, 5)[:: -1 if attrs.get("transB") else 1],
        )
        scales, zeros = np.linspace(0.001, 0.003, 5), np.full(5, m.middle)
        weights = m.constant(m.levels(*b), m.dtype), m.constant(scales), m.constant(zeros, m.dtype)
        offsets = m.constant(m.random.integers(-9000, 9000, bias), "int32")
        return "QGemm", [*operand(m, *a), *weights, offsets, *grid(m)[: 2 * is_quantised]], attrs

    return make


OPS = {
    "QSigmoid": unary("Sigmoid"),
    "QSigmoid with no zero points": lambda m: (
        "QLinearSigmoid",
        [m.feed(m.levels(50)), m.constant(0.02), "", m.constant(0.011), ""],
        {},
    ),
    "QLeakyRelu": unary("LeakyRelu", alpha=0.3),
    "QSoftmax": unary("Softmax", scale=1 / 256, opset=13),
    "QSoftmax of rows": unary("Softmax", (9, 2, 2), scale=1 / 256, opset=11, axis=1),
    "QAveragePool": unary("AveragePool", kernel_shape=[3, 3], channels_last=1, shape=(1, 6, 6, 4)),
    "QAveragePool global": unary("GlobalAveragePool", scale=0.0031),
    "QAdd": binary("QLinearAdd"),
    "QMul": binary("QLinearMul"),
    "QConcat": lambda m: (
        "QLinearConcat",
        [*grid(m), *operand(m, 3, 4), *operand(m, 3, 9, scale=0.013)],
        {"axis": -1},
    ),
    "QConv": lambda m: (
        "QLinearConv",
        [
            *operand(m, 1, 5, 5, 3),
            m.constant(m.levels(4, 3, 1, 1), m.dtype),
            *grid(m, 0.002, 0),
            *grid(m),
        ],
        {"channels_last": 1},
    ),
    "QMatMul": gemm((5,), transB=1),
    "QMatMul scaled and transposed": gemm((1, 5), alpha=0.5, transA=1),
    "Gemm with a bias for each row": gemm((7, 1)),
    "Where": lambda m: (
        "QLinearWhere",
        [m.feed(m.levels(40) > 9), *operand(m, 40), *operand(m, 40, scale=0.013), *grid(m)],
        {},
    ),
}


def model_of(make, dtype="uint8"):
    m = Qdq(dtype)
    name, inputs, attrs = make(m)
    model = m.model(m.add(name, *inputs, domain="com.microsoft", **attrs))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, m.feeds


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("name", OPS)
def test_an_op_is_read_as_its_group(name, dtype):
    model, feeds = model_of(OPS[name], dtype)
    module = configure().read(model)
    assert name.split()[0] in [node.op for node in module.main.nodes]
    assert_nearly_same(evaluate(module, feeds), run_in_onnxruntime(model, feeds))


def test_a_qgemm_without_a_scale_gives_floats():
    model, feeds = model_of(gemm((5,), is_quantised=False))
    (got,), (wanted,) = evaluate(configure().read(model), feeds), run_in_onnxruntime(model, feeds)
    np.testing.assert_allclose(got, wanted, atol=1e-5, strict=True)


def test_a_mean_is_read_though_onnxruntime_has_no_kernel_for_it():
    model, feeds = model_of(unary("ReduceMean", scale=0.02, axes=[-1], keepdims=0))
    (got,) = evaluate(configure().read(model), feeds)
    assert np.abs(got - (feeds["x0"].mean(-1) + 8)).max() <= 0.5


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda m: ("QLinearAdd", operand(m, 3), {}), "QLinearAdd .* cannot take the inputs"),
        (unary("Sigmoid", slope=2), "QLinearSigmoid .* no attribute 'slope'"),
        (gemm((5,), beta=2.0), "QGemm .* no attribute 'beta'"),
    ],
)
def test_a_wrong_use_is_refused(make, words):
    with pytest.raises(byoc.ModelError, match=words):
        byoc.partition_and_build(model_of(make)[0])


def typed_sigmoid():
    model, _ = model_of(OPS["QSigmoid"])
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    return model


WHOLE = "com.microsoft::QLinearSigmoid"


@pytest.mark.parametrize(
    "rule", [only(WHOLE), byoc.Rule("whole", op(WHOLE, value("x"), *map(const, "abcd")))]
)
def test_a_backend_can_still_take_the_op_as_the_file_has_it(rule):
    with registered(backend("acme", rule)):
        assert [node.op for node in configure(["acme"]).read(typed_sigmoid()).main.nodes] == [WHOLE]


@pytest.mark.parametrize("rule", [only("QSigmoid"), byoc.Rule.each_op(lambda node: True)])
def test_any_other_backend_gets_the_group(rule):
    with registered(backend("acme", rule)):
        (node,) = configure(["acme"]).read(typed_sigmoid()).main.nodes
    assert node.op == "QSigmoid"


def test_a_plan_may_still_give_the_op_to_the_fallback(tmp_path):
    model, plan = typed_sigmoid(), tmp_path / "plan.json"
    nodes = {model.graph.node[0].name: "ort"}
    plan.write_text(json.dumps({"version": 1, "host": "llvm", "parts": [{"nodes": nodes}]}))
    with pytest.warns(byoc.ByocWarning, match="the fallback 'ort' runs"):
        assert list(byoc.partition_and_build(model, plan=plan).lowered) == ["ort"]
