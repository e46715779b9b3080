"""Each GPU schedule in the simulator, at sizes on both sides of a warp, a block and a tile."""

import re

import numpy as np
import pytest

from byoc.lowering.gpu import why_sequential
from byoc_cutlass.kernels import to_cuda
from byoc_cutlass.modules import DeviceKernel
from core_ir.dim import symbol
from core_ir.errors import PluginError, RunError
from core_ir.evaluate import evaluate
from core_ir.graph import Value
from core_ir.types import DType, TensorType
from support.cuda_loops import build, simulated
from support.cutlass import machine_opcodes
from support.host import Graph, assert_close
from support.launching import needs_simulator

a, b = map(symbol, "ab")


def kernels(g, *results):
    return to_cuda(g.module(*results).main).kernels


def teams(g, *results):
    return [kernel.loops.body[0].team for kernel in kernels(g, *results)]


def check(g, *results):
    module = g.module(*results)
    with simulated(build(module)) as model:
        assert_close(model.run(g.feeds), evaluate(module, g.feeds))


def open_input(g, *shape, dtype=DType.FLOAT32):
    g.params.append(Value(f"x{len(g.params)}", TensorType(dtype, shape)))
    return g.params[-1]


def layer_norm(g, x):
    scale, bias = g.weights(x.shape[-1]), g.weights(x.shape[-1])
    return g.add("LayerNormalization", x, scale, bias, axis=x.rank - 1, epsilon=1e-5)


@needs_simulator
@pytest.mark.parametrize(
    ("shape", "axis", "team"),
    [
        ((300, 7), 1, 1),
        ((9, 33), 1, 32),
        ((3, 777), 1, 256),
        ((2, 40, 70), 1, 1),
        ((300, 3), 0, 256),
    ],
)
def test_softmax_is_one_kernel(shape, axis, team):
    g = Graph()
    y = g.add("Softmax", g.add("Add", g.input(*shape), g.input(shape[-1])), axis=axis)
    assert teams(g, y) == [team]
    check(g, y)


@needs_simulator
@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        *(("ReduceMax", dtype) for dtype in ("bool", "int8", "float16")),
        ("ReduceMin", "uint32"),
        *(("ReduceSum", dtype) for dtype in ("int64", "float64")),
    ],
)
def test_shuffles_and_shared_memory_carry_every_width(op, dtype):
    g = Graph()
    y = g.add(op, g.input(3, 301, dtype=dtype), axes=(1,), keepdims=False)
    g.feeds["x0"][:2] = 0
    g.feeds["x0"][1, 299] = 1
    assert teams(g, y) == [256]
    check(g, y)


@needs_simulator
@pytest.mark.parametrize(
    ("shape", "perm", "team"),
    [
        ((2, 37, 5, 7), (0, 2, 3, 1), 256),
        ((2, 5, 7, 37), (0, 3, 1, 2), 256),
        ((1, 3, 9, 9), (0, 2, 3, 1), 1),
        ((2, 17, 3, 20), (0, 2, 1, 3), 1),
    ],
)
def test_a_transposition_takes_tiles_if_it_changes_a_long_contiguous_axis(shape, perm, team):
    g = Graph()
    y = g.add("Transpose", g.add("Relu", g.input(*shape)), perm=perm)
    assert teams(g, y) == [team]
    check(g, y)


@needs_simulator
def test_a_pool_between_transpositions_is_one_kernel_that_runs_channels_last():
    g = Graph()
    x = g.add("Transpose", g.input(1, 9, 11, 19), perm=(0, 3, 1, 2))
    window = {"strides": (2, 2), "dilations": (1, 1), "pads": (1,) * 4, "group": 19}
    pooled = g.add("Conv", x, g.weights(19, 1, 3, 3), **window)
    y = g.add("Transpose", g.add("Relu", pooled), perm=(0, 2, 3, 1))
    (kernel,) = kernels(g, y)
    assert "b0[i0] = " in kernel.source.text
    check(g, y)


@needs_simulator
def test_symbolic_sizes():
    g = Graph()
    x = open_input(g, a, b)
    total = g.add("ReduceSum", x, axes=(0, 1), keepdims=True)
    turned = g.add("Transpose", x, perm=(1, 0))
    module = g.module(g.add("Softmax", x, axis=1), total, turned, g.add("Concat", x, x, axis=1))
    with simulated(build(module)) as model:
        for shape in [(1, 1), (9, 33), (35, 300), (0, 3), (3, 0)]:
            feeds = {"x0": g.noise(shape, "f4")}
            assert_close(model.run(feeds), evaluate(module, feeds))


@needs_simulator
@pytest.mark.parametrize(("length", "team"), [(40, 32), (300, 256)])
def test_a_thread_that_fails_does_not_leave_its_team_waiting(length, team):
    g = Graph()
    picked = g.add("Gather", g.input(9), g.input(3, length, dtype="int64"), axis=0)
    y = layer_norm(g, picked)
    assert teams(g, y) == [team]
    check(g, y)
    wrong = g.feeds["x1"].copy()
    wrong[1, 35] = 2**40
    with simulated(build(g.module(y))) as model:
        with pytest.raises(RunError, match="index"):
            model.run({**g.feeds, "x1": wrong})
        assert np.isfinite(model.run(g.feeds)[0]).all()


def vector_cases():
    def flat(g):
        return g.add("Cast", g.add("Relu", g.input(7, 301)), to=DType.FLOAT16)

    def halves(g):
        return g.add("Add", g.input(33, 72, dtype="float16"), g.input(72, dtype="float16"))

    def pool(g):
        x = g.add("Transpose", g.input(1, 19, 21, 12), perm=(0, 3, 1, 2))
        window = {"kernel_shape": (3, 3), "strides": (2, 2), "dilations": (1, 1), "pads": (1,) * 4}
        return g.add("Transpose", g.add("MaxPool", x, **window), perm=(0, 2, 3, 1))

    def embedded(g):
        return layer_norm(g, g.add("Gather", g.weights(9, 200), g.input(5, dtype="int64"), axis=0))

    def masked(g):
        x, flags = g.input(9, 128), g.input(9, 128, dtype="bool")
        return g.add("Softmax", g.add("Where", flags, x, g.input(9, 1)), axis=1)

    return [flat, halves, pool, embedded, masked]


@needs_simulator
@pytest.mark.parametrize("case", vector_cases())
def test_contiguous_elements_are_loaded_16_bytes_at_a_time(case, tmp_path):
    g = Graph()
    y = case(g)
    code = DeviceKernel.of(kernels(g, y)[-1].module("sm_80"))
    assert re.search(r"ld\.global(\.nc)?\.v4\.[fub]32", code.ptx)
    assert not machine_opcodes(code.cubin, tmp_path) & {"LDL", "STL"}
    check(g, y)


@needs_simulator
def test_open_sizes_load_vectors_where_those_turn_out_aligned():
    g = Graph()
    x = open_input(g, a, b)
    shifted = g.add("Slice", x, axes=(1,), starts=(1,), ends=(b,), steps=(1,))
    results = g.add("Add", x, open_input(g, b)), g.add("Softmax", x, axis=1), g.add("Neg", shifted)
    for kernel in kernels(g, *results):
        assert re.search(r"ld\.global(\.nc)?\.v4", DeviceKernel.of(kernel.module("sm_80")).ptx)
    with simulated(build(module := g.module(*results))) as model:
        for rows, length in [(3, 8), (5, 1), (9, 34), (4, 1027)]:
            feeds = {"x0": g.noise((rows, length), "f4"), "x1": g.noise(length, "f4")}
            assert_close(model.run(feeds), evaluate(module, feeds))


@needs_simulator
@pytest.mark.parametrize(
    ("op", "shape", "attrs", "launches"),
    [
        ("ReduceSum", (131, 257), {"axes": (0, 1), "keepdims": False}, 2),
        ("ReduceMax", (20_001, 3), {"axes": (0,), "keepdims": True}, 2),
        ("Softmax", (2, 20_003), {"axis": 1}, 3),
        ("ArgMax", (1, 20_000), {"axis": 1}, 3),
    ],
)
def test_a_few_long_rows_are_shared_among_blocks(op, shape, attrs, launches, tmp_path):
    g = Graph()
    y = g.add(op, g.input(*shape), **attrs)
    found = kernels(g, y)
    assert len(found) == launches
    assert found[0].launch.blocks >= 4
    for kernel in found:
        cubin = DeviceKernel.of(kernel.module("sm_80")).cubin
        assert not machine_opcodes(cubin, tmp_path) & {"LDL", "STL"}
    check(g, y)


def test_rows_that_fill_the_device_keep_one_block_each():
    g = Graph()
    (kernel,) = kernels(g, g.add("Softmax", open_input(g, 128, 50_000), axis=1))
    assert kernel.launch.blocks == 128


def test_embeddings_are_read_along_the_table_however_many_tokens_there_may_be():
    g = Graph()
    rows = g.add("Gather", g.weights(50, 384), open_input(g, a, b, dtype=DType.INT64), axis=0)
    assert teams(g, layer_norm(g, rows)) == [32]


def test_indices_have_32_bits_only_where_all_are_known_to_fit():
    def index_type(*shape):
        g = Graph()
        (kernel,) = kernels(g, g.add("Relu", open_input(g, *shape)))
        return next(line for line in kernel.source.text.splitlines() if " i0 = " in line).split()[1]

    assert index_type(2**15, 2**15) == "int32_t"
    assert index_type(2**16, 2**15 + 1) == index_type(a, 4) == "int64_t"


def test_kernels_of_equal_code_have_one_symbol_however_many_blocks_they_have():
    g = Graph()
    shapes = [(2, 2048), (3, 2048), (2, 4096)]
    one, taller, wider = kernels(g, *(layer_norm(g, g.input(*shape)) for shape in shapes))
    assert one.symbol == taller.symbol != wider.symbol
    assert (one.call.dims[0], taller.call.dims[0]) == (2, 3)


def test_sequential_loops_are_declined_and_would_be_refused_as_host_code():
    g = Graph()
    y = g.add("NonZero", g.add("Relu", g.input(5)), count=2)
    assert [why_sequential(node) for node in g.nodes] == [
        None,
        "NonZero is defined by sequential loops, which one thread would have to run",
    ]
    with pytest.raises(PluginError, match=r"host code of \w+ writes b0, which is in the device's"):
        kernels(g, y)
