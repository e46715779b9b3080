"""Count the instructions, RAM and flash of the MLPerf Tiny models on emulated Cortex-M cores.

    python benchmarks/microcontrollers.py MODEL.onnx ... [--cores m4] [--rounding onnx]

Instructions are those of one run, and are the same on any machine under any load. They are not
cycles: QEMU models no pipeline and no memory. RAM is the workspace and the deepest stack. Flash is
the exported code and weights, without the C library.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from boards import CORES, Firmware, missing_tools
from harness import print_row

import byoc

CMSIS_NN = {
    "kws_int8": {"m3": 10.54, "m4": 7.84, "m55": 1.783},
    "resnet8_int8": {"m3": 41.76, "m4": 29.87, "m55": 4.808},
    "vww_int8": {"m3": 32.07, "m4": 24.71, "m55": 6.424},
    "ad_int8": {"m3": 0.953, "m4": 0.580, "m55": 0.147},
}
"""Millions of instructions for the same layers in CMSIS-NN 99f736a, at -O3 with GCC 12."""


def sample_of(path):
    """Seeded inputs, in which every open size is 1."""
    graph, random = onnx.load(path).graph, np.random.default_rng(0)
    weights, feeds = {tensor.name for tensor in graph.initializer}, {}
    for port in (port for port in graph.input if port.name not in weights):
        tensor = port.type.tensor_type
        shape = [dim.dim_value or 1 for dim in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        values = random.random(shape) if dtype.kind == "f" else random.integers(-128, 128, shape)
        feeds[port.name] = values.astype(dtype)
    return feeds


def measure(path, cores, rounding, folder):
    """Print a row for each core. Outputs must be those of the same model on this machine."""
    feeds = sample_of(path)
    options = {"shapes": {name: x.shape for name, x in feeds.items()}, "rounding": rounding}
    metadata = byoc.export_c(path, folder, name="net", packed=True, **options).metadata
    with byoc.load(byoc.partition_and_build(path, **options)) as model:
        wanted = model.run(feeds)
    for core in cores:
        firmware = Firmware(folder, core)
        run = firmware.run(feeds)
        for got, expected in zip(run.outputs, wanted, strict=True):
            np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5, err_msg=f"{path}, {core}")
        millions, theirs = run.instructions / 1e6, CMSIS_NN.get(path.stem, {}).get(core)
        peer = (theirs, f"{millions / theirs:.2f}") if theirs else ("", "")
        ram = metadata["workspace_bytes"] + firmware.global_bytes + run.stack_bytes
        print_row(
            path.stem, core, f"{millions:.3g}", *peer, f"{ram:,}", f"{firmware.flash_bytes:,}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--cores", nargs="+", choices=CORES, default=list(CORES))
    parser.add_argument("--rounding", choices=["tflite", "onnx"], default="tflite")
    options = parser.parse_args()
    if missing := missing_tools():
        sys.exit(f"this needs {missing}")
    columns = "model", "core", "million instructions", "CMSIS-NN", "share", "RAM", "flash"
    print_row(*columns, is_header=True)
    for path in options.models:
        with tempfile.TemporaryDirectory() as folder:
            measure(path, options.cores, options.rounding, folder)


if __name__ == "__main__":
    main()
