import json
import re
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner

from byoc.cli import main
from support.models import dense_layer

SPLIT = "model.onnx -t json:ops=MatMul,Relu,Tanh --shape x=5,4"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(dense_layer("float[n,4] x"), "model.onnx")


def byoc(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_it_shows_shares_traffic_reasons_and_what_to_implement():
    text = byoc(f"explain {SPLIT} --top 2").stdout
    rows = [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()]
    assert ["json", "cpu", "2", "3", "75%", "150", "90.9%"] in rows
    assert ["llvm", "json", "1", "60 bytes"] in rows
    assert ["json", "1", "Add 'add'", "left out by ops="] in rows
    assert [
        "json",
        "1",
        "1 and 3",
        "a path from one to the other leads through Add on llvm",
    ] in rows
    assert "With Add, 3 regions become 1" in text
    assert "and 1 more, which --top 0 shows" in text


def test_json_agrees_with_the_report_of_a_build():
    facts, report = (json.loads(byoc(f"{c} {SPLIT} --json").stdout) for c in ("explain", "build"))
    assert [r["symbol"] for r in facts["regions"]] == [r["symbol"] for r in report["regions"]]
    assert facts["suggestions"][0]["after"]["regions"] == 1


def test_it_tells_one_nodes_story():
    lines = byoc(f"explain {SPLIT} --node add").stdout.splitlines()
    assert lines[0] == "Add 'add' runs on llvm."
    assert "  declined    json: left out by ops=" in lines
    assert "  reads       'm' float32[5, 3], from MatMul 'matmul' on json" in lines
    assert "  read by     Relu 'relu' on json" in lines
    assert json.loads(byoc(f"explain {SPLIT} --node add --json").stdout)["op"] == "Add"
    assert "Did you mean 'relu'?" in byoc(f"explain {SPLIT} --node Relu", 1).stderr


def test_an_unmet_requirement_fails_after_the_explanation_and_before_an_artifact():
    result = byoc(f"explain {SPLIT} --require json --json --html page.html", 1)
    assert json.loads(result.stdout)["suggestions"]
    assert Path("page.html").exists()
    assert "Add 'add': left out by ops=" in result.stderr
    assert "Add 'add'" in byoc(f"build {SPLIT} --require json -o m.byoc", 1).stderr
    assert not Path("m.byoc").exists()
    byoc("explain model.onnx -t json --require json")


def test_the_page_takes_the_times_that_profile_printed():
    profile = byoc(f"profile {SPLIT} --runs 1 --json").stdout
    Path("times.json").write_text(profile)
    byoc(f"explain {SPLIT} --html page.html --profile times.json")
    facts = json.loads(re.search('id="facts".*?>(.*?)</script>', Path("page.html").read_text())[1])
    shown = sum(time["seconds"] for time in facts["times"]["ops"] if time)
    assert shown == pytest.approx(sum(json.loads(profile)["seconds_by_node"].values()))


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--html model.onnx", 2, "it would overwrite model.onnx"),
        ("--html no/page.html", 1, "cannot write no/page.html"),
        ("--profile times.json", 2, "add --html"),
        ("--html page.html --profile times.json", 1, "cannot read times.json"),
        ("--html page.html --profile model.onnx", 1, "is not from `byoc profile --json`"),
    ],
)
def test_bad_flags_are_named(flags, status, message):
    assert message in byoc(f"explain model.onnx {flags}", status).stderr
