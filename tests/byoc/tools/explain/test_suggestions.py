import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import byoc
from byoc import Reject, Rule, Target
from core_ir.pattern import op, value
from core_ir.text import parse
from support.backends import backend, build, only, registered
from support.explaining import chain, explain, graph
from support.onnx_cases import parse_onnx


def ranking(facts):
    return [(s.ops, s.after.regions, s.with_those_above.regions) for s in facts.suggestions]


def test_the_op_that_joins_most_regions_comes_first():
    model = chain("Abs", "MatMul", "Erf", "MatMul", "Erf", "MatMul")
    facts = explain(model, backend("npu", only("MatMul"), device="npu"))
    assert ranking(facts) == [(["Erf"], 2, 2), (["Abs"], 5, 1)]
    assert facts.suggestions[0].nodes == ["n3", "n5"]
    assert facts.suggestions[0].summary == (
        "With Erf, 6 regions become 2, 4 copies go, 256 bytes less crosses"
        " and its share of the arithmetic goes from 88.9% to 96.3%."
    )


def test_the_op_with_the_arithmetic_comes_first_though_it_makes_more_regions():
    facts = explain(chain("Abs", "MatMul", "Erf"), backend("npu", only("Conv")))
    assert ranking(facts)[0] == (["MatMul"], 3, 3)


def test_ops_that_only_help_together_are_suggested_together():
    model = chain("MatMul", "Erf", "Abs", "MatMul", "Erf", "Abs", "MatMul")
    assert ranking(explain(model, backend("npu", only("MatMul")))) == [(["Abs", "Erf"], 1, 1)]


def test_an_op_that_ops_holds_back_is_predicted_with_the_targets_own_rules():
    rule = Rule("tail", op("Erf", value("x")), lambda m: m["x"].name == "n1" or Reject("no"))
    npu, model = backend("npu", only("Neg"), rule), chain("Neg", "Erf", "Neg", "Erf", "Neg")
    (suggestion,) = explain(model, npu, targets=[Target("npu", ops=["Neg"])]).suggestions
    assert (suggestion.nodes, suggestion.after.regions) == (["n2"], 3)


def test_nothing_is_suggested_that_a_pin_forbids():
    facts = explain(chain("Neg", "Erf"), backend("npu", only("Neg")), pin={"n2": "host"})
    assert facts.suggestions == []


def test_nothing_is_suggested_that_would_leave_a_part_with_no_target():
    options = {"targets": ["npu"], "host": "host", "fallback": None}
    with registered(backend("npu", only("Neg")), backend("host", only("Gemm", "MatMul"))):
        model = parse(graph("%g = Gemm(%x, @w, @b); %y = MatMul(%g, @w)"))
        assert [s.ops for s in byoc.explain(model, **options).suggestions] == [["Gemm"]]


def test_under_a_plan_the_predictions_are_greedy_ones_and_say_so(tmp_path):
    npu, model, plan = backend("npu", only("Neg")), chain("Neg", "Erf", "Neg"), tmp_path / "plan"
    explain(model, npu, pin={"n3": "host"}, save_plan=plan)
    saved = plan.read_bytes()
    facts = explain(model, npu, plan=plan)
    (suggestion,) = facts.suggestions
    assert (len(facts.regions), suggestion.before.regions, suggestion.after.regions) == (2, 3, 1)
    assert "greedy" in suggestion.caveat
    assert plan.read_bytes() == saved


def test_a_prediction_respects_check_region():
    npu = backend("npu", only("Neg"), check_region=lambda _, region: len(region.nodes) < 3)
    (suggestion,) = explain(chain("Neg", "Erf", "Neg"), npu).suggestions
    assert (suggestion.before.regions, suggestion.after.regions) == (3, 2)


def test_a_check_that_chokes_on_the_new_op_is_set_aside_and_named():
    def check_region(self, region):
        return all({"Neg": True}[node.op] for node in region.nodes)

    npu = backend("npu", only("Neg"), check_region=check_region)
    (suggestion,) = explain(chain("Neg", "Erf", "Neg"), npu).suggestions
    assert suggestion.after.regions == 1
    assert "KeyError" in suggestion.caveat


def test_with_no_target_it_is_the_host_that_lacks_ops():
    model = parse_onnx("(float[2,2] x) => (float[2,2] y) { n = Neg(x) \n y = Abs(n) }")
    with pytest.warns(byoc.ByocWarning, match="the fallback"):
        facts = byoc.explain(model, host="llvm:ops=Neg")
    assert [(s.target, s.ops, s.after.regions) for s in facts.suggestions] == [("llvm", ["Abs"], 1)]
    assert [share.role for share in facts.targets] == ["host", "fallback"]


FORMS = {
    "Neg": "{}",
    "Erf": "{}",
    "Softmax": "{}, axis=1",
    "Add": "{}, {}",
    "MatMul": "{}, {}",
    "Gemm": "{}, @w, {}",
}


@st.composite
def models(draw):
    values, nodes = ["%x"], []
    for i, name in enumerate(draw(st.lists(st.sampled_from(list(FORMS)), min_size=3, max_size=9))):
        operands = [draw(st.sampled_from(values[:-4:-1])) for _ in range(2)]
        nodes.append(f"%n{i} = {name}({FORMS[name].format(*operands)})")
        values.append(f"%n{i}")
    return graph(";".join(nodes), ", ".join(values[-2:]))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(models(), st.lists(st.sets(st.sampled_from(list(FORMS))), min_size=2, max_size=2))
def test_every_prediction_is_what_a_build_then_gives(model, ops):
    def targets(suggestion=None):
        for name, own in zip("ab", ops, strict=True):
            more = suggestion.ops if suggestion and suggestion.target == name else []
            yield backend(name, only(*own, *more))

    for suggestion in explain(model, *targets()).suggestions:
        regions = build(model, *targets(suggestion)).report.regions
        taken = {node for r in regions if r.target == suggestion.target for node in r.nodes}
        assert (len(regions), len(taken)) == (suggestion.after.regions, suggestion.after.nodes)
        assert taken >= set(suggestion.nodes)
