"""Each schedule, compiled once and run at sizes on both sides of its tiles."""

import byoc
from core_ir.dim import Symbol, evaluate, symbol
from core_ir.evaluate import evaluate as reference
from core_ir.graph import Value
from core_ir.types import DType, TensorType
from support.host import Graph, assert_close, has_winograd_filters, on_every_level

a, b, c = map(symbol, "abc")


def open_input(g, *shape):
    g.params.append(Value(f"x{len(g.params)}", TensorType(DType.FLOAT32, shape)))
    return g.params[-1]


def check(g, result, host, *cases):
    module = g.module(result)
    artifact = byoc.partition_and_build(module, host=host)
    with byoc.load(artifact, threads=2) as model:
        for case in cases:
            sizes = dict(zip(map(Symbol, "abc"), case, strict=True))
            feeds = {p.name: g.noise([evaluate(d, sizes) for d in p.shape], "f4") for p in g.params}
            assert_close(model.run(feeds), reference(module, feeds))
    return artifact


@on_every_level
def test_product_and_softmax(host):
    g = Graph()
    product = g.add("MatMul", open_input(g, a, c), open_input(g, c, b))
    y = g.add("Softmax", g.add("Tanh", product), axis=1)
    check(g, y, host, (1, 1, 1), (5, 17, 3), (13, 64, 8), (37, 131, 9), (0, 3, 2), (3, 2, 0))


@on_every_level
def test_product_of_several_blocks(host):
    g = Graph()
    y = g.add("MatMul", open_input(g, a, b, 1031), g.weights(1031, 97))
    check(g, y, host, (1, 1, 0), (3, 211, 0), (0, 4, 0))


@on_every_level
def test_convolutions(host):
    g = Graph()
    y = g.conv(g.conv(open_input(g, a, 9, b, c), 19, (3, 3), stride=2), 19, (3, 3), group=19)
    check(g, y, host, (1, 1, 1), (2, 7, 33), (3, 16, 4))


def test_winograd_with_an_open_batch():
    g = Graph()
    y = g.conv(open_input(g, a, 33, 13, 19), 49, (3, 3))
    assert has_winograd_filters(check(g, y, "llvm", (1, 0, 0), (3, 0, 0)))
