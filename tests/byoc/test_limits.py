"""Each limit of docs/limits.md, and the faults that only a run can find."""

from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest

import byoc
from byoc.frontend import import_onnx
from byoc.passes import fold
from core_ir import control as nesting
from core_ir import dim, types
from core_ir.text import parse
from support.onnx_cases import parse_onnx

LEAST = -(2**31)
everywhere = pytest.mark.parametrize(
    "options",
    [{}, {"host": "c"}, {"targets": ("json",)}, {"targets": ("ort",)}],
    ids=["llvm", "c", "json", "ort"],
)


def model_of(inputs, body, **initializers):
    return parse_onnx(f"({inputs}) => (y) {{ {body} }}", **initializers)


def outputs_of(model, **feeds):
    with byoc.load(byoc.partition_and_build(model, fallback=None)) as loaded:
        return [y.tolist() for y in loaded.run(feeds)]


def test_the_manual_states_the_limits():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    small = (types.MAX_RANK, nesting.MAX_NESTING, nesting.MAX_NESTED_LOOPS)
    large = (types.MAX_BYTES, types.MAX_REPEATS, dim.MAX_FACTORS, fold.BUDGET, fold.MAX_GROWTH)
    raised = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
    texts = [f"| {n} |" for n in small] + [
        f"2{str(n.bit_length() - 1).translate(raised)}" for n in large
    ]
    assert [text for text in texts if text not in page] == []


@pytest.mark.parametrize(
    ("inputs", "body", "constant", "message"),
    [
        (f"float[{'1,' * 32}1] x", "y = Neg(x)", 0, "the input 'x': .* rank 33: the limit is 32"),
        ("float x", "y = Unsqueeze(x, k)", np.arange(50_000), "Unsqueeze_0.* rank 50000"),
        ("float x", "y = Reshape(x, k)", [1] * 33, "Reshape_0.* rank 33"),
        ("float x", "y = Add(x, k)", np.ones((1,) * 33, "f"), "the tensor 'k': .* rank 33"),
        ("float x, int64[99999999] s", "y = Reshape(x, s)", 0, "'s' holds 99999999 sizes"),
        (f"float[{2**62},n] x", "y = Neg(x)", 0, "the input 'x': .* the limit is 1099511627776"),
        ("float x", "y = ConstantOfShape(k)", [2**20, 2**20], "ConstantOfShape_0.* too large"),
        ("float x", "y = ConstantOfShape(k)", [0, 2**62, 2**62], "too large"),
        ("float x", "e = Expand(x, k) y = ReduceSum(e)", [2**32, 2**32], "Expand_0.* too large"),
        ("float[2] x", "y = Pad(x, k)", [2**62, 2**62], "Pad_0.* too large"),
        ("int32[2,2] x", "y = Gemm<alpha=1e10>(x, x)", 0, "Gemm_0.* out of bounds for int32"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_tensor_beyond_the_limits_is_refused(inputs, body, constant, message):
    with pytest.raises(byoc.ModelError, match=message):
        byoc.partition_and_build(model_of(inputs, body, k=constant))


def test_the_highest_rank_works_with_every_size_open():
    sizes = ",".join(f"n{axis}" for axis in range(types.MAX_RANK))
    model = model_of(f"float[{sizes}] x", "flat = Flatten <axis = 0> (x) y = Neg(flat)")
    assert outputs_of(model, x=np.ones((1,) * 31 + (2,), "f")) == [[[-1, -1]]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("const @w: int8[2000000000] = 1", "cannot be repeated more than 1073741824 times"),
        ("const @w: int8[0, 2000000000000] = []", "column 11: .* too large"),
        (
            f"func main(%x: int8[{'*'.join(f'(a{i} + b{i})' for i in range(30))}]) {{ return }}",
            "a size multiplies out to more than 65536 factors",
        ),
    ],
    ids=["repeats", "bytes", "factors"],
)
def test_text_beyond_the_limits_is_refused(text, message):
    with pytest.raises(byoc.ModelError, match=message):
        parse(text)


def nested_ifs(depth):
    """Made in place, since protobuf would refuse to copy it."""
    model = model_of("bool c, float x", "")
    graph, name = model.graph, "y"
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[name])
        otherwise, graph = (
            node.attribute.add(name=f"{arm}_branch", type=onnx.AttributeProto.GRAPH).g
            for arm in ("else", "then")
        )
        otherwise.output.add(name="x")
        graph.output.add(name=(name := f"y{level}"))
    graph.node.add(op_type="Neg", input=["x"], output=[name])
    return model


def nested_loops(depth):
    body = "y0 = Neg(v0)"
    for i in range(depth):
        inner = f"trip (int64 i{i}, bool c{i}, float v{i}) => (bool c{i}, float y{i}) {{ {body} }}"
        body = f'y{i + 1} = Loop <body = {inner}> (trips, "", v{i + 1})'
    return model_of(f"int64 trips, float v{depth}", f"{body} y = Identity(y{depth})")


def test_control_flow_may_be_nested_up_to_the_limits():
    assert outputs_of(nested_ifs(nesting.MAX_NESTING), c=True, x=1) == [-1]
    assert outputs_of(nested_loops(nesting.MAX_NESTED_LOOPS), trips=1, v8=1) == [-1]
    with pytest.raises(byoc.ModelError, match="control flow is nested more than 40 deep"):
        byoc.partition_and_build(nested_ifs(2000))
    with pytest.raises(byoc.ModelError, match="loops are nested more than 8 deep"):
        byoc.partition_and_build(nested_loops(9))


def test_the_ir_is_held_to_the_same_depth():
    body = "return %c"
    for _ in range(41):
        arms = f"body a(%c: bool[]) {{ {body} }} body b(%c: bool[]) {{ return %c }}"
        body = f"%y: bool[] = if(%c, %c, binds=[]) {arms} return %y"
    with pytest.raises(byoc.ModelError, match="nested more than 40 deep"):
        byoc.partition_and_build(parse(f"func main(%c: bool[]) {{ {body} }}"))


def test_arithmetic_on_sizes_that_grows_without_end_is_left_to_the_run():
    squarings = " ".join(f"v{i + 1} = Mul(v{i}, v{i})" for i in range(30))
    body = f"s = Shape(x) v0 = ReduceSum <keepdims = 0> (s) {squarings} y = Identity(v30)"
    assert outputs_of(model_of("float[n,m] x", body), x=np.ones((1, 0), "f")) == [1]


def test_a_constant_that_would_take_years_is_not_folded():
    body = f"y = MaxPool <kernel_shape = {[10**6] * 2}, pads = {[10**6 // 2] * 4}> (w)"
    module = import_onnx(model_of("", body, w=np.ones((1, 1, 2, 2), "f")))
    assert [node.op for node in module.main.nodes] == ["MaxPool"]


def test_a_node_that_always_fails_may_lie_in_a_branch_that_is_not_taken():
    branches = "then_branch = t () => (a) { a = Gather(w, i) }, else_branch = e () => (x) {}"
    model = model_of("bool c, float x", f"y = If <{branches}> (c)", w=np.ones(2, "f"), i=5)
    with byoc.load(byoc.partition_and_build(model)) as loaded:
        with pytest.raises(byoc.RunError, match=r"Gather.*out of range"):
            loaded.run({"c": True, "x": 3})
        assert loaded.run({"c": False, "x": 3}) == [3]


@cache
def faulty(**options):
    model = parse_onnx(
        """(int64[n] ids, int32[n] a, int32[n] b, int64[2] shape, int64[4] times) => (y, z, q, r) {
            [embed] rows = Gather(table, ids)
            [fold] y = Reshape(rows, shape)
            first = Gather(a, zero)
            [spread] many = Expand(first, times)
            z = ReduceMax <keepdims = 0> (many)
            q = Div(a, b)
            r = Mod(a, b)
        }""",
        table=np.arange(15, dtype="f").reshape(5, 3),
        zero=0,
    )
    return byoc.partition_and_build(model, **options)


GOOD = {"ids": [0, 4], "a": [7, LEAST], "b": [2, 1], "shape": [1, 6], "times": [1, 1, 1, 2]}


@everywhere
@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"ids": [0, 5]}, "embed.* out of (range|data bounds)"),
        ({"ids": [0, -(2**63)]}, "embed.* out of (range|data bounds)"),
        ({"shape": [4, 2]}, r"Reshape 'fold' needs 3\*n == .*, but n is 2 and .* is 4"),
        ({"b": [1, 1, 1]}, "the input 'b' is 3 long, but must be .*, which is 2 on .* 'a'"),
        ({"times": [2**16] * 4}, "Expand 'spread' needs a tensor of at most 1099511627776 bytes"),
        ({"times": [1, 1, 1, 2**31]}, "Expand 'spread': the size .* is 2147483648, not from 0"),
    ],
    ids=["index", "least index", "reshape", "disagreement", "product", "size"],
)
def test_a_fault_in_a_run_is_named_and_the_model_stays_usable(options, feeds, message):
    with byoc.load(faulty(**options)) as model:
        with pytest.raises(byoc.ByocError, match=message):
            model.run(GOOD | feeds)
        outputs = [y.tolist() for y in model.run(GOOD)]
    assert outputs == [[[0, 1, 2, 12, 13, 14]], 7, [3, LEAST], [1, 0]]


@everywhere
def test_no_integer_division_traps(options):
    with byoc.load(faulty(**options)) as model:
        *_, quotients, remainders = model.run(GOOD | {"b": [0, -1]})
    assert (quotients.tolist(), remainders.tolist()) == ([0, LEAST], [0, 0])
