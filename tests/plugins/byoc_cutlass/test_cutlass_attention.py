"""The attention template in the simulator, against the evaluator."""

import numpy as np
import pytest

from byoc_cutlass.codegen import Cut, TemplateCall
from byoc_cutlass.problems import AttentionProblem, GemmProblem
from byoc_cutlass.products import rewrite_products
from core_ir import dim
from core_ir.evaluate import evaluate
from support.cutlass import TOLERANCES, build, kernels_of, machine_opcodes, simulated
from support.host import Graph
from support.launching import needs_simulator

BATCH, QUERIES, KEYS = map(dim.symbol, ("batch", "queries", "keys"))
PRECISIONS = ["fp32", "fp16", *(pytest.param(p, marks=pytest.mark.slow) for p in ("tf32", "bf16"))]
SWAP = {"perm": (0, 2, 1, 3)}


def attention(heads=2, key_heads=2, depth=24, width=24, mask=None, has_lengths=False, **attrs):
    """Its inputs and its result have each token's heads side by side, as in a transformer."""
    g = Graph()
    shapes = [(QUERIES, heads, depth), (KEYS, key_heads, depth), (KEYS, key_heads, width)]
    q, k, v = (g.add("Transpose", g.open_input(BATCH, *shape), **SWAP) for shape in shapes)
    others = [mask and g.open_input(*mask)]
    others += [g.open_input(BATCH, dtype="int64")] if has_lengths else []
    y = g.add("GroupQueryAttention", q, k, v, *others, scale=depth**-0.5, **attrs)
    return g.module(g.add("Transpose", y, **SWAP))


def feeds_of(module, batch, queries, keys):
    g, sizes = Graph(), {BATCH: batch, QUERIES: queries, KEYS: keys}
    shapes = {x: [sizes.get(n, n) for n in x.shape] for x in module.main.params}
    return {x.name: g.noise(shape, x.dtype.numpy) for x, shape in shapes.items()}


def check(module, precision, all_feeds):
    with simulated(build(module, precision=precision)) as loaded:
        for feeds in all_feeds:
            (got,), (expected,) = loaded.run(feeds), evaluate(module, feeds)
            np.testing.assert_allclose(got, expected, atol=TOLERANCES[precision] / 2, strict=True)


def problems(module, precision="fp32"):
    steps = Cut(rewrite_products(module.main, precision)).steps
    return [step.problem if isinstance(step, TemplateCall) else None for step in steps]


def test_attention_is_one_launch_that_moves_no_head_and_stores_no_score():
    (problem,) = problems(attention())
    assert isinstance(problem, AttentionProblem)
    scratch = problem.launches("sm_80").scratch_bytes
    for length in (2000, 20_000):
        sizes = {size: 1 if size.name == "batch" else length for size in dim.symbols(scratch)}
        assert dim.evaluate(scratch, sizes) < 2**21


def test_a_head_that_registers_cannot_hold_is_two_products():
    kinds = [type(each) for each in problems(attention(4, 2, depth=136, is_causal=True)) if each]
    assert kinds == [GemmProblem, GemmProblem]


@needs_simulator
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "options",
    [
        {"mask": (BATCH, 1, 1, KEYS)},
        {"depth": 7, "width": 13, "mask": (1, 2, QUERIES, KEYS)},
        {"heads": 6, "is_causal": True},
        {"heads": 3, "key_heads": 1, "is_causal": True, "window": 40, "mask": (1, 3, 1, 1)},
    ],
    ids=["padding", "odd heads", "grouped and causal", "window"],
)
def test_one_build_serves_any_lengths(options, precision):
    module = attention(**options)
    sizes = [(1, 1, 1), (2, 17, 33), (1, 70, 131), (1, 9, 5), (1, 2, 531), (1, 0, 3), (1, 3, 0)]
    check(module, precision, [feeds_of(module, *each) for each in sizes])


@needs_simulator
@pytest.mark.parametrize("sliced", range(3), ids=list("qkv"))
def test_a_corner_of_a_tensor_is_read_in_place_though_its_rows_are_not_aligned(sliced):
    g, shape = Graph(), (2, 2, 5, 24)
    heads = [g.open_input(*((3, 3, 7, 27) if n == sliced else shape)) for n in range(3)]
    corner = {"axes": (0, 1, 2, 3), "starts": (0,) * 4, "ends": shape, "steps": (1,) * 4}
    heads[sliced] = g.add("Slice", heads[sliced], **corner)
    module = g.module(g.add("Attention", *heads, scale=0.2))
    assert len(problems(module)) == 1
    check(module, "fp32", [feeds_of(module, 0, 0, 0)])


@needs_simulator
@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_batch_has_its_own_length_and_no_key_after_it_is_read(precision):
    module = attention(4, 2, has_lengths=True, is_causal=True, nan_to_zero=True)
    feeds = feeds_of(module, 5, 3, 600) | {"x3": np.array([600, 2, 0, 67, 2**40])}
    (expected,) = evaluate(module, feeds)
    feeds["x1"][3, 67:] = feeds["x2"][3, 67:] = np.nan
    with simulated(build(module, precision=precision)) as loaded:
        np.testing.assert_allclose(loaded.run(feeds)[0], expected, atol=TOLERANCES[precision] / 2)


@needs_simulator
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("nan_to_zero", [False, True])
def test_masks_of_any_magnitude_and_rows_that_see_nothing(nan_to_zero, precision):
    module = attention(mask=(1, 1, QUERIES, KEYS), nan_to_zero=nan_to_zero)
    all_feeds = [feeds_of(module, 1, 6, keys) for keys in (70, 600)]
    for feeds in all_feeds:
        rows = feeds["x3"][0, 0]
        rows[0], rows[1], rows[2, :-2] = -np.inf, np.finfo("f4").min, -np.inf
        rows[3, 65], rows[4, 3], rows[5, 66] = np.nan, np.inf, 1e30
    with np.errstate(all="ignore"):
        check(module, precision, all_feeds)


@needs_simulator
@pytest.mark.slow
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("arch", ["sm_86", "sm_90"])
@pytest.mark.parametrize("depth", [32, 64, 80, 128])
def test_every_size_of_head_is_right_and_spills_nothing(depth, arch, precision, tmp_path):
    module = attention(4, 2, depth, depth, is_causal=True)
    artifact, feeds = build(module, precision=precision, arch=arch), feeds_of(module, 1, 19, 75)
    with simulated(artifact) as loaded:
        (got,), (expected,) = loaded.run(feeds), evaluate(module, feeds)
    np.testing.assert_allclose(got, expected, atol=TOLERANCES[precision] / 2)
    (kernel,) = (k for entry, k in kernels_of(artifact).items() if "attention" in entry)
    opcodes = machine_opcodes(kernel.cubin, tmp_path)
    assert ("HMMA" in opcodes) == (precision != "fp32")
    assert not opcodes & {"LDL", "STL"}
