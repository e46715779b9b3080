"""Which ops share a kernel."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import byoc
from byoc.lowering.cpu.machine import Machine
from byoc.lowering.cpu.module import lower_region
from core_ir.types import DType
from support.host import Graph, llvm_text, on_every_level

SIZES = st.sampled_from([5, 1, 2, 16, 19, 40])


def kernels(graph, *results):
    steps = lower_region(graph.module(*results).main, Machine(32, 16, 2**19)).steps
    return [" ".join(sorted({origin.op for origin in step.origins})) for step in steps]


def test_a_product_takes_its_bias_activation_and_residual():
    g = Graph()
    x = g.input(8, 16)
    y = g.add("Add", g.add("MatMul", x, g.weights(16, 16)), g.weights(16))
    y = g.add("Sub", g.add("Mul", y, g.add("Sigmoid", y)), x)
    assert kernels(g, y) == ["Add MatMul Mul Sigmoid Sub"]


def test_an_epilogue_ends_at_a_value_that_is_needed_elsewhere():
    g = Graph()
    y = g.add("Relu", g.add("MatMul", g.input(8, 16), g.weights(16, 16)))
    assert kernels(g, y, g.add("Neg", y)) == ["MatMul Relu", "Neg"]


def test_a_normalisation_is_one_kernel_with_what_comes_before_and_after():
    g = Graph()
    y = g.add("Add", g.input(8, 16), g.input(16))
    y = g.add("LayerNormalization", y, g.weights(16), g.weights(16), axis=1)
    assert kernels(g, g.add("Tanh", y)) == ["Add LayerNormalization Tanh"]


def test_a_reduction_takes_its_producers():
    g = Graph()
    y = g.add("ReduceSum", g.add("Abs", g.input(8, 16)), axes=(0,), keepdims=False)
    assert kernels(g, y) == ["Abs ReduceSum"]


def test_work_is_not_repeated_for_a_broadcast():
    g = Graph()
    assert kernels(g, g.add("Add", g.input(8, 16), g.add("Exp", g.input(16)))) == ["Exp", "Add"]


def test_views_are_never_copied():
    g = Graph()
    heads = g.add("Transpose", g.add("Reshape", g.input(8, 32), shape=(8, 2, 16)), perm=(1, 0, 2))
    mixed = g.add("Transpose", g.add("MatMul", heads, g.weights(2, 16, 16)), perm=(1, 0, 2))
    y = g.add("MatMul", g.add("Reshape", mixed, shape=(8, 32)), g.weights(32, 4))
    assert kernels(g, y) == ["MatMul Reshape Transpose"] * 2


def overwritable(graph, result):
    """The inputs whose memory the one kernel could use for its result."""
    (step,) = lower_region(graph.module(result).main, Machine(32, 16, 2**19)).steps
    arguments = dict(zip(step.kernel.buffers[1:], step.arguments[1:], strict=True))
    return sorted(a.position for b, a in arguments.items() if b in step.kernel.overlapping)


def test_only_an_input_that_is_read_where_the_result_is_written_may_be_overwritten():
    g = Graph()
    x, y, z, row = g.input(2, 2), g.input(2, 2), g.input(2, 2), g.input(2)
    mirrored = g.add("Add", z, g.add("Transpose", z, perm=(1, 0)))
    assert overwritable(g, g.add("Sum", x, y, mirrored, row)) == [0, 1]


@pytest.mark.parametrize(("rows", "expected"), [(12, [1]), (211, [])])
def test_a_residual_may_be_overwritten_unless_tiles_overlap(rows, expected):
    g = Graph()
    product = g.add("MatMul", g.input(rows, 16), g.weights(16, 16))
    assert overwritable(g, g.add("Add", product, g.input(rows, 16))) == expected


@pytest.mark.parametrize("op", ["Neg", "Transpose"])
def test_a_long_chain_stays_within_the_recursion_limit(op):
    g = Graph()
    y = g.input(3, 2)
    for _ in range(1501):
        y = g.add(op, y, **({"perm": (1, 0)} if op == "Transpose" else {}))
    assert 1 < len(kernels(g, y)) < 100


def grow(g, draw, values):
    """One more node, on shapes of three axes."""
    x = draw(st.sampled_from(values[::-1]))
    axis = draw(st.integers(0, 2))
    size = x.shape[axis]
    fitting = [
        v
        for v in values
        if all(a == b or 1 in (a, b) for a, b in zip(v.shape, x.shape, strict=True))
    ]
    other = draw(st.sampled_from(fitting[::-1]))
    along = tuple(int(a == axis) for a in range(3))
    choices = [
        lambda: g.add("Tanh", x),
        lambda: g.add("Add", x, other),
        lambda: g.add("Mul", x, g.add("Sigmoid", other)),
        lambda: g.add("Max", x, g.weights(x.shape[2])),
        lambda: g.add("ReduceMean", x, axes=(axis,)),
        lambda: g.add("ReduceMax", x, axes=tuple(sorted({axis, 2}))),
        lambda: g.add("Softmax", x, axis=axis),
        lambda: g.add("Transpose", x, perm=tuple(draw(st.permutations(range(3))))),
        lambda: g.add("Reshape", x, shape=tuple(draw(st.permutations(x.shape)))),
        lambda: g.add("Concat", x, g.add("Neg", x), axis=axis),
        lambda: g.add("Slice", x, starts=(size // 2,), ends=(size,), axes=(axis,), steps=(2,)),
        lambda: g.add("Pad", x, pads=along * 2),
        lambda: g.add(
            "Gather",
            x,
            g.add("Mod", g.input(3, dtype="int64"), g.scalar(size, DType.INT64)),
            axis=axis,
        ),
        lambda: g.add("MatMul", x, g.weights(x.shape[2], draw(SIZES))),
        lambda: g.add("MatMul", x, g.add("Transpose", x, perm=(0, 2, 1))),
        lambda: g.conv(x, draw(SIZES), (3,)),
        lambda: g.conv(x, x.shape[1], (3,), group=x.shape[1]),
    ]
    return choices[draw(st.integers(0, len(choices) - 1))]()


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_any_mix_of_views_reductions_and_products_is_right(data):
    g = Graph()
    values = [g.input(*(data.draw(SIZES) for _ in range(3)))]
    for _ in range(data.draw(st.integers(2, 9))):
        values.append(grow(g, data.draw, values))
    g.check(values[-1], *data.draw(st.lists(st.sampled_from(values), max_size=2)))


@on_every_level
def test_a_last_vector_of_one_narrowed_lane_writes_nothing_beyond(host):
    """The pool finishes each of its rows after it has begun the next."""
    g = Graph()
    window = {"kernel_shape": (2,), "strides": (1,), "dilations": (1,), "pads": (1, 0)}
    pools = [g.add("MaxPool", g.input(1, 2, 17, dtype="int32"), **window) for _ in range(2)]
    g.check(
        *map(lambda x, to: g.add("Cast", x, to=to), pools, (DType.INT8, DType.INT16)), host=host
    )


@on_every_level
def test_rows_reduced_side_by_side(host):
    """Their number is odd, so the last ones repeat a row that holds a carried value."""
    g = Graph()
    x = g.input(3, 23, 131)
    largest = g.add("ReduceMax", g.input(17, 500, dtype="float64"), axes=(1,))
    g.check(g.add("Softmax", x, axis=2), g.add("ReduceMin", x, axes=(2,)), largest, host=host)


@on_every_level
@pytest.mark.parametrize("dtype", ["float32", "int8", "float64"])
@pytest.mark.parametrize(
    ("shape", "perm"), [((16, 32), (1, 0)), ((2, 37, 3, 7), (0, 2, 3, 1)), ((5, 3, 9), (2, 1, 0))]
)
def test_transposing_by_tiles(host, dtype, shape, perm):
    g = Graph()
    x = g.add("Transpose", g.input(*shape, dtype=dtype), perm=perm)
    artifact = g.check(g.add("Add", x, g.input(x.shape[-1], dtype=dtype)), host=host)
    if dtype != "float64":  # some levels hold too few of those for a tile
        assert re.search(r"shufflevector .* <i32 0, i32 \d+", llvm_text(artifact))


@pytest.mark.parametrize("group", [1, 2, 16])
def test_a_convolution_writes_the_result_that_transposes_it(group):
    g = Graph()
    x = g.add("Transpose", g.input(2, 5, 6, 16), perm=(0, 3, 1, 2))
    y = g.add("Transpose", g.conv(x, 16, (1, 1), group=group), perm=(0, 2, 3, 1))
    assert kernels(g, y) == ["Conv Transpose"]
    assert len(lower_region(g.module(y).main, Machine(0, 16, 2**15, saves_memory=True)).steps) == 1
    g.check(y)


@pytest.mark.parametrize("rows", [7, 70])
def test_an_index_that_a_reduction_gives_is_checked_in_every_lane(rows):
    g = Graph()
    x, table = g.input(4, rows), g.input(3, rows)
    g.feeds[x.name][3] = -9
    artifact = g.check(g.add("GatherElements", table, g.add("ArgMax", x, axis=0), axis=0))
    g.feeds[x.name][3, -1] = 9
    with byoc.load(artifact) as model, pytest.raises(byoc.RunError, match="out of range"):
        model.run(g.feeds)
