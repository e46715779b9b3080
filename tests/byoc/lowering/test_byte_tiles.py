"""The microcontrollers' schedules, in their portable variant on this machine."""

import numpy as np
import pytest

import byoc
from core_ir.evaluate import evaluate
from support.byte_layers import RandomLayers, random_layers
from support.host import assert_close
from support.sanitized import run_sanitized

HOST = "c:flags=-O0"


def tiled_kernels(artifact):
    source = "".join(module.sources.get(".c", "") for module in artifact.modules)
    return source.count("    #if BYOC_KERNELS == BYOC_PORTABLE")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6, 10))
def test_random_layers_stay_inside_their_buffers(tmp_path, seed):
    module, feeds = random_layers(seed, ("onnx", "tflite")[seed % 2])
    assert_close(run_sanitized(module, feeds, tmp_path), evaluate(module, feeds))


def test_a_padded_layer_takes_a_few_patches_of_memory_and_no_copy_of_its_image():
    g = RandomLayers(seed=1)
    x = g.input(1, 16, 40, 40, dtype="int8")
    artifact = g.check(g.same_size(x, 3), g.same_size(x, 3, group=16), host=HOST)
    assert tiled_kernels(artifact) == 2
    assert 0 < artifact.program.workspace_bytes <= 3 * 3 * 16 * 3


def test_a_matrix_is_read_where_it_lies():
    g = RandomLayers(seed=1)
    y = g.weighted("QMatMul", g.input(1, 4096, dtype="int8"), (4096, 6), 6)
    artifact = g.check(y, host=HOST)
    assert (tiled_kernels(artifact), artifact.program.workspace_bytes) == (1, 0)


def test_a_sum_of_a_layer_with_its_own_image_does_not_overwrite_that():
    g = RandomLayers(seed=3)
    x = g.same_size(g.input(1, 16, 10, 10, dtype="int8"), 1)
    for taps, group in ((3, 1), (1, 1), (3, 16)):
        levels = g.levels(x.dtype, 0.06, "a", "b") | {"low": -128, "high": 127}
        x = g.add("QAdd", x, g.same_size(x, taps, group), a_scale=0.03, b_scale=0.03, **levels)
    g.check(g.same_size(x, 1), host=HOST)


def test_integer_products_with_zero_points_that_only_a_run_gives():
    g = RandomLayers(seed=0)
    zeros = g.input(dtype="uint8"), g.input(5, dtype="int8")
    y = g.add(
        "MatMulInteger", g.input(3, 21, dtype="uint8"), g.weights(21, 5, dtype="int8"), *zeros
    )
    assert tiled_kernels(g.check(y, host=HOST)) >= 1


def test_a_bias_that_was_folded_cannot_be_replaced():
    g = RandomLayers(seed=1)
    y = g.weighted("QMatMul", g.input(1, 16, dtype="int8"), (16, 4), 4)
    bias = g.nodes[-1].operands[3]
    artifact = g.check(y, host=HOST)
    with pytest.raises(byoc.ByocError, match=bias.name):
        byoc.load(artifact, constants={bias.name: np.zeros_like(bias.data)})
