"""The `cuda` device and runtime, on the simulator's driver."""

import dataclasses

import numpy as np
import pytest
from click.testing import CliRunner

import byoc
from byoc.cli import main
from byoc_cutlass import device as cuda_device
from byoc_cutlass.launch_queue import LaunchQueue, Queue
from byoc_cutlass.modules import DeviceKernel, float_bits
from core_ir.errors import ArtifactError, RunError
from support.launching import (
    LOOKUP_FEEDS,
    SharedGpu,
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


def scaling(n, slot=0):
    return [n, int(np.float64(1 / 3).view(np.int64)), float_bits(0.5), slot]


SHAPE = {"threads": 1, "shared_bytes": 8}


def lookup_of(table, ids):
    along = np.exp(table[ids]) / np.exp(table[ids]).sum(1, keepdims=True)
    return np.exp(along) / np.exp(along).sum(0)


@pytest.fixture
def calls(monkeypatch):
    """How often the driver was asked for each thing."""
    return SharedGpu.installed(monkeypatch).calls


def graph_counts(calls):
    return [calls[f"cuGraph{name}"] for name in ("InstantiateWithFlags", "Launch", "ExecDestroy")]


@pytest.mark.parametrize("slot", [0, 20_000])
def test_parameters_of_each_kind_and_shared_memory_above_48_kb(slot):
    x, shape = np.arange(4.0), {"threads": 1, "shared_bytes": 8 * slot + 8}
    (y,) = launch(SCALE, "scale", x, scalars=scaling(3, slot), blocks=3, **shape)
    np.testing.assert_allclose(y, [*x[:3] / 3 + 0.5, 3], rtol=1e-15)


def test_an_empty_grid_launches_nothing(calls):
    launch(SCALE, "scale", np.ones(1), scalars=scaling(0), blocks=0, **SHAPE)
    assert calls["cuLaunchKernelEx"] == 0


@pytest.mark.parametrize(
    "call",
    [{"scalars": scaling(2**31)}, {"blocks": 2**31}, {"buffer_limits": (15,)}],
    ids=["a scalar", "the grid", "a tensor"],
)
def test_a_call_that_its_kernel_cannot_count_is_refused(call):
    fitting = {"scalars": scaling(2**31 - 1), "buffer_limits": (16,), **SHAPE}
    launch(SCALE, "scale", np.ones(2), **fitting)
    with pytest.raises(RunError, match="too large for its kernel on the GPU"):
        launch(SCALE, "scale", np.ones(2), **fitting | call)


@pytest.mark.parametrize("host", ["llvm", "c"])
def test_the_launcher_records_what_python_does_and_calls_no_python(host, monkeypatch):
    queues, record, close = [], LaunchQueue.record, cuda_device.CudaDevice.close

    def closing(device):
        words = np.array(device.queue.contents.cast("q"))
        queues.append(np.where(words < 2**45, words, -1))  # addresses differ
        close(device)

    monkeypatch.setattr(cuda_device.CudaDevice, "close", closing)
    monkeypatch.delattr(LaunchQueue, "record")
    monkeypatch.setattr(LaunchQueue, "_launch", None)
    artifact = lookup_artifact(host=host)
    with byoc.load(artifact, devices=SIMULATE) as model:
        np.testing.assert_allclose(model.run(LOOKUP_FEEDS)[0], lookup_of(**LOOKUP_FEEDS), 1e-5)
    monkeypatch.undo()
    monkeypatch.setattr(cuda_device.CudaDevice, "close", closing)
    assert LaunchQueue.record is record
    modules = [dataclasses.replace(module, launcher="") for module in artifact.modules]
    with byoc.load(dataclasses.replace(artifact, modules=modules), devices=SIMULATE) as model:
        np.testing.assert_allclose(model.run(LOOKUP_FEEDS)[0], lookup_of(**LOOKUP_FEEDS), 1e-5)
    np.testing.assert_array_equal(*queues)


def test_the_launcher_refuses_a_tensor_that_is_too_large_and_names_the_node():
    artifact = lookup_artifact()

    def limited(module):
        kernel = DeviceKernel.of(module)
        kernel = dataclasses.replace(kernel, buffer_limits=(1400,) * len(kernel.buffer_limits))
        return dataclasses.replace(module, data=kernel.module("", {}).data)

    modules = [limited(each) if each.launcher else each for each in artifact.modules]
    with byoc.load(dataclasses.replace(artifact, modules=modules), devices=SIMULATE) as model:
        with pytest.raises(RunError, match=r"'lookup'.*too large for its kernel"):
            model.run(LOOKUP_FEEDS | {"ids": np.zeros(6, int)})
        np.testing.assert_allclose(model.run(LOOKUP_FEEDS)[0], lookup_of(**LOOKUP_FEEDS), 1e-5)


def test_a_launch_that_the_driver_refuses_fails_that_run_alone(monkeypatch):
    gpu = SharedGpu.installed(monkeypatch)

    def refuse(*_):
        raise RunError("CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")

    with byoc.load(lookup_artifact(), devices=SIMULATE) as model:
        gpu.cuLaunchKernelEx = refuse
        with pytest.raises(RunError, match="cuLaunchKernelEx failed: CUDA_ERROR_LAUNCH_OUT_OF"):
            model.run(LOOKUP_FEEDS)
        assert gpu.calls["cuLaunchKernelEx"] == 1
        del gpu.cuLaunchKernelEx
        np.testing.assert_allclose(model.run(LOOKUP_FEEDS)[0], lookup_of(**LOOKUP_FEEDS), 1e-5)


def test_a_damaged_module_is_refused():
    module = module_of(SCALE, "scale", 1)
    with simulated() as device, pytest.raises(ArtifactError, match="kernel is malformed"):
        loaded(device, dataclasses.replace(module, data=module.data[:-9]))


def test_a_source_may_change_once_it_is_uploaded():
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
        kernel = loaded(device, module_of(SCALE, "scale", 1, **SHAPE))
        kernel([x := uploaded(device, np.ones(2))], scaling(2))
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
    assert graph_counts(calls) == [1, 3, 1]


def test_each_size_has_its_graph_and_old_ones_are_destroyed(calls, monkeypatch):
    monkeypatch.setattr(cuda_device, "KEPT_SEQUENCES", 2)
    with byoc.load(lookup_artifact(), devices=SIMULATE) as model:
        for n in (5, 5, 2, 5, 2, 3, 4):
            feeds = LOOKUP_FEEDS | {"ids": np.arange(n)}
            np.testing.assert_allclose(model.run(feeds)[0], lookup_of(**feeds), rtol=1e-5)
        assert graph_counts(calls) == [2, 3, 2]


@pytest.mark.parametrize("is_native", [True, False])
def test_a_queue_that_fills_up_is_submitted_and_keeps_its_order(is_native, calls):
    artifact = lookup_artifact()
    modules = [
        each if is_native else dataclasses.replace(each, launcher="") for each in artifact.modules
    ]
    with byoc.load(dataclasses.replace(artifact, modules=modules), devices=SIMULATE) as model:
        device = model._devices["cuda"].device
        opening, filler = device.open, loaded(device, module_of(SCALE, "scale", 1, **SHAPE))
        x = uploaded(device, np.zeros(1))

        def nearly_fill():
            opening()
            while len(device.queue.contents) < 8 * (Queue.FULL - 50):
                filler([x], scaling(0))

        device.open = nearly_fill
        np.testing.assert_allclose(model.run(LOOKUP_FEEDS)[0], lookup_of(**LOOKUP_FEEDS), 1e-5)
        device.free(x.address)
    assert calls["cuLaunchKernelEx"] > Queue.FULL // 28


def test_graphs_can_be_switched_off(calls):
    options = {"cuda": {"simulate": True, "graphs": False}}
    with byoc.load(lookup_artifact(), devices=options) as model:
        np.testing.assert_array_equal(model.run(LOOKUP_FEEDS), model.run(LOOKUP_FEEDS))
    assert graph_counts(calls) == [0, 0, 0]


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
