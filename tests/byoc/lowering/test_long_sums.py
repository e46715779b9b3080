"""Sums of many equal float32s, which all round the same way, under each schedule and renderer."""

import numpy as np
import pytest

import byoc
from core_ir.dim import symbol
from core_ir.types import DType
from support import cuda_loops
from support.host import BASELINE, Graph
from support.launching import needs_simulator
from support.needs import needs_backend

N, TERM = 300_007, np.float32(0.7)


def sums(g, length, new):
    """Each result is `N * TERM`. `new` makes an input of a shape."""
    ones = g.add("Expand", g.scalar(1, DType.FLOAT32), shape=(length, 2))
    return [
        g.add("ReduceSum", new(2, length), axes=(1,)),
        g.add("ReduceSum", new(length, 5), axes=(0,)),
        g.add("ReduceSum", new(length, 2, 3), axes=(0, 2)),
        g.add("MatMul", new(5, length), ones),
        g.add("MatMul", new(1, length), ones),
    ]


def module_and_feeds(length):
    g = Graph()

    def new(*shape):
        x, share = g.open_input(*shape), TERM / 3 if len(shape) == 3 else TERM
        g.feeds[x.name] = np.full([N if n == length else n for n in shape], share, "f4")
        return x

    return g.module(*sums(g, length, new)), g.feeds


def assert_no_drift(outputs):
    """One by one, these sums are off by 3e-3. Products have longer blocks."""
    for got, tolerance in zip(outputs, [2e-6] * 3 + [3e-5] * 2, strict=True):
        np.testing.assert_allclose(got, N * float(TERM), rtol=tolerance)


@pytest.mark.parametrize("length", [N, symbol("n")], ids=["fixed", "open"])
@pytest.mark.parametrize("host", [BASELINE, pytest.param("c", marks=needs_backend("c"))])
def test_on_a_cpu_at_any_number_of_threads(host, length):
    module, feeds = module_and_feeds(length)
    artifact = byoc.partition_and_build(module, host=host)
    with byoc.load(artifact, threads=1) as alone, byoc.load(artifact, threads=3) as shared:
        outputs = alone.run(feeds)
        assert_no_drift(outputs)
        assert all(map(np.array_equal, outputs, shared.run(feeds)))


@needs_simulator
@pytest.mark.slow
def test_on_a_gpu():
    module, feeds = module_and_feeds(N)
    with cuda_loops.simulated(cuda_loops.build(module)) as model:
        assert_no_drift(model.run(feeds))


def test_a_window_as_large_as_an_image():
    g = Graph()
    window = {"kernel_shape": (500, 600), "strides": (1, 1), "dilations": (1, 1), "pads": (0,) * 4}
    y = g.add("AveragePool", g.input(1, 2, 500, 600), **window)
    with byoc.load(byoc.partition_and_build(g.module(y))) as model:
        (mean,) = model.run({"x0": np.full((1, 2, 500, 600), TERM)})
    np.testing.assert_allclose(mean, TERM, rtol=2e-6)


def test_an_infinity_stays_one():
    g = Graph()
    y = g.add("ReduceSum", g.input(4, 20_000), axes=(1,), keepdims=False)
    x = np.ones((4, 20_000), "f4")
    x[0, 3], x[1], x[2, [3, -1]] = -np.inf, 1e36, (np.inf, -np.inf)
    with byoc.load(byoc.partition_and_build(g.module(y))) as model:
        np.testing.assert_array_equal(model.run({"x0": x})[0], [-np.inf, np.inf, np.nan, 20_000])
