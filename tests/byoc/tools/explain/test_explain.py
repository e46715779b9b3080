import json

import pytest

import byoc
from byoc import Reject, Rule, Target
from core_ir.pattern import const, maybe, op, value
from support import branches, dynamic_cases
from support.backends import backend, build, only
from support.explaining import chain, explain, graph
from support.onnx_cases import parse_onnx

BIASED = op("Add", op("MatMul", value("x"), const("w")), const("bias"))
CLIPPED = graph("%m = MatMul(%x, @w); %a = Add(%m, @b); %y = Clip(%a, @zero)")


def grouped(reasons):
    return [(each.target, each.reason, each.nodes) for each in reasons]


def test_shares_count_nodes_and_arithmetic_and_no_code_is_generated():
    npu = backend("npu", only("MatMul"), codegen=lambda *_: pytest.fail("code was generated"))
    facts = explain(chain("MatMul", "Neg", "Abs", "MatMul", "Neg"), npu)
    assert (facts.nodes, facts.operations) == (5, 2 * 128 + 3 * 16)
    assert [(t.target, t.role, t.regions, t.node_share, t.operations) for t in facts.targets] == [
        ("npu", "target", 2, 0.4, 256),
        ("host", "host", 2, 0.6, 48),
    ]
    assert [(r.nodes, r.operations, r.bytes_in, r.bytes_out) for r in facts.regions[:2]] == [
        (["n1"], 128, 64, 64),
        (["n2", "n3"], 32, 64, 64),
    ]
    assert grouped(facts.rejected) == [("npu", "no rule for this op", ["n2", "n3", "n5"])]
    assert json.loads(json.dumps(facts.to_dict()))["targets"][0]["operation_share"] == 256 / 304


def test_a_tensor_crosses_once_to_each_target_and_copies_include_the_models_ends():
    model = graph("%a = Neg(%x); %b = Abs(%a); %c = Exp(%a); %y = Sub(%b, %c)")
    facts = explain(model, backend("npu", only("Neg"), device="npu"))
    assert [(c.value, c.source, c.target, c.bytes) for c in facts.crossings] == [
        ("a", "npu", "host", 64)
    ]
    assert [(c.value, c.source, c.target) for c in facts.copies] == [
        ("x", "cpu", "npu"),
        ("a", "npu", "cpu"),
    ]


def test_an_open_size_counts_as_one_and_is_named():
    facts = explain(graph("%y = MatMul(%x, @w)", params="%x: float32[n, 4]"))
    assert (facts.operations, facts.open_sizes) == (32, ["n"])


@pytest.mark.parametrize(
    ("pattern", "nodes"), [(op("Relu", BIASED), ["m", "a", "y"]), (maybe("Relu", BIASED), ["y"])]
)
def test_a_near_miss_covers_the_nodes_that_it_left(pattern, nodes):
    facts = explain(CLIPPED, backend("npu", Rule("dense", pattern)))
    miss = "the rule 'dense' matched MatMul and Add, then found Clip where it wants Relu"
    assert grouped(facts.near_misses) == [("npu", miss, nodes)]
    assert facts.node("y").steps[2].near_misses == {"npu": miss}


def test_what_merely_follows_a_match_is_no_near_miss():
    model = graph("%m = MatMul(%x, @w); %a = Add(%m, @b); %y = Transpose(%a, perm=[1, 0])")
    assert not explain(model, backend("npu", Rule("dense", maybe("Relu", BIASED)))).near_misses


def test_a_refusal_by_a_check_is_no_near_miss():
    rule = Rule("dense", maybe("Relu", BIASED), lambda match: Reject("too small"))
    facts = explain(graph("%m = MatMul(%x, @w); %y = Add(%m, @b)"), backend("npu", rule))
    assert (grouped(facts.rejected), facts.near_misses) == ([("npu", "too small", ["m", "y"])], [])


def test_a_match_that_an_earlier_target_broke_up_says_so():
    facts = explain(CLIPPED, backend("first", only("Add")), backend("npu", Rule("dense", BIASED)))
    miss = "the rule 'dense' matched MatMul and Add, but Add went to first"
    assert grouped(facts.near_misses) == [("npu", miss, ["m"])]


def splits(facts, target):
    return [(split.reason, split.between) for split in facts.splits if split.target == target]


def test_a_split_names_only_the_nodes_on_a_path_between_its_regions():
    model = graph("%a = Neg(%x); %b = Erf(%a); %c = Abs(%a); %y = Neg(%b)", "%y, %c")
    facts = explain(model, backend("npu", only("Neg")))
    assert splits(facts, "npu") == [
        ("a path from one to the other leads through Erf on host", ["b"])
    ]
    assert [facts.splits[0].first, facts.splits[0].second] == [r.symbol for r in facts.regions[::2]]


def test_a_split_may_come_from_the_region_between_and_not_from_a_path():
    model = graph("%a = Neg(%x); %b = Erf(%a); %c = Abs(%x); %y = Neg(%c)", "%y, %b")
    assert splits(explain(model, backend("npu", only("Neg"))), "npu") == [
        ("the second needs Abs on host, in a region that waits for the first", ["c"])
    ]


def test_the_debug_executor_keeps_regions_apart():
    ((reason, _),) = splits(explain(chain("Neg", "Abs"), executor="debug"), "host")
    assert "debug executor" in reason


def test_control_flow_is_explained_with_its_bodies():
    facts = explain(branches.MODEL, backend("npu", only("Add")))
    assert ("they are not in the same body of control flow", []) in splits(facts, "npu")
    assert max(len(step.inside) for step in facts.steps) == 2
    assert [step.target for step in facts.steps if step.op == "if"] == [None, None]


@pytest.mark.parametrize("case", dynamic_cases.CASES, ids=repr)
def test_loops_and_computed_sizes_become_one_graph_with_no_loose_end(case):
    facts = explain(case.model, backend("npu", only("Add", "Tanh", "Slice"), device="npu"))
    inputs = {tensor.name for tensor in facts.inputs}
    for position, step in enumerate(facts.steps):
        for tensor in step.inputs:
            if tensor.source is None:
                assert tensor.is_constant or tensor.name in inputs
            else:
                assert tensor.source < position


def test_a_node_that_was_split_tells_of_each_part():
    story = explain(graph("%y = Gemm(%x, @w, @b)"), backend("npu", only("MatMul"))).node("y")
    assert story.op == "Gemm"
    assert [(step.op, step.target, step.declined) for step in story.steps.values()] == [
        ("MatMul", "npu", {}),
        ("Add", "host", {"npu": "no rule for this op"}),
    ]


def test_a_node_that_is_gone_differs_from_one_that_never_was():
    model = parse_onnx("""(float[4] x) => (float[4] y) {
        [measure] s = Shape(x)
        [unused] u = Abs(x)
        [same] r = Reshape(x, s)
        [negate] y = Neg(r)
    }""")
    facts = explain(model)
    assert facts.removed == {"measure": "Shape", "unused": "Abs", "same": "Reshape"}
    assert facts.node("measure").steps == {}
    for near in ("negat", "y"):
        with pytest.raises(byoc.OptionError, match=f"no node '{near}'. Did you mean 'negate'"):
            facts.node(near)


@pytest.mark.parametrize("run", [build, explain])
def test_require_fails_with_the_reason_of_every_node_that_was_left(run):
    model = chain("MatMul", "Erf", "Abs", "Erf")
    with pytest.raises(byoc.UnsupportedError) as caught:
        run(model, backend("first", only("Abs")), backend("npu", only("MatMul")), require="npu")
    assert str(caught.value).splitlines() == [
        "the target 'npu' is required to take everything, but left 3 nodes",
        "  Erf(2): no rule for this op",
        "  Abs: went to first, which is asked earlier",
    ]
    assert run(model, backend("npu"), require="npu")
    with pytest.raises(byoc.OptionError, match="cannot require 'gpu', which is not in this build"):
        run(model, backend("npu"), require="gpu")


def test_require_is_not_met_by_a_target_whose_codegen_fails():
    npu = backend("npu", codegen=lambda *_: 1 / 0)
    with pytest.raises(byoc.PluginError, match="division by zero"):
        build(chain("Neg"), npu, require="npu")


def test_require_counts_a_part_of_a_node():
    targets = [Target("npu", ops=["MatMul"])]
    with pytest.raises(byoc.UnsupportedError, match=r"left out by ops= \(offered as Add\)"):
        explain(graph("%y = Gemm(%x, @w, @b)"), backend("npu"), targets=targets, require="npu")
