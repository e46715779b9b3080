"""Sizes that a run gives: computed ones, ones that broadcast, and their names in files."""

import numpy as np
import pytest

import byoc
from byoc.frontend import import_onnx
from byoc.passes import SIMPLIFY, fix_shapes
from byoc.passes.fold import MAX_FORMULA
from core_ir.dim import symbol
from core_ir.errors import ModelError, RunError
from core_ir.evaluate import evaluate
from core_ir.verify import verify
from support.dynamic_cases import floats
from support.onnx_cases import assert_same, parse_onnx, run_in_onnxruntime


def simplified(model, shapes=None):
    verify(module := import_onnx(model, shapes))
    for simplification in SIMPLIFY:
        verify(module := simplification(module))
    return module


def feeds_of(model, arrays):
    return {v.name: np.asarray(x) for v, x in zip(model.graph.input, arrays, strict=True)}


def check(model, *runs, on_host=False):
    """Compare with onnxruntime, on the inputs of each run. Returns the module."""
    module = simplified(model)
    loaded = on_host and byoc.load(byoc.partition_and_build(model, fallback=None), threads=1)
    for feeds in (feeds_of(model, run) for run in runs):
        got = loaded.run(feeds) if loaded else evaluate(module, feeds)
        assert_same(got, run_in_onnxruntime(model, feeds))
    return module


def ops(module):
    return [node.op for node in module.main.all_nodes]


def test_padding_to_a_multiple_needs_no_run():
    model = parse_onnx(
        """(float[2, n] x) => (float[] y) { n = Shape <start = 1> (x) a = Neg(n) b = Mod(a, seven)
            pads = Concat <axis = 0> (none, b) p = Pad(x, pads) y = Reshape(p, windows) }""",
        seven=[7],
        none=[0, 0, 0],
        windows=[2, -1, 7],
    )
    assert ops(check(model, *([floats(2, n)] for n in (1, 7, 10)))) == ["Pad", "Reshape"]


def test_float_arithmetic_on_sizes_leaves_the_other_axes_known():
    model = parse_onnx(
        """(float[1, 2, h, w] x) => (float[] y) { s = Shape(x) f = Cast <to = 1> (s) g = Mul(f, by)
            r = Ceil(g) sizes = Cast <to = 7> (r) y = Resize <mode = "linear"> (x, , , sizes) }""",
        by=np.float32([1, 1, 0.7, 1.5]),
    )
    module = check(model, [floats(1, 2, 10, 7)], [floats(1, 2, 3, 1)])
    assert module.main.results[0].shape[:2] == (1, 2)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric", "align_corners"])
def test_a_resize_by_scales_of_the_run(mode, coordinates):
    how = f'mode = "{mode}", coordinate_transformation_mode = "{coordinates}"'
    model = parse_onnx(
        f"""(float[1, 1, h, 10] x, float[2] by) => (float[] y) {{
            scales = Concat <axis = 0> (ones, by) y = Resize <{how}> (x, , scales) }}""",
        ones=np.float32([1, 1]),
    )
    x = floats(1, 1, 8, 10)
    module = check(model, *([x, np.float32(by)] for by in ([0.5, 2], [1.25, 0.4], [1, 1.2345])))
    with pytest.raises(RunError, match="scales must be positive"):
        evaluate(module, feeds_of(model, [x, np.float32([1, 0])]))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
def test_a_pad_by_amounts_and_axes_of_the_run(mode):
    text = f"""(float[3, n] x, int64[2] pads, float v, int64[1] axes) => (float[] y) {{
        y = Pad <mode = "{mode}"> (x, pads, v, axes) }}"""
    x, v = floats(3, 5), np.float32(7)
    check(parse_onnx(text), [x, [1, 2], v, [0]], [x, [-1, 2], v, [-1]], on_host=mode == "constant")


def test_pads_stay_known_through_the_transposition_that_pytorch_writes():
    model = parse_onnx(
        """(float[3, 5] x, int64[1] end) => (float[] y) { flat = Concat <axis = 0> (zeros, end)
            pairs = Reshape(flat, two) sides = Transpose(pairs) pads = Reshape(sides, all)
            y = Pad(x, pads) }""",
        zeros=[0, 0, 0],
        two=[-1, 2],
        all=[-1],
    )
    assert check(model, [floats(3, 5), [2]]).main.results[0].shape[0] == 3


def test_a_split_by_lengths_of_the_run():
    text = "(float[n, 2] x, int64[2] s) => (float[] a, float[] b) { a, b = Split(x, s) }"
    module = check(parse_onnx(text), [floats(5, 2), [2, 3]], [floats(1, 2), [0, 1]])
    with pytest.raises(RunError, match="Split"):
        evaluate(module, {"x": floats(5, 2), "s": np.array([2, 2])})


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("op", ["ReduceMean", "ReduceMax"])
def test_a_reduction_over_axes_of_the_run(op, keepdims):
    text = f"""(float[2, n, 4] x, int64[2] axes) => (float[] y) {{
        y = {op} <keepdims = {keepdims}> (x, axes) }}"""
    runs = ([floats(2, 3, 4), axes] for axes in ([0, 1], [-1, 0], [1, 2]))
    check(parse_onnx(text), *runs, on_host=op == "ReduceMean" and not keepdims)


def test_a_default_that_gives_pads_is_frozen():
    text = "(float[3] x, int64[2] pads) => (float[] y) { y = Pad(x, pads) }"
    assert import_onnx(parse_onnx(text, pads=[1, 1])).main.results[0].shape == (5,)


@pytest.mark.parametrize(
    ("graph", "shapes"),
    [
        (
            "(float[a, b] x, float[c, d] z) => (float[] y) { y = Sub(x, z) }",
            [((3, 19), (3, 19)), ((1, 19), (3, 1)), ((3, 1), (1, 19)), ((0, 1), (1, 1))],
        ),
        (
            "(float[a] x, float[b] z, float[c] w) => (float[] y) { t = Add(x, z) y = Mul(t, w) }",
            [((1,), (1,), (3,)), ((3,), (1,), (3,))],
        ),
        (
            "(float[a, 2, 3] x, float[b, 3, 2] z) => (float[] y) { y = MatMul(x, z) }",
            [((1, 2, 3), (4, 3, 2)), ((4, 2, 3), (1, 3, 2))],
        ),
        ("(float[a] x, float[3] z) => (float[] y) { y = Add(x, z) }", [((1,), (3,)), ((3,), (3,))]),
        (
            "(float[a, 3] x, float[b, c] z) => (float[] y) { s = Shape(z) y = Expand(x, s) }",
            [((4, 3), (1, 1)), ((1, 3), (4, 3)), ((4, 3), (4, 1))],
        ),
    ],
    ids=["both_ways", "in_a_chain", "batches_of_products", "against_a_number", "in_expand"],
)
def test_an_open_size_of_one_broadcasts(graph, shapes):
    runs = ([floats(*shape) for shape in run] for run in shapes)
    module = check(model := parse_onnx(graph), *runs, on_host="Sub" in graph or "Expand" in graph)
    misfits = [floats(4 - 2 * i, *shape[1:]) for i, shape in enumerate(shapes[0][:2])]
    misfits = (
        [floats(2), floats(3)] if "[3] z" in graph else [*misfits, floats(1)][: len(shapes[0])]
    )
    with pytest.raises(RunError, match="must be equal"):
        evaluate(module, feeds_of(model, misfits))


def test_scores_are_not_expanded_to_meet_a_mask():
    text = """(float[1, ?, 4] x, float[1, 1, ?] mask) => (float[] y) {
        t = Transpose <perm = [0, 2, 1]> (x)
        s = MatMul(x, t) m = Add(s, mask) p = Softmax(m) y = MatMul(p, x) }"""
    x = floats(1, 5, 4)
    module = check(parse_onnx(text), [x, floats(1, 1, 5)], [x, floats(1, 1, 1)])
    expanded = [node.operands[0].name for node in module.main.nodes if node.op == "Expand"]
    assert expanded == ["mask"]


def test_sizes_of_one_name_may_differ_where_no_op_needs_them_equal():
    text = """(float[b, n, 4] q, float[b, n, 4] k) => (float[] y) {
        t = Transpose <perm = [0, 2, 1]> (k) y = MatMul(q, t) }"""
    module = check(model := parse_onnx(text), [floats(2, 1, 4), floats(2, 7, 4)])
    assert [param.shape[0] for param in module.main.params] == [symbol("b")] * 2
    assert ops(module) == ["Transpose", "MatMul"]
    assert import_onnx(model, {"q": (2, 1, 4), "k": (2, 7, 4)}).main.results[0].shape == (2, 1, 7)


def test_caches_that_meet_one_mask_share_one_size():
    text = """(float[p] k0, float[p] k1, float[s] x, float[all] mask) => (float[] y0, float[] y1) {
        a = Concat <axis = 0> (k0, x) y0 = Add(a, mask)
        b = Concat <axis = 0> (k1, x) y1 = Add(b, mask) }"""
    module = check(parse_onnx(text), [floats(2), floats(2), floats(1), floats(3)])
    assert [param.shape for param in module.main.params[:2]] == [(symbol("p"),)] * 2


def test_a_name_binds_only_in_the_branch_that_relies_on_it():
    text = """(float[n] x, float[n] past, bool cached) => (float[] y) { y = If(cached) <
        then_branch = a () => (float[] p) { [sum] p = Add(x, past) },
        else_branch = b () => (float[] q) { q = Relu(x) }> }"""
    x = floats(5)
    module = check(model := parse_onnx(text), [x, floats(0), False], [x, x, True])
    with pytest.raises(RunError, match="Add 'sum'"):
        evaluate(module, feeds_of(model, [x, floats(0), True]))


TWO_RATES = """(float[1, n] x, bool high) => (float[] y) { [choice] y = If(high) <
    then_branch = a () => (float[] p) { p = MatMul(x, wide) },
    else_branch = b () => (float[] q) { [low] q = MatMul(x, narrow) }> }"""


@pytest.mark.parametrize("is_fixed_later", [False, True])
def test_a_branch_that_does_not_fit_fails_only_if_it_is_taken(is_fixed_later):
    model, shapes = parse_onnx(TWO_RATES, wide=floats(8, 2), narrow=floats(4, 2)), {"x": (1, 8)}
    module = (
        fix_shapes(import_onnx(model), shapes) if is_fixed_later else import_onnx(model, shapes)
    )
    with byoc.load(byoc.partition_and_build(module, fallback=None), threads=1) as loaded:
        with pytest.raises(RunError, match=r"'choice'.*cannot run: MatMul 'low'.* 8 and 4"):
            loaded.run(feeds_of(model, [floats(1, 8), False]))
        got = loaded.run(feeds_of(model, [floats(1, 8), True]))
    assert_same(got, [floats(1, 8) @ floats(8, 2)])
    with pytest.raises(ModelError, match="5 and 8"):
        import_onnx(model, {"x": (1, 5)})


@pytest.mark.parametrize("start", [-9, -2, -1, 0, 1, 3])
@pytest.mark.parametrize("end", [-3, -1, 0, 2, 4, 2**63 - 1])
def test_a_slice_of_an_open_size(start, end):
    text = "(float[n] x) => (float[] y) { y = Slice(x, start, end) }"
    module = import_onnx(parse_onnx(text, start=[start], end=[end]))
    for x in map(floats, range(6)):
        assert_same(evaluate(module, {"x": x}), [x[start:end]])


def test_the_formula_of_a_size_stays_short():
    layers = " ".join(
        f"a{i} = Slice(h{i}, minus, far) b{i} = Slice(h{i}, two, far)"
        f" h{i + 1} = Concat <axis = 0> (a{i}, b{i})"
        for i in range(12)
    )
    text = f"(float[n, 2] h0) => (float[] h12) {{ {layers} }}"
    module = check(
        parse_onnx(text, minus=[-3], two=[2], far=[2**63 - 1]), [floats(1, 2)], [floats(9, 2)]
    )
    extents = [dim for value in module.main.producers for dim in value.shape]
    assert max(len(str(dim)) for dim in extents) < 3 * MAX_FORMULA
