"""Attention with an online softmax, for few queries and for many."""

import numpy as np
import pytest

import byoc
from core_ir.dim import symbol
from core_ir.graph import Constant
from support.host import BASELINE, Graph, on_every_level

QUERIES, KEYS = symbol("a"), symbol("b")
LENGTHS = [(0, 5), (3, 0), (9, 0), (1, 1), (1, 300), (4, 131), (5, 5), (37, 37), (21, 230), (9, 3)]


def operands(g, heads=6, groups=2, depth=20, width=11, dtype="float32"):
    return (
        g.open_input(2, heads, QUERIES, depth, dtype=dtype),
        g.open_input(2, groups, KEYS, depth, dtype=dtype),
        g.open_input(2, groups, KEYS, width, dtype=dtype),
    )


@on_every_level
def test_grouped_causal_heads_with_a_padding_mask(host):
    g = Graph()
    y = g.add(
        "GroupQueryAttention", *operands(g), g.open_input(2, 1, 1, KEYS), scale=0.3, is_causal=True
    )
    g.check_at(LENGTHS, g.add("Relu", g.add("Transpose", y, perm=(0, 2, 1, 3))), host=host)


@pytest.mark.parametrize("mask", [(1, 6, QUERIES, KEYS), (2, 1, QUERIES, 1)])
def test_a_mask_for_each_query(mask):
    g = Graph()
    y = g.add(
        "Attention", *operands(g, groups=6, depth=16, width=80), g.open_input(*mask), scale=0.3
    )
    g.check_at(LENGTHS, g.add("Tanh", y))


@pytest.mark.parametrize(("is_causal", "window"), [(False, 0), (True, 0), (True, 100), (True, 2)])
def test_lengths_and_windows(is_causal, window):
    g = Graph()
    options = {"scale": 0.3, "is_causal": is_causal, "window": window, "nan_to_zero": window == 2}
    offsets = Constant.of("offsets", np.int64([-3, 2]))
    lengths = g.add("Add", g.add("Dims", values=(KEYS, KEYS), shape=(2,)), offsets)
    g.check_at(
        LENGTHS, g.add("GroupQueryAttention", *operands(g, 2, 1, 8, 8), None, lengths, **options)
    )


@pytest.mark.parametrize("queries", [2, 7])
@pytest.mark.parametrize("nan_to_zero", [False, True])
def test_masked_blocks_blind_rows_and_huge_scores(queries, nan_to_zero):
    g = Graph()
    q, k, v = g.input(5, 2, queries, 4), g.input(5, 1, 300, 4), g.input(5, 1, 300, 4)
    mask = g.input(5, 1, 1, 300)
    amounts = g.feeds[mask.name][:, 0, 0]
    amounts[0, :290], amounts[1], amounts[2] = -np.inf, -np.inf, np.finfo("f4").min
    amounts[3, 200], amounts[4, 7] = 1e30, np.nan
    g.check(g.add("GroupQueryAttention", q, k, v, mask, scale=1.0, nan_to_zero=nan_to_zero))


def test_float16_is_read_where_it_lies():
    g = Graph()
    y = g.add("GroupQueryAttention", *operands(g, dtype="float16"), scale=0.3, is_causal=True)
    artifact = g.check_at([(1, 40), (9, 40)], y)
    assert len([each for each in artifact.program.instructions if hasattr(each, "symbol")]) == 3


def test_memory_grows_with_the_length_and_not_with_its_square():
    def workspace(length):
        g = Graph()
        q, k, v = (g.open_input(1, heads, length, 8) for heads in (4, 2, 2))
        y = g.add("GroupQueryAttention", q, k, v, scale=1.0, is_causal=True)
        module = g.module(g.add("MatMul", y, g.weights(8, 8)))
        return byoc.partition_and_build(module, host=BASELINE).report.workspace_bytes

    assert workspace(20_000) == 10 * workspace(2_000)
