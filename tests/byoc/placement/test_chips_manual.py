"""The examples of the page on fitting a chip."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import byoc

PAGE = (Path(__file__).parents[3] / "docs" / "chips.md").read_text(encoding="utf-8")
EXAMPLES = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))
SUBJECTS = ["conv", "twice", "as_conv"]


def test_the_examples_run():
    names = {"__name__": "manual"}
    try:
        exec(EXAMPLES, names)
        assert byoc.verify(names["model"], ["npu"]).passed
    finally:
        byoc.unregister("npu")


def suite_of(code, folder, *options):
    (folder / "manual.py").write_text(code, encoding="utf-8")
    command = [sys.executable, "-m", "pytest", "-v", "-W", "error::byoc.ByocWarning", *options]
    done = subprocess.run([*command, "manual.py"], cwd=folder, capture_output=True, text=True)
    return dict(re.findall(r"TestNpu::test_(\S+) ([A-Z]+)", done.stdout)), done.stdout


@pytest.mark.slow
def test_their_backend_passes_the_suite(tmp_path):
    outcomes, output = suite_of(f"{EXAMPLES}    cases_per_rule = 8\n", tmp_path)
    assert {*outcomes.values()} <= {"PASSED", "SKIPPED"}, output
    assert [outcomes[f"rule[{name}]"] for name in SUBJECTS] == ["PASSED"] * 3


@pytest.mark.slow
def test_the_suite_finds_a_fault_in_a_layout_a_custom_op_and_a_rewrite(tmp_path):
    code = re.sub(r"^assert byoc.verify.*", "", EXAMPLES, flags=re.MULTILINE)
    for right, wrong in [
        ("x @ w[:, 0, 0].T", "x[:, ::-1] @ w[:, 0, 0].T"),
        ("np.tile(x, 2)", "np.repeat(x, 2)"),
        ('site.add("Transpose", match["w"], perm=(1, 0))', 'match["w"]'),
    ]:
        assert right in code
        code = code.replace(right, wrong)
    outcomes, output = suite_of(code, tmp_path, "-k", "test_rule")
    assert outcomes == {f"rule[{name}]": "FAILED" for name in SUBJECTS}, output
    assert "The smallest case for the rewrite 'as_conv'" in output
