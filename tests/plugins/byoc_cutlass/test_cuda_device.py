"""The `cuda` device and runtime, on the simulator's driver."""

import dataclasses
from collections import Counter

import numpy as np
import pytest
from click.testing import CliRunner

import byoc
from byoc.cli import main
from byoc_cutlass import device as cuda_device
from byoc_cutlass.launches import integer, real
from byoc_cutlass.simulator import SimulatedDriver
from core_ir.dim import symbol
from core_ir.errors import ArtifactError, RunError
from support.launching import (
    LOOKUP_FEEDS,
    launch,
    loaded,
    lookup_artifact,
    module_of,
    needs_simulator,
    simulated,
    uploaded,
)
from support.models import dense_layer

pytestmark = needs_simulator

SIMULATE = {"cuda": {"simulate": True}}
SCALE = """
extern "C" __global__ void scale(double *x, int n, double factor, float step, long long far) {
  extern __shared__ double staged[];
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) staged[far] = x[i] * factor + step, x[i] = staged[far];
}
"""
N = symbol("n")


def scaling(slot=0):
    scalars = [integer(N, 32), real(1 / 3, 64), real(0.5), integer(slot)]
    shape = {"sizes": [N], "grid": [N], "block": [1], "shared_bytes": 8 * slot + 8}
    return {"scalars": scalars, **shape}


def lookup_of(table, ids):
    along = np.exp(table[ids]) / np.exp(table[ids]).sum(1, keepdims=True)
    return np.exp(along) / np.exp(along).sum(0)


@pytest.fixture
def calls(monkeypatch):
    """How often the driver was asked for each thing."""
    counts = Counter()

    class Counting(SimulatedDriver):
        def __getattribute__(self, name):
            counts[name] += 1
            return super().__getattribute__(name)

    monkeypatch.setattr("byoc_cutlass.simulator.SimulatedDriver", Counting)
    return counts


@pytest.mark.parametrize("slot", [0, 20_000])
def test_parameters_of_each_kind_and_shared_memory_above_48_kb(slot):
    x = np.arange(4.0)
    (y,) = launch(SCALE, "scale", x, dims=[3], **scaling(slot))
    np.testing.assert_allclose(y, [*x[:3] / 3 + 0.5, 3], rtol=1e-15)


def test_an_empty_grid_launches_nothing(calls):
    launch(SCALE, "scale", np.ones(1), dims=[0], **scaling())
    assert calls["launch"] == 0


def test_a_size_that_overflows_its_parameter_is_refused():
    with pytest.raises(RunError, match="scale counts in 32 bits, and is given 2147483648"):
        launch(SCALE, "scale", np.ones(1), dims=[2**31], **scaling() | {"grid": [1]})


def test_an_argument_that_is_too_large_for_its_kernel_is_refused():
    launch(SCALE, "scale", np.ones(2), dims=[2], largest_argument=16, **scaling())
    with pytest.raises(RunError, match="tensors of up to 16 bytes, and is given one of 24"):
        launch(SCALE, "scale", np.ones(3), dims=[3], largest_argument=16, **scaling())


def test_a_damaged_module_is_refused():
    module = module_of(SCALE, "scale", 1)
    with simulated() as device, pytest.raises(ArtifactError, match="kernel is malformed"):
        loaded(device, dataclasses.replace(module, data=module.data[:-9]))


def test_a_source_may_change_once_it_is_uploaded_however_large_it_is(monkeypatch):
    monkeypatch.setattr(cuda_device, "_STAGING_BYTES", 1024)
    sources = [np.arange(size, dtype=np.int32) + size for size in (3, 200, 700, 5)]
    with simulated() as device:
        tensors = [uploaded(device, source) for source in sources]
        for source in sources:
            source[:] = 0
        for source, tensor in zip(sources, tensors, strict=True):
            device.download(source, tensor.address)
        assert not sources[0].any()
        device.synchronise()
    for source in sources:
        np.testing.assert_array_equal(source, np.arange(source.size) + source.size)


def test_memory_that_is_freed_before_its_kernel_has_run():
    with simulated() as device:
        kernel = loaded(device, module_of(SCALE, "scale", 1, **scaling()))
        kernel([x := uploaded(device, np.ones(2))], [2])
        device.free(x.address)
        with pytest.raises(RunError, match="are not allocated"):
            device.synchronise()


@pytest.mark.parametrize("executor", ["graph", "vm", "aot"])
def test_a_region_is_replayed_as_a_graph_from_its_second_run(executor, calls):
    artifact = lookup_artifact(executor=executor, shapes={"ids": (3,)})
    with byoc.load(artifact, devices=SIMULATE) as model:
        for run in range(4):
            feeds = {"table": LOOKUP_FEEDS["table"] * run, "ids": LOOKUP_FEEDS["ids"]}
            np.testing.assert_allclose(model.run(feeds)[0], lookup_of(**feeds), rtol=1e-5)
    assert (calls["make_graph"], calls["launch_graph"], calls["destroy_graph"]) == (1, 3, 1)


def test_each_size_has_its_graph_and_old_ones_are_destroyed(calls, monkeypatch):
    monkeypatch.setattr(cuda_device, "_KEPT_SEQUENCES", 2)
    with byoc.load(lookup_artifact(), devices=SIMULATE) as model:
        for n in (5, 5, 2, 5, 2, 3, 4):
            feeds = LOOKUP_FEEDS | {"ids": np.arange(n)}
            np.testing.assert_allclose(model.run(feeds)[0], lookup_of(**feeds), rtol=1e-5)
        assert (calls["make_graph"], calls["launch_graph"], calls["destroy_graph"]) == (2, 3, 2)


def test_a_long_region_starts_before_all_its_launches_are_gathered(calls):
    count = cuda_device.LONGEST_SEQUENCE + 2
    with simulated() as device:
        kernel = loaded(device, module_of(SCALE, "scale", 1, **scaling()))
        x = uploaded(device, result := np.zeros(1))
        for _ in range(2):
            device.open()
            for _ in range(count):
                kernel([x], [1])
            before_closing = calls["launch_graph"]
            device.close()
        device.download(result, x.address)
        device.synchronise()
    assert (before_closing, calls["launch_graph"]) == (1, 2)
    np.testing.assert_allclose(result, 0.75)  # where x / 3 + 0.5 settles


def test_graphs_can_be_switched_off(calls):
    options = {"cuda": {"simulate": True, "graphs": False}}
    with byoc.load(lookup_artifact(), devices=options) as model:
        np.testing.assert_array_equal(model.run(LOOKUP_FEEDS), model.run(LOOKUP_FEEDS))
    assert calls["make_graph"] == 0


@pytest.mark.parametrize("executor", ["graph", "vm", "aot", "debug"])
def test_a_failed_index_check_fails_that_run_alone(executor):
    artifact = lookup_artifact(executor=executor, shapes={"ids": (3,)})
    with byoc.load(artifact, devices=SIMULATE) as model:
        for _ in range(2):  # launched, and then replayed
            with pytest.raises(RunError, match="out of range"):
                model.run(LOOKUP_FEEDS | {"ids": np.array([0, 2**40, 0])})
            (y,) = model.run(LOOKUP_FEEDS)
            np.testing.assert_allclose(y, lookup_of(**LOOKUP_FEEDS), rtol=1e-5)


def test_simulate_on_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lookup_artifact().save("gpu.byoc")
    np.savez("in.npz", **LOOKUP_FEEDS)
    done = CliRunner().invoke(main, "run gpu.byoc --simulate -i in.npz -o out.npz")
    assert done.exit_code == 0, done.output
    np.testing.assert_allclose(np.load("out.npz")["y"], lookup_of(**LOOKUP_FEEDS), rtol=1e-5)

    byoc.partition_and_build(dense_layer(), targets=[]).save("cpu.byoc")
    refused = CliRunner().invoke(main, "run cpu.byoc --simulate")
    assert refused.exit_code != 0
    assert "--simulate is for a model that uses a device" in refused.output
