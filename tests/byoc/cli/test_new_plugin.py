"""New packages, installed with pip outside the checkout, and the tutorial that starts from one."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from byoc.cli import main
from support.library import needs_tools, printed_values, run_example_by_cmake
from support.models import dense_layer, dense_layer_of
from support.shell import INSTALL, shell

TUTORIAL = (Path(__file__).parents[3] / "docs" / "tutorial.md").read_text()


@pytest.mark.parametrize("kind", ["json", "c", pytest.param("json-c", marks=pytest.mark.slow)])
def test_a_new_plugin_installs_passes_its_suite_and_takes_regions(tmp_path, kind):
    onnx.save(dense_layer("float[5,4] x"), tmp_path / "model.onnx")
    shell(f"byoc new-plugin my_npu --kind {kind} -o made; cd made; {INSTALL}", tmp_path)
    package = tmp_path / "made" / "byoc_my_npu"
    assert sum(len(path.read_text().splitlines()) for path in package.glob("*.[pch]*")) <= 100
    output = shell("pytest -q made/tests", tmp_path, tmp_path / "site")
    skipped = ", 1 skipped" if kind == "json" else ""  # its runtime is Python, and does not export
    assert re.search(rf"^\d+ passed{skipped} in", output, re.M)
    report = json.loads(
        shell("byoc build model.onnx -t my_npu --json", tmp_path, tmp_path / "site")
    )
    placed = [(region["target"], region["ops"]) for region in report["regions"]]
    assert ("my_npu", ["MatMul", "Add", "Relu"]) in placed


@pytest.mark.slow
@needs_tools("cmake")
@pytest.mark.parametrize("kind", ["c", "json-c"])
def test_a_new_plugin_runs_in_a_program_that_cmake_builds(tmp_path, kind):
    onnx.save(dense_layer("float[5,4] x"), tmp_path / "model.onnx")
    shell(f"byoc new-plugin my_npu --kind {kind} -o made; cd made; {INSTALL}", tmp_path)
    export = "byoc export-lib model.onnx -t my_npu --pin matmul=my_npu --name net -o net"
    shell(export, tmp_path, tmp_path / "site")
    values = printed_values(run_example_by_cmake(tmp_path / "net"))
    np.testing.assert_allclose(values, dense_layer_of(np.zeros((5, 4))).flat[:8], rtol=1e-5)


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    folder, package, output = tmp_path, tmp_path / "byoc-acme", ""
    for language, text in re.findall(r"```(\w+)\n(.*?)```", TUTORIAL, re.S):
        if language == "sh":
            # An editable install is this one with the package's own folder first on the path.
            script = text.replace("pip install -e '.[test]'", INSTALL)
            output, folder = shell(script, folder, package, tmp_path / "site"), package
        elif language == "diff":
            apply_diff(text, package)
        else:
            for excerpt in text.split("...\n"):
                assert words(excerpt) in words(output)


def words(text):
    return " ".join(text.replace("─", "").split())


def apply_diff(diff, folder):
    header, *lines = diff.splitlines(keepends=True)
    path = folder / header.split()[1]
    before, after = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    assert before in path.read_text()
    path.write_text(path.read_text().replace(before, after))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["my-npu"], "cannot call a backend 'my-npu'"),
        (["../up"], "cannot call a backend"),
        (["9"], "cannot call a backend"),
        (["JSON"], "is taken"),
        (["compiler"], "is taken"),
        (["acme", "-o", "."], "README.md exists already"),
        (["acme", "-o", "README.md"], "cannot write README.md"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("README.md").write_text("mine")
    result = CliRunner().invoke(main, ["new-plugin", *arguments], catch_exceptions=False)
    assert result.exit_code == 1
    assert message in result.output
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
