import pytest

import byoc
from byoc import Reject, Rule
from core_ir.pattern import const, op, value
from support.backends import backend, build, layout, only, reasons
from support.passes import main

GEMM = main(
    "%x: float32[2, 2]",
    """
    %g: float32[2, 2] = Gemm(%x, @w, @b, alpha=1.0, beta=1.0, transA=false, transB=true)
    %y: float32[2, 2] = Relu(%g)
    """,
    header="const @w: float32[2, 2] = [1.0, 2.0, 3.0, -4.0]\nconst @b: float32[2] = [1.0, -9.0]",
)
SOFTMAX = main("%x: float32[2, 2]", "%y: float32[2, 2] = Softmax(%x, axis=1)")
ATTENTION = main(
    "%q: float32[1, 2, 3, 4], %k: float32[1, 2, 3, 4], %v: float32[1, 2, 3, 4]",
    """
    %t: float32[1, 2, 4, 3] = Transpose(%k, perm=[0, 1, 3, 2]) from Transpose "t"
    %s: float32[1, 2, 3, 3] = MatMul(%q, %t) from MatMul "s"
    %p: float32[1, 2, 3, 3] = Softmax(%s, axis=3) from Softmax "p"
    %y: float32[1, 2, 3, 4] = MatMul(%p, %v) from MatMul "y"
    """,
)
SCALED_ATTENTION = main(
    "%q: float32[2, 3, 4], %k: float32[2, 4, 3], %v: float32[2, 3, 4]",
    """
    %s = MatMul(%q, %k) from MatMul "s"
    %d = Div(%s, float32(2)) from Div "d"
    %p = Softmax(%d, axis=2) from Softmax "p"
    %y = MatMul(%p, %v) from MatMul "y"
    """,
)
SOFTMAX_PARTS = ["ReduceMax", "Sub", "Exp", "ReduceSum", "Reciprocal", "Mul"]
PRODUCT = op("MatMul", value("x"), const("w"))


def lowered_ops(artifact):
    return {
        target: [node.attrs.get("rule", node.op) for r in module.regions for node in r.nodes]
        for target, module in artifact.lowered.items()
    }


def test_every_target_is_offered_it_whole_before_any_is_offered_its_parts():
    artifact = build(GEMM, backend("parts", only("MatMul", "Add")), backend("whole", only("Gemm")))
    assert lowered_ops(artifact) == {"whole": ["Gemm"], "host": ["Relu"]}


def test_it_is_expanded_for_its_product_whose_transposed_weight_is_still_a_constant():
    artifact = build(GEMM, backend("npu", Rule("product", PRODUCT)))
    assert lowered_ops(artifact) == {"npu": ["product"], "host": ["Add", "Relu"]}
    assert layout(artifact) == [("npu", ["Gemm"]), ("host", ["Gemm", "Relu"])]
    assert reasons(artifact)["npu", "g"] == "no rule for this op (offered as Add)"
    assert "w" not in artifact.lowered["npu"].constants


def test_a_pattern_reaches_from_its_parts_to_their_neighbours():
    rule = Rule("dense", op("Relu", op("Add", PRODUCT, const("bias"))))
    assert lowered_ops(build(GEMM, backend("npu", rule))) == {"npu": ["dense"]}


def test_it_stays_whole_if_only_light_parts_are_wanted():
    artifact = build(GEMM, backend("npu", only("Add")))
    assert lowered_ops(artifact) == {"host": ["Gemm", "Relu"]}
    assert reasons(artifact)["npu", "g"] == "no rule for this op"


def test_it_is_expanded_if_one_target_takes_all_its_parts():
    assert lowered_ops(build(SOFTMAX, backend("npu", only(*SOFTMAX_PARTS)))) == {
        "npu": SOFTMAX_PARTS
    }


def test_it_stays_whole_if_it_takes_two_targets_to_cover_its_parts():
    one, two = backend("one", only(*SOFTMAX_PARTS[:3])), backend("two", only(*SOFTMAX_PARTS[3:]))
    assert lowered_ops(build(SOFTMAX, one, two)) == {"host": ["Softmax"]}


def test_a_host_that_lacks_it_gets_its_parts():
    artifact = build(SOFTMAX, host=backend("host", only(*SOFTMAX_PARTS)))
    assert lowered_ops(artifact) == {"host": SOFTMAX_PARTS}


def test_a_composite_among_the_parts_is_judged_by_the_same_rule():
    assert lowered_ops(build(ATTENTION, backend("whole"))) == {"whole": ["Attention"]}
    ops = lowered_ops(build(ATTENTION, backend("npu", only("MatMul", "Exp"))))
    assert ops["npu"] == ["MatMul", "MatMul"]
    assert "Softmax" in ops["host"]


def placement(artifact):
    return [(region.target, region.nodes) for region in artifact.report.regions if region.nodes]


def test_the_parts_of_a_recognised_op_go_by_the_names_of_the_files_nodes():
    artifact = build(ATTENTION, backend("npu", only("MatMul")))
    assert placement(artifact) == [("host", ["t"]), ("npu", ["s"]), ("host", ["p"]), ("npu", ["y"])]
    assert ("npu", "y") not in reasons(artifact)


def test_one_node_of_a_recognised_op_can_be_pinned():
    artifact = build(ATTENTION, backend("npu", only("Softmax")), pin={"p": "npu"})
    assert [entry for entry in placement(artifact) if entry[0] == "npu"] == [("npu", ["p"])]


@pytest.mark.parametrize(("node", "part"), [("s", "MatMul"), ("d", "Mul"), ("p", "Softmax")])
def test_a_pin_does_not_hold_the_reshapes_and_transposes_that_the_compiler_added(node, part):
    artifact = build(SCALED_ATTENTION, backend("npu", only(part)), pin={node: "npu"})
    assert {r.target for r in artifact.report.regions if node in r.nodes} == {"npu"}


def test_no_node_is_declined_in_the_name_of_a_reshape_or_a_transpose_that_was_added():
    npu = backend("npu", only("MatMul", "Mul", "Softmax"))
    artifact = build(SCALED_ATTENTION, npu)
    assert reasons(artifact) == {}
    assert [entry for entry in placement(artifact) if entry[1]] == [("npu", ["s", "d", "p", "y"])]


def test_ops_tests_the_op_as_it_is_offered():
    npu = backend("npu")
    assert lowered_ops(build(GEMM, npu, targets=["npu:ops=Gemm"]))["npu"] == ["Gemm"]
    assert lowered_ops(build(GEMM, npu, targets=["npu:ops=MatMul"]))["npu"] == ["MatMul"]


def test_the_reason_says_what_was_wrong_with_the_product_inside():
    npu = backend("npu", Rule("product", PRODUCT, lambda match: Reject("K is 2, under 16")))
    assert reasons(build(GEMM, npu))["npu", "g"] == (
        "no rule for this op; as for its MatMul: K is 2, under 16"
    )


def test_it_is_whole_again_after_the_region_of_its_parts_is_rejected():
    npu = backend("npu", only("MatMul"), check_region=lambda self, region: Reject("too small"))
    artifact = build(GEMM, npu)
    assert lowered_ops(artifact) == {"host": ["Gemm", "Relu"]}
    assert list(artifact.lowered["host"].constants) == ["w", "b"]


def test_a_pin_is_on_all_of_its_parts():
    artifact = build(GEMM, backend("all"), backend("npu", only("MatMul", "Add")), pin={"g": "npu"})
    assert lowered_ops(artifact) == {"all": ["Relu"], "npu": ["MatMul", "Add"]}
    with pytest.raises(byoc.OptionError, match=r"no rule for this op \(offered as Add\)"):
        build(GEMM, backend("npu", only("MatMul")), pin={"g": "npu"})
