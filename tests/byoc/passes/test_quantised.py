"""Quantised groups: what becomes one op, and that each agrees with onnxruntime."""

import json

import numpy as np
import onnx
import pytest

import byoc
from byoc.frontend import import_onnx
from byoc.frontend.export import to_onnx
from byoc.generated import Temporary
from byoc.lowering.cpu.machine import Machine
from byoc.lowering.cpu.module import lower_region
from byoc.passes.quantised import group_quantised
from core_ir.evaluate import evaluate
from core_ir.pattern import const, op, value
from core_ir.rewrite import inline_fused
from core_ir.text import parse, to_text
from support.backends import backend, only, registered
from support.onnx_cases import run_in_onnxruntime
from support.quantised import Qdq, assert_nearly_same, residual_network

WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 0, 1]}


def conv(m, x=(2, 4, 7, 9), w=(6, 4, 3, 3), axis=0, zero=0, **attrs):
    return m.add("Conv", m.input(*x), m.weights(*w, axis=axis, zero=zero), m.bias(w[0]), **attrs)


def matmul(m, axis=1):
    return m.add("MatMul", m.input(2, 5, 30), m.weights(30, 11, axis=axis))


def clip(m, x, low, high):
    return m.add("Clip", x, "" if low is None else m.constant(low), m.constant(high))


def image(m):
    return m.input(2, 3, 8, 9, scale=0.0173)


GROUPS = {
    "QConv padded": lambda m: m.add("Relu", conv(m, pads=[1, 2, 0, 1], strides=[2, 1])),
    "QConv depthwise": lambda m: clip(m, conv(m, w=(8, 1, 3, 3), group=4, pads=[1] * 4), 0, 0.6),
    "QConv of one scale": lambda m: conv(m, (1, 4, 30), (6, 2, 3), None, group=2, dilations=[2]),
    "QConv with weights off zero": lambda m: conv(m, zero=7, pads=[1] * 4),
    "QConv and an Add": lambda m: m.add(
        "Add", m.add("Conv", image(m), m.weights(4, 3, 1, 1, axis=0)), m.bias(4, 1, 1)
    ),
    "QMatMul": lambda m: clip(m, matmul(m), None, 0.5),
    "QMatMul with a bias": lambda m: m.add("Relu", m.add("Add", matmul(m), m.bias(11))),
    "QMatMul with a bias in other units": lambda m: m.add(
        "Add", matmul(m, None), m.bias(11, x_scale=0.05)
    ),
    "QMatMul with a float bias": lambda m: m.add("Add", m.constant(np.arange(11) / 7), matmul(m)),
    "QMatMul from Gemm": lambda m: m.add(
        "Gemm", m.input(9, 30), m.weights(11, 30, axis=0), m.bias(11), transB=1
    ),
    "QMatMul of transposed weights": lambda m: m.add(
        "MatMul", m.input(9, 30), m.add("Transpose", m.weights(11, 30, axis=0))
    ),
    "QMatMul of two inputs": lambda m: m.add(
        "MatMul", m.input(2, 5, 9), m.input(2, 9, 7, scale=0.003)
    ),
    "QAdd": lambda m: m.add("Relu", m.add("Add", image(m), m.input(3, 1, 9, zero=20))),
    "QAveragePool": lambda m: m.add("AveragePool", image(m), ceil_mode=1, **WINDOW),
    "QAveragePool of pads": lambda m: m.add("AveragePool", image(m), count_include_pad=1, **WINDOW),
    "QAveragePool global": lambda m: m.add("GlobalAveragePool", image(m)),
    "QMaxPool": lambda m: m.add("MaxPool", image(m), **WINDOW),
    "QMaxPool global": lambda m: m.add("GlobalMaxPool", image(m)),
    "QSoftmax": lambda m: m.add("Softmax", image(m)),
    "QSoftmax of channels": lambda m: m.add("Softmax", image(m), axis=1),
    "QSigmoid": lambda m: m.add("Sigmoid", image(m)),
    "QTanh": lambda m: m.add("Tanh", image(m)),
    "QHardSigmoid": lambda m: m.add("HardSigmoid", image(m), alpha=0.3),
    "QHardSwish": lambda m: m.add("HardSwish", image(m)),
    "QLeakyRelu": lambda m: m.add("LeakyRelu", image(m), alpha=0.1),
    "QMul": lambda m: clip(m, m.add("Mul", image(m), m.input(3, 1, 1, zero=20)), -1, 2),
    "QMul of a square": lambda m: m.add("Mul", *[image(m)] * 2),
    "QSub": lambda m: m.add("Sub", m.weights(9, zero=3), image(m)),
    "QIdentity": image,
    "QIdentity of a Relu": lambda m: m.add("Relu", m.input(40)),
    "QReduceMean": lambda m: m.add("ReduceMean", image(m), axes=[1, 3], keepdims=0),
    "QSlice": lambda m: m.add("Slice", image(m), *(m.constant([n], "int64") for n in (1, 7, 2))),
    "QPad": lambda m: m.add(
        "Pad", m.input(5, 6), m.constant([1, 2, 0, -1], "int64"), m.constant(1)
    ),
    "QResize": lambda m: m.add("Resize", m.input(1, 2, 3, 4), "", m.constant([1, 1, 2, 3])),
}

STAGED_GROUPS = {
    "QConcat": lambda m: m.add("Concat", image(m), m.input(2, 1, 8, 9), image(m), axis=1),
    "QPad to another scale": lambda m: m.add(
        "Pad", image(m), m.constant([0, 0, 1, 1] * 2, "int64")
    ),
    "QResize linear": lambda m: m.add(
        "Resize", image(m), "", m.constant([1, 1, 2, 3]), mode="linear"
    ),
}
"""These take several kernels."""


def grouped(model):
    return group_quantised(import_onnx(model))


def ops_in(module):
    return [node.op for node in module.main.nodes]


def run(model, feeds, *targets):
    with byoc.load(byoc.partition_and_build(model, targets, fallback=None), threads=1) as loaded:
        return loaded.run(feeds)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("name", GROUPS | STAGED_GROUPS)
def test_a_group_is_one_op_and_one_kernel(name, dtype):
    m = Qdq(dtype)
    model = m.model(m.quantise((GROUPS | STAGED_GROUPS)[name](m)))
    expected = run_in_onnxruntime(model, m.feeds)
    assert len(np.unique(expected[0])) > 2
    module = parse(to_text(grouped(model)))
    assert ops_in(module) == name.split()[:1]
    assert_nearly_same(evaluate(module, m.feeds), expected)
    assert_nearly_same(run(model, m.feeds), expected)

    if name in GROUPS:
        (step,) = lower_region(module.main, Machine(32, 16, 1 << 19)).steps
        assert not any(isinstance(argument, Temporary) for argument in step.arguments)

    written, _ = to_onnx(module.main, embed_up_to=float("inf"))
    onnx.checker.check_model(written, full_check=True)
    assert_nearly_same(run_in_onnxruntime(written, m.feeds), expected)
    assert ops_in(grouped(written)) == ops_in(module)


LEFT_IN_FLOAT = {
    "scales along the depth": lambda m: matmul(m, axis=0),
    "a sum that could overflow": lambda m: m.add("MatMul", m.input(1, 70000), m.weights(70000, 1)),
    "an addend for each row": lambda m: m.add("Add", matmul(m, None), m.bias(5, 1)),
    "a scaled product": lambda m: m.add("Gemm", m.input(9, 30), m.weights(30, 11), alpha=0.5),
    "bounds that cross": lambda m: clip(m, matmul(m), 1, -1),
    "an op with no quantised form": lambda m: m.add("Elu", image(m)),
    "a factor in float": lambda m: m.add("Mul", image(m), m.constant(0.7)),
}


@pytest.mark.parametrize("name", LEFT_IN_FLOAT)
def test_what_is_no_group_still_runs(name):
    m = Qdq()
    model = m.model(m.quantise(LEFT_IN_FLOAT[name](m)))
    assert ops_in(grouped(model))[-1] == "QuantizeLinear"
    assert_nearly_same(run(model, m.feeds), run_in_onnxruntime(model, m.feeds))


def test_a_float_result_that_escapes_is_kept():
    m = Qdq()
    real = matmul(m)
    assert "QMatMul" not in ops_in(grouped(m.model(m.quantise(real), real)))


def test_a_bias_that_would_overflow_the_sum_is_added_as_a_float():
    m = Qdq()
    product = matmul(m, None)
    levels = m.constant([2**31 - 1] * 11, "int32")
    bias = m.add("DequantizeLinear", levels, m.constant(m.scales * np.float32(0.02)))
    (y,) = evaluate(grouped(m.model(m.quantise(m.add("Add", product, bias)))), m.feeds)
    assert (y == 127).all()


def test_a_reshape_between_equal_scales_moves_the_integers_themselves():
    m = Qdq()
    assert ops_in(grouped(m.model(m.quantise(m.add("Flatten", m.input(2, 3, 4)))))) == ["Flatten"]


def test_a_network_keeps_its_weights_small_and_shares_no_dequantisation():
    model, _ = residual_network()
    module = grouped(model)
    layers = "Transpose QConv QConv QAdd QAveragePool Flatten QMatMul QSoftmax"
    assert ops_in(module) == layers.split()
    assert {c.dtype for c in module.constants.values() if c.rank > 1} == {"int8"}
    credited = {origin.node for origin in module.main.origins}
    assert credited == {node.name for node in model.graph.node}


@pytest.mark.parametrize("target", ["llvm", "ort", "json", byoc.Target("ort", ops=["QConv"])])
def test_targets_take_whole_groups(target):
    model, feeds = residual_network()
    assert_nearly_same(run(model, feeds, target), run_in_onnxruntime(model, feeds))


def test_a_target_of_float_ops_cannot_cut_a_group():
    target = byoc.Target("json", ops=["Conv", "Relu", "MatMul", "DequantizeLinear"])
    assert list(byoc.partition_and_build(residual_network()[0], [target]).lowered) == ["llvm"]


def between_quantisers(name):
    real = op("DequantizeLinear", value("x"), const("x_scale"), const("x_zero"))
    return op("QuantizeLinear", op(name, real), const("y_scale"), const("y_zero"))


def placed_with(model, feeds, *rules, **options):
    """Check a build with a backend of these rules, and return the ops that it took."""
    with registered(backend("acme", *rules)):
        artifact = byoc.partition_and_build(model, ["acme"], **options)
        with byoc.load(artifact) as loaded:
            assert_nearly_same(loaded.run(feeds), run_in_onnxruntime(model, feeds))
    return [n.op for r in artifact.lowered["acme"].regions for n in inline_fused(r).nodes]


@pytest.mark.parametrize("name", ["Sigmoid", "Elu", "Relu"])
def test_a_backend_s_own_pattern_matches_though_the_input_has_two_readers(name):
    m = Qdq()
    x = m.input(40, zero=-128)
    gate = m.requantise(m.add(name, x), zero=-128)
    model = m.model(m.quantise(m.add("Div", m.requantise(m.add("Mul", x, gate)), m.add("Exp", x))))
    taken = placed_with(model, m.feeds, byoc.Rule("own", between_quantisers(name)))
    assert taken == ["DequantizeLinear", name, "QuantizeLinear"]


REAL = op("DequantizeLinear", value("x"), const("x_scale"), const("x_zero"), name="real")


def quantised(real, name="y"):
    return op("QuantizeLinear", real, const(f"{name}_scale"), const(f"{name}_zero"))


def gated(m, gate, join):
    x = m.input(40)
    return m.quantise(m.add(join, x, m.requantise(m.add(gate, x), 0.05, -100)))


def gating(gate, join):
    levels = quantised(op(gate, REAL), "gate")
    real = op("DequantizeLinear", levels, const("gate_scale_again"), const("gate_zero_again"))
    return quantised(op(join, REAL, real))


def without_zeros(m):
    x = m.add("DequantizeLinear", m.feed(np.uint8([0, 3, 9])), m.constant(0.1))
    return m.add("QuantizeLinear", m.add("Tanh", x), m.constant(0.01))


AS_IN_THE_FILE = {
    "one DequantizeLinear for two groups": (
        lambda m: gated(m, "Sigmoid", "Mul"),
        gating("Sigmoid", "Mul"),
    ),
    "one for two float ops": (lambda m: gated(m, "Elu", "Max"), gating("Elu", "Max")),
    "a square": (
        lambda m: m.quantise(m.add("Mul", *[m.input(40)] * 2)),
        quantised(op("Mul", REAL, REAL)),
    ),
    "no zero points": (
        without_zeros,
        op(
            "QuantizeLinear", op("Tanh", op("DequantizeLinear", value("x"), const("s"))), const("t")
        ),
    ),
    "half of a group": (lambda m: m.quantise(m.add("Tanh", m.input(40))), op("Tanh", REAL)),
}


@pytest.mark.parametrize("name", AS_IN_THE_FILE)
def test_a_pattern_of_the_file_s_own_nodes_still_matches(name):
    make, pattern = AS_IN_THE_FILE[name]
    model = (m := Qdq()).model(make(m))
    taken = placed_with(model, m.feeds, byoc.Rule("own", pattern))
    assert taken.count("DequantizeLinear") == sum(
        node.op_type == "DequantizeLinear" for node in model.graph.node
    )


@pytest.mark.parametrize(("targets", "op"), [(["own", "all"], "fused"), (["all", "own"], "QTanh")])
def test_the_earlier_target_decides_whether_a_group_is_made(targets, op):
    model = (m := Qdq()).model(m.quantise(m.add("Tanh", m.input(40))))
    with registered(backend("own", byoc.Rule("own", between_quantisers("Tanh"))), backend("all")):
        lowered = byoc.partition_and_build(model, targets).lowered
    assert {name: [n.op for n in each.regions[0].nodes] for name, each in lowered.items()} == {
        targets[0]: [op]
    }


def test_a_plan_may_still_put_the_nodes_of_a_group_on_several_targets(tmp_path):
    m = Qdq()
    model = m.model(m.quantise(m.add("Tanh", image(m))))
    nodes = {node.name: "acme" if node.op_type == "Tanh" else "llvm" for node in model.graph.node}
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"version": 1, "host": "llvm", "parts": [{"nodes": nodes}]}))
    assert placed_with(model, m.feeds, only("Tanh"), plan=plan) == ["Tanh"]


def test_a_scale_that_a_group_took_in_cannot_be_replaced():
    m = Qdq()
    artifact = byoc.partition_and_build(m.model(m.quantise(conv(m))))
    name = next(c.name for c in m.initializers if c.dims == [6])
    with pytest.raises(byoc.ByocError, match=name):
        byoc.load(artifact, constants={name: np.ones(6, "float32")})
