"""An exported library, the compiled Program in Python and the interpreter give the same bits."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given, settings

import byoc
from core_ir.text import parse
from support import dynamic_cases
from support.control_graphs import control_graph, feeds_for
from support.library import exported
from support.onnx_cases import assert_same
from support.random_graphs import graphs

pytestmark = pytest.mark.slow


def agreed_outputs(artifact, runs, folder):
    with (
        exported(artifact, folder).Model(threads=2) as library,
        byoc.load(artifact) as compiled,
        byoc.load(replace(artifact, executable=None)) as interpreted,
    ):
        for feeds in runs:
            outputs = library.run(feeds)
            for other in (compiled, interpreted):
                for got, wanted in zip(outputs, other.run(feeds), strict=True):
                    np.testing.assert_array_equal(got, wanted, strict=True)
            yield outputs


@pytest.mark.parametrize(
    "case", [*dynamic_cases.control_flow(), *dynamic_cases.computed_sizes()], ids=repr
)
def test_control_flow_and_computed_sizes(case, tmp_path):
    got = agreed_outputs(byoc.partition_and_build(case.model), case.runs, tmp_path)
    for outputs, (_, wanted) in zip(got, case.expectations(), strict=True):
        assert_same(outputs, wanted)


@pytest.mark.parametrize("seed", range(6))
def test_random_branches_and_loops(seed, tmp_path):
    artifact = byoc.partition_and_build(parse(control_graph(seed, is_open=True)))
    runs = [feeds for length in (3, 0, 5) for feeds in feeds_for(length)]
    assert len(list(agreed_outputs(artifact, runs, tmp_path))) == len(runs)


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(graphs())
def test_random_graphs_across_two_backends(graph):
    module, feeds = graph
    artifact = byoc.partition_and_build(
        module, [byoc.Target("c", ["Add", "MatMul", "Relu", "Split"])]
    )
    with TemporaryDirectory() as folder:
        (outputs,) = agreed_outputs(artifact, [feeds], Path(folder))
    assert len(outputs) == len(module.main.results)
