"""Exported libraries of CUDA models, in programs of C that find the mock as their libcuda."""

import ast
import ctypes.util
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import byoc
from support import decoders
from support.cutlass import networks
from support.launching import lookup_artifact, needs_simulator
from support.library import compiled, exported, output_of
from support.mock_libcuda import LIBPYTHON, compile_stub, environment_for_c

pytestmark = [
    needs_simulator,
    pytest.mark.skipif(
        ".so" not in LIBPYTHON.name or not LIBPYTHON.exists(), reason="no libpython"
    ),
]

GENERATE = Path(__file__).parents[3] / "examples/generate.c"
REPORT = """
import os
from pathlib import Path

def report(gpu):
    Path(os.environ["LD_LIBRARY_PATH"], "report").write_text(
        repr((dict(cuda.calls), len(cuda.memory), len(cuda.objects)))
    )

cuda.cuDevicePrimaryCtxRelease_v2 = report
"""


def report_of(folder):
    """When the model was closed: the driver's calls, and the allocations and objects left."""
    return ast.literal_eval((folder / "report").read_text())


@pytest.mark.parametrize("host", ["llvm", pytest.param("c", marks=pytest.mark.slow)])
def test_an_encoder_runs_from_c(host, tmp_path):
    sizes = {"length": 13, "layers": 1, "heads": 3, "width": 24, "hidden": 37, "words": 50}
    ids = np.arange(26).reshape(2, 13)
    model = networks.as_onnx(partial(networks.encoder, **sizes), ids, ("batch", 13))
    byoc.export_lib(model, tmp_path, ["cutlass"], name="net", host=host)
    program = compiled(Path(__file__).with_name("encode.c"), tmp_path, compile_stub(tmp_path))
    output = output_of(program, tmp_path / "net.weights", env=environment_for_c(tmp_path, REPORT))
    *lines, elsewhere, strided = output.splitlines()
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for turn in (0, 1, 3, 4):
        (expected,) = session.run(None, {"x": ids + turn})
        np.testing.assert_allclose(np.array(lines[turn].split(), "f4"), expected.ravel(), atol=1e-4)
    assert "the device 'cuda' failed to synchronise: an index is out of range" in lines[2]
    assert "must be on the CPU" in elsewhere
    assert strided == "the input 'x' must be dense, row-major and aligned"
    calls, allocations, objects = report_of(tmp_path)
    assert (calls["cuGraphInstantiateWithFlags"], calls["cuGraphLaunch"]) == (1, 4)
    assert (allocations, objects) == (2, 0), "only the program's own two tensors are left"


@pytest.mark.slow
def test_a_decoder_generates_the_same_tokens_as_on_the_cpu(tmp_path):
    tokens = []
    for name, targets in {"cpu": [], "gpu": ["cutlass"]}.items():
        folder = tmp_path / name
        byoc.export_lib(decoders.fused(), folder, targets, name="net", state=decoders.STATE)
        command = compiled(GENERATE, folder), folder / "net.weights", 12, 3, 1, 4
        tokens.append(output_of(*command, env=environment_for_c(folder, REPORT)).split())
    assert tokens[0] == tokens[1]
    assert len(set(tokens[0])) > 3
    calls, allocations, objects = report_of(folder)
    assert calls["cuMemcpy3DAsync_v2"] > 24
    assert (allocations, objects) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "ordinal", "message"),
    [
        ("cuda.capability = (7, 5)", 0, "built for sm_80, and the GPU is only sm_75"),
        ("cuda.version = 12040", 0, "the driver is for CUDA 12.4, not 13"),
        ("", 1, "the driver has 1 GPUs, so none has the ordinal 1"),
    ],
)
def test_a_gpu_that_will_not_do_is_named(script, ordinal, message, tmp_path):
    byoc.export_lib(lookup_artifact(), tmp_path, name="net", devices={"cuda": {"ordinal": ordinal}})
    command = compiled(tmp_path / "example/main.c", tmp_path), tmp_path / "net.weights"
    done = subprocess.run(command, env=environment_for_c(tmp_path, script), capture_output=True)
    assert done.returncode > 0
    assert message in done.stderr.decode()


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="there is a driver")
def test_a_library_links_with_no_driver_and_says_so_when_it_is_opened(tmp_path):
    binding = exported(lookup_artifact(), tmp_path)
    with pytest.raises(binding.ModelError, match=r"needs a GPU, and cannot use.*libcuda\.so\.1"):
        binding.Model()
