"""Matrix products and convolutions at sizes that fit no tile: 1, primes, and one over a tile."""

import pytest

from support.host import BASELINE, Graph, has_winograd_filters, on_every_level


@on_every_level
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 1, 1), (1, 67, 13), (13, 1, 7), (7, 17, 1), (13, 65, 9), (37, 49, 131), (211, 257, 1031)],
)
def test_product_with_weights_and_an_epilogue(host, m, n, k):
    g = Graph()
    product = g.add("MatMul", g.input(m, k), g.weights(k, n))
    g.check(
        g.add("Relu", g.add("Add", g.add("Add", product, g.weights(n)), g.input(m, n))), host=host
    )


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 7, 11), (3, 11, 19)),
        ((2, 1, 5, 3), (3, 3, 17)),
        ((5, 3), (2, 3, 7)),
        ((2, 5, 3), (3,)),
        ((3,), (2, 3, 7)),
        ((33,), (33,)),
        ((4, 0), (0, 5)),
        ((0, 4), (4, 5)),
    ],
)
@pytest.mark.parametrize("constant", ["neither", "left", "right"])
def test_batches_broadcasts_and_vectors(left, right, constant):
    g = Graph()
    a = g.weights(*left) if constant == "left" else g.input(*left)
    b = g.weights(*right) if constant == "right" else g.input(*right)
    g.check(g.add("MatMul", a, b))


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32", "int64"])
def test_other_types(dtype):
    g = Graph()
    g.check(g.add("MatMul", g.input(7, 5, dtype=dtype), g.weights(5, 19, dtype=dtype)))


def test_weights_are_packed_at_build_time_even_if_converted_and_transposed():
    g = Graph()
    w = g.weights(19, 5, dtype="float16")
    artifact = g.check(
        g.add("Gemm", g.input(7, 5), g.add("Cast", w, to=g.params[0].dtype), transB=True)
    )
    assert len(artifact.program.instructions) == 1
    assert w.name in artifact.baked


CONVOLUTIONS = {
    "one element": ((1, 1, 1, 1), 1, (1, 1), {}),
    "pointwise": ((2, 17, 5, 7), 33, (1, 1), {}),
    "strided pointwise": ((1, 16, 7, 7), 65, (1, 1), {"stride": 2}),
    "stem": ((1, 3, 23, 19), 17, (7, 7), {"stride": 2}),
    "uneven padding": ((2, 5, 7, 11), 7, (3, 2), {"pads": (0, 3, 1, 0)}),
    "dilated": ((1, 19, 11, 13), 5, (3, 3), {"dilation": 2}),
    "one filter": ((1, 5, 7, 19), 1, (3, 3), {}),
    "grouped": ((2, 6, 7, 5), 57, (3, 3), {"group": 3}),
    "depthwise": ((2, 19, 5, 23), 19, (3, 3), {"group": 19}),
    "strided depthwise": ((1, 33, 15, 15), 33, (5, 5), {"group": 33, "stride": 2}),
    "depthwise with a multiplier": ((1, 5, 7, 7), 10, (3, 3), {"group": 5}),
    "one axis": ((2, 17, 29), 13, (5,), {}),
    "three axes": ((1, 3, 5, 4, 7), 17, (3, 3, 3), {}),
}


@on_every_level
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_of_an_input_and_of_another_convolution(host, name):
    """The first lies channels first in memory, and the second channels last."""
    shape, filters, kernel, attrs = CONVOLUTIONS[name]
    g = Graph()
    x = g.input(*shape)
    inner = g.conv(x, shape[1], (1,) * len(kernel))
    g.check(*(g.add("Relu", g.conv(y, filters, kernel, **attrs)) for y in (x, inner)), host=host)


@pytest.mark.parametrize(
    ("shape", "filters", "pads", "points"),
    [
        ((1, 33, 13, 19), 49, (1, 1, 1, 1), 36),
        ((2, 32, 18, 10), 32, (0, 0, 0, 0), 36),
        ((1, 65, 9, 16), 40, (2, 0, 1, 3), 36),
        ((1, 256, 6, 6), 256, (1, 1, 1, 1), 16),
    ],
)
def test_winograd(shape, filters, pads, points):
    g = Graph()
    y = g.conv(g.input(*shape), filters, (3, 3), pads=pads)
    y = g.add("Relu", g.add("Add", y, g.input(*y.shape)))
    assert has_winograd_filters(g.check(y), points)
    assert not has_winograd_filters(g.check(y, host=f"{BASELINE},winograd=false"), points)


@on_every_level
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_pool_after_a_convolution(host, op):
    g = Graph()
    x = g.conv(g.input(1, 3, 9, 33), 19, (1, 1))
    window = {"kernel_shape": (3, 3), "strides": (2, 2), "dilations": (1, 1), "pads": (1, 1, 1, 1)}
    g.check(g.add(op, x, **window), host=host)


@pytest.mark.parametrize(("op", "dtype"), [("MaxPool", "int8"), ("AveragePool", "float32")])
@pytest.mark.parametrize(("kernel", "kernels"), [((3, 3), 1), ((7, 9), 2), ((5, 6, 5), 3)])
def test_a_large_pool_takes_a_pass_along_each_axis(op, dtype, kernel, kernels):
    g, ones = Graph(), (1,) * len(kernel)
    x = g.input(2, 3, *(9, 11, 19)[-len(kernel) :], dtype=dtype)
    pads = (*ones, *(taps // 2 for taps in kernel))
    y = g.add(op, x, kernel_shape=kernel, strides=(2, *ones[1:]), dilations=ones, pads=pads)
    assert len(g.check(y).program.instructions) == kernels
