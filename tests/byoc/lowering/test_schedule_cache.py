"""A group that is like an earlier one reuses its kernels, and no other does."""

import pytest

from byoc.lowering.cpu.machine import Machine
from byoc.lowering.cpu.module import lower_region
from byoc.lowering.cpu.schedule_cache import ScheduleCache
from core_ir.dim import symbol
from core_ir.types import DType
from support.host import Graph

pytestmark = pytest.mark.usefixtures("no_cache")


def dense_layers(g):
    x = g.input(3, 8)
    for _ in range(4):
        x = g.add("Tanh", g.add("Add", g.add("MatMul", x, g.weights(8, 8)), g.weights(8)))
    return [x]


def convolutions(g):
    """The first reads another layout than the rest, and each pads a copy of its input."""
    x = g.input(1, 4, 5, 5)
    for _ in range(4):
        x = g.conv(x, 4, (3, 3), group=4)
    return [x]


def other_scalars(g):
    x = g.input(5)
    return [g.add("Mul", x, g.scalar(factor, DType.FLOAT32)) for factor in (2.0, 3.0, 0.0, -0.0)]


def other_aliases(g):
    a, b, w = g.input(5), g.input(5), g.weights(5)
    return [g.add("Sub", *pair) for pair in [(a, a), (a, b), (b, a), (a, w), (w, a), (b, w)]]


def other_views(g):
    x, w = g.input(4, 4), g.weights(4, 4)
    flipped = g.add("Transpose", x, perm=(1, 0))
    return [g.add("MatMul", *pair) for pair in [(x, w), (flipped, w), (x, flipped), (x, x)]]


def test_like_layers_share_a_kernel_and_keep_their_own_weights_and_origins():
    g = Graph()
    steps = lower_region(g.module(*dense_layers(g)).main, Machine(32, 16, 2**19)).steps
    assert steps[1].kernel is steps[2].kernel
    assert set(steps[1].arguments) & set(steps[2].arguments) == {steps[1].arguments[0]}
    assert {origin.node for origin in steps[2].origins} == {"node6", "node7", "node8"}


@pytest.mark.parametrize(
    "graph", [dense_layers, convolutions, other_scalars, other_aliases, other_views]
)
def test_the_artifact_is_that_of_scheduling_each_group(graph, monkeypatch, tmp_path):
    g = Graph()
    results = graph(g)
    g.check(*results).save(tmp_path / "repeated")
    monkeypatch.setattr(ScheduleCache, "lower", lambda self, *use: self._lower(*use))
    g.check(*results).save(tmp_path / "each")
    assert (tmp_path / "repeated").read_bytes() == (tmp_path / "each").read_bytes()


def test_groups_that_differ_only_in_the_names_of_their_sizes_share_their_kernels():
    g = Graph()
    a, b, c = map(symbol, "abc")
    results = [
        g.add("MatMul", g.add("Softmax", g.open_input(*shape), axis=1), g.open_input(shape[1], 9))
        for shape in [(a, b), (b, c), (c, a)]
    ]
    g.check_at([(3, 20, 41), (30, 1, 7)], *results)
    steps = lower_region(g.module(*results).main, Machine(32, 16, 2**19)).steps
    assert 3 * len({id(step.kernel) for step in steps}) == len(steps)
