"""CUTLASS's own PTX, damaged: the simulator must notice."""

import dataclasses
import re

import numpy as np
import onnx.numpy_helper
import onnx.parser
import pytest

import byoc
from byoc_cutlass.modules import DeviceKernel
from core_ir.errors import RunError
from support.launching import needs_simulator

pytestmark = needs_simulator

RANDOM = np.random.default_rng(0)
X, W = (RANDOM.integers(-3, 4, shape).astype("f4") for shape in [(37, 200), (200, 128)])


@pytest.fixture(scope="module")
def artifact():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 18]>
        main (float[37,200] x) => (float[37,128] y) { y = MatMul(x, w) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    return byoc.partition_and_build(model, targets=["cutlass:precision=tf32"])


def run(artifact, pattern="^$", replacement=""):
    def edited(module):
        kernel = DeviceKernel.of(module)
        kernel = dataclasses.replace(kernel, ptx=re.sub(pattern, replacement, kernel.ptx))
        return dataclasses.replace(module, data=kernel.module("", {}).data)

    modules = [edited(each) if each.runtime == "cuda" else each for each in artifact.modules]
    damaged = dataclasses.replace(artifact, modules=modules)
    with byoc.load(damaged, devices={"cuda": {"simulate": True}}) as model:
        return model.run({"x": X})[0]


def test_small_integers_are_multiplied_exactly(artifact):
    np.testing.assert_array_equal(run(artifact), X @ W)


def test_without_its_barriers(artifact):
    with pytest.raises(RunError, match=r"kernel cutlass_gemm.*a race"):
        run(artifact, r"bar\.sync\s+0;")


def test_without_the_guards_of_its_stores(artifact):
    with pytest.raises(RunError, match=r"kernel cutlass_gemm.*out of bounds: it writes"):
        run(artifact, r"@p (st\.global)", r"\1")


def test_without_waiting_for_its_copies(artifact):
    with pytest.raises(RunError, match=r"cp\.async.*a race"):
        run(artifact, r"cp\.async\.wait_group \d+;")
