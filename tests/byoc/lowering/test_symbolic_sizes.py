"""Each schedule, compiled once and run at sizes on both sides of its tiles."""

import re

import pytest

from core_ir.dim import symbol
from support.host import (
    BASELINE,
    Graph,
    has_winograd_filters,
    llvm_text,
    on_every_level,
)

a, b, c = map(symbol, "abc")


@on_every_level
def test_product_and_softmax(host):
    g = Graph()
    product = g.add("MatMul", g.open_input(a, c), g.open_input(c, b))
    y = g.add("Softmax", g.add("Tanh", product), axis=1)
    g.check_at(
        [(1, 1, 1), (5, 17, 3), (13, 64, 8), (37, 131, 9), (0, 3, 2), (3, 2, 0)], y, host=host
    )


@on_every_level
def test_product_of_several_blocks(host):
    g = Graph()
    y = g.add("MatMul", g.open_input(a, b, 1031), g.weights(1031, 97))
    g.check_at([(1, 1), (1, 2), (3, 1), (3, 211), (0, 4)], y, host=host)


@on_every_level
def test_convolutions(host):
    g = Graph()
    y = g.conv(g.conv(g.open_input(a, 9, b, c), 19, (3, 3), stride=2), 19, (3, 3), group=19)
    g.check_at([(1, 1, 1), (2, 7, 33), (3, 16, 4)], y, host=host)


def test_winograd_with_an_open_batch():
    g = Graph()
    y = g.conv(g.open_input(a, 33, 13, 19), 49, (3, 3))
    assert has_winograd_filters(g.check_at([(1,), (3,)], y))


def test_winograd_with_an_open_height_and_width():
    g = Graph()
    y = g.conv(g.open_input(a, 33, b, c), 49, (3, 3))
    assert has_winograd_filters(g.check_at([(1, 1, 1), (2, 8, 13), (1, 7, 4)], y))


def gathers(artifact):
    """Whether some kernel builds a vector of floats from single lanes."""
    return "float %" in "".join(re.findall(r"insertelement .*, i32 1\n", llvm_text(artifact)))


@on_every_level
def test_transposing_by_tiles_or_in_less_than_one(host):
    g = Graph()
    y = g.add("Relu", g.add("Transpose", g.open_input(a, b, c), perm=(0, 2, 1)))
    cases = (2, 37, 19), (1, 16, 32), (3, 1, 40), (2, 40, 3), (1, 0, 20)
    assert not gathers(g.check_at(cases, y, host=host))


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
@pytest.mark.parametrize("pads", [(0, 2, 0, 2), (1, 0, 2, 3)])
def test_only_the_margins_of_a_padded_row_are_gathered(mode, pads):
    g = Graph()
    y = g.add("Pad", g.open_input(a, b), pads=pads, mode=mode)
    artifact = g.check_at([(3, width) for width in (1, 2, 3, 4, 8, 9, 37)], y, host=BASELINE)
    assert "load <4 x float>" in llvm_text(artifact)


@on_every_level
def test_windows_by_tiles_and_at_their_edges(host):
    g = Graph()
    x = g.open_input(a, 3, b, c)
    window = {"kernel_shape": (3, 3), "dilations": (1, 1), "pads": (1, 2, 2, 1)}
    pools = [g.add("MaxPool", x, strides=(2, 2), **window)]
    pools.append(g.add("AveragePool", x, strides=(1, 3), **window))
    g.check_at([(1, 1, 1), (2, 6, 33), (1, 23, 70), (1, 11, 32)], *pools, host=host)


@on_every_level
def test_strided_and_repeated_lanes_are_shuffled(host):
    g = Graph()
    x = g.open_input(a, b)
    cuts = [(0, b, 2), (b - 1, -1, -1)]
    views = [g.add("Slice", x, axes=(1,), starts=(s,), ends=(e,), steps=(n,)) for s, e, n in cuts]
    twice = g.add("Expand", g.add("Reshape", x, shape=(a, b, 1)), shape=(a, b, 2))
    views.append(g.add("Neg", g.add("Reshape", twice, shape=(a, 2 * b))))
    assert not gathers(g.check_at([(2, 1), (3, 31), (1, 32), (2, 77)], *views, host=host))


@on_every_level
def test_reducing_down_columns_and_within_a_vector(host):
    g = Graph()
    wide, pairs = g.open_input(a, b), g.open_input(a, b, 2)
    results = [g.add("Softmax", wide, axis=0), g.add("Softmax", pairs, axis=2)]
    results.append(g.add("ReduceMax", pairs, axes=(0, 2)))
    g.check_at([(1, 1), (19, 64), (5, 157)], *results, host=host)
