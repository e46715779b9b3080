import numpy as np
import onnx
import pytest

from byoc.frontend import import_onnx
from byoc.frontend.export import to_onnx
from core_ir.dim import symbol
from core_ir.errors import UnsupportedError
from core_ir.evaluate import evaluate
from core_ir.verify import verify
from support.onnx_cases import assert_same, parse_onnx, run_in_onnxruntime

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


def opaque_node(model, feeds=None):
    """Given feeds, the model must mean the same once it is written back."""
    module = import_onnx(model)
    verify(module)
    if feeds:
        written, _ = to_onnx(module.main)
        assert_same(run_in_onnxruntime(written, feeds), run_in_onnxruntime(model, feeds))
    (node,) = (node for node in module.main.nodes if node.foreign)
    alone = onnx.ModelProto.FromString(node.foreign.proto)
    onnx.checker.check_model(alone)
    assert (len(alone.graph.input), len(alone.graph.output)) == (
        len(node.operands),
        len(node.outputs),
    )
    return node


def test_an_op_that_we_lack_is_typed_by_inference():
    model = parse_onnx("""(float[1, 1, 2, 3] x, float[n, 5] boxes) => (float[] y) {
        twice = Concat <axis = 0> (boxes, boxes)
        y = MaxRoiPool <pooled_shape = [1, 2]> (x, twice)
    }""")
    feeds = {"x": X[None, None], "boxes": np.array([[0, 0, 0, 2, 1]], np.float32)}
    node = opaque_node(model, feeds)
    assert (node.op, node.attrs) == ("ai.onnx::MaxRoiPool", {"pooled_shape": (1, 2)})
    assert node.output.shape == (2 * symbol("n"), 1, 1, 2)
    with pytest.raises(UnsupportedError, match=r"MaxRoiPool_1.*no definition"):
        evaluate(import_onnx(model), feeds)


def test_inference_may_rest_on_a_constant_which_is_then_baked():
    text = "(float[1, 6] x) => (float[] y) { y = Squeeze(x, axes) }"
    model = parse_onnx(text, axes=np.zeros(0, np.int64))
    assert opaque_node(model).output.type.size == 6
    assert import_onnx(model).baked == {"axes"}


def test_a_use_with_no_form_is_typed_by_its_declaration():
    model = parse_onnx("(float[2, 3] x, int64[1] s) => (float[1, 2, 3] y) { y = Unsqueeze(x, s) }")
    node = opaque_node(model, {"x": X, "s": np.array([0])})
    assert node.foreign.reason == "its input 'axes' is known only at run time"


def test_a_custom_op_is_typed_by_value_info():
    model = parse_onnx(
        "(float[n, 3] x) => (float[] y) <float[n, 3] g> { g = com.microsoft.Trilu(x) y = Neg(g) }",
        domains=', "com.microsoft" : 1',
    )
    assert opaque_node(model, {"x": X}).op == "com.microsoft::Trilu"
    assert import_onnx(model, {"x": (5, 3)}).main.results[0].shape == (5, 3)


@pytest.mark.parametrize("node", ["acme.Op(x)", "Optional(x)"])
def test_a_node_that_cannot_be_typed_is_refused_by_name(node):
    text = f"(float[2] x) => (float[] y) {{ [culprit] t = {node} y = Identity(t) }}"
    with pytest.raises(UnsupportedError, match=r"'culprit'.*output 't' cannot be typed"):
        import_onnx(parse_onnx(text, domains=', "acme" : 1'))


def test_control_flow_that_needs_optionals_is_opaque_and_takes_its_captures_as_inputs():
    model = parse_onnx(
        """(float[2, 3] x, bool outer, bool inner) => (float[2, 3] y) {
            y = If(outer) <
                then_branch = a () => (float[2, 3] r) {
                    r = If(inner) <
                        then_branch = b () => (float[2, 3] s) { s = Add(late, w) },
                        else_branch = c () => (float[2, 3] s) {
                            maybe = Optional(x)
                            s = OptionalGetElement(maybe)
                        }
                    >
                },
                else_branch = d () => (float[2, 3] r) { r = Neg(x) }
            >
            late = Tanh(x)
        }""",
        w=X,
    )
    module = import_onnx(model)
    verify(module)
    (node,) = (node for node in module.main.all_nodes if node.foreign)
    assert (node.op, node.origins[0].node) == ("ai.onnx::If", "If_0/If_0")
    assert [value.name for value in node.inputs] == ["inner", "late", "w", "x"]


def test_a_function_that_cannot_be_inlined_travels_with_its_call():
    model = parse_onnx(
        """(float[2, 3] x) => (float[] y) { t = local.Outer(x) y = Abs(t) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Outer (a) => (b) { c = local.Inner(a) b = Neg(c) }
        <domain: "local", opset_import: ["" : 18]>
        Inner (a) => (b) { s = Optional(a) b = OptionalGetElement(s) }
        <domain: "local", opset_import: ["" : 18]>
        Unused (a) => (b) { b = Exp(a) }""",
        domains=', "local" : 1',
    )
    alone = onnx.ModelProto.FromString(opaque_node(model, {"x": X}).foreign.proto)
    assert [function.name for function in alone.functions] == ["Inner"]


@pytest.mark.parametrize("after", ["", "y = Neg(t)"])
def test_an_older_opsets_meaning_survives_being_written_back(after):
    result = "y" if after else "t"
    pool = "t = MaxPool <kernel_shape = [4], strides = [2]> (x)"
    text = f"(float[1, 2, 3] x) => (float[] {result}) {{ {pool} {after} }}"
    assert opaque_node(parse_onnx(text, 11), {"x": X[None]}).op == "ai.onnx::MaxPool"
