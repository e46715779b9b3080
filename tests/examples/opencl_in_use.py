"""Tests that need the OpenCL example installed. `test_opencl.py` runs them."""

from functools import partial

import numpy as np
import pytest

import byoc
from core_ir.text import parse
from support.cutlass import networks
from support.onnx_cases import run_in_onnxruntime

NETWORKS = {
    "encoder": (
        partial(networks.encoder, length=13, layers=2, heads=3, width=21, hidden=37, words=50),
        np.random.default_rng(0).integers(0, 50, (3, 13)),
    ),
    "resnet": (
        partial(networks.resnet, blocks=(1,), width=5, classes=7),
        networks.seeded("x", (2, 3, 19, 23)),
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_is_one_region(name):
    network, x = networks.as_onnx(*NETWORKS[name]), NETWORKS[name][1]
    artifact = byoc.partition_and_build(network, ["opencl"])
    assert [region.target for region in artifact.report.regions] == ["opencl"]
    (expected,) = run_in_onnxruntime(network, {"x": x})
    with byoc.load(artifact) as model:
        np.testing.assert_allclose(model.run({"x": x})[0], expected, rtol=1e-4, atol=1e-5)


def test_a_thread_that_fails_ends_only_that_run():
    text = "func main(%x: int8[3], %i: int64[n]) {\n %y = Gather(%x, %i, axis=0)\n return %y\n}"
    x = np.int8([7, 8, 9])
    with byoc.load(artifact := byoc.partition_and_build(parse(text), ["opencl"])) as model:
        (region,) = artifact.report.regions
        with pytest.raises(byoc.RunError, match=f"out of range.* In flight: {region.symbol}"):
            model.run({"x": x, "i": np.int64([0, 3])})
        assert model.run({"x": x, "i": np.int64([2, 0])})[0].tolist() == [9, 7]


def test_a_device_that_is_not_there_is_refused():
    artifact = byoc.partition_and_build(networks.as_onnx(*NETWORKS["resnet"]), ["opencl"])
    with pytest.raises(byoc.OptionError, match="OpenCL has no device 99"):
        byoc.load(artifact, devices={"opencl": {"index": 99}})
