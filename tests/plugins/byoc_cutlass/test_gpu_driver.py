"""The code for a real GPU, through cuda-bindings, against a mock of the driver's library.

cuda-bindings looks for that library once, so the scenario runs as a script in a process of its own.
"""

import ctypes.util
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import byoc
from byoc_cutlass.driver import GpuDriver
from byoc_cutlass.launches import kernel_of
from json_runtime.format.artifact import read_artifact
from support.launching import LOOKUP_FEEDS, lookup_artifact, needs_simulator
from support.mock_libcuda import CONTEXT, MockLibcuda
from support.shell import shell

pytestmark = needs_simulator


def test_every_call_reaches_the_library_as_its_header_declares(tmp_path):
    lookup_artifact("sm_86").save(tmp_path / "model.byoc")
    assert shell(f"python {__file__}", tmp_path, *sys.path) == "done\n"


EVERYWHERE = """
from pathlib import Path
from support.mock_libcuda import MockLibcuda

cuda = MockLibcuda(Path.cwd())
cuda.capability = (9, 0)
"""
AFTER_A_RUN = """
import onnx.parser
import pytest
from sitecustomize import cuda

import byoc
from byoc.testing import BackendSuite
from support.launching import LOOKUP, LOOKUP_FEEDS, lookup_artifact


@pytest.fixture(autouse=True, scope="module")
def _start_cuda():
    artifact = lookup_artifact(cache=False)
    assert not cuda.starter, "a build leaves CUDA alone"
    with byoc.load(artifact) as model:
        model.run(LOOKUP_FEEDS)
    assert cuda.starter


def test_verify():
    assert byoc.verify(onnx.parser.parse_model(LOOKUP), ["cutlass"], inputs=LOOKUP_FEEDS)


class TestIsolated(BackendSuite):
    target, isolated, cases_per_op = "cutlass", True, 1
"""


@pytest.mark.slow
def test_the_tools_reach_the_gpu_after_this_process_has_started_cuda(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(EVERYWHERE)
    (tmp_path / "test_it.py").write_text(AFTER_A_RUN)
    script = "pytest -q test_it.py::test_verify 'test_it.py::TestIsolated::test_rule[Neg]'"
    assert "2 passed" in shell(script, tmp_path, tmp_path, *sys.path)


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="there is a driver")
def test_with_no_driver_load_mentions_the_simulator():
    with pytest.raises(byoc.ByocError, match=r"needs a GPU, and cannot use CUDA's.*--simulate"):
        byoc.load(lookup_artifact("sm_86"))


def runs_and_replays(artifact, cuda):
    with byoc.load(artifact, devices={"cuda": {"simulate": True}}) as model:
        (expected,) = model.run(LOOKUP_FEEDS)
    cuda.calls.clear()
    with byoc.load(artifact) as model, ThreadPoolExecutor(1) as another_thread:
        for _ in range(3):
            (result,) = another_thread.submit(model.run, LOOKUP_FEEDS).result()
            np.testing.assert_array_equal(result, expected)
        with pytest.raises(byoc.ByocError, match="out of range"):
            model.run(LOOKUP_FEEDS | {"ids": np.array([0, 5, 0])})
    assert (cuda.calls["cuGraphInstantiateWithFlags"], cuda.calls["cuGraphLaunch"]) == (1, 3)


def runs_beside_a_thread_that_synchronises(artifact, cuda):
    """That thread has its turn after every call that this one makes of the driver."""
    from cuda.bindings import driver

    def synchronise():
        driver.cuCtxPushCurrent(CONTEXT)
        statuses.extend(driver.cuCtxSynchronize())
        driver.cuCtxPopCurrent()

    def give_it_a_turn():
        if threading.current_thread() is threading.main_thread():
            other.submit(synchronise).result()

    statuses = []
    cuda.calls.clear()
    with byoc.load(artifact) as model, ThreadPoolExecutor(1) as other:
        (expected,) = model.run(LOOKUP_FEEDS)
        cuda.after_each_call = give_it_a_turn
        np.testing.assert_array_equal(model.run(LOOKUP_FEEDS)[0], expected)
        cuda.after_each_call = lambda: None
    assert (set(statuses), cuda.calls["cuGraphLaunch"]) == ({0}, 1)


def fills_and_reports_a_status(kernel):
    driver, result = GpuDriver(), np.zeros(4, np.uint8)
    address = driver.allocate(4)
    driver.fill(address + 1, 0xFF, 3)
    driver.copy_to_host(result.ctypes.data, address, 4)
    driver.synchronise()
    assert result[1:].tolist() == [0xFF] * 3
    driver.allow_shared_bytes(function := driver.load(kernel), 90_000)
    with pytest.raises(byoc.ByocError, match="cuFuncSetAttribute failed with CUDA_ERROR_"):
        driver.allow_shared_bytes(function, 200_000)
    driver.free(address)
    driver.release()


def scenario():
    artifact = read_artifact("model.byoc")
    kernels = [kernel_of(module) for module in artifact.modules if module.runtime == "cuda"]
    cuda = MockLibcuda(Path.cwd(), kernels)
    images = {(8, 6): "cubin", (8, 7): "ptx", (8, 9): "cubin", (9, 0): "ptx"}
    for cuda.capability, image in images.items():
        cuda.images.clear()
        runs_and_replays(artifact, cuda)
        assert set(cuda.images) == {image}
    runs_beside_a_thread_that_synchronises(artifact, cuda)
    fills_and_reports_a_status(kernels[0])
    cuda.capability = (8, 0)
    with pytest.raises(byoc.ByocError, match=r"sm_86.*GPU is only sm_80.*arch=sm_80.*simulator"):
        byoc.load(artifact)
    cuda.capability = (7, 5)
    with pytest.raises(byoc.ByocError, match="only sm_75: no arch is that old"):
        byoc.load(artifact)
    with pytest.raises(byoc.ByocError, match="it has 1 GPUs, so none has the ordinal 1"):
        byoc.load(artifact, devices={"cuda": {"ordinal": 1}})
    cuda.version = 12040
    with pytest.raises(byoc.ByocError, match=r"it is for CUDA 12\.4, not 13.*simulator"):
        byoc.load(artifact)
    assert (cuda.faults, cuda.leaks) == ([], [])
    assert not {"cuda.bindings.nvrtc", "onnx"} & set(sys.modules)


if __name__ == "__main__":
    scenario()
    print("done")
