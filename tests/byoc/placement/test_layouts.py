"""A backend that computes channels last."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import byoc
from byoc import Reject, Rule
from byoc.driver import configure
from core_ir.evaluate import evaluate
from core_ir.pattern import const, maybe, op, optional, value
from core_ir.text import parse, to_text
from support import priced
from support.adapting import built, nodes_of, regions
from support.backends import backend, build, only, reasons, registered
from support.explaining import explain
from support.host import Graph, assert_close
from support.quantised import residual_network

TO_FIRST, TO_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
WINDOW = {"kernel_shape": (2, 2), "strides": (1, 1), "dilations": (1, 1), "pads": (0, 0, 1, 1)}
CONV = op("Conv", value("x"), const("w"), optional(const("bias")))
DENSE_ONLY = Rule("conv", CONV, lambda m: m.root.attrs["group"] == 1 or Reject("it is depthwise"))


def npu(*rules, name="npu", **members):
    return backend(name, *rules, channels_last=True, **members)


def image(g):
    return g.input(2, 3, 4, 5)


def conv(g, x, **attrs):
    return g.conv(x, 3, (3, 1), **attrs)


def test_it_is_offered_its_layers_and_the_ops_between_them_channels_last():
    g = Graph()
    x = conv(g, image(g))
    y = g.add("Concat", g.add("Relu", x), g.add("Mul", x, g.weights(3, 1, 1)), axis=1)
    y = g.add("MaxPool", y, **WINDOW)
    artifact = built(g, [y], npu(only("Conv", "Relu", "Mul", "Concat", "MaxPool")))
    assert regions(artifact) == [
        "host: Transpose",
        "npu: Conv' Relu Mul Concat MaxPool'",
        "host: Transpose",
    ]
    layer, _, scaling, joining, _ = nodes_of(artifact.lowered["npu"].regions[0])
    assert [value.shape for value in layer.operands] == [(2, 4, 5, 3), (3, 3, 1, 3), (3,)]
    assert (scaling.operands[1].shape, joining.attrs["axis"]) == ((1, 1, 3), 3)


def test_a_pattern_matches_across_the_converted_ops():
    g = Graph()
    y = g.add("Relu", g.add("Add", conv(g, image(g)), image(g)))
    rule = Rule("layer", maybe("Relu", maybe("Add", CONV, value("skip"))))
    (region,) = built(g, [y], npu(rule)).lowered["npu"].regions
    assert [[inner.op for inner in n.bodies[0].nodes] for n in region.nodes] == [
        ["Conv", "Add", "Relu"]
    ]


def test_transpositions_cancel_the_models_own():
    g = Graph()
    x = g.add("Transpose", g.input(2, 4, 5, 3), perm=TO_FIRST)
    y = g.add("Transpose", conv(g, g.add("Sub", x, g.weights(3, 1, 1))), perm=TO_LAST)
    assert regions(built(g, [y], npu(only("Conv")))) == ["host: Sub", "npu: Conv'"]
    assert regions(built(g, [y], npu())) == ["npu: Sub Conv'"]


def test_one_that_moves_no_element_is_a_reshape():
    g = Graph()
    x = g.add("Reshape", g.input(2, 4, 5, 1), shape=(2, 1, 4, 5))
    y = g.add("Flatten", g.add("GlobalAveragePool", conv(g, x)))
    assert regions(built(g, [y], npu())) == ["npu: Conv' GlobalAveragePool' Reshape"]


def test_the_hosts_ops_follow_only_where_that_saves_transposing():
    g = Graph()
    y = g.add("Exp", conv(g, g.add("Tanh", conv(g, g.add("Sin", image(g))))))
    assert regions(built(g, [y], npu(only("Conv")))) == [
        "host: Sin Transpose",
        "npu: Conv'",
        "host: Tanh",
        "npu: Conv'",
        "host: Transpose Exp",
    ]


def test_what_it_declines_stays_as_it_was_for_the_next_target():
    g = Graph()
    y = conv(g, g.add("Relu", conv(g, conv(g, image(g)), group=3)))
    next_ = backend("next", Rule("layer", op("Relu", CONV)))
    artifact = built(g, [y], npu(DENSE_ONLY), next_)
    assert regions(artifact)[1:-1] == [
        "npu: Conv'",
        "host: Transpose",
        "next: Conv Relu",
        "host: Transpose",
        "npu: Conv'",
    ]
    assert reasons(artifact)["npu", "node1"] == "it is depthwise"


def test_an_earlier_target_keeps_its_nodes_and_its_reasons():
    g = Graph()
    y = conv(g, g.add("MaxPool", image(g), **WINDOW))
    artifact = built(g, [y], backend("first", only("MaxPool")), npu())
    assert regions(artifact) == ["first: MaxPool", "npu: Transpose Conv' Transpose"]
    assert reasons(artifact) == {("first", "node1"): "no rule for this op"}


def test_nothing_changes_around_layers_that_it_does_not_take():
    g = Graph()
    y = g.add("Relu", conv(g, image(g), group=3))
    assert regions(built(g, [y], npu(DENSE_ONLY, only("Relu")))) == ["host: Conv", "npu: Relu"]


def test_a_rejected_region_goes_to_the_host_channels_first():
    g = Graph()
    y = conv(g, image(g))
    assert regions(built(g, [y], npu(check_region=lambda self, region: False))) == ["host: Conv"]


def test_the_parts_of_a_composite_op_follow_too():
    g = Graph()
    y = conv(g, g.add("Softmax", conv(g, image(g)), axis=1))
    parts = only("Conv", "ReduceMax", "Sub", "Exp", "ReduceSum", "Div", "Mul", "Reciprocal")
    assert [r.partition(":")[0] for r in regions(built(g, [y], npu(parts)))] == [
        "host",
        "npu",
        "host",
    ]


def test_pins_and_plans(tmp_path):
    g, plan = Graph(), tmp_path / "plan.json"
    y = conv(g, g.add("Relu", conv(g, image(g))))
    target, pins = npu(only("Conv", "Relu")), {"node0": "npu", "node2": "host"}
    expected = ["host: Transpose", "npu: Conv' Relu", "host: Transpose Conv"]
    assert regions(built(g, [y], target, pin=pins, save_plan=plan)) == expected
    assert regions(built(g, [y], target, plan=plan)) == expected


def test_a_search_places_a_layer_where_it_is_quicker_with_its_transpositions(monkeypatch):
    g = Graph()
    text = to_text(g.module(g.add("MaxPool", conv(g, image(g)), **WINDOW)))
    prices = {"npu": {"Conv": 1, "MaxPool": 40}, "host": {"Conv": 50, "MaxPool": 2, "Transpose": 1}}
    with priced.priced(monkeypatch, {"npu": {"channels_last": True}}, **prices):
        artifact = priced.build(text, strategy="search")
    assert regions(artifact) == ["host: Transpose", "npu: Conv'", "host: Transpose MaxPool"]


@pytest.mark.parametrize("host", ["llvm", pytest.param("c", marks=pytest.mark.slow)])
def test_no_kernel_of_the_host_only_transposes(host):
    model, feeds = residual_network()
    takes = Rule.each_op(lambda node: node.op[0] == "Q" and node.attrs.get("group", 1) == 1)
    with registered(npu(takes)):
        artifact = byoc.partition_and_build(model, ["npu"], host=host)
        with byoc.load(artifact) as loaded:
            assert_close(loaded.run(feeds), evaluate(configure().read(model), feeds))
    assert regions(artifact)[:3] == [
        "npu: QConv'",
        f"{host}: Transpose QConv Transpose",
        "npu: QAdd QAveragePool'",
    ]
    assert len(artifact.generated[host].calls[artifact.report.regions[1].symbol]) == 1


def test_transposed_weights_cannot_be_replaced_at_load():
    g = Graph()
    artifact = built(g, [conv(g, image(g))], npu())
    assert g.nodes[0].operands[1].name in artifact.baked


LAYER = "Conv({}, @w, strides=[1], dilations=[1], pads=[0, 0])"


def test_in_a_branch_and_with_open_sizes():
    text = f"""const @w: float32[2, 2, 1] = [1, 2, 3, 4]
        func main(%x: float32[n, 2, m], %c: bool[]) {{
            %y: float32[n, 2, m] = if(%c, %x, binds=[])
            body then(%x: float32[n, 2, m]) {{ %a = {LAYER.format("%x")} \n return %a }}
            body else(%x: float32[n, 2, m]) {{ return %x }}
            return %y }}"""
    feeds = {"x": np.arange(12, dtype="f4").reshape(2, 2, 3), "c": np.array(True)}
    artifact = build(text, npu())
    assert regions(artifact) == ["npu: Transpose Conv' Transpose"]
    with registered(npu(), backend("host")), byoc.load(artifact) as model:
        assert_close(model.run(feeds), evaluate(parse(text), feeds))


def test_a_request_for_its_device_is_about_the_converted_tensor():
    g = Graph()
    y = g.on_device(conv(g, image(g)), "card")
    steps = explain(g.module(y), npu(only("Conv"), device="card")).steps
    assert [(step.op, step.target) for step in steps][1:] == [
        ("Conv", "npu"),
        ("Transpose", "host"),
    ]


def test_no_other_backend_is_offered_a_node_that_is_channels_last():
    g = Graph()
    y = g.add("GlobalMaxPool", image(g), channels_last=True)
    assert regions(built(g, [y], backend("first"), npu())) == ["npu: GlobalMaxPool'"]
    with pytest.raises(byoc.UnsupportedError, match="it is channels last, and the target is not"):
        built(g, [y])


def test_explain_gives_the_reason_for_each_transposition():
    g = Graph()
    y = conv(g, conv(g, g.add("Relu", conv(g, image(g))), group=3))
    found = explain(g.module(y), npu(DENSE_ONLY, only("Relu"))).transpositions
    first, last = (f"Conv 'node{n}' on npu computes channels last, and " for n in (0, 3))
    depthwise = "Conv 'node2' on host {} it channels first (npu: it is depthwise)"
    assert [(each.value, each.target, each.bytes, each.reason) for each in found] == [
        ("x0", "host", 480, first + "the model takes it channels first"),
        ("_relu", "host", 480, first + depthwise.format("reads")),
        ("_conv", "host", 480, last + depthwise.format("gives")),
        ("_conv", "host", 480, last + "the model returns it channels first"),
    ]


def test_explain_does_not_suggest_the_transpositions_that_would_go_anyway():
    g = Graph()
    y = conv(g, g.add("AveragePool", g.add("MaxPool", conv(g, image(g)), **WINDOW), **WINDOW))
    suggested = [each.ops for each in explain(g.module(y), npu(only("Conv"))).suggestions]
    assert ["AveragePool", "MaxPool"] in suggested


STEPS = {
    "Conv": lambda g, x, z: conv(g, x),
    "MaxPool": lambda g, x, z: g.add("MaxPool", x, **WINDOW),
    "Relu": lambda g, x, z: g.add("Relu", x),
    "Add": lambda g, x, z: g.add("Add", x, z),
    "Mul": lambda g, x, z: g.add("Mul", x, g.add("GlobalAveragePool", z)),
    "Softmax": lambda g, x, z: g.add("Softmax", x, axis=1),
    "MatMul": lambda g, x, z: g.add("MatMul", x, z),
    "Transpose": lambda g, x, z: g.add("Transpose", x, perm=TO_LAST),
    "InstanceNormalization": lambda g, x, z: g.add(
        "InstanceNormalization", x, g.weights(3), g.weights(3), epsilon=1.0
    ),
}
SOME_OPS = st.sets(st.sampled_from([*STEPS, "GlobalAveragePool", "Reshape"]))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.data(), SOME_OPS, SOME_OPS, st.booleans())
def test_any_graph_on_any_two_targets(data, ours, theirs, comes_first):
    g = Graph()
    values = [g.input(1, 3, 3, 3)]
    for name in data.draw(st.lists(st.sampled_from(["Conv", *STEPS]), min_size=3, max_size=9)):
        values.append(STEPS[name](g, values[-1], data.draw(st.sampled_from(values))))
    targets = [npu(only("Conv", *ours)), backend("other", only(*theirs))]
    results = [values[-1], data.draw(st.sampled_from(values))]
    for region in regions(built(g, results, *targets[:: 1 if comes_first else -1])):
        target, *ops = region.split()
        assert not {"Conv", "MaxPool"} & {*ops} if target == "npu:" else "'" not in region
