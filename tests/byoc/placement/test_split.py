"""A region that its backend rejects, or cuts itself, becomes several."""

import math

import numpy as np
import pytest

import byoc
from byoc import Reject
from byoc.placement.split import accepted_runs
from core_ir.evaluate import evaluate
from core_ir.text import parse
from support.backends import backend, build, layout, reasons, registered
from support.explaining import chain, explain, graph

X = np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4)


def holding(least, most, **members):
    def check_region(self, region):
        count = len(region.nodes)
        return least <= count <= most or Reject(f"it has {count} layers")

    return backend("npu", check_region=check_region, **members)


def lengths(artifact):
    return [(target, len(ops)) for target, ops in layout(artifact)]


def assert_right(text, npu, *feeds):
    module = parse(text)
    inputs = {param.name: x for param, x in zip(module.main.params, feeds, strict=True)}
    artifact = build(text, npu)
    with registered(npu, backend("host")), byoc.load(artifact) as model:
        np.testing.assert_array_equal(model.run(inputs), evaluate(module, inputs))
    return artifact


@pytest.mark.parametrize(
    ("least", "most", "count", "expected"),
    [
        (1, 1, 2, [1, 1]),
        (1, 8, 27, [8, 8, 8, 3]),
        (1, 21, 50, [21, 21, 8]),
        (5, 5, 10, [5, 5]),
        (4, 8, 18, [8, 5, 5]),
        (10, 13, 25, [13, 12]),
    ],
)
def test_the_pieces_are_few_and_large(least, most, count, expected):
    artifact = assert_right(chain(*["Sin"] * count), holding(least, most), X)
    assert lengths(artifact) == [("npu", length) for length in expected]
    assert artifact.report.rejected == []


def test_only_the_node_at_fault_goes_to_the_next_target():
    def check_region(self, region):
        return all(node.op != "Exp" for node in region.nodes) or Reject("no table for Exp")

    text = chain(*["Sin"] * 20, "Exp", *["Cos"] * 11)
    artifact = assert_right(text, backend("npu", check_region=check_region), X)
    assert lengths(artifact) == [("npu", 20), ("host", 1), ("npu", 11)]
    assert reasons(artifact) == {("npu", "n21"): "its region was rejected: no table for Exp"}


def test_values_pass_over_a_piece_and_out_of_the_model():
    nodes = "%a = Sin(%x); %b = Cos(%a); %c = Neg(%b); %d = Add(%c, %a); %y = Mul(%d, %x)"
    artifact = assert_right(graph(nodes, "%y, %b"), holding(1, 2), X)
    assert lengths(artifact) == [("npu", 2), ("npu", 2), ("npu", 1)]


def test_a_region_in_a_branch_is_split_too():
    text = """func main(%x: float32[4, 4], %c: bool[]) {
        %y: float32[4, 4] = if(%c, %x, binds=[])
        body then(%x: float32[4, 4]) { %a = Sin(%x) \n %b = Cos(%a) \n return %b }
        body else(%x: float32[4, 4]) { return %x }
        return %y }"""
    artifact = assert_right(text, holding(1, 1), X, np.array(True))
    assert layout(artifact) == [("npu", ["Sin"]), ("npu", ["Cos"])]


def before_each_cos(self, region):
    return [node for node in region.nodes if node.op == "Cos"]


def test_a_backends_own_cuts_come_first_and_its_pieces_are_still_checked():
    npu = holding(1, 3, split_region=before_each_cos)
    text = chain("Cos", "Sin", "Cos", "Sin", "Sin", "Sin")
    assert lengths(assert_right(text, npu, X)) == [("npu", 2), ("npu", 3), ("npu", 1)]
    assert [split.reason for split in explain(text, npu).splits] == [
        "split_region cuts here",
        "check_region rejects a larger one: it has 4 layers",
    ]


@pytest.mark.parametrize("cuts", [[1], None, [[]]])
def test_cuts_that_are_not_nodes_are_the_backends_fault(cuts):
    with pytest.raises(byoc.PluginError, match="'npu' failed while splitting the region"):
        build(chain("Sin", "Cos"), backend("npu", split_region=lambda self, region: cuts))


@pytest.mark.parametrize(
    "accepts",
    [
        lambda run: False,
        lambda run: len(run) <= 1,
        lambda run: len(run) <= 100,
        lambda run: all(position % 2 for position in run),
        lambda run: all(position % 500 for position in run),
    ],
)
def test_the_checks_see_about_as_many_nodes_as_the_region_has(accepts):
    seen, count = [], 4096
    accepted_runs(range(count), lambda run: seen.append(len(run)) or accepts(run))
    assert sum(seen) < 16 * count * math.log2(count)
