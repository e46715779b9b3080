"""Building for the `cutlass` backend, and running in its simulator."""

import re
import runpy
import subprocess
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import byoc
from byoc_cutlass.modules import RUNTIME, DeviceKernel
from core_ir.text import parse
from support.passes import main

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 8e-2}

networks = SimpleNamespace(**runpy.run_path(str(BENCHMARKS / "networks.py")))


def model(nodes, results="%y", dtype="float32", **shapes):
    """Tensors that `nodes` spell with @ are seeded constants, and the others inputs."""
    header, params = "", []
    for name, shape in shapes.items():
        type_ = f"{dtype}[{', '.join(map(str, shape))}]"
        if f"@{name}" in nodes:
            values = networks.seeded(name, shape, 0.3).astype(dtype).ravel().tolist()
            header += f"const @{name}: {type_} = {values}\n"
        else:
            params.append(f"%{name}: {type_}")
    return parse(main(", ".join(params), nodes.replace(";", "\n"), results, header))


def build(source, executor="auto", **options):
    """It must all be one region."""
    target = byoc.Target("cutlass", **options)
    artifact = byoc.partition_and_build(source, [target], executor=executor)
    assert [region["target"] for region in artifact.report.to_dict()["regions"]] == ["cutlass"]
    return artifact


def simulated(artifact, **options):
    return byoc.load(artifact, devices={"cuda": {"simulate": True}}, **options)


def assert_close(got, expected, precision):
    bound = TOLERANCES[precision]
    typical = max(float(np.median(np.abs(expected))), 1)
    np.testing.assert_allclose(got, expected, rtol=bound, atol=bound * typical, strict=True)


def kernels_of(artifact):
    """By their entries."""
    kernels = (DeviceKernel.of(module) for module in artifact.modules if module.runtime == RUNTIME)
    return {kernel.entry: kernel for kernel in kernels}


def machine_opcodes(cubin, folder):
    program = metadata.distribution("nvidia-cuda-nvdisasm").locate_file("nvidia/cu13/bin/nvdisasm")
    (path := folder / "kernel.cubin").write_bytes(cubin)
    listing = subprocess.check_output([program, "--print-code", path], text=True)
    return set(re.findall(r"\*/\s+(?:@!?\w+\s+)?([A-Z]\w*)", listing))
