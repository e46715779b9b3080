import numpy as np
import pytest

from byoc.passes import SIMPLIFY
from byoc.passes.idioms import recognise_attention
from core_ir.evaluate import evaluate
from core_ir.rewrite import expand_composites, map_functions
from core_ir.text import parse
from support.passes import (
    assert_becomes,
    assert_computes_the_same,
    assert_untouched,
    main,
    seeded_feeds,
)

QKV = """%q: float32[n, 2, 5, 4], %k: float32[n, 2, 5, 4], %v: float32[n, 2, 5, 6],
    %mask: float32[n, 1, 1, 5], %flat: float32[5, 5]"""
TURN = "%kt = Transpose(%k, perm=[0, 1, 3, 2])"
SCORES = f"{TURN} %s = MatMul(%q, %kt)"
FINISH = "%w = Softmax(%s, axis=3) %y = MatMul(%w, %v)"
GUARDED = """%w = Softmax(%s, axis=3) %nan = IsNaN(%w)
    %g = Where(%nan, float32(0), %w) %y = MatMul(%g, %v)"""


def simplify(module):
    for simplification in SIMPLIFY:
        module = simplification(module)
    return module


@pytest.mark.parametrize(
    "scores",
    [
        f"{TURN} %p = MatMul(%q, %kt) %s = Div(%p, float32(4))",
        f"{TURN} %a = Mul(float32(0.25), %q) %s = MatMul(%a, %kt)",
        f"{TURN} %a = Mul(%q, float32(0.5)) %b = Mul(%kt, float32(0.5)) %s = MatMul(%a, %b)",
        "%b = Div(%k, float32(4)) %kt = Transpose(%b, perm=[0, 1, 3, 2]) %s = MatMul(%q, %kt)",
        """%m = Reshape(%k, shape=[2*n, 5, 4]) %t = Transpose(%m, perm=[0, 2, 1])
           %kt = Reshape(%t, shape=[n, 2, 4, 5]) %b = Mul(%kt, float32(0.25))
           %s = MatMul(%q, %b)""",
    ],
)
def test_the_scale_may_be_anywhere(scores):
    after = main(QKV, "%y = Attention(%q, %k, %v, scale=0.25)")
    assert assert_becomes(simplify, main(QKV, f"{scores} {FINISH}"), after).baked


def test_a_mask_gets_four_axes():
    before = f"{TURN} %p = MatMul(%q, %kt) %s = Add(%flat, %p) {FINISH}"
    after = """%reshape = Reshape(%flat, shape=[1, 1, 5, 5])
        %y = Attention(%q, %k, %v, %reshape, scale=1.0)"""
    assert_becomes(recognise_attention, main(QKV, before), main(QKV, after))


def test_keys_that_are_split_into_heads_and_transposed_at_once():
    params = QKV + ", %rows: float32[n, 5, 2, 4]"
    before = f"""%kt = Transpose(%rows, perm=[0, 2, 3, 1]) from Transpose "t"
        %s = MatMul(%q, %kt) from MatMul "m" {FINISH}"""
    after = """%transpose = Transpose(%rows, perm=[0, 2, 1, 3]) from Transpose "t"
        %y = Attention(%q, %transpose, %v, scale=1.0) from MatMul "m" """
    assert_becomes(recognise_attention, main(params, before), main(params, after))


def test_three_axes_and_keys_that_arrive_transposed():
    params = "%q: float32[2, 5, 4], %kt: float32[2, 4, 7], %v: float32[2, 7, 4]"
    before = "%s = MatMul(%q, %kt) %w = Softmax(%s, axis=2) %y = MatMul(%w, %v)"
    after = """
        %transpose = Transpose(%kt, perm=[0, 2, 1])
        %reshape = Reshape(%q, shape=[1, 2, 5, 4])
        %reshape~1 = Reshape(%transpose, shape=[1, 2, 7, 4])
        %reshape~2 = Reshape(%v, shape=[1, 2, 7, 4])
        %attention = Attention(%reshape, %reshape~1, %reshape~2, scale=1.0)
        %y = Reshape(%attention, shape=[2, 5, 4])
    """
    assert_becomes(recognise_attention, main(params, before), main(params, after))


@pytest.mark.parametrize(("finish", "guard"), [(FINISH, "false"), (GUARDED, "true")])
def test_a_wholly_masked_row_means_what_it_meant(finish, guard):
    before = main(QKV, f"{TURN} %p = MatMul(%q, %kt) %s = Add(%p, %mask) {finish}")
    after = main(QKV, f"%y = Attention(%q, %k, %v, %mask, scale=1.0, nan_to_zero={guard})")
    result = assert_becomes(recognise_attention, before, after)
    feeds = seeded_feeds(result)
    feeds["mask"][0] = -np.inf
    feeds["q"][1, 0, 0, 0] = np.nan
    assert_computes_the_same(parse(before), result, feeds)
    assert np.isnan(evaluate(result, feeds)[0]).any() == (guard == "false")


def test_the_parts_of_the_op_itself():
    text = main(QKV, "%y = Attention(%q, %k, %v, %mask, scale=0.5, nan_to_zero=true)")
    parts = map_functions(parse(text), lambda f: expand_composites(f, lambda n: n.op != "Softmax"))
    ops = ["Transpose", "MatMul", "Mul", "Add", "Softmax", "IsNaN", "Where", "MatMul"]
    assert [node.op for node in parts.main.nodes] == ops
    assert_becomes(lambda _: recognise_attention(parts), text, text)


@pytest.mark.parametrize(
    ("nodes", "results"),
    [
        (f"{SCORES} {FINISH}", "%y, %w"),
        (f"{SCORES} {FINISH.replace('axis=3', 'axis=2')}", "%y"),
        (f"{SCORES} {FINISH.replace('%v', '%flat')}", "%y"),
        (f"{SCORES} {GUARDED.replace('float32(0)', 'float32(1)')}", "%y"),
        (f"{TURN} %p = MatMul(%q, %kt) %s = Mul(%p, @by_head) {FINISH}", "%y"),
        (f"{TURN} %p = MatMul(%q, %kt) %s = Div(float32(4), %p) {FINISH}", "%y"),
        (
            f"{TURN} %p = MatMul(%q, %kt) %m = Add(%p, %mask) %s = Div(%m, float32(4)) {FINISH}",
            "%y",
        ),
        (f"%s = MatMul(%q, @dense) {FINISH}", "%y"),
    ],
    ids=["escape", "axis", "broadcast", "guard", "scales", "inverse", "scaled mask", "weight"],
)
def test_near_misses(nodes, results):
    header = "const @by_head: float32[2, 1, 1] = [1, 2] const @dense: float32[4, 5] = 1"
    assert_untouched(recognise_attention, main(QKV, nodes, results, header))
