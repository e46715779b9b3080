import json
import os
import runpy
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import byoc
from byoc.cli import main
from core_ir.pattern import const, maybe, op, value
from core_ir.text import parse
from support.backends import backend, only, registered
from support.hanging import hanging
from support.onnx_cases import parse_onnx
from support.planted import planted
from support.quantised import residual_network
from support.recording_device import recording

pytestmark = pytest.mark.filterwarnings("ignore::byoc.ByocWarning")


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_quick_host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with registered(backend("host")):
        yield


def verify(model, targets=("acme",), **options):
    return byoc.verify(model, targets, host="host", **options)


def network():
    random = np.random.default_rng(1)
    return parse_onnx(
        """(float[n,8] x) => (float[n,8] y) {
            [first] a = MatMul(x, v)
            [bias] b = Add(a, c)
            [relu] r = Relu(b)
            [tanh] t = Tanh(r)
            [second] m = MatMul(t, w)
            [softmax] y = Softmax(m)
        }""",
        **{name: random.standard_normal((8, 8), np.float32) for name in "vw"},
        c=random.standard_normal(8, np.float32),
    )


def a_little_high(result, *_):
    return result * 1.002


def crash(*_):
    os.kill(os.getpid(), signal.SIGSEGV)


def refuse(*_):
    raise ValueError("no such mode")


def statuses(result):
    return [region.verdict.status for region in result.regions]


@pytest.mark.parametrize("reference", ["onnxruntime", "evaluator"])
def test_right_backends_pass(reference):
    result = byoc.verify(network(), ["json:ops=Tanh"], reference=reference)
    assert result
    assert (result.reference, result.warnings) == (reference, [])
    assert statuses(result) == ["right"] * 3
    assert {region.reference for region in result.regions} == {reference}


@pytest.mark.parametrize("keep_open", [False, True])
def test_a_wrong_kernel_is_named_and_its_reproducer_fails_with_it_alone(keep_open):
    with planted("Tanh", a_little_high):
        (finding,) = verify(network(), reproducers="out", keep_open=keep_open).findings
        assert (finding.status, finding.target, finding.nodes) == ("wrong", "acme", ["tanh"])
        assert finding.reproduces
        model = onnx.load(finding.reproducer.with_name("model.onnx"))
        onnx.checker.check_model(model)
        assert [node.name for node in model.graph.node] == ["tanh"]
        tests = runpy.run_path(str(finding.reproducer))
        tests["test_without_acme"]()
        with pytest.raises(AssertionError, match="wrong result for Tanh 'tanh'"):
            tests["test_with_acme"]()
    with planted("Tanh", lambda result, *_: result):
        tests["test_with_acme"]()


def test_the_regions_after_a_wrong_one_are_still_right():
    with planted("Tanh", lambda result, *_: -result, only("Tanh")):
        result = verify(network())
    assert statuses(result) == ["right", "wrong", "right"]
    assert result.outputs["y"].status == "wrong"


def test_a_composite_is_named_by_its_rule_and_loses_the_parts_that_do_not_matter():
    dense = maybe("Relu", op("Add", op("MatMul", value("x"), const("w")), const("c")))
    with planted("Add", a_little_high, byoc.Rule("dense", dense)):
        (finding,) = verify(network()).findings
    assert (finding.rule, finding.nodes) == ("dense", ["first", "bias"])


def test_an_op_that_stands_for_many_nodes_is_one_node_of_the_reproducer():
    model = parse_onnx(
        """(float[1,2,3,4] q, float[1,2,3,4] k, float[1,2,3,4] v, float[1,1,1,3] m)
            => (float[1,2,3,4] y) {
            t = Transpose<perm=[0,1,3,2]>(k)
            s = MatMul(q, t)
            a = Add(s, m)
            [weights] w = Softmax(a)
            y = MatMul(w, v)
        }"""
    )
    with planted("Attention", a_little_high):
        (finding,) = verify(model, reproducers="out").findings
    assert "(offered as Attention)" in str(finding)
    assert "weights" in finding.nodes
    assert finding.reproduces
    written = onnx.load(finding.reproducer.with_name("model.onnx"))
    assert [node.op_type for node in written.graph.node] == ["Attention"]


def test_a_fault_that_needs_two_nodes_keeps_both():
    def after_relu(result, node, region):
        producer = region.producers.get(node.operands[0])
        return result + 0.01 if producer and producer.op == "Relu" else result

    with planted("Tanh", after_relu):
        assert verify(network()).findings[0].nodes == ["relu", "tanh"]


@pytest.mark.parametrize(
    ("fault", "status", "details"),
    [(crash, "crash", "Segmentation fault"), (refuse, "error", "no such mode")],
)
def test_a_backend_that_gives_no_result_is_narrowed_down_too(fault, status, details):
    with planted("Tanh", fault):
        (finding,) = verify(network(), reproducers="out").findings
    assert (finding.status, finding.nodes, finding.reproduces) == (status, ["tanh"], True)
    assert details in finding.details


def test_a_hang_is_narrowed_down(monkeypatch, tmp_path):
    hang, expired = hanging(monkeypatch, tmp_path)
    with planted("Tanh", hang):
        (finding,) = verify(network(), timeout=900).findings
    assert (finding.status, finding.nodes) == ("hang", ["tanh"])
    assert set(expired) == {900}


def test_a_codegen_that_crashes_is_narrowed_down():
    kind = backend("acme")

    class Crashing(kind):
        def module_of(self, region):
            is_bad = any(node.op == "Relu" for node in region.nodes)
            return crash() if is_bad else super().module_of(region)

    with registered(Crashing):
        assert verify(network()).findings[0].nodes == ["relu"]


def test_a_fault_of_the_whole_alone_is_not_blamed_on_a_node():
    loaded = []

    def in_the_first_load_alone(result, _, region):
        loaded.append(region)
        return -result if region is loaded[0] else result

    with planted("Tanh", in_the_first_load_alone, only("Tanh")):
        (finding,) = verify(network()).findings
    assert finding.target is None
    assert "Each region is right by itself" in str(finding)


def test_a_wrong_pass_is_named(monkeypatch):
    def drop_the_last_node(module):
        *nodes, last = module.main.nodes
        main = replace(module.main, nodes=tuple(nodes), results=last.operands)
        return replace(module, functions={"main": main}, output_names=("y",))

    for home in ("byoc.building.build", "byoc.tools.verify"):
        monkeypatch.setattr(f"{home}.SIMPLIFY", (drop_the_last_node,))
    (finding,) = verify(network(), []).findings
    assert "after the pass drop_the_last_node" in str(finding)


def test_the_declared_precision_sets_the_tolerance():
    def in_half(result, *_):
        return result.astype(np.float16).astype(np.float32)

    with planted("MatMul", in_half):
        assert verify(network()).findings[0].nodes == ["first"]
    with planted("MatMul", in_half, precision="fp16"):
        assert verify(network())
    with (
        planted("MatMul", in_half, precision="half"),
        pytest.raises(byoc.PluginError, match="half"),
    ):
        verify(network())


def test_rounding_that_a_later_node_magnifies_is_no_fault():
    text = "(float[64] x) => (float[64] y) { a = Exp(x) b = Log(a) y = Sub(b, x) }"
    with planted("Exp", lambda result, *_: np.nextafter(result, np.inf)):
        result = verify(parse_onnx(text))
    assert result
    assert (statuses(result), result.outputs["y"].status) == (["rounding"], "rounding")


def test_a_quantiser_may_differ_near_a_half_and_nowhere_else():
    model = parse_onnx(
        "(float[200] x) => (uint8[200] y) { [q] y = QuantizeLinear(x, scale) }",
        scale=np.float32(0.5),
    )
    x = np.linspace(0, 100, 200, dtype=np.float32)
    x[0] = 0.25
    for position, is_right in [(0, True), (slice(50), False)]:
        steps = np.zeros(200, np.uint8)
        steps[position] = 1
        with planted("QuantizeLinear", lambda result, *_, steps=steps: result + steps):
            assert verify(model, inputs={"x": x}).passed == is_right


def test_a_quantised_model_passes_and_one_level_of_bias_does_not():
    model, inputs = residual_network()
    assert verify(model, [], inputs=inputs)
    with planted("QAdd", lambda result, *_: np.minimum(result, 126) + 1):
        (finding,) = verify(model, inputs=inputs, reproducers="out").findings
    assert finding.offered_as == ["QAdd"]
    assert not finding.reproducer.with_name("model.ir").exists()
    assert finding.reproduces


def test_a_region_in_a_loop_is_checked_on_later_trips_too():
    model = parse_onnx(
        """(int64 trips, float[4] x) => (float[4] y) {
            y = Loop(trips, "", x) <body = b (int64 i, bool c, float[4] v) => (bool d, float[4] w) {
                d = Identity(c)
                [square] w = Mul(v, v)
            }>
        }"""
    )
    inputs = {"trips": 4, "x": np.full(4, 2, np.float32)}
    with planted("Mul", lambda result, *_: np.minimum(result, 1000), only("Mul")):
        assert verify(model, inputs=inputs).findings[0].nodes == ["square"]


def test_a_device_gets_its_options():
    model = parse("func main(%x: float32[64]) {\n %a = Neg(%x)\n %y = Exp(%a)\n return %y\n}")
    with recording("npu"):
        result = verify(model, ["npu"], devices={"npu": {"capacity": 4096}})
        assert (result.reference, statuses(result)) == ("evaluator", ["right", "right"])
        with pytest.raises(byoc.OptionError, match="no option 'size'"):
            verify(model, ["npu"], devices={"npu": {"size": 1}})


def test_what_was_not_checked_is_said():
    with planted("Abs", crash, only("Abs")):
        result = verify(parse_onnx("(float[8] x) => (float[8] y) { y = Log(x) }"))
    assert "gives NaN for" in result.warnings[-2]
    assert "'acme' took no node" in result.warnings[-1]


def test_the_command():
    onnx.save(network(), "m.onnx")
    with planted("Tanh", a_little_high):
        right = CliRunner().invoke(main, "verify m.onnx --host host")
        assert not Path("reproducers").exists()
        shown = CliRunner().invoke(main, "verify m.onnx --host host -t acme")
        again = CliRunner().invoke(main, "verify m.onnx --host host -t acme --json")
    assert (right.exit_code, shown.exit_code, again.exit_code) == (0, 1, 1)
    assert "Passed against onnxruntime" in right.stdout
    assert "wrong result for Tanh 'tanh'" in shown.stdout
    assert "pytest reproducers/acme_tanh/test_acme_tanh.py" in shown.stdout
    (finding,) = json.loads(again.stdout)["findings"]
    assert finding["reproducer"] == "reproducers/acme_tanh_2/test_acme_tanh_2.py"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": "torch"}, "no reference 'torch'"),
        ({"timeout": 0}, "timeout must be"),
        ({"threads": 0}, "threads must be"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(byoc.OptionError, match=message):
        verify(network(), [], **options)
