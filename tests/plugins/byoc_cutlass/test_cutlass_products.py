"""What becomes a launch of a template, what lies between the launches, and what they compute."""

import numpy as np
import pytest

import byoc
from byoc_cutlass.codegen import Cut, TemplateCall
from byoc_cutlass.instances import EpilogueActivation
from byoc_cutlass.layouts import BFLOAT16, LayoutBuilder
from byoc_cutlass.problems import DepthwiseProblem, Epilogue
from byoc_cutlass.products import rewrite_products
from byoc_cutlass.tiles import estimated_tile, narrow_tile
from core_ir.evaluate import evaluate
from core_ir.graph import Constant
from core_ir.types import DType
from support.cutlass import TOLERANCES, assert_close, build, model, networks, simulated
from support.launching import SharedGpu, needs_simulator

WINDOW = "strides=[1, 1], dilations=[1, 1], pads=[1, 1, 1, 1]"
LAYER = "%m = MatMul(%x, @w); %a = Add(%m, @b); %s = Add(%a, %r);"
OF_LAYER = {"x": [2, 5, 16], "w": [16, 24], "b": [24], "r": [2, 5, 24]}
HEADS = "perm=[0, 2, 1, 3]"
MODELS = {
    "relu": model(LAYER + "%y = Relu(%s)", **OF_LAYER),
    "clip": model(LAYER + "%y = Clip(%s, @up, @down)", up=[], down=[], **OF_LAYER),
    "hard swish": model(LAYER + "%y = HardSwish(%s)", **OF_LAYER),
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
    "inverted residual": model(
        f"%a = Conv(%x, @u, {WINDOW}); %b = Conv(%a, @d, @bias, group=16, {WINDOW});"
        f"%c = Add(%b, %a); %r = Relu(%c); %y = Conv(%r, @v, {WINDOW})",
        x=[1, 8, 5, 7],
        u=[16, 8, 3, 3],
        d=[16, 1, 3, 3],
        bias=[16],
        v=[8, 16, 3, 3],
    ),
    "odd depthwise": model(
        "%y = Conv(%x, %w, group=7, strides=[3, 2], dilations=[1, 2], pads=[0, 3, 2, 1])",
        x=[2, 7, 9, 13],
        w=[7, 1, 2, 3],
    ),
    "deep product": model(LAYER + "%y = Gelu(%s)", x=[3, 1048], w=[1048, 8], b=[8], r=[3, 8]),
    "deep odd product": model("%y = MatMul(%a, %b)", a=[2, 67, 1601], b=[2, 1601, 5]),
    "deep convolution": model(
        f"%a = Conv(%x, @w, @b, {WINDOW}); %y = Relu(%a)", x=[1, 203, 3, 5], w=[8, 203, 3, 3], b=[8]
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
        ("relu", EpilogueActivation.CLIP),
        ("clip", EpilogueActivation.CLIP),
        ("hard swish", EpilogueActivation.HARD_SWISH),
        ("gelu", EpilogueActivation.GELU_ERF),
        ("silu", EpilogueActivation.SILU),
    ],
)
def test_a_whole_layer_is_one_launch(name, activation):
    (step,) = steps(MODELS[name])
    problem, epilogue = step.problem, step.problem.epilogue
    assert (epilogue.has_bias, epilogue.has_residual) == (True, True)
    assert epilogue.activation == activation
    assert (problem.batch, problem.rows, problem.columns) == (1, 10, 24)


def test_an_epilogue_reaches_into_a_gemm():
    (step,) = steps(MODELS["gemm"])
    assert step.problem.epilogue == Epilogue(True, False, EpilogueActivation.CLIP, alpha=0.5)


def test_splitting_and_joining_heads_moves_nothing():
    (step,) = steps(MODELS["heads"])
    assert step.problem.batch == 6


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", ["convolutions", "inverted residual"])
def test_nothing_lies_between_convolutions(name, precision):
    kinds = "".join(
        "P" if isinstance(s, TemplateCall) else "k" for s in steps(MODELS[name], precision)
    )
    assert kinds.strip("k") == "PPP"


@pytest.mark.parametrize(
    ("depth", "columns", "alignments"),
    [(16, 24, (8, 8)), (12, 24, (1, 8)), (16, 20, (1, 1)), ("k", 24, (8, 8))],
)
def test_only_a_size_that_breaks_an_alignment_narrows_it(depth, columns, alignments):
    module = model("%y = MatMul(%x, %w)", x=["m", depth], w=[depth, columns])
    problem = only_problem(module, "fp16")
    assert problem.alignments == alignments


def test_a_depthwise_convolution_has_its_own_template_and_other_groups_have_none():
    assert isinstance(only_problem(MODELS["odd depthwise"]), DepthwiseProblem)
    grouped = model(f"%y = Conv(%x, @w, group=4, {WINDOW})", x=[1, 4, 5, 5], w=[8, 1, 3, 3])
    assert not any(isinstance(step, TemplateCall) for step in steps(grouped))


def launches_of(module, precision):
    problem = only_problem(module, precision)
    return problem.launches(estimated_tile(problem, "sm_80"), narrow_tile(problem), "sm_80")


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", ["deep product", "deep odd product", "deep convolution"])
def test_a_small_result_has_its_depth_cut_into_slices(name, precision):
    sliced, merged = launches_of(MODELS[name], precision).each
    assert sliced.blocks >= 2 * merged.blocks > 0


@pytest.mark.parametrize(("m", "k"), [(4096, 4096), (3, 256)])
def test_a_result_that_fills_the_gpu_or_a_short_depth_is_not_cut(m, k):
    launches = launches_of(model("%y = MatMul(%a, %b)", a=[m, k], b=[k, 512]), "fp16")
    assert (len(launches.each), launches.scratch_bytes) == (1, 0)


@needs_simulator
@pytest.mark.parametrize("precision", ["fp16", pytest.param("tf32", marks=pytest.mark.slow)])
def test_open_sizes_choose_the_loads_and_the_slices_in_each_run(precision, monkeypatch):
    gpu, module = (
        SharedGpu.installed(monkeypatch),
        model("%y = MatMul(%a, %b)", a=["m", "k"], b=["k", "n"]),
    )
    launched, enqueue = [], gpu.enqueue

    def noting(stream, work, spans=()):
        launched.extend(filter(None, [getattr(work, "__self__", None)]))
        enqueue(stream, work, spans)

    monkeypatch.setattr(gpu, "enqueue", noting)
    artifact = build(module, precision=precision)
    sources = {
        symbol: each.sources.get("cu") for each in artifact.modules for symbol in each.symbols
    }
    cases = {(5, 16, 8): [True], (5, 17, 8): [False], (5, 16, 9): [False], (0, 8, 8): []}
    cases |= {(3, 0, 8): [True], (70, 1032, 8): [True, True], (3, 1031, 3): [False, False]}
    with simulated(artifact) as loaded:
        for (m, k, n), are_wide in cases.items():
            feeds = {"a": networks.seeded("a", (m, k), 0.3), "b": networks.seeded("b", (k, n), 0.3)}
            launched.clear()
            (y,), (expected,) = loaded.run(feeds), evaluate(module, feeds)
            np.testing.assert_allclose(y, expected, atol=TOLERANCES[precision])
            entries = (launch.function.kernel.entry for launch in launched)
            texts = [sources[entry] for entry in entries if entry.startswith("cutlass_")]
            assert ["OPERAND_ALIGNMENT = 1;" not in text for text in texts] == are_wide


def test_weights_are_rounded_to_the_nearest_bfloat16_and_a_nan_stays_one():
    weights = np.array([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20, 3.4e38, 0], np.float32)
    weights.view(np.uint32)[-1] = 0x7FFFFFFF
    narrow = LayoutBuilder().converted(Constant.of("w", weights), BFLOAT16)
    wide = LayoutBuilder().converted(narrow, DType.FLOAT32)
    np.testing.assert_array_equal(wide.data, [1, 1 + 2**-6, -1 - 2**-7, np.inf, np.nan])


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
    "precision",
    ["fp32", *(pytest.param(p, marks=pytest.mark.slow) for p in ("tf32", "fp16", "bf16"))],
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
