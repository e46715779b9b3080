"""The code for a real GPU, against NVIDIA's header and a mock of the driver's library.

A process keeps the library that it first finds, so each scenario runs in one of its own.
"""

import ctypes.util
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import byoc
from byoc_cutlass.driver import FUNCTIONS, PARAMETERS, Copy3D, Cu
from byoc_cutlass.launch_queue import Queue, Record
from byoc_cutlass.modules import DeviceKernel
from byoc_cutlass.simulator.driver import CONTEXT
from json_runtime.format.artifact import read_artifact
from support.launching import LOOKUP_FEEDS, lookup_artifact, needs_simulator
from support.mock_libcuda import MockLibcuda
from support.shell import shell

pytestmark = needs_simulator

SIGNATURES = """
#include <cuda.h>
#include <cstddef>
#include <string_view>
#include <type_traits>
#define TEXT(name) #name
#define SYMBOL(name) std::string_view(TEXT(name))
template <class T> constexpr int kind = std::is_pointer_v<T> ? -1 : int(sizeof(T));
template <class... Ours, class... Theirs>
constexpr bool takes(CUresult (*)(Theirs...)) { return ((kind<Ours> == kind<Theirs>) && ...); }
"""
WORDS = {
    "CUDA_KERNEL_NODE_PARAMS": (
        Record.COUNT,
        {"func": Record.FUNCTION, "gridDimX": Record.GRID, "kernelParams": Record.PARAMETERS},
    ),
    "CUlaunchConfig": (
        Queue.RECORDS - Queue.CONFIG,
        {"gridDimX": 0, "hStream": Queue.STREAM - Queue.CONFIG},
    ),
    "CUDA_MEMCPY3D": (
        Copy3D.WORDS,
        {
            "srcMemoryType": Copy3D.SOURCE_TYPE,
            "srcDevice": Copy3D.SOURCE,
            "srcPitch": Copy3D.SOURCE_PITCH,
            "srcHeight": Copy3D.SOURCE_HEIGHT,
            "dstMemoryType": Copy3D.TARGET_TYPE,
            "dstDevice": Copy3D.TARGET,
            "dstPitch": Copy3D.TARGET_PITCH,
            "dstHeight": Copy3D.TARGET_HEIGHT,
            "WidthInBytes": Copy3D.WIDTH,
            "Height": Copy3D.HEIGHT,
            "Depth": Copy3D.DEPTH,
        },
    ),
}


def test_every_symbol_signature_constant_and_struct_is_that_of_cuda_h():
    facts = [f"CU_{name} == {value:d}" for name, value in Cu.__members__.items()]
    for name, letters in FUNCTIONS.items():
        types = ", ".join(PARAMETERS[letter][1] for letter in letters)
        facts += [f'SYMBOL({name.removesuffix("_v2")}) == "{name}"', f"takes<{types}>({name})"]
    for struct, (words, fields) in WORDS.items():
        facts.append(f"sizeof({struct}) == 8 * {words:d}")
        facts += [f"offsetof({struct}, {field}) == 8 * {at:d}" for field, at in fields.items()]
    for struct in ("CUDA_KERNEL_NODE_PARAMS", "CUlaunchConfig"):
        fields = [f"{part}Dim{axis}" for part in ("grid", "block") for axis in "XYZ"]
        for n, field in enumerate([*fields, "sharedMemBytes"]):
            facts.append(f"offsetof({struct}, {field}) == offsetof({struct}, gridDimX) + {4 * n}")
    source = SIGNATURES + "".join(f"static_assert({fact});\n" for fact in facts)
    headers = metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{headers}", "-xc++", "-"]
    assert subprocess.run(command, input=source, capture_output=True, text=True).stderr == ""


def test_every_call_reaches_the_library(tmp_path):
    lookup_artifact("sm_86").save(tmp_path / "model.byoc")
    assert shell(f"python {__file__}", tmp_path, *sys.path) == "done\n"


EVERYWHERE = """
from pathlib import Path
from support.mock_libcuda import MockLibcuda

cuda = MockLibcuda(Path.cwd())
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

    def synchronise():
        cuda.call("cuCtxPushCurrent_v2", CONTEXT)
        statuses.append(cuda.status_of("cuCtxSynchronize"))
        cuda.get("cuCtxPopCurrent_v2")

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
    cuda.calls["cuStreamBeginCapture_v2"] += 1
    synchronise()
    assert statuses[-1] != 0, "a capture would have failed it"


def scenario():
    artifact = read_artifact("model.byoc")
    kernels = [DeviceKernel.of(module) for module in artifact.modules if module.runtime == "cuda"]
    cuda = MockLibcuda(Path.cwd(), kernels)
    images = {(8, 6): "cubin", (8, 7): "ptx", (8, 9): "cubin", (9, 0): "ptx"}
    for cuda.capability, image in images.items():
        cuda.images.clear()
        runs_and_replays(artifact, cuda)
        assert set(cuda.images) == {image}
    runs_beside_a_thread_that_synchronises(artifact, cuda)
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
    assert cuda.leaks == []
    assert not {"cuda", "onnx"} & set(sys.modules)


if __name__ == "__main__":
    scenario()
    print("done")
