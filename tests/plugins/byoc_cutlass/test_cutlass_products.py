"""What becomes a launch of a template, what lies between the launches, and what they compute."""

import numpy as np
import pytest

import byoc
from byoc_cutlass.codegen import Cut, TemplateCall
from byoc_cutlass.instances import EpilogueActivation
from byoc_cutlass.products import rewrite_products
from core_ir.evaluate import evaluate
from support.cutlass import TOLERANCES, assert_close, build, model, networks, simulated
from support.launching import needs_simulator

WINDOW = "strides=[1, 1], dilations=[1, 1], pads=[1, 1, 1, 1]"
LAYER = "%m = MatMul(%x, @w); %a = Add(%m, @b); %s = Add(%a, %r);"
OF_LAYER = {"x": [2, 5, 16], "w": [16, 24], "b": [24], "r": [2, 5, 24]}
HEADS = "perm=[0, 2, 1, 3]"
MODELS = {
    "relu": model(LAYER + "%y = Relu(%s)", **OF_LAYER),
    "gelu": model(LAYER + "%y = Gelu(%s)", **OF_LAYER),
    "silu": model(LAYER + "%g = Sigmoid(%s); %y = Mul(%g, %s)", **OF_LAYER),
    "gemm": model(
        "%g = Gemm(%x, @w, @b, alpha=0.5, transB=true); %y = Relu(%g)", x=[5, 7], w=[3, 7], b=[3]
    ),
    "heads": model(
        f"%a = Transpose(%q, {HEADS}); %b = Transpose(%k, perm=[0, 2, 3, 1]);"
        f"%m = MatMul(%a, %b); %y = Transpose(%m, {HEADS})",
        q=[2, 5, 3, 8],
        k=[2, 7, 3, 8],
    ),
    "broadcast": model("%y = MatMul(%a, %b)", a=[2, 1, 3, 5, 4], b=[4, 1, 4, 6]),
    "transposed left": model("%y = Gemm(%a, %b, transA=true)", a=[4, 5], b=[4, 6]),
    "convolutions": model(
        f"%a = Conv(%x, @u, {WINDOW}); %b = Relu(%a); %c = Conv(%b, @v, @bias, {WINDOW});"
        f"%d = Add(%c, %b); %y = Conv(%d, @v, {WINDOW})",
        x=[1, 3, 5, 7],
        u=[8, 3, 3, 3],
        v=[8, 8, 3, 3],
        bias=[8],
    ),
    "uneven window": model(
        "%y = Conv(%x, %w, strides=[3, 2], dilations=[1, 2], pads=[0, 3, 2, 1])",
        x=[2, 35, 9, 8],
        w=[5, 35, 2, 3],
    ),
    "results that are views": model(
        "%y = MatMul(%x, @w); %t = Transpose(%y, perm=[1, 0]); %f = Reshape(%y, shape=[15]);"
        "%same = Reshape(%x, shape=[20])",
        "%y, %t, %f, %same",
        x=[5, 4],
        w=[4, 3],
    ),
}


def steps(module, precision="fp32"):
    return Cut(rewrite_products(module.main, precision)).steps


def only_problem(module, precision="fp32"):
    (problem,) = (
        step.problem for step in steps(module, precision) if isinstance(step, TemplateCall)
    )
    return problem


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("relu", EpilogueActivation.RELU),
        ("gelu", EpilogueActivation.GELU_ERF),
        ("silu", EpilogueActivation.SILU),
    ],
)
def test_a_whole_layer_is_one_launch(name, activation):
    (step,) = steps(MODELS[name])
    problem = step.problem
    assert (problem.has_bias, problem.has_residual, problem.activation) == (True, True, activation)
    assert (problem.batch, problem.rows, problem.columns) == (1, 10, 24)


def test_an_epilogue_reaches_into_a_gemm():
    (step,) = steps(MODELS["gemm"])
    assert (step.problem.alpha, step.problem.activation) == (0.5, EpilogueActivation.RELU)


def test_splitting_and_joining_heads_moves_nothing():
    (step,) = steps(MODELS["heads"])
    assert step.problem.batch == 6


@pytest.mark.parametrize("precision", TOLERANCES)
def test_nothing_lies_between_convolutions(precision):
    kinds = "".join(
        "P" if isinstance(s, TemplateCall) else "k"
        for s in steps(MODELS["convolutions"], precision)
    )
    assert kinds.strip("k") == "PPP"


@pytest.mark.parametrize(
    ("depth", "columns", "alignments"),
    [(16, 24, (8, 8)), (12, 24, (1, 8)), (16, 20, (1, 1)), ("k", 24, (1, 8))],
)
def test_only_a_size_that_breaks_an_alignment_narrows_it(depth, columns, alignments):
    module = model("%y = MatMul(%x, %w)", x=["m", depth], w=[depth, columns])
    problem = only_problem(module, "fp16")
    assert (problem.operand_alignment, problem.output_alignment) == alignments


@pytest.mark.parametrize(("batch", "is_template"), [(2**10 - 1, True), (2**10, False)])
def test_a_convolution_of_2_gib_is_left_to_a_generated_kernel(batch, is_template):
    module = model(f"%y = Conv(%x, @w, {WINDOW})", x=[batch, 8, 256, 256], w=[8, 8, 3, 3])
    assert any(isinstance(step, TemplateCall) for step in steps(module)) == is_template


def test_a_float16_model_uses_tensor_cores_in_any_precision():
    module = model("%y = MatMul(%x, @w)", dtype="float16", x=[4, 8], w=[8, 8])
    (step,) = steps(module, "fp32")
    assert step.problem.precision == "fp16"


@needs_simulator
@pytest.mark.parametrize(
    "precision", ["fp32", *(pytest.param(p, marks=pytest.mark.slow) for p in ("tf32", "fp16"))]
)
@pytest.mark.parametrize("name", MODELS)
def test_it_matches_the_evaluator(name, precision):
    module = MODELS[name]
    feeds = {
        param.name: networks.seeded(param.name, param.shape, 0.5) for param in module.main.params
    }
    with simulated(build(module, precision=precision)) as loaded:
        for got, expected in zip(loaded.run(feeds), evaluate(module, feeds), strict=True):
            assert_close(got, expected, precision)


@needs_simulator
def test_one_build_serves_any_number_of_rows():
    module = model("%m = MatMul(%x, @w); %y = Add(%m, @b)", x=["m", 7], w=[7, 130], b=[130])
    with simulated(build(module)) as loaded:
        for rows in (1, 0, 65, 9 * 64 + 1):  # the last has a short band of tiles after a whole one
            feeds = {"x": networks.seeded("x", (rows, 7))}
            np.testing.assert_allclose(loaded.run(feeds)[0], evaluate(module, feeds)[0], atol=1e-5)


@needs_simulator
def test_a_bias_can_be_replaced_and_a_weight_that_was_laid_out_cannot():
    module = model("%m = MatMul(%x, @w); %y = Add(%m, @b)", x=[2, 7], w=[7, 3], b=[3])
    artifact, bias = build(module), np.array([1, 2, 3], np.float32)
    with simulated(artifact, constants={"b": bias}) as loaded:
        assert loaded.run({"x": np.zeros((2, 7), np.float32)})[0].tolist() == [[1, 2, 3]] * 2
    with pytest.raises(byoc.ByocError, match="'w'"):
        simulated(artifact, constants={"w": np.zeros((7, 3), np.float32)})
