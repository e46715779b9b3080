"""The ops' cases, rendered as CUDA, compiled by NVRTC and run in the simulator."""

import zlib

import pytest

import byoc
from support.cuda_loops import build, simulated
from support.launching import needs_simulator
from support.onnx_cases import assert_same, run_in_onnxruntime
from support.op_cases import CASES
from support.quantised import assert_nearly_same, residual_network

pytestmark = needs_simulator

IN_EVERY_RUN = 80
"""So many cases, however many there are. The others are slow only together."""
PARTLY_ON_THE_HOST = {
    *("CumProd", "CumSum", "Det", "MaxUnpool", "Scatter", "ScatterElements", "ScatterND", "TopK"),
    *("Compress", "NonMaxSuppression", "NonZero", "OneHot", "Unique"),
}
"""Ops that are defined by sequential loops, and ops for which the host must work out a size."""


def cases():
    quick = sorted(map(str, CASES), key=lambda name: zlib.crc32(name.encode()))[:IN_EVERY_RUN]
    for case in CASES:
        marks = [] if str(case) in quick else [pytest.mark.slow]
        yield pytest.param(case, id=str(case), marks=marks)


@pytest.mark.filterwarnings("ignore:the target 'cuda_loops' has no code")
@pytest.mark.parametrize("case", list(cases()))
def test_runs_to_what_the_oracle_gives(case):
    artifact = build(case.model())
    devices = {region.device for region in artifact.report.regions}
    assert devices <= {"cuda"} or case.op in PARTLY_ON_THE_HOST
    with simulated(artifact) if "cuda" in devices else byoc.load(artifact) as model:
        assert_same(model.run(case.feeds), case.expected)


def test_runs_a_quantised_network():
    network, feeds = residual_network()
    artifact = build(network)
    assert {region.device for region in artifact.report.regions} == {"cuda"}
    with simulated(artifact) as model:
        assert_nearly_same(model.run(feeds), run_in_onnxruntime(network, feeds))
