"""The suite passes a sound backend, and finds, shrinks and explains each bug planted in it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import ANY
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from byoc.frontend import import_onnx
from core_ir.evaluate import evaluate

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
BUGS = [
    ("SwapsOperands", "rule[minus]", ["Sub"], "with the operands of Sub swapped"),
    ("IgnoresAnAttribute", "rule[leaky]", ["LeakyRelu"], "alpha=0.5 seems to be ignored"),
    ("KeepsConstantsByName", "two_models_in_one_process", ["MatMul"], "a constant is stale"),
    ("KeepsConstantsByName", "constants_replaced_at_load", ["MatMul"], "a constant is stale"),
    ("WritesToAnInput", "rule[dense]", ["MatMul"], "writes to its input"),
    ("ForgetsTheActivation", "rule[dense]", ["MatMul", "Relu"], "with the Relu left out"),
    ("TakesEveryBiasForARow", "rule[dense]", ["MatMul", "Add"], "gives a wrong result"),
    ("RemembersItsResult", "rule[leaky]", ["LeakyRelu"], "the result of the run before this one"),
    ("TakesOperandsToDiffer", "rule[minus]", ["Sub"], "Sub(%x, %x)"),
    ("FailsOnEmptyTensors", "rule[leaky]", ["LeakyRelu"], "zero-size array"),
    ("AssumesAnAxis", "rule[leaky]", ["LeakyRelu"], "IndexError"),
]
SKIPPED_IN_THE_MANUAL = ["escaping_inner_values", "fresh_process", "exported_library"]
DEVICE_BUGS = [
    ("UploadsLate", "executor[graph]", "reads the source of an upload after"),
    ("GivesOutMemoryTwice", "executor[graph]", "overlap memory that is in use"),
    ("ClaimsAnAlignment", "rule[product]", "0x40 is no multiple of its alignment, 128"),
    ("IsBusyUntilADownload", "executor[aot]", "after an injected failure of kernel.*still busy"),
    ("OpensAgain", "rule[product]", "wrong order: open needs it to be active, and it is open"),
    ("PassesAHostPointer", "rule[product]", "fails to load.*is a host pointer"),
    ("NeverFreesItsTable", "rule[product]", "fails to close.*a leak: 48 bytes"),
    ("FreesOnlyAtTheEnd", "executor[vm]", r"Each run leaves \d+ more bytes"),
    ("LeaksWhenACopyFails", "executor[debug]", "failure of upload.*a leak: 32 bytes"),
    ("KeepsItsFirstSizes", "rule[product]", r"wrong result.*%x: float32\[n0, 1\]"),
    ("CrashesOnWideWeights", "rule[product]", r"crashes the process.*\[1, 2\].*Segmentation fault"),
    ("AddsOneInAChild", "two_models_in_one_process", "wrong result.*other.onnx"),
]


def outcome_of(element=None):
    if element is None:
        return "passed", ""
    return element.tag, element.get("message") if element.tag == "skipped" else element.text


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """By suite and by test: "passed", "skipped", "failure" or "error", and the message."""
    folder = tmp_path_factory.mktemp("vendor")
    shutil.copy(HERE / "planted.py", folder)
    shutil.copy(HERE / "planted_devices.py", folder)
    for page, script in (("plugins.md", "manual.py"), ("devices.md", "card.py")):
        manual = (HERE.parents[2] / "docs" / page).read_text()
        (folder / script).write_text("\n".join(re.findall(r"```python\n(.*?)```", manual, re.S)))
    chosen = [f"{suite}::test_{test}" for suite, test, *_ in BUGS]
    chosen += ["Sound", "HasNoDriver", "ClaimsNothing::test_takes_something"]
    chosen += ["FailsOnlyInC::test_exported_library"]
    command = [sys.executable, "-m", "pytest", "--junitxml=out.xml", "--basetemp=cases"]
    command += ["manual.py", *(f"planted.py::Test{name}" for name in chosen)]
    chosen = ["SoundCard", "SoundVault::test_executor"]
    chosen += [f"{suite}::test_{test}" for suite, test, _ in DEVICE_BUGS]
    command += [f"planted_devices.py::Test{name}" for name in chosen]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == pytest.ExitCode.TESTS_FAILED, done.stdout + done.stderr
    found = {}
    for case in ElementTree.parse(folder / "out.xml").iter("testcase"):
        suite = found.setdefault(case.get("classname").partition(".Test")[2], {})
        suite[case.get("name").removeprefix("test_")] = outcome_of(*case[:1])
    return found


def not_passed(suite):
    return {test: outcome for test, outcome in suite.items() if outcome[0] != "passed"}


def test_a_sound_backend_passes_and_its_unreached_rules_are_reported(outcomes):
    assert len(outcomes["Sound"]) == 19
    assert "'Sound' runs only in Python" in outcomes["Sound"]["exported_library"][1]
    assert not_passed(outcomes["Sound"]) == {
        "exported_library": ("skipped", ANY),
        "rule[huge]": ("skipped", "no case reached the rule 'huge', so it is untested: too small"),
        "rule[typo]": (
            "skipped",
            "no case reached the rule 'typo', so it is untested: 'Softmx' is not a defined op."
            " Did you mean 'Softmax'?",
        ),
        "fresh_process": (
            "skipped",
            "the backend is registered in this process only, and not installed",
        ),
    }


def test_the_opaque_device_in_the_manual_passes(outcomes):
    assert [outcome for outcome, _ in outcomes["SoundVault"].values()] == ["passed"] * 4


def test_the_backend_in_the_manual_passes(outcomes):
    assert list(not_passed(outcomes["Acme"])) == SKIPPED_IN_THE_MANUAL


@pytest.mark.parametrize(("suite", "test", "ops", "explanation"), BUGS)
def test_a_planted_bug_is_found_and_shrunk(outcomes, suite, test, ops, explanation):
    outcome, message = outcomes[suite][test]
    assert outcome == "failure"
    assert explanation in message
    folder = Path(re.search(r"cd (\S+)", message)[1])
    model = onnx.load(folder / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert [node.op_type for node in model.graph.node] == ops
    feeds = dict(np.load(folder / "inputs.npz"))
    assert all(array.size <= 4 and array.ndim <= 2 for array in feeds.values())
    (expected,) = np.load(folder / "expected.npz").values()
    np.testing.assert_array_equal(evaluate(import_onnx(model), feeds)[0], expected)


def test_the_device_in_the_manual_passes(outcomes):
    assert list(not_passed(outcomes["SoundCard"])) == SKIPPED_IN_THE_MANUAL


@pytest.mark.parametrize(("suite", "test", "explanation"), DEVICE_BUGS)
def test_a_bug_planted_on_a_device_is_found(outcomes, suite, test, explanation):
    outcome, message = outcomes[suite][test]
    assert outcome == "failure"
    assert re.search(explanation, message, re.S), message


def test_a_bug_in_a_native_form_is_found(outcomes):
    outcome, message = outcomes["FailsOnlyInC"]["exported_library"]
    assert outcome == "failure"
    assert re.search("fails to export.*not yet ported", message, re.S)


def test_a_backend_that_claims_nothing_does_not_pass(outcomes):
    assert "No case reached the backend" in outcomes["ClaimsNothing"]["takes_something"][1]


def test_an_unavailable_backend_is_skipped(outcomes):
    assert {outcome for outcome, _ in outcomes["HasNoDriver"].values()} == {"skipped"}
    assert outcomes["HasNoDriver"]["two_regions"][1] == "no driver"
