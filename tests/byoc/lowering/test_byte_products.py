"""Integer kernels, bit for bit, on every level that this CPU can run."""

import itertools

import numpy as np
import pytest

import byoc
from byoc_llvm.cpu import LEVELS
from core_ir.graph import Constant
from support.host import BASELINE, Graph, llvm_text, on_every_integer_level

BYTES = ("uint8", "int8")
LEVELS_OF_LAYER = {"x_scale": 0.02, "y_scale": 0.7, "y_zero": 3, "low": 0, "high": 120}
INSTRUCTIONS = {
    "avx512vnni": "vpdpbusd.512",
    "avx512bf16": "vpdpbusd.512",
    "avx512": "pmaddw.d.512",
    "avx2vnni": "vpdpbusd.256",
    "avx2": "avx2.pmadd.wd",
    "sse2": "sse2.pmadd.wd",
    "neondot": "sdot",
    "neon": "saddlp",
}


class Bytes(Graph):
    """Values span the whole of their type, so that a sum that saturates would show."""

    def noise(self, shape, dtype):
        limits = np.iinfo(dtype)
        return self.random.integers(limits.min, limits.max, shape, dtype, endpoint=True)

    def check(self, *results, host="llvm"):
        """Plain loops would give the same bits, so the level's instruction must be there too."""
        artifact = super().check(*results, host=host)
        assert any(name in llvm_text(artifact) for name in INSTRUCTIONS.values())

    def scales(self, count):
        data = self.random.uniform(0.002, 0.02, count).astype("float32")
        return Constant.of(f"scale{len(self.nodes)}", data)

    def qconv(self, x, filters, kernel, *, stride=1, group=1, w_zero=None):
        w = self.weights(filters, x.shape[1] // group, *kernel, dtype=x.dtype.numpy)
        return self.add(
            "QConv",
            *(x, w, self.scales(filters), None, w_zero),
            strides=(stride,) * len(kernel),
            dilations=(1,) * len(kernel),
            pads=tuple(taps // 2 for taps in kernel * 2),
            group=group,
            x_zero=7,
            **LEVELS_OF_LAYER,
        )


@on_every_integer_level
def test_products_at_awkward_sizes(host):
    g = Bytes()
    sizes = [(1, 5, 3), (13, 67, 65), (7, 8, 17), (2, 1, 9)]
    results = []
    for (m, k, n), (a, b) in zip(sizes, itertools.product(BYTES, BYTES), strict=True):
        zeros = g.input(dtype=a), g.weights(n, dtype=b)
        x = g.input(m, k, dtype=a)
        results.append(g.add("MatMulInteger", x, g.weights(k, n, dtype=b), *zeros))
    g.check(*results, host=host)


@on_every_integer_level
def test_the_largest_bytes_do_not_saturate(host):
    g = Bytes()
    x = g.input(3, 64, dtype="uint8")
    g.feeds[x.name][:] = 255
    weights = np.tile(np.array([-128, 127], "int8"), (64, 8))
    g.check(g.add("MatMulInteger", x, Constant.of("w", weights)), host=host)


def test_factors_and_zero_points_that_only_a_run_gives():
    g = Bytes()
    a, b = g.input(2, 1, 9, 22, dtype="int8"), g.input(3, 22, 19, dtype="uint8")
    zeros = g.input(2, 1, 9, 1, dtype="int8"), g.input(3, 1, 19, dtype="uint8")
    on_the_left = g.add("MatMulInteger", g.weights(21, 22, dtype="uint8"), b, None, zeros[1])
    g.check(g.add("MatMulInteger", a, b, *zeros), on_the_left)


@pytest.mark.parametrize("dtype", BYTES)
def test_quantised_convolutions_and_pools(dtype):
    g = Bytes()
    first = g.qconv(g.input(2, 3, 13, 11, dtype=dtype), 18, (3, 3), stride=2)
    grouped = g.qconv(first, 15, (3, 1), group=3, w_zero=g.weights(15, dtype=dtype))
    depthwise = g.qconv(grouped, 15, (3, 3), group=15)
    window = {"kernel_shape": (3, 3), "strides": (2, 2), "dilations": (1, 1), "pads": (1,) * 4}
    levels = LEVELS_OF_LAYER | {"x_zero": 5, "y_scale": 0.03}
    pools = [g.add(op, depthwise, **window, **levels) for op in ("QAveragePool", "QMaxPool")]
    single = g.qconv(g.input(1, 1, 20, dtype=dtype), 5, (7,))
    g.check(first, grouped, depthwise, *pools, single)


@pytest.mark.parametrize("level", LEVELS)
def test_each_level_has_its_instruction_and_weights_stay_bytes(level):
    g = Bytes()
    y = g.add("MatMulInteger", g.input(8, 256, dtype="uint8"), g.weights(256, 192, dtype="int8"))
    artifact = byoc.partition_and_build(g.module(y), host=f"llvm:cpu={level}")
    assert INSTRUCTIONS[level] in llvm_text(artifact)
    assert artifact.report.constant_bytes < 1.1 * 256 * 192


def test_weights_are_summed_at_build_time_even_if_a_run_gives_the_other_zero_point():
    g = Bytes()
    x, w = g.input(5, 24, dtype="uint8"), g.weights(24, 19, dtype="int8")
    artifact = Graph.check(g, g.add("MatMulInteger", x, w, g.input(dtype="uint8")))
    assert len(artifact.program.instructions) == 2  # the copy of `x` as words, and the product


def test_a_depthwise_convolution_with_a_zero_point_takes_vectors():
    g = Bytes()
    x = g.input(1, 5, 9, 40, dtype="uint8")
    y = g.qconv(x, 5, (3, 3), group=5, w_zero=g.weights(5, dtype="uint8"))
    text = llvm_text(Graph.check(g, y, host=BASELINE))
    assert "mul <4 x i32>" in text
    assert "load i8" not in text.rpartition("define internal i32 @body")[2]


def dequantised(g, levels, axis=None):
    count = 1 if axis is None else levels.shape[axis]
    zero = g.weights(count, dtype=levels.dtype.numpy)
    return g.add("DequantizeLinear", levels, g.scales(count), zero, axis=axis or 0)


@pytest.mark.parametrize(("shape", "axis"), [((2, 7, 33), None), ((33,), 0)])
def test_a_float_product_of_dequantised_bytes_is_summed_in_integers(shape, axis):
    g = Bytes()
    x, w = g.input(*shape, dtype="uint8"), g.weights(19, 33, dtype="int8")
    columns = g.add("Transpose", dequantised(g, w, axis), perm=(1, 0))
    g.check(g.add("Relu", g.add("MatMul", dequantised(g, x), columns)))


@pytest.mark.parametrize(("depth", "axis"), [(33, 0), (40_000, None)])
def test_but_not_if_its_scales_change_along_the_sum_or_that_could_overflow(depth, axis):
    g = Bytes()
    x, w = g.input(5, depth, dtype="uint8"), g.weights(depth, 3, dtype="int8")
    artifact = Graph.check(g, g.add("MatMul", dequantised(g, x), dequantised(g, w, axis)))
    assert not any(name in llvm_text(artifact) for name in INSTRUCTIONS.values())
