"""Whole networks: small ones run in the simulator, and real ones are built."""

import runpy
import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest

from json_runtime.execute.model import EXECUTORS
from support.cutlass import (
    BENCHMARKS,
    TOLERANCES,
    assert_close,
    build,
    kernels_of,
    machine_opcodes,
    networks,
    simulated,
)
from support.launching import needs_simulator

pytestmark = needs_simulator

ENCODER = partial(networks.encoder, length=13, layers=2, heads=3, width=21, hidden=37, words=50)
RESNET = partial(networks.resnet, blocks=(1, 2), width=5, classes=7)
SMALL = {
    "encoder": (ENCODER, np.random.default_rng(0).integers(0, 50, (3, 13))),
    "resnet": (RESNET, networks.seeded("x", (2, 3, 19, 23))),
}


def check(artifact, model, inputs, precision):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    with simulated(artifact) as loaded:
        for x in inputs:
            assert_close(loaded.run({"x": x})[0], session.run(None, {"x": x})[0], precision)


def cases():
    for precision in TOLERANCES:
        for executor in EXECUTORS:
            is_quick = precision == "fp32" and executor != "debug"
            yield pytest.param(precision, executor, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize(("precision", "executor"), list(cases()))
@pytest.mark.parametrize("name", SMALL)
def test_a_small_network_is_one_region_and_matches_onnxruntime(name, precision, executor):
    network, x = SMALL[name]
    model = networks.as_onnx(network, x)
    artifact = build(model, executor, precision=precision)
    check(artifact, model, [x, x[::-1].copy()], precision)


@pytest.mark.slow
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("arch", ["sm_89", "sm_90"])
def test_the_code_for_a_later_architecture_is_right_too(arch, precision):
    """NVRTC and CUTLASS choose other instructions for it."""
    network, x = SMALL["resnet"]
    model = networks.as_onnx(network, x)
    check(build(model, arch=arch, precision=precision), model, [x], precision)


def test_a_kernel_between_products_is_credited_to_its_own_node():
    (calls,) = build(networks.as_onnx(*SMALL["resnet"])).generated["cutlass"].calls.values()
    assert ["MaxPool"] in [[origin.op for origin in call.origins] for call in calls]


@pytest.mark.slow
@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_residual_network_takes_any_batch_and_image(precision):
    images = [networks.seeded("x", shape) for shape in [(1, 3, 19, 23), (3, 3, 8, 33)]]
    model = networks.as_onnx(RESNET, images[0], ("batch", 3, "height", "width"))
    check(build(model, precision=precision), model, images, precision)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", ["minilm", "resnet50"])
def test_a_real_model_uses_tensor_cores_and_spills_nothing(name, arch, tmp_path):
    path = runpy.run_path(str(BENCHMARKS / "zoo.py"))["FOLDER"] / f"{name}.onnx"
    if not path.exists():
        pytest.skip(f"benchmarks/zoo.py has not exported {name}")
    artifact = build(path, arch=arch, precision="fp16")
    nodes = onnx.load(path, load_external_data=False).graph.node
    products = {node.name for node in nodes if node.op_type in ("MatMul", "Gemm", "Conv")}
    (calls,) = artifact.generated["cutlass"].calls.values()
    launches = [call for call in calls if call.symbol.startswith("cutlass_")]
    assert products <= {origin.node for call in launches for origin in call.origins}
    for entry, kernel in kernels_of(artifact).items():
        opcodes = machine_opcodes(kernel.cubin, tmp_path)
        assert ("HMMA" in opcodes) == entry.startswith("cutlass_")
        assert not opcodes & {"LDL", "STL"}, entry


@pytest.mark.slow
def test_the_benchmark_runs_in_the_simulator():
    command = [sys.executable, BENCHMARKS / "gpu.py", "--simulate"]
    output = subprocess.check_output(command, text=True)
    assert "GEMM, size 32" in output
    assert "They say nothing about a GPU" in output


AFTER_A_FAILURE = """
import gpu

gpu.find_torch = lambda needs_cuda: None
gpu.in_each_precision = lambda bench: {"first": lambda *_: 1 / 0}
gpu.in_one_precision = lambda bench: {"second": lambda *_: 0.0}
gpu.main()
"""


@pytest.mark.slow
def test_the_benchmark_goes_on_after_an_error_that_is_not_byoc_s():
    command = [sys.executable, "-c", AFTER_A_FAILURE, "--simulate", "--only", "checks"]
    done = subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True)
    first, second = done.stdout.splitlines()[1:]
    assert "FAILED: ZeroDivisionError" in first
    assert second.endswith("ok")
    assert (done.returncode, done.stderr) == (1, "failed: first (fp16)\n")
