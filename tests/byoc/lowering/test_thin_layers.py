"""Products of a few rows, reductions down columns, and norms of groups of channels."""

import pytest

from byoc.lowering.cpu.machine import Machine
from byoc.lowering.cpu.module import lower_region
from core_ir.dim import symbol
from core_ir.graph import Constant
from core_ir.types import DType
from support.host import BASELINE, Graph

a, b, c = map(symbol, "abc")


def kernels(g, result):
    return len(lower_region(g.module(result).main, Machine(32, 16, 2**16)).steps)


def attention(g, q, k, v):
    scores = g.add("MatMul", q, g.add("Transpose", k, perm=(0, 2, 1)))
    return g.add("Add", g.add("MatMul", g.add("Softmax", scores, axis=2), v), q)


@pytest.mark.parametrize(("queries", "expected"), [(1, 3), (4, 3), (5, 5)])
def test_keys_and_values_are_packed_only_for_many_queries(queries, expected):
    g = Graph()
    y = attention(g, g.input(3, queries, 20), g.input(3, 37, 20), g.input(3, 37, 20))
    assert kernels(g, y) == expected
    g.check(y)


def test_each_run_takes_the_kernels_that_suit_its_queries():
    g = Graph()
    y = attention(g, g.open_input(a, b, 20), g.open_input(a, c, 20), g.open_input(a, c, 20))
    g.check_at([(2, 1, 37), (1, 4, 3), (3, 5, 70), (1, 0, 9), (1, 13, 1)], y)


@pytest.mark.parametrize("rows", [2, a])
def test_weights_of_bytes_are_dequantised_in_registers(rows):
    g = Graph()
    scales = Constant.of("scales", abs(g.noise((3, 21), "f4")))
    w = g.add("DequantizeLinear", g.weights(48, 21, dtype="int8"), scales, axis=0, block_size=16)
    y = g.add("MatMul", g.open_input(rows, 48), w)
    assert kernels(g, y) == (1 if rows == 2 else 4)
    g.check_at([(1,), (9,)], y)


def test_dequantised_weights_that_are_broadcast_over_a_batch():
    g = Graph()
    w = g.add("DequantizeLinear", g.weights(48, 21, dtype="int8"), g.scalar(0.5, DType.FLOAT32))
    g.check(g.add("MatMul", g.input(3, 2, 48), g.add("Expand", w, shape=(3, 48, 21))))


@pytest.mark.parametrize(("width", "expected"), [(300, 2), (30, 1)])
def test_a_wide_matrix_is_reduced_in_bands_of_rows(width, expected):
    g = Graph()
    y = g.add("ReduceL2", g.add("Tanh", g.input(2, 7, 41, width)), axes=(1, 2))
    assert kernels(g, y) == expected
    g.check(y, host=BASELINE)


@pytest.mark.parametrize("length", [2503, b])
def test_a_long_row_is_reduced_in_pieces(length):
    g = Graph()
    y = g.add("Softmax", g.open_input(2, length), axis=1)
    g.check_at([(0, 1), (0, 31), (0, 1000)], y)


def test_bands_of_an_open_number_of_rows():
    g = Graph()
    x = g.open_input(a, b)
    results = g.add("ReduceMax", x, axes=(0,)), g.add("MatMul", g.open_input(a), x)
    g.check_at([(1, 1), (16, 5), (37, 300), (0, 3)], *results)


@pytest.mark.parametrize("groups", [1, 4, 12])
def test_a_norm_of_groups_reads_channels_where_they_lie(groups):
    g = Graph()
    x = g.conv(g.open_input(a, 3, b, c), 24, (1, 1))
    rows = g.add("Reshape", x, shape=(a, groups, 24 // groups * b * c))
    y = g.add("InstanceNormalization", rows, g.weights(groups), g.weights(groups))
    y = g.conv(g.add("Reshape", y, shape=x.shape), 8, (1, 1))
    assert kernels(g, y) == 4  # the last puts the result's channels first, and none copies before
    g.check_at([(1, 2, 1), (2, 5, 7)], y)
