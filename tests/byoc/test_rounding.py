"""`rounding="tflite"`: TensorFlow Lite Micro's bits, from the evaluator and from both hosts."""

import re

import numpy as np
import pytest

import byoc
from byoc.driver import configure
from core_ir.evaluate import evaluate
from core_ir.fixed_point import multiplier_and_shift
from core_ir.text import parse, to_text
from support.onnx_cases import run_in_onnxruntime
from support.planted import planted
from support.quantised import Qdq, residual_network
from support.tflite import run_in_tflite_micro

SAME = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [0, 1, 1, 1]}


def image(m, **grid):
    return m.input(1, 16, 12, 11, **grid)


def conv(m, w=(24, 16, 3, 3), scale=0.02, **attrs):
    x = image(m, scale=scale)
    return m.add("Conv", x, m.weights(*w, axis=0), m.bias(w[0], x_scale=scale), **attrs)


def dense(m, axis, depth=30):
    product = m.add("MatMul", m.input(70, depth), m.weights(depth, 33, axis=axis))
    return m.add("Add", product, m.bias(33))


def shares(m, scale, rows=300, length=10):
    return m.quantise(m.add("Softmax", m.input(rows, length, scale=scale)), 1 / 256, -128)


LAYERS = {
    "conv": lambda m: m.quantise(conv(m, **SAME), 0.04),
    "conv and relu": lambda m: m.quantise(m.add("Relu", conv(m, dilations=[2, 1]))),
    "conv that shifts left": lambda m: m.quantise(conv(m, (24, 16, 1, 1)), 3e-5),
    "depthwise conv": lambda m: m.quantise(conv(m, (32, 1, 3, 3), group=16, **SAME), 0.01),
    "product": lambda m: m.quantise(dense(m, None), 0.0173),
    "product by channel": lambda m: m.quantise(dense(m, 1, depth=1), 3e-4),
    "add": lambda m: m.quantise(m.add("Add", image(m), m.input(16, 1, 11, scale=0.01)), 0.04),
    "add and relu": lambda m: m.quantise(
        m.add("Relu", m.add("Add", image(m), image(m, scale=3e-3)))
    ),
    "average pool": lambda m: m.quantise(m.add("AveragePool", image(m), **SAME)),
    "max pool": lambda m: m.quantise(m.add("MaxPool", image(m), **SAME)),
    "mean": lambda m: m.quantise(m.add("GlobalAveragePool", m.input(9, 99, 3, 2)), 0.01, 7),
    "softmax": lambda m: shares(m, 0.031),
    "sharp softmax": lambda m: shares(m, 0.4),
    "long softmax": lambda m: shares(m, 0.9, 2, 5000),
    "sub": lambda m: m.quantise(m.add("Sub", image(m), m.input(16, 1, 11, scale=0.013)), 0.04),
    "mul": lambda m: m.quantise(m.add("Mul", image(m), image(m, scale=0.013)), 0.031),
    "reduce mean": lambda m: m.quantise(m.add("ReduceMean", image(m), axes=[3]), 0.007),
    "leaky relu": lambda m: m.quantise(m.add("LeakyRelu", image(m), alpha=0.1), 0.016),
    "sigmoid": lambda m: m.quantise(m.add("Sigmoid", image(m, scale=0.071)), 1 / 256, -128),
    "tanh": lambda m: m.quantise(m.add("Tanh", image(m, scale=0.029)), 1 / 128, 0),
    "requantising": lambda m: m.quantise(image(m), 0.08, 11),
    "quantising": lambda m: m.quantise(m.feed(np.arange(-99, 99, dtype="float32") / 8), 0.25),
}
BEYOND_TFLITE = {
    "a float bias": lambda m: m.quantise(
        m.add("Add", m.add("MatMul", m.input(9, 30), m.weights(30, 3)), m.constant([0.3, -1, 1e9]))
    ),
    "a factor that overflows": lambda m: m.quantise(conv(m, (5, 16, 1, 1)), 1e-12),
    "a factor that vanishes": lambda m: m.quantise(conv(m, (5, 16, 1, 1)), 1e12),
    "weights off zero": lambda m: m.quantise(
        m.add("MatMul", m.input(9, 30), m.weights(30, 5, axis=1, zero=9))
    ),
    "pools to other scales": lambda m: m.quantise(
        m.add("AveragePool", m.requantise(m.add("MaxPool", image(m), **SAME), 0.03), **SAME), 0.017
    ),
    "softmax to another scale": lambda m: m.quantise(m.add("Softmax", image(m), axis=1), 0.0017),
    "a slope below zero": lambda m: m.quantise(m.add("LeakyRelu", image(m), alpha=-0.7)),
    "hard swish": lambda m: m.quantise(m.add("HardSwish", image(m, scale=0.05))),
    "parts at other scales": lambda m: m.quantise(
        m.add("Concat", image(m), image(m, scale=0.03), axis=1)
    ),
    "a flat softmax": lambda m: m.quantise(m.add("Softmax", m.input(1, 9000, scale=1e-3)), 1e-6),
}


def read(model):
    return configure(rounding="tflite").read(model)


def side_by_side(layers):
    """One model of all, since a build costs more than a kernel does."""
    m = Qdq()
    return m.model(*(layer(m) for name, layer in layers.items() if name != "quantising")), m.feeds


@pytest.mark.parametrize("name", LAYERS)
def test_the_evaluator_gives_the_bits_of_tflite_micro(name):
    m = Qdq()
    module = parse(to_text(read(m.model(LAYERS[name](m)))))
    (node,), (got,) = module.main.nodes, evaluate(module, m.feeds)
    assert len(np.unique(got)) > 2
    np.testing.assert_array_equal(got, run_in_tflite_micro(node, m.feeds), strict=True)


def test_hard_swish_is_within_a_step_of_tflite_micro_s_approximation():
    m = Qdq()
    module = read(m.model(BEYOND_TFLITE["hard swish"](m)))
    (got,), near = evaluate(module, m.feeds), run_in_tflite_micro(*module.main.nodes, m.feeds)
    assert np.abs(got.astype(int) - near).max() <= 1


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("name", BEYOND_TFLITE)
def test_the_rest_is_within_a_step_of_onnxruntime(name, dtype):
    m = Qdq(dtype)
    model = m.model(BEYOND_TFLITE[name](m))
    (got,), (near,) = evaluate(read(model), m.feeds), run_in_onnxruntime(model, m.feeds)
    assert np.abs(got.astype(int) - near).max() <= 1


ONE_OF_EACH_KIND = {name: LAYERS[name] for name in ("conv", "add", "softmax", "sigmoid")}


@pytest.mark.parametrize("host", ["llvm", "c"])
@pytest.mark.parametrize(
    "layers", [ONE_OF_EACH_KIND, pytest.param(LAYERS | BEYOND_TFLITE, marks=pytest.mark.slow)]
)
def test_a_host_gives_the_bits_of_the_evaluator_with_no_floats(layers, host):
    model, feeds = side_by_side(layers)
    artifact = byoc.partition_and_build(model, host=host, rounding="tflite", fallback=None)
    with byoc.load(artifact, threads=1) as loaded:
        for got, wanted in zip(loaded.run(feeds), evaluate(read(model), feeds), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
    assert not any(constant.dtype.is_float for constant in artifact.report.constants.values())
    code = "".join(text for module in artifact.modules for text in module.sources.values())
    assert code
    assert not re.search(r"\b(float|double)\b", code)


def test_an_op_that_stays_in_float_gets_a_warning():
    m = Qdq()
    model = m.model(m.quantise(m.add("Elu", m.input(4))))
    with pytest.warns(byoc.ByocWarning, match="'quantizelinear2' rounds what was worked out in fl"):
        byoc.partition_and_build(model, ["json"], rounding="tflite")


def test_by_default_a_node_has_the_attributes_that_older_plugins_know():
    nodes = configure().read(residual_network()[0]).main.nodes
    assert not any("rounding" in node.attrs for node in nodes)


def test_onnxruntime_is_given_no_node_that_it_would_round_otherwise():
    artifact = byoc.partition_and_build(residual_network()[0], ["ort"], rounding="tflite")
    ops = {node.op for region in artifact.lowered["ort"].regions for node in region.nodes}
    assert ops == {"Transpose", "Flatten"}


def test_verify_holds_a_backend_to_every_bit():
    m = Qdq()
    model = m.model(LAYERS["add"](m))
    result = byoc.verify(model, ["json"], rounding="tflite")
    assert (result.passed, result.reference) == (True, "evaluator")
    with planted("QAdd", lambda y, *_: np.where(np.arange(y.size).reshape(y.shape), y, y ^ 1)):
        assert not byoc.verify(model, ["acme"], rounding="tflite")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rounding": "nearest"}, "no rounding 'nearest': the choices are 'onnx', 'tflite'"),
        ({"rounding": "tflite", "reference": "onnxruntime"}, "onnxruntime cannot be the reference"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(byoc.OptionError, match=words):
        byoc.verify(residual_network()[0], **options)


def test_a_factor_at_the_edges_of_the_format():
    multiplier, shift = multiplier_and_shift([0.75, 1 - 2**-40, 2**-32, 2**-33, 0, 1e30])
    assert multiplier.tolist() == [3 << 29, 1 << 30, 1 << 30, 0, 0, 2**31 - 1]
    assert shift.tolist() == [0, 1, -31, 0, 0, 31]
