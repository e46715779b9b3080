"""Whatever the graph and the prices, a search is right, beats its rivals and replays."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import byoc
from byoc.search.explore import TIE
from core_ir.evaluate import evaluate
from core_ir.text import to_text
from support.priced import build, milliseconds, priced
from support.random_graphs import OPS, graphs

PARTS = ["Concat", "Exp", "ReduceMax", "ReduceSum", "Reciprocal"]
PRICE = st.integers(1, 30)
TARGET = st.dictionaries(st.sampled_from(["call", *OPS, *PARTS]), PRICE, min_size=3)
HOST = st.fixed_dictionaries(dict.fromkeys([*OPS, *PARTS], PRICE))


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(graphs(), TARGET, TARGET, HOST)
def test_any_search(graph, a, b, host):
    module, feeds = graph
    text = to_text(module)
    with (
        pytest.MonkeyPatch.context() as patch,
        priced(patch, a=a, b=b, host=host),
        tempfile.TemporaryDirectory() as folder,
    ):
        plan, first, second = (Path(folder, name) for name in ("plan", "first", "second"))
        searched = build(text, strategy="search", save_plan=plan, cache=False)
        searched.save(first)
        build(text, plan=plan, targets=[]).save(second)
        assert first.read_bytes() == second.read_bytes()
        rivals = [milliseconds(build(text, targets=t)) for t in ([], ["a"], ["b"], ["a", "b"])]
        assert milliseconds(searched) <= TIE * min(rivals)
        with byoc.load(searched) as model:
            for got, wanted in zip(model.run(feeds), evaluate(module, feeds), strict=True):
                np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
