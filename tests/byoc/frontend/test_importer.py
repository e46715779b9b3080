import numpy as np
import onnx
import pytest

from byoc.frontend import import_onnx
from core_ir.dim import symbol
from core_ir.errors import ModelError, OptionError, UnsupportedError
from core_ir.evaluate import evaluate
from core_ir.graph import Origin
from core_ir.verify import verify
from support.onnx_cases import assert_same, parse_onnx, run_in_onnxruntime

SPLIT_HEADS = """(float[batch, length, 6] x, float[batch, length, 1] mask) => (float[] y) {
    shape = Shape(x)
    leading = Slice(shape, zero, two)
    rest = Constant <value_ints = [2, -1]> ()
    target = Concat <axis = 0> (leading, rest)
    masked = Mul(x, mask)
    y = Reshape(masked, target)
}"""


def imported(model, *arguments, **options):
    module = import_onnx(model, *arguments, **options)
    verify(module)
    return module


def ops(module):
    return [node.op for node in module.main.nodes]


def test_arithmetic_on_shapes_becomes_attributes():
    module = imported(parse_onnx(SPLIT_HEADS, zero=[0], two=[2]))
    assert ops(module) == ["Mul", "Reshape"]
    assert module.main.nodes[1].attrs == {"shape": (symbol("batch"), symbol("length"), 2, 3)}
    assert module.baked >= {"zero", "two", "rest"}


def test_the_shape_of_one_input_fixes_its_sizes_in_all():
    module = imported(parse_onnx(SPLIT_HEADS, zero=[0], two=[2]), {"x": (4, 5, 6)})
    assert [param.shape for param in module.main.params] == [(4, 5, 6), (4, 5, 1)]
    assert module.main.results[0].shape == (4, 5, 2, 3)


@pytest.mark.parametrize("shapes", [{"z": (1,)}, {"x": (4, 5)}, {"x": (4, 5, 7)}])
def test_shapes_that_do_not_fit_are_refused(shapes):
    with pytest.raises(OptionError, match=repr(list(shapes)[-1])):
        import_onnx(parse_onnx(SPLIT_HEADS, zero=[0], two=[2]), shapes)


def test_sizes_reach_the_run_as_values():
    model = parse_onnx(
        """(float[n] x) => (float[] y, int64[] positions) {
            size = Size(x)
            count = Cast <to = 1> (size)
            y = Div(x, count)
            positions = Range(size, zero, back)
        }""",
        zero=0,
        back=-2,
    )
    feeds = {"x": np.ones(5, np.float32)}
    assert_same(evaluate(imported(model), feeds), run_in_onnxruntime(model, feeds))


def test_unnamed_sizes_are_all_different():
    model = parse_onnx("(float[?, ?, 1] x) => (float[] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = -1
    assert len(set(imported(model).main.params[0].shape) - {-1}) == 3


def test_an_input_of_unknown_rank_needs_its_shape():
    model = parse_onnx("(float[] x) => (float[] y) { y = Neg(x) }")
    assert imported(model, {"x": (2, 3)}).main.results[0].shape == (2, 3)
    with pytest.raises(UnsupportedError, match=r"the input 'x'.*rank"):
        import_onnx(model)


def test_nodes_may_be_unsorted_unnamed_or_named_alike():
    model = parse_onnx("""(float[2] x) => (float[2] y) {
        [twin] y = Abs(b)
        [twin] b = Exp(a)
        a = Neg(x)
        [twin_1] unread = NoSuchOp(x)
    }""")
    origins = imported(model).main.origins
    assert origins == (Origin("Neg_2", "Neg"), Origin("twin_1_", "Exp"), Origin("twin", "Abs"))


def test_values_and_outputs_keep_their_names():
    model = parse_onnx(
        "(float[2] x) => (float[2] y, float[2] x, float[2] v) { y = Mul(x, w) v = Identity(w) }",
        w=np.ones(2, np.float32),
    )
    module = imported(model)
    assert [value.name for value in module.main.results] == ["y", "x", "w"]
    assert module.output_names == ("y", "x", "v")
    assert not module.baked


@pytest.mark.parametrize(
    ("ir_version", "freeze", "is_default"), [(3, False, False), (4, False, True), (4, True, False)]
)
def test_an_initializer_that_is_an_input(ir_version, freeze, is_default):
    text = "(int64[1] x, int64[1] w) => (int64[1] y) { y = Mul(x, w) }"
    module = imported(parse_onnx(text, 8, ir_version=ir_version, w=[3]), freeze=freeze)
    assert ("w" in module.defaults, "w" in module.constants) == (is_default, not is_default)
    assert evaluate(module, {"x": np.array([2])})[0] == 6


@pytest.mark.parametrize("declared", ["[]", "[1,2]"], ids=["untyped", "opaque"])
def test_a_default_that_an_op_needs_at_build_time_is_frozen_and_no_other(declared):
    model = parse_onnx(
        f"""(float[2] x, float[2] w, int64[1] minus) => (float{declared} y) {{
            axes = Neg(minus)
            scaled = Mul(x, w)
            y = Unsqueeze(scaled, axes)
        }}""",
        w=np.ones(2, np.float32),
        minus=[0],
    )
    module = imported(model)
    assert (ops(module), list(module.defaults)) == (["Mul", "Unsqueeze"], ["w"])


def test_all_ops_that_have_no_definition_are_listed_though_the_first_cannot_be_typed():
    body = "a = Foo(x) b = acme.Bar(a) c = Neg(b) d = acme.Bar(c) y = Baz(d) unread = Qux(x)"
    model = parse_onnx(f"(float[2] x) => (float[2] y) {{ {body} }}", domains=', "acme": 1')
    with pytest.raises(
        UnsupportedError, match=r"(?s)Foo_0.*definition: Foo, acme::Bar \(2\), Baz$"
    ):
        import_onnx(model)


def test_stale_declared_shapes_are_ignored():
    model = parse_onnx("(float[2] x) => (float[9] y) <float[7] a> { a = Neg(x) y = Abs(a) }")
    assert imported(model).main.results[0].shape == (2,)


def test_a_name_that_is_not_text_is_refused():
    data = parse_onnx("(float[2] x) => (float[2] y) { y = Neg(x) }").SerializeToString()
    with pytest.raises(ModelError, match="not UTF-8"):
        import_onnx(onnx.ModelProto.FromString(data.replace(b"Neg", b"N\xe9g")))


def test_a_long_chain_needs_no_recursion():
    body = " ".join(f"v{i + 1} = Neg(v{i})" for i in reversed(range(3000)))
    model = parse_onnx(f"(float[2] v0) => (float[2] v3000) {{ {body} }}")
    assert len(import_onnx(model).main.nodes) == 3000


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, z)", "Add 'Add_0' needs the value 'z'"),
        ("z = Neg(x)", "output needs the value 'y'"),
        ("y = Neg(x) y = Abs(x)", "'y' is defined 2 times"),
        ("x = Neg(y) y = Abs(x)", "'x' is defined 2 times"),
        ("a = Add(x, y) y = Neg(a)", "cycle through"),
        ("y = Neg(y)", "cycle through Neg"),
        ("y = Neg(x, x)", "cannot take 2 inputs"),
        ("y, z = Neg(x)", "cannot have 2 outputs"),
        ('y = Add("", x)', "input 'A' is missing"),
        ("y = Neg <axis = 1> (x)", "no attribute 'axis'"),
        ("y = Softmax <axis = 1.5> (x)", "'axis' must be of type INT"),
        ("y = Concat(x)", "'axis' is missing"),
        ("y = Cast <to = 7> (x)", r"'y' is int64\[2\], not as declared"),
        ("y = Cast <to = 999> (x)", "999 is not an element type"),
        ("i = Cast <to = 11> (x) y = Add(x, i)", "one element type, not float32 and float64"),
        ("z = Concat <axis = 0> (x, x) y = Add(x, z)", "Add_1.* must be equal, but are 2 and 4"),
        ("y = Constant()", "needs one value"),
    ],
)
def test_a_malformed_graph_is_refused(body, message):
    with pytest.raises(ModelError, match=message):
        import_onnx(parse_onnx(f"(float[2] x) => (float[2] y) {{ {body} }}"))


@pytest.mark.parametrize(
    ("graph", "opset", "message"),
    [
        ("(float[n] x) => (float[n] y) { y = Add(x, x) }", 1, "opset 1, and ONNX cannot convert"),
        (
            "(float[2] x) => (float[2] y) { y = Neg(x) }",
            onnx.defs.onnx_opset_version() + 1,
            r"opset \d+, and onnx knows none after \d+: upgrade onnx",
        ),
        ("(string[2] x) => (string[2] x) {}", 18, "the input 'x': the element type string"),
        ("(seq(float[2]) x) => (seq(float[2]) x) {}", 18, "the input 'x': it is not a tensor"),
        ("(float[2] x) => (bfloat16[2] y) { y = Cast <to = 16> (x) }", 18, "Cast_0.*bfloat16"),
    ],
)
def test_what_is_not_supported_is_refused(graph, opset, message):
    with pytest.raises(UnsupportedError, match=message):
        import_onnx(parse_onnx(graph, opset))


ROW = np.float32([[1, 3]])


@pytest.mark.parametrize(
    ("node", "opset", "expected"),
    [
        ("y = Add <broadcast = 1> (x, one)", 6, [2, 4]),
        ("y = LayerNormalization <epsilon = 0.0> (x, one)", 11, [-1, 1]),
        (
            'y, "", "", "", "" = BatchNormalization <epsilon = 0.0> (x, one, one, one, one)',
            9,
            [1, 3],
        ),
        ("y = Neg <__note = 1> (x)", 18, [-1, -3]),
    ],
    ids=["old_opset", "newer_op", "blank_outputs", "private_attribute"],
)
def test_what_onnxruntime_lets_pass_is_read(node, opset, expected):
    model = parse_onnx(f"(float[1, 2] x) => (float[1, 2] y) {{ {node} }}", opset, one=ROW[0] ** 0)
    assert evaluate(imported(model), {"x": ROW})[0].tolist() == [expected]


def test_a_domain_need_not_be_imported():
    module = imported(parse_onnx("(float[2] x) => (float[2] y) { y = acme.Op(x) }"))
    opsets = onnx.ModelProto.FromString(module.main.nodes[0].foreign.proto).opset_import
    assert [(opset.domain, opset.version) for opset in opsets] == [("", 18), ("acme", 1)]


def test_zero_points_may_outnumber_the_sizes_of_a_shape():
    text = "(uint8[1, 2] x) => (int32[] y) { y = MatMulInteger(x, w, , zeros) }"
    model = parse_onnx(text, w=np.ones((2, 5000), np.uint8), zeros=np.zeros(5000, np.uint8))
    assert imported(model).main.results[0].shape == (1, 5000)


def test_weights_of_four_bits_are_dequantised_as_bytes():
    model = parse_onnx("() => (float[] y) { y = DequantizeLinear(w, s) }", 21, s=np.float32(2))
    model.graph.initializer.append(
        onnx.helper.make_tensor("w", onnx.TensorProto.INT4, [3], [-8, 7, -1])
    )
    assert evaluate(imported(model), {})[0].tolist() == [-16, 14, -2]


@pytest.mark.parametrize(("size", "advises"), [("n", True), ("2", False)])
def test_shapes_are_advised_only_where_some_are_open(size, advises):
    text = f"(float[{size}] x, int64[1] axes) => (float[] y) {{ y = Unsqueeze(x, axes) }}"
    with pytest.raises(UnsupportedError, match="cannot be typed") as refusal:
        import_onnx(parse_onnx(text))
    assert ("give their shapes" in str(refusal.value)) == advises
