"""Products whose weights stay narrow in memory."""

import numpy as np
import pytest

import byoc
from byoc.lowering.cpu.encoded_gemm import _row_tiles
from core_ir.dim import bounds, symbol
from core_ir.graph import Constant
from core_ir.loops.builder import LoopBuilder
from support.host import BASELINE, Graph, on_every_integer_level, on_every_level

ROWS = [(0,), (1,), (2,), (3,), (17,), (203,)]


def quantised(g, depth, columns, bits=4, block=32, zeros=False, dtype="float32"):
    """The weights and the attributes of a MatMulNBits."""
    blocks = -(-depth // block)

    def random_bytes(name, *shape):
        return Constant.of(f"{name}{len(g.nodes)}", g.random.integers(256, size=shape, dtype="u1"))

    operands = [
        random_bytes("levels", columns, blocks, block * bits // 8),
        g.weights(columns, blocks, dtype=dtype),
        random_bytes("zeros", columns, -(-blocks * bits // 8)) if zeros else None,
    ]
    return operands, {"bits": bits, "block_size": block}


def product(g, x, columns, rounds=False, **encoding):
    operands, attrs = quantised(g, x.shape[-1], columns, **encoding)
    return g.add("MatMulNBits", x, *operands, **attrs, rounds_activations=rounds)


def stored_bytes(artifact):
    return sum(tensor.nbytes for tensor in artifact.report.constants.values())


def is_encoded(artifact):
    return any(t.dtype == "int32" and len(t.shape) == 4 for t in artifact.report.constants.values())


@pytest.mark.parametrize(("rounds", "zeros"), [(False, True), (True, False)])
def test_products_of_the_same_rows_and_format_share_one_stream(rounds, zeros):
    g = Graph()
    x, same = g.open_input(symbol("a"), 75), {"rounds": rounds, "zeros": zeros}
    siblings = [product(g, x, columns, **same) for columns in (37, 16, 5)]
    other_bits, other_rows = (
        product(g, x, 9, bits=8, **same),
        product(g, g.add("Neg", x), 9, **same),
    )
    results = [g.add("Relu", y) for y in (*siblings, other_bits, other_rows)]
    artifact = g.check_at(ROWS, *results, product(g, x, 11, **same))
    streams = [t for t in artifact.report.constants.values() if t.dtype == "int32"]
    assert len(streams) == 4, "the siblings', the other two, and that of a result"


def test_siblings_of_float16_share_one_stream():
    g = Graph()
    x = g.input(2, 64, dtype="float16")
    artifact = g.check(*(g.add("Relu", product(g, x, n, dtype="float16")) for n in (8, 5)))
    assert len(artifact.report.constants) == 1


def test_a_weight_that_two_products_read_is_stored_once():
    g = Graph()
    y, (shared, attrs) = g.input(2, 64), quantised(g, 64, 64)
    for _ in range(2):
        y = g.add("Add", g.add("MatMulNBits", y, *shared, **attrs), product(g, y, 64))
    assert stored_bytes(g.check(y)) == 3 * (shared[0].data.nbytes + shared[1].data.nbytes)


def test_a_siblings_scales_are_replaced_for_all_their_readers_or_none():
    g = Graph()
    x = g.input(2, 64)
    results = [g.add("Relu", product(g, x, n)) for n in (8, 5)]
    scales = g.nodes[0].operands[2]
    artifact = g.check(*results, g.add("Add", g.input(8, 2), scales))
    with pytest.raises(byoc.ByocError, match="cannot be replaced"):
        byoc.load(artifact, constants={scales.name: scales.data * 2})


def test_merged_weights_are_told_apart_whatever_their_names():
    g, results = Graph(), []
    for names in (("a+b", "c"), ("a", "b+c")):
        x = g.input(2, 20)
        for name in names:
            (levels, scales, _), attrs = quantised(g, 20, 4, block=6)
            y = g.add("MatMulNBits", x, levels, Constant.of(name, scales.data), **attrs)
            results.append(g.add("Relu", y))
    g.check(*results)


@on_every_integer_level
@pytest.mark.parametrize(("bits", "zeros"), [(4, False), (8, True)])
def test_rounded_activations_at_any_number_of_rows(host, bits, zeros):
    g = Graph()
    y = product(g, g.open_input(symbol("a"), 75), 37, rounds=True, bits=bits, zeros=zeros)
    assert is_encoded(g.check_at(ROWS, g.add("Add", y, g.weights(37)), host=host))


@on_every_level
def test_float_activations_at_any_number_of_rows(host):
    g = Graph()
    y = product(g, g.open_input(symbol("a"), 300), 37)
    assert is_encoded(g.check_at(ROWS, g.add("Relu", y), host=host))


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize(
    ("bits", "block", "zeros", "rows"),
    [(2, 16, True, 1), (2, 64, False, 7), (4, 256, True, 5), (4, 24, False, 2), (8, 16, False, 13)],
)
def test_each_encoding(bits, block, zeros, rows, rounds):
    g = Graph()
    x = g.add("Transpose", g.input(270, rows), perm=(1, 0))
    assert is_encoded(g.check(product(g, x, 33, rounds, bits=bits, block=block, zeros=zeros)))


@pytest.mark.parametrize("host", [BASELINE, "c"])
def test_blocks_that_are_no_whole_words_are_computed_in_parts(host):
    g = Graph()
    assert not is_encoded(
        g.check(product(g, g.input(3, 20), 5, True, block=6, zeros=True), host=host)
    )


def test_blocks_of_zeros_and_a_nan_among_rounded_activations():
    g = Graph()
    x = g.input(3, 64)
    g.feeds[x.name][0, :32], g.feeds[x.name][1, 40] = 0, np.nan
    g.check(product(g, x, 5, rounds=True))


def test_products_of_one_input_round_it_once():
    def kernels(count):
        g = Graph()
        x = g.input(2, 64)
        artifact = g.check(*(product(g, x, 8, rounds=True) for _ in range(count)), host=BASELINE)
        return len(artifact.program.instructions)

    assert kernels(3) == kernels(1) + 2


def narrow_floats(g, shape, kind):
    values = g.noise(shape, "f4")
    if kind == "bfloat16":
        return Constant.of("w", (values.view("u4") & 0xFFFF0000).view("f4"))
    return Constant.of("w", values.astype(kind).astype("f4"))


@pytest.mark.parametrize(("kind", "size"), [("bfloat16", 2), ("float16", 2), ("float32", 4)])
def test_floats_are_stored_in_16_bits_where_that_is_exact(kind, size):
    g = Graph()
    weights = narrow_floats(g, (250, 280), kind)
    artifact = g.check_at(ROWS, g.add("Gemm", g.open_input(symbol("a"), 280), weights, transB=True))
    assert round(stored_bytes(artifact) / weights.data.size) == size
    with pytest.raises(byoc.ByocError, match="cannot be replaced"):
        byoc.load(artifact, constants={"w": weights.data})


def test_one_float_that_16_bits_cannot_hold_keeps_them_all_wide():
    g = Graph()
    values = narrow_floats(g, (300, 300), "bfloat16").data.copy()
    values[-1, -1] = 1 + 2**-20
    assert not is_encoded(g.check(g.add("MatMul", g.input(1, 300), Constant.of("w", values))))


def test_a_float16_model_keeps_its_size():
    g = Graph()
    x = g.input(5, 288, dtype="float16")
    y = g.add("MatMul", x, g.weights(288, 256, dtype="float16"))
    assert stored_bytes(g.check(y)) == 2 * 288 * 256
    assert is_encoded(g.check(product(g, x, 9, dtype="float16")))


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_tied_embedding_of_levels_is_stored_once(bits):
    g = Graph()
    (levels, scales, _), attrs = quantised(g, 256, 1024, bits)
    ids, table = g.input(2, 3, dtype="int64"), Constant.of("table", levels.data.reshape(1024, -1))
    g.feeds[ids.name][0] = -1, 0, 517
    rows = (g.add("Gather", each, ids) for each in (table, scales))
    x = g.add("DequantizeNBits", *rows, length=256, **attrs)
    artifact = g.check(x, g.add("MatMulNBits", x, levels, scales, **attrs))
    assert stored_bytes(artifact) == levels.data.nbytes + scales.data.nbytes


@pytest.mark.parametrize("kind", ["bfloat16", "float16"])
def test_a_tied_embedding_of_floats_is_stored_once(kind):
    g = Graph()
    table = narrow_floats(g, (1024, 64), kind)
    x = g.add("Gather", table, g.input(5, dtype="int64"))
    artifact = g.check(x, g.add("MatMul", x, Constant.of("head", table.data.T.copy())))
    assert stored_bytes(artifact) == table.data.nbytes // 2


def test_an_embedding_that_differs_in_one_element_is_not_tied():
    g = Graph()
    table, ids = narrow_floats(g, (1024, 64), "bfloat16"), g.input(2, dtype="int64")
    head = table.data.T.copy()
    g.feeds[ids.name][0], head[-1, -1] = 1023, 64
    x = g.add("Gather", table, ids)
    assert is_encoded(g.check(x, g.add("MatMul", x, Constant.of("head", head))))


@pytest.mark.parametrize("count", [1, 5, 7, 15])
def test_no_tile_reads_a_row_after_the_last(count):
    rows = [row for _, tile in _row_tiles(LoopBuilder(), 0, count, (6, 4)) for row in tile]
    assert max(bounds(row)[1] for row in rows) == count - 1
