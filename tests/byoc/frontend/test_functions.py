import numpy as np
import pytest

import byoc
from byoc.driver import configure
from byoc.frontend import import_onnx
from core_ir.errors import ModelError
from core_ir.evaluate import evaluate
from core_ir.graph import Origin
from core_ir.pattern import op, value
from core_ir.verify import verify
from support.arrays import f32
from support.onnx_cases import Case, assert_same, parse_onnx, run_in_onnx, run_in_onnxruntime

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2
HEADER = '<domain: "local", opset_import: ["" : 18, "local" : 1, "com.microsoft" : 1]>'


def with_functions(main, *functions):
    text = "\n".join([main, *(f if f.startswith("<") else f"{HEADER} {f}" for f in functions)])
    return parse_onnx(text, domains=', "local" : 1')


def run(model, **feeds):
    module = import_onnx(model)
    verify(module)
    return evaluate(module, feeds)


def test_functions_nest_and_pass_attributes_on():
    model = with_functions(
        """(float[n, 3] x) => (float[] y, float[] z) {
            [first] y = local.Outer <slope = 0.5> (x)
            [second] z = local.Outer(y)
        }""",
        """Outer <slope: float = 0.25> (a) => (b) {
            [in] x = local.Inner <k: float = @slope> (a) b = Neg(x)
        }""",
        "Inner <k> (a) => (b) { [leak] b = LeakyRelu <alpha: float = @k> (a) }",
    )
    y = -np.where(X < 0, X / 2, X)
    assert_same(run(model, x=X), [y, -np.where(y < 0, y / 4, y)])
    nodes = import_onnx(model).main.nodes
    assert [node.origins for node in nodes[:2]] == [
        (Origin("first/in/leak", "LeakyRelu"),),
        (Origin("first/Neg_1", "Neg"),),
    ]
    assert [node.output.name for node in nodes] == ["first/x", "y", "second/x", "z"]


def test_what_a_call_leaves_out_is_left_out_inside():
    model = with_functions(
        "(float[2, 3] x, float top) => (float[] y) { y = local.F(x, , top) }",
        """F <k> (a, low, high, never) => (b, unread) {
            c = Clip(a, low, high)
            b = LeakyRelu <alpha: float = @k> (c)
            unread = com.microsoft.Nothing(a)
        }""",
    )
    assert_same(run(model, x=X, top=np.float32(1)), [np.where(X < 0, X * 0.01, X.clip(max=1))])


def test_overloads_are_told_apart():
    overload = (
        '<domain: "local", overload: "{}", opset_import: ["" : 18]> F (a) => (b) {{ b = {}(a) }}'
    )
    model = with_functions(
        "(float[2, 3] x) => (float[] y, float[] z) { y = local.F:one(x) z = local.F:two(x) }",
        overload.format("one", "Neg"),
        overload.format("two", "Abs"),
    )
    assert_same(run(model, x=X), [-X, abs(X)])


def test_sizes_constants_and_control_flow_pass_through_a_function():
    model = with_functions(
        """(float[n, 3] x, bool c) => (float[] y) {
            s = local.Flat(x) t = Reshape(x, s) y = local.Pick <k = 3.0> (t, t, c)
        }""",
        "Flat (a) => (s) { n = Size(a) z = Constant <value_ints = [0]> () s = Unsqueeze(n, z) }",
        """Pick <k> (a, b, c) => (y) { y = If(c) <
            then_branch = t () => (float[] r) {
                k = Constant <value_float: float = @k> () r = Mul(a, k)
            },
            else_branch = e () => (float[] r) { r = Add(a, b) }
        > }""",
    )
    for c, factor in ((True, 3), (False, 2)):
        assert_same(run(model, x=X, c=np.array(c)), [X.ravel() * factor])


def test_only_the_part_that_we_lack_is_opaque():
    model = with_functions(
        "(float[2, 3] x) => (float[] y) { y = local.F(x) }",
        "F (a) => (b) <float[2, 3] g> { g = com.microsoft.Trilu(a) b = Neg(g) }",
    )
    assert [node.op for node in import_onnx(model).main.nodes] == ["com.microsoft::Trilu", "Neg"]


DOUBLING = [f"F{i} (a) => (b) {{ c = local.F{i + 1}(a) b = local.F{i + 1}(c) }}" for i in range(30)]
DEEP = [f"F{i} (a) => (b) {{ b = local.F{i + 1}(a) }}" for i in range(500)]


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (["F0 (a) => (b) { b = local.F0(a) }"], "'F0' calls itself"),
        (["F0 (a) => (b) { b = local.G(a) }", "G (a) => (b) { b = local.F0(a) }"], "calls itself"),
        (["F0 (a) => (b) { b = Neg(a) }", "F0 (a) => (b) { b = Abs(a) }"], "defined twice"),
        (["F0 () => (b) { b = Constant <value_int = 1> () }"], "has only 0 inputs"),
        (["F0 (a) => (b) { b = Neg(x) }"], "'call/x', which nothing defines"),
        (DOUBLING, "more than 1,000,000 nodes"),
        (DEEP, "nested more than 64 deep"),
    ],
)
def test_a_broken_function_is_refused(functions, message):
    model = with_functions("(float[2] x) => (float[] y) { [call] y = local.F0(x) }", *functions)
    with pytest.raises(ModelError, match=message):
        import_onnx(model)


@pytest.mark.parametrize(
    ("node", "opset", "oracle"),
    [
        ("MeanVarianceNormalization <axes = [1]> (x)", 18, run_in_onnxruntime),
        ("CenterCropPad(x, shape)", 18, run_in_onnx),
    ],
)
def test_an_op_that_we_lack_is_read_from_its_schema(node, opset, oracle):
    text = f"(float[2, 3] x) => (float[] y) {{ [whole] y = {node} }}"
    model = parse_onnx(text, opset, shape=[4, 2])
    assert_same(run(model, x=X), oracle(model, {"x": X}))
    assert import_onnx(model).main.origins == (Origin("whole", node.split()[0].split("(")[0]),)


class Blocks(byoc.Backend):
    name = "blocks"

    def rules(self):
        return [byoc.Rule("block", op("local::Block", value("x")), lambda m: m["x"].rank == 2)]

    def codegen(self, module):
        raise AssertionError("the test stops before this")


def test_a_call_stays_whole_if_a_target_names_and_takes_it():
    model = with_functions(
        """(float[2, 3] x, float[3] v) => (float[] y, float[] z) {
            y = local.Outer(x) [declined] z = local.Block(v)
        }""",
        "Outer (a) => (b) { c = local.Block(a) b = Abs(c) }",
        "Block (a) => (b) { b = Neg(a) }",
    )
    byoc.register(Blocks)
    try:
        module = configure(["blocks"]).read(model)
    finally:
        byoc.unregister(Blocks.name)
    assert [node.op for node in module.main.nodes] == ["local::Block", "Abs", "Neg"]


def test_a_recurrent_layer_stays_whole_for_a_target_that_lists_it():
    case = Case("LSTM", f32(20, 1, 3), f32(1, 8, 3), f32(1, 8, 2), hidden_size=2, outputs=2)
    artifact = byoc.partition_and_build(case.model(), ["ort:ops=LSTM"])
    assert [(r.target, list(r.ops)) for r in artifact.report.regions] == [("ort", ["LSTM"])]
    assert artifact.report.executor == "graph"
    assert_same(byoc.load(artifact).run(case.feeds), case.expected)


def test_a_call_stays_whole_for_a_target_whose_ops_list_it():
    model = with_functions(
        "(float[2, 3] x) => (float[] y) { t = local.F(x) y = Abs(t) }",
        "F (a) => (b) { b = Neg(a) }",
    )
    artifact = byoc.partition_and_build(model, ["ort:ops=F"])
    assert {r.target: list(r.ops) for r in artifact.report.regions}["ort"] == ["F"]
    assert_same(byoc.load(artifact).run({"x": X}), [abs(X)])
