import pytest

import byoc
from byoc import Reject, Rule, Target
from byoc.placement.place import place
from byoc.placement.targets import TargetSet
from core_ir.pattern import const, maybe, op, value
from core_ir.text import parse
from support.backends import backend, build, layout, only, reasons, registered
from support.passes import assert_becomes, main

X = "%x: float32[2, 2]"
WEIGHTS = "const @w: float32[2, 2] = [1.0, 2.0, 3.0, -4.0]\nconst @b: float32[2] = [1.0, -9.0]"
PRODUCT = op("MatMul", value("x"), const("w"))
DENSE = Rule("dense", maybe("Relu", maybe("Add", PRODUCT, const("bias"))))
LAYER_NODES = """
%m: float32[2, 2] = MatMul(%x, @w)
%a: float32[2, 2] = Add(@b, %m)
%y: float32[2, 2] = Relu(%a)
"""
LAYER = main(X, LAYER_NODES, header=WEIGHTS)


def placing(*targets):
    with registered(*targets, backend("host")):
        target_set = TargetSet.of([target.name for target in targets], "host")
    return lambda module: place(module, target_set)


def test_a_match_becomes_a_fused_node_whose_parameters_are_the_captures():
    fused = """
    %y: float32[2, 2] = fused(%x, @w, @b, rule="dense") on npu
      body dense(%x: float32[2, 2], %w: float32[2, 2], %bias: float32[2]) {
        %m: float32[2, 2] = MatMul(%x, %w)
        %a: float32[2, 2] = Add(%bias, %m)
        %y: float32[2, 2] = Relu(%a)
        return %y
      }
    """
    assert_becomes(placing(backend("npu", DENSE)), LAYER, main(X, fused, header=WEIGHTS))


def test_targets_go_by_priority_and_the_host_takes_the_rest():
    placed = """
    %m: float32[2, 2] = MatMul(%x, @w) on second
    %a: float32[2, 2] = Add(@b, %m) on first
    %y: float32[2, 2] = Relu(%a) on host
    """
    place = placing(backend("first", only("Add")), backend("second", only("MatMul", "Add")))
    assert_becomes(place, LAYER, main(X, placed, header=WEIGHTS))


def rules_used(artifact, target):
    nodes = [node for region in artifact.lowered[target].regions for node in region.nodes]
    return [node.attrs.get("rule", node.op) for node in nodes]


def test_the_longest_match_wins_wherever_it_ends_and_then_the_earlier_rule():
    tail = Rule("tail", op("Relu", value("x")))
    head = op("Add", PRODUCT, const("bias"))
    npu = backend("npu", only("MatMul"), tail, Rule("head", head), Rule("same", head))
    assert rules_used(build(LAYER, npu), "npu") == ["head", "tail"]


def test_priority_counts_for_more_than_length():
    artifact = build(LAYER, backend("first", only("Add")), backend("second", DENSE))
    assert layout(artifact) == [("second", ["MatMul"]), ("first", ["Add"]), ("host", ["Relu"])]


def test_a_shorter_match_is_offered_when_the_check_rejects_a_longer_one():
    rule = Rule("dense", DENSE.pattern, lambda m: m.root.op != "Relu" or Reject("no activations"))
    artifact = build(LAYER, backend("npu", rule))
    assert layout(artifact) == [("npu", ["MatMul", "Add"]), ("host", ["Relu"])]
    assert reasons(artifact) == {("npu", "y"): "no activations"}


def test_a_match_stops_at_a_value_that_escapes():
    artifact = build(main(X, LAYER_NODES, "%y, %m", WEIGHTS), backend("npu", DENSE))
    assert layout(artifact) == [("npu", ["MatMul"]), ("host", ["Add", "Relu"])]
    assert reasons(artifact)["npu", "a"] == "the rule 'dense' has this op, but does not match here"


def test_overlapping_matches_share_no_node():
    nodes = """
    %l: float32[2, 2] = MatMul(%x, @w)
    %r: float32[2, 2] = MatMul(%z, @w)
    %y: float32[2, 2] = Add(%l, %r)
    """
    rule = Rule("residual", maybe("Add", PRODUCT, value("other")))
    artifact = build(main(f"{X}, %z: float32[2, 2]", nodes, header=WEIGHTS), backend("npu", rule))
    (region,) = artifact.lowered["npu"].regions
    assert [[o.node for o in node.origins] for node in region.nodes] == [["r"], ["l", "y"]]


def test_ops_limits_a_target_to_matches_made_of_them():
    targets = [Target("npu", ops=["MatMul", "Add", "NoSuchOp"])]
    artifact = build(LAYER, backend("npu", DENSE), targets=targets)
    assert layout(artifact) == [("npu", ["MatMul", "Add"]), ("host", ["Relu"])]
    assert reasons(artifact) == {("npu", "y"): "left out by ops="}


def test_every_target_that_was_asked_gives_a_reason():
    picky = backend("picky", Rule("relu", op("Relu", value("x")), lambda match: False))
    assert reasons(build(LAYER, picky, backend("adder", only("Add")))) == {
        ("picky", "m"): "no rule for this op",
        ("picky", "a"): "no rule for this op",
        ("picky", "y"): "the check of the rule 'relu' said no",
        ("adder", "m"): "no rule for this op",
        ("adder", "y"): "no rule for this op",
    }


def test_the_host_may_also_be_a_target():
    artifact = build(LAYER, backend("npu", only("MatMul", "Add")), targets=["host:ops=Add", "npu"])
    assert layout(artifact) == [("npu", ["MatMul"]), ("host", ["Add", "Relu"])]
    assert ("host", "y") not in reasons(artifact)


class TestPins:
    def test_a_pin_overrides_priority(self):
        artifact = build(LAYER, backend("first"), backend("second"), pin={"a": "second"})
        assert [target for target, _ in layout(artifact)] == ["first", "second", "first"]
        assert reasons(artifact) == {("first", "a"): "pinned to second"}

    def test_a_pin_to_the_host_cuts_a_match(self):
        artifact = build(LAYER, backend("npu", DENSE), pin={"y": "host"})
        assert layout(artifact) == [("npu", ["MatMul", "Add"]), ("host", ["Relu"])]

    def test_a_pinned_node_keeps_the_neighbours_that_its_only_match_needs(self):
        npu = backend("npu", Rule("biased", op("Add", PRODUCT, const("bias"))))
        artifact = build(LAYER, backend("greedy"), npu, pin={"m": "npu"})
        assert layout(artifact) == [("npu", ["MatMul", "Add"]), ("greedy", ["Relu"])]

    @pytest.mark.parametrize(
        ("pin", "message"),
        [
            ({"m": "npu"}, "cannot pin 'm' to 'npu': too large"),
            ({"m": "gpu"}, "'gpu', which is not in this build. It has: npu, host"),
            ({"q": "npu"}, "cannot pin 'q': the model has no such node"),
        ],
    )
    def test_a_pin_that_cannot_be_honoured_says_why(self, pin, message):
        npu = backend("npu", Rule.each_op(lambda node: Reject("too large")))
        with pytest.raises(byoc.OptionError, match=message):
            build(LAYER, npu, pin=pin)

    def test_a_pin_on_control_flow_is_refused_and_not_ignored(self):
        branch = """%y: float32[2, 2] = if(%c, %x, binds=[]) from If "choice"
            body then(%x: float32[2, 2]) { %n = Neg(%x) return %n }
            body else(%x: float32[2, 2]) { return %x }"""
        with pytest.raises(byoc.OptionError, match="cannot pin 'choice': the executor runs"):
            build(main(f"{X}, %c: bool[]", branch), backend("npu"), pin={"choice": "npu"})


class TestRejectedRegions:
    @staticmethod
    def at_least(name, count, *rules):
        def check_region(self, region):
            return len(region.origins) >= count or Reject("too small")

        return backend(name, *rules, check_region=check_region)

    def test_its_nodes_go_to_the_next_target(self):
        artifact = build(LAYER, self.at_least("npu", 4, DENSE), backend("next"))
        assert layout(artifact) == [("next", ["MatMul", "Add", "Relu"])]
        assert set(reasons(artifact).values()) == {"its region was rejected: too small"}
        assert list(artifact.lowered) == ["next"]

    def test_the_next_target_judges_its_region_with_those_nodes_in_it(self):
        artifact = build(LAYER, self.at_least("npu", 2, only("Add")), self.at_least("next", 3))
        assert layout(artifact) == [("next", ["MatMul", "Add", "Relu"])]

    def test_other_regions_of_the_target_stay(self):
        nodes = LAYER_NODES + "%z: float32[2, 2] = Add(%y, @b)"
        npu = self.at_least("npu", 2, only("MatMul", "Add"))
        artifact = build(main(X, nodes, "%z", WEIGHTS), npu)
        assert layout(artifact) == [("npu", ["MatMul", "Add"]), ("host", ["Relu", "Add"])]

    def test_a_pin_into_it_is_an_error(self):
        with pytest.raises(byoc.OptionError, match="its region was rejected: too small"):
            build(LAYER, self.at_least("npu", 2, only("Add")), pin={"a": "npu"})


class TestFallback:
    def test_it_takes_only_what_the_host_lacks_and_warns(self):
        host = backend("host", only("MatMul", "Relu"))
        with pytest.warns(byoc.ByocWarning, match="'spare' runs what the host lacks: Add$"):
            artifact = build(LAYER, backend("spare"), host=host, targets=[], fallback="spare")
        assert layout(artifact) == [("host", ["MatMul"]), ("spare", ["Add"]), ("host", ["Relu"])]
        assert len(artifact.report.warnings) == 1

    def test_without_one_all_unsupported_ops_are_listed_at_once(self):
        nodes = LAYER_NODES + "%z: float32[2, 2] = Add(%y, @b)"
        with pytest.raises(byoc.UnsupportedError) as caught:
            build(main(X, nodes, "%z", WEIGHTS), host=backend("host", only("MatMul")))
        assert str(caught.value).splitlines() == [
            "no backend takes these ops, and there is no fallback",
            "  Add at 'a' and 1 more",
            "    host: no rule for this op",
            "  Relu at 'y'",
            "    host: no rule for this op",
        ]

    def test_an_unavailable_one_matters_only_where_it_is_needed(self):
        spare = backend("spare", unavailable=classmethod(lambda cls: "no licence"))
        assert build(LAYER, spare, targets=[], fallback="spare").report.warnings == []
        with pytest.raises(byoc.UnsupportedError, match="'spare' cannot be used: no licence"):
            build(LAYER, spare, host=backend("host", only("Add")), targets=[], fallback="spare")


def test_a_reason_has_a_kind_that_does_not_depend_on_its_words():
    mimic = Rule("relu", op("Relu", value("x")), lambda match: Reject("no rule for this op"))
    misfit = Rule("sum", op("Add", op("Neg", value("x")), value("y")))
    with registered(backend("npu", mimic, misfit), backend("idle"), backend("host")):
        target_set = TargetSet.of(["idle:ops=Neg", "npu"], "host")
    remarks = []
    place(parse(LAYER), target_set, remarks.extend)
    kinds = {(r.target, r.node.op): r.reason.kind for r in remarks}
    assert [kinds["npu", op] for op in ("MatMul", "Add", "Relu")] == [
        "no rule",
        "no match",
        "refused",
    ]
    assert kinds["idle", "Add"] == "not offered"
