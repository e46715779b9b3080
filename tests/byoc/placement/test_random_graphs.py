"""Random graphs, split at random, saved and loaded, compute what the evaluator does."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import byoc
from byoc import Reject, Rule, Target
from core_ir.evaluate import evaluate
from core_ir.pattern import maybe, op, value
from support.backends import backend, registered
from support.random_graphs import OPS, graphs
from support.sanitized import run_sanitized

DENSE = maybe("Relu", maybe("Add", op("MatMul", value("x"), value("w")), value("bias")))
FUSING = backend("fusing", Rule("dense", DENSE), Rule("tanh", op("Tanh", value("x"))))
FUSSY = backend("fussy", check_region=lambda _, region: len(region.nodes) > 1 or Reject("small"))


@st.composite
def splits(draw):
    names = draw(st.permutations(["fusing", "fussy", "ort", "json", "llvm"]))
    ops = st.sets(st.sampled_from([*OPS, "Concat"]), min_size=1, max_size=6).map(sorted)
    return [Target(name, ops=draw(ops)) for name in names[: draw(st.integers(1, len(names)))]]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(graphs(), splits())
def test_any_split_of_any_graph_is_right(graph, targets):
    module, feeds = graph
    with registered(FUSING, FUSSY), tempfile.TemporaryDirectory() as folder:
        artifact = byoc.partition_and_build(module, targets, fallback=None)
        artifact.save(path := Path(folder, "model.byoc"))
        with byoc.load(path) as model:
            outputs = model.run(feeds)
    for got, expected in zip(outputs, evaluate(module, feeds), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, strict=True)
    report = artifact.report
    placed = {node for region in report.regions for node in region.nodes}
    explained = {(r.target, node) for r in report.regions for node in r.nodes}
    explained |= {(rejection.target, rejection.node) for rejection in report.rejected}
    if targets[0].name != "llvm":
        assert {(targets[0].name, node) for node in placed} <= explained


@pytest.mark.parametrize("count", [8, pytest.param(100, marks=pytest.mark.slow)])
def test_the_exported_c_of_any_graph_is_right_under_the_sanitizers(count, tmp_path_factory):
    @settings(max_examples=count, derandomize=True, deadline=None, database=None)
    @given(graphs())
    def check(graph):
        outputs = run_sanitized(*graph, tmp_path_factory.mktemp("net"))
        for got, expected in zip(outputs, evaluate(*graph), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, strict=True)

    check()
