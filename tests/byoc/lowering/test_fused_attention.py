"""Attention as one kernel."""

import numpy as np
import pytest

from core_ir.graph import Constant
from support.host import BASELINE, Graph, on_every_level

HEADS, QUERIES, KEYS = 5, 149, 211
SCORES_BYTES = 4 * HEADS * QUERIES * KEYS


def operands(g):
    return g.input(1, HEADS, QUERIES, 9), g.input(1, HEADS, KEYS, 9), g.input(1, HEADS, KEYS, 21)


@on_every_level
def test_with_a_padding_mask_it_stores_no_scores(host):
    g = Graph()
    q, k, v = operands(g)
    mask = g.input(1, 1, 1, KEYS)
    g.feeds[mask.name][:] = np.where(np.arange(KEYS) < 150, 0, np.finfo("f4").min)
    artifact = g.check(g.add("Attention", q, k, v, mask, scale=0.3), host=host)
    assert artifact.report.workspace_bytes < SCORES_BYTES / 3, (
        "it holds only the packed keys and values"
    )


def test_a_causal_mask_and_rows_that_see_nothing():
    g = Graph()
    seen = np.tri(QUERIES, KEYS, -2, dtype=bool)[None, None]
    mask = Constant.of("mask", np.where(seen, 0, -np.inf).astype("f4"))
    y = g.add("Attention", *operands(g), mask, scale=0.3, nan_to_zero=True)
    assert g.check(y, host=BASELINE).report.workspace_bytes < SCORES_BYTES / 3


@pytest.mark.parametrize("shown", ["nothing", "scores", "weights", "transposed"])
def test_only_what_has_another_reader_is_stored(shown):
    g = Graph()
    scores = g.add("MatMul", g.input(4, 230, 9), g.input(4, 9, 230))
    mirrored = g.add("Transpose", scores, perm=(0, 2, 1))
    weights = g.add(
        "Softmax", g.add("Add", scores, mirrored) if shown == "transposed" else scores, axis=2
    )
    others = {"scores": [scores], "weights": [weights]}.get(shown, [])
    artifact = g.check(g.add("MatMul", weights, g.input(4, 230, 7)), *others, host=BASELINE)
    assert (artifact.report.workspace_bytes < scores.type.nbytes) == (shown == "nothing")


def test_keys_that_the_heads_share_and_a_normalisation_between():
    g = Graph()
    scores = g.add("MatMul", g.input(2, 3, 170, 8), g.input(2, 1, 8, 190))
    normal = g.add("LayerNormalization", scores, g.weights(190), axis=3)
    artifact = g.check(g.add("MatMul", normal, g.input(190, 33)), host=BASELINE)
    assert artifact.report.workspace_bytes < 170 * 190 * 4
