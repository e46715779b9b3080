"""Each op means the same once it is converted to channels last."""

import math
from functools import partial

import pytest

from byoc.frontend import import_onnx
from byoc.frontend.export import to_onnx
from byoc.passes import SIMPLIFY
from byoc.passes.layout import LayoutConverter, conversion_of
from core_ir.channels_last import IMAGE_OPERANDS, is_channels_last
from core_ir.errors import ModelError
from core_ir.evaluate import evaluate
from core_ir.names import UniqueNames
from core_ir.op import all_ops
from core_ir.ops.quantised import QUANTISED_OPS
from core_ir.rewrite import map_functions
from core_ir.text import parse, to_text
from core_ir.verify import verify
from support.host import Graph, assert_close
from support.op_cases import CASES
from support.quantised import Qdq


def converted(module):
    chosen = set(filter(conversion_of, module.main.nodes))
    converter = LayoutConverter(UniqueNames(module.constants))
    return map_functions(module, lambda function: converter.function(function, chosen))


def assert_means_the_same(module, feeds):
    """Returns the converted nodes."""
    changed = parse(to_text(converted(module)))
    verify(changed)
    expected = evaluate(module, feeds)
    assert_close(evaluate(changed, feeds), expected)
    if any(map(is_channels_last, changed.main.nodes)):
        written, _ = to_onnx(changed.main, embed_up_to=math.inf)
        assert_close(evaluate(simplified(import_onnx(written)), feeds), expected)
    return changed.main.nodes


def simplified(module):
    for step in SIMPLIFY:
        module = step(module)
    return module


@pytest.mark.slow
def test_the_cases_of_every_op():
    reached = set()
    for case in CASES:
        if any(array.ndim > 2 for array in case.feeds.values()):
            module = import_onnx(case.model())
            if ops := {node.op for node in module.main.nodes if conversion_of(node)}:
                assert_means_the_same(module, case.feeds)
                reached |= ops
    assert reached >= IMAGE_OPERANDS.keys() - QUANTISED_OPS <= all_ops().keys()
    assert reached >= {"Resize", "Softmax", "ReduceMean", "Add"}


@pytest.mark.parametrize("other", [(), (5,), (4, 5), (3, 1, 1), (3, 4, 5), (2, 1, 4, 1), (1,) * 4])
@pytest.mark.parametrize("make", [Graph.input, Graph.weights])
def test_an_operand_that_broadcasts(make, other):
    g = Graph()
    nodes = assert_means_the_same(
        g.module(g.add("Sub", g.input(2, 3, 4, 5), make(g, *other))), g.feeds
    )
    assert [node.output.shape for node in nodes if node.op == "Sub"] == [(2, 4, 5, 3)]


@pytest.mark.parametrize(
    ("op", "attrs", "expected"),
    [
        ("Pad", {"pads": (0, 1, 2, 0, 0, 3, 0, 4)}, {"pads": (0, 2, 0, 1, 0, 0, 4, 3)}),
        ("Tile", {"repeats": (1, 2, 1, 3)}, {"repeats": (1, 1, 3, 2)}),
        ("Split", {"axis": 1, "split": (1, 2)}, {"axis": 3, "split": (1, 2)}),
        ("ReduceMax", {"axes": (2, 3), "keepdims": False}, {"axes": (1, 2)}),
        ("ArgMax", {"axis": 1, "keepdims": False}, {"axis": 3}),
        (
            "Slice",
            {"axes": (1, 3), "starts": (1, 4), "ends": (3, 0), "steps": (1, -2)},
            {"axes": (2, 3), "starts": (4, 1), "ends": (0, 3), "steps": (-2, 1)},
        ),
    ],
)
def test_axes_are_renumbered(op, attrs, expected):
    g = Graph()
    module = g.module(*g.node(op, [g.input(2, 3, 4, 5)], attrs).outputs)
    (node,) = [node for node in assert_means_the_same(module, g.feeds) if node.op == op]
    assert node.attrs.items() >= expected.items()


def test_a_reduction_whose_result_would_be_transposed_stays():
    g = Graph()
    g.add("ReduceMax", g.input(2, 3, 4, 5), axes=(2,), keepdims=False)
    assert conversion_of(g.nodes[0]) is None


def test_every_quantised_op_of_images_needs_no_transposition():
    q = Qdq()
    x, integers = q.input(1, 3, 6, 5), partial(q.constant, dtype="int64")
    y = q.requantise(q.add("Conv", x, q.weights(3, 3, 3, 1, axis=0), q.bias(3), pads=[1, 0, 1, 0]))
    for op, operands, attrs in [
        *((op, [x], {}) for op in ("Add", "Sub", "Mul")),
        *((op, [], {}) for op in ("Relu", "LeakyRelu", "HardSwish", "Tanh")),
        *((op, [], {"kernel_shape": [2, 1]}) for op in ("MaxPool", "AveragePool")),
        ("Pad", [integers([0, 0, 1, 0, 0, 0, 1, 0])], {}),
        ("Concat", [x], {"axis": 1}),
        ("Slice", [integers([1]), integers([5]), integers([1])], {}),
        ("Resize", ["", q.constant([1, 1, 2, 3])], {}),
        ("ReduceMean", [], {"axes": [2]}),
        ("Softmax", [], {"axis": 1}),
        *((op, [], {}) for op in ("Sigmoid", "HardSigmoid")),
    ]:
        y = q.requantise(q.add(op, y, *operands, **attrs), scale=0.01 + len(q.nodes) / 5000)
    module = simplified(import_onnx(q.model(q.quantise(q.add("Identity", y)))))
    first, *between, last = (node.op for node in assert_means_the_same(module, q.feeds))
    assert (first, {*between}, last) == ("Transpose", {*QUANTISED_OPS} - {"QMatMul"}, "Transpose")


def test_a_node_has_the_attribute_only_if_it_is_true():
    g = Graph()
    g.add("GlobalMaxPool", g.input(2, 3, 4), channels_last=False)
    assert g.nodes[0].attrs == {}
    with pytest.raises(ModelError, match=r"float32\[2, 3\] has no spatial axis"):
        g.add("GlobalMaxPool", g.input(2, 3), channels_last=True)
