"""Exported models on emulated Cortex-M cores."""

import runpy
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import byoc
from core_ir.evaluate import evaluate
from support.byte_layers import random_layers
from support.host import assert_close
from support.onnx_cases import assert_same, parse_onnx, run_in_onnxruntime
from support.quantised import assert_nearly_same, residual_network

boards = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/boards.py")))
MISSING = boards.missing_tools()
pytestmark = pytest.mark.skipif(
    bool(MISSING),
    reason=f"needs {MISSING}: install gcc-arm-none-eabi, libnewlib-arm-none-eabi, qemu-system-arm",
)
ROUNDINGS = ("onnx", "tflite")
MULTIPLIES = {"m3": set(), "m4": {"smlad"}, "m55": {"vmlava.s8"}}


def export(model, folder, **options):
    return byoc.export_c(model, folder, name="net", packed=True, **options).metadata


def run_on_board(folder, core, feeds, flags="-O2"):
    firmware = boards.Firmware(folder, core, flags)
    run = firmware.run(feeds)
    assert firmware.global_bytes == 0
    assert run.stack_bytes <= 1024
    return run.outputs


def multiplies_of(folder):
    """The dot products among the instructions that were compiled last."""
    words = subprocess.check_output(
        ["arm-none-eabi-objdump", "-d", "-marmv8.1-m.main", folder / "net_kernels_c.o"], text=True
    ).split()
    return set().union(*MULTIPLIES.values()).intersection(words)


def test_one_folder_of_a_quantised_network_serves_every_core(tmp_path):
    model, feeds = residual_network()
    assert export(model, tmp_path)["workspace_bytes"] <= 3 * 8 * 12 * 12
    for core, multiplies in MULTIPLIES.items():
        assert_nearly_same(run_on_board(tmp_path, core, feeds), run_in_onnxruntime(model, feeds))
        assert multiplies_of(tmp_path) == multiplies


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host", "flags", "multiplies"),
    [
        ("c:cpu=cortex-m3", "-Os", set()),
        ("c:cpu=cortex-m4", "-O3", {"smlad"}),
        ("c:cpu=cortex-m55", "-O0", {"vmlava.s8"}),
        ("c", "-O1 -DBYOC_KERNELS=BYOC_PORTABLE", set()),
        ("c", "-O1 -mcpu=cortex-m55+nomve.fp", {"smlad"}),  # its epilogues work in floats
    ],
)
def test_a_core_runs_the_best_variant_that_it_is_given(tmp_path, host, flags, multiplies):
    model, feeds = residual_network()
    export(model, tmp_path, host=host)
    got = boards.Firmware(tmp_path, "m55", flags).run(feeds).outputs
    assert_nearly_same(got, run_in_onnxruntime(model, feeds))
    assert multiplies_of(tmp_path) == multiplies


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))]
)
def test_random_layers_give_the_bits_of_the_evaluator(tmp_path, seed):
    module, feeds = random_layers(seed, ROUNDINGS[seed % 3 != 1])
    export(module, tmp_path)
    for core in boards.CORES:
        assert_close(run_on_board(tmp_path, core, feeds), evaluate(module, feeds))


def test_a_float_network(tmp_path):
    def normal(*shape):
        return np.random.default_rng(len(shape)).normal(0, 0.3, shape).astype("float32")

    model = parse_onnx(
        """(float[1,3,16,16] x) => (float[1,5] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, w0)
            b = Relu(a)
            c = Conv <pads = [1, 1, 1, 1]> (b, w1)
            d = MaxPool <kernel_shape = [8, 8], strides = [8, 8]> (c)
            e = Flatten(d)
            f = MatMul(e, w2)
            y = Softmax(f)
        }""",
        w0=normal(8, 3, 3, 3),
        w1=normal(4, 8, 3, 3),
        w2=normal(16, 5),
    )
    feeds = {"x": normal(1, 3, 16, 16)}
    assert export(model, tmp_path)["workspace_bytes"] <= 4 * (8 + 4) * 16 * 16
    assert_same(run_on_board(tmp_path, "m4", feeds), run_in_onnxruntime(model, feeds))
