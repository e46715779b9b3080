"""`quantised_tolerance`, in `verify` and in the suite, and scales as multipliers and shifts."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import byoc
from byoc.driver import configure
from core_ir.evaluate import evaluate
from core_ir.quantisation import multipliers
from support.backends import registered
from support.planted import planted
from support.q31 import Q31
from support.quantised import Qdq, residual_network


def deep_network(layers=5):
    """Each layer widens an error, so a step in the first is many at the end."""
    m = Qdq()
    x = m.input(1, 8, 16, 16)
    for _ in range(layers):
        x = m.requantise(m.add("Conv", x, m.weights(8, 8, 3, 3, axis=0), m.bias(8), pads=[1] * 4))
    return m.model(m.quantise(m.add("Add", x, x), 0.03)), m.feeds


def verify(target, network=deep_network):
    model, inputs = network()
    with registered(Q31):
        return byoc.verify(model, [target], inputs=inputs)


def test_the_tolerance_is_for_each_op_and_not_for_the_region():
    model, feeds = deep_network()
    (near,), (far,) = (
        evaluate(configure(rounding=r).read(model), feeds) for r in ("onnx", "tflite")
    )
    assert np.abs(near.astype(int) - far).max() > 1
    result = verify("q31")
    assert result.passed
    assert [region.verdict.status for region in result.regions] == ["rounding"]


@pytest.mark.parametrize("target", ["q31:off_by=4", "q31:off_by=2"])
def test_a_wrong_zero_point_still_fails(target):
    (finding,) = verify(target).findings
    assert (finding.target, finding.offered_as) == ("q31", ["QConv"])


@pytest.mark.parametrize(("steps", "passes"), [(1, False), (2, True)])
def test_every_element_may_be_as_far_off_as_is_declared(steps, passes):
    model, inputs = residual_network()
    with planted("QAdd", lambda y, *_: np.minimum(y, 125) + 2, quantised_tolerance=steps):
        assert byoc.verify(model, ["acme"], inputs=inputs).passed == passes


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_fault_between_the_layers_of_a_deep_region_is_found(is_hidden):
    """The second layer reads a wrong tensor: always, or only if the first one's is no output."""
    m = Qdq()
    x = m.input(1, 64, 4, 4)
    for _ in range(4):  # a mean of channels, doubled: a bias grows, and noise does not
        w = m.add(
            "DequantizeLinear", m.constant(np.ones((64, 64, 1, 1)), "int8"), m.constant(1 / 32)
        )
        x = m.requantise(m.add("Conv", x, w), zero=0)

    def misread(y, node, region):
        first = region.nodes[0]
        is_hit = first.output in node.operands and not (
            is_hidden and first.output in region.results
        )
        return np.where(is_hit, np.minimum(y, 124) + 3, y)

    with planted("QConv", misread, quantised_tolerance=1):
        (finding,) = byoc.verify(m.model(m.quantise(x, zero=0)), ["acme"], inputs=m.feeds).findings
    assert finding.target == "acme"


def test_a_tolerance_that_is_no_count_is_refused():
    with pytest.raises(byoc.PluginError, match=r"quantised_tolerance of 'q31' .* not -1"):
        verify("q31:steps=-1", residual_network)


SUITES = """
import byoc
from byoc.testing import BackendSuite
from support.backends import TextRuntime
from support.q31 import Q31

byoc.register(Q31, {"q31": TextRuntime})

class TestSound(BackendSuite):
    target, host = "q31", "c"
    cases_per_rule, cases_per_op = 8, 1

class TestWithoutTolerance(TestSound):
    target = "q31:steps=0"

class TestOffByFour(TestSound):
    target = "q31:off_by=4"
"""


@pytest.mark.slow
def test_the_suite_allows_the_tolerance_and_no_more(tmp_path):
    (tmp_path / "suites.py").write_text(SUITES)
    chosen = "(Sound and (Q or two_regions)) or conv"
    command = [sys.executable, "-m", "pytest", "suites.py", "-k", chosen, "-rf", "--tb=no"]
    command += ["-o", f"pythonpath={Path(__file__).parents[1]}"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    failed = {line.split("::")[1] for line in report.splitlines() if line.startswith("FAILED")}
    assert failed == {"TestWithoutTolerance", "TestOffByFour"}, report


def factors(node):
    return {key: np.ldexp(m, s - 31).tolist() for key, (m, s) in multipliers(node).items()}


def test_multipliers_stand_for_the_scales():
    m = Qdq()
    x = m.add("Conv", m.input(1, 2, 4, 4, scale=0.5), m.weights(3, 2, 1, 1))
    x = m.requantise(x, 0.25)
    total = m.requantise(m.add("Add", x, m.input(1, 3, 4, 4, scale=2)), 8)
    product = m.requantise(m.add("Mul", total, x), 4)
    joined = m.requantise(m.add("Concat", product, x, axis=0), 16)
    module = configure().read(m.model(m.quantise(m.add("Softmax", m.requantise(joined, 2)))))
    assert list(map(factors, module.main.nodes)) == [
        {"y": [2 * float(m.scales)] * 3},
        {"a": 1 / 16, "b": 1 / 2, "y": 2**-21},
        {"y": 0.5},
        {"y": [1 / 4, 1 / 64]},
        {"y": 8},
        {"x": 2**27},
    ]


def test_multipliers_look_into_a_fused_node_of_one_op():
    with registered(Q31):
        (region,) = byoc.partition_and_build(deep_network(1)[0], ["q31"]).lowered["q31"].regions
    conv = configure().read(deep_network(1)[0]).main.nodes[0]
    assert (region.nodes[0].op, factors(region.nodes[0])) == ("fused", factors(conv))
    with pytest.raises(ValueError, match="holds 0 quantised ops, not one"):
        multipliers(configure().read(residual_network()[0]).main.nodes[0])
