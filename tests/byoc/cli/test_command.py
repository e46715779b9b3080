import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from byoc.cli import main
from support.backends import backend, registered
from support.models import dense_layer, dense_layer_of
from support.recording_device import recording

X = np.linspace(-0.2, 0.2, 20, dtype=np.float32).reshape(5, 4)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(dense_layer("float[n,4] x"), "model.onnx")
    np.savez("in.npz", x=X)


def byoc(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def rows(text):
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()]


def test_build_shows_the_placement_and_the_reasons():
    shown = rows(byoc("build model.onnx -t json:ops=MatMul,Relu --shape x=5,4").stdout)
    assert ["json", "2", "2", "MatMul, Relu"] in shown
    assert ["llvm", "2", "2", "Add, Tanh"] in shown
    assert ["json", "2", "Add, Tanh", "left out by ops="] in shown


def test_build_prints_only_the_report_as_json_and_logs_elsewhere():
    result = byoc("build model.onnx -t json --shape x=5,4 --pin tanh=llvm --json -v --dump-ir ir")
    assert [region["target"] for region in json.loads(result.stdout)["regions"]] == ["json", "llvm"]
    assert "[pass=merge] 4 nodes" in result.stderr
    assert Path("ir/00-import.ir").exists()


def test_a_saved_artifact_runs():
    assert "Saved m.byoc" in byoc("build model.onnx --shape x=5,4 -o m.byoc").stdout
    assert "float32[5, 3]" in byoc("run m.byoc -i in.npz -o out.npz --threads 1").stdout
    np.testing.assert_allclose(np.load("out.npz")["y"], dense_layer_of(X), rtol=1e-5)
    assert "--target is for a model" in byoc("run m.byoc -t json", status=2).stderr


@pytest.mark.parametrize(("flags", "batch"), [("-i in.npz", 5), ("--shape x=3,4", 3), ("", 1)])
def test_run_takes_sizes_from_the_inputs_or_the_flags_or_else_one(flags, batch):
    outputs = json.loads(byoc(f"run model.onnx --json {flags}").stdout)["outputs"]
    assert outputs == [{"name": "y", "dtype": "float32", "shape": [batch, 3]}]


def test_an_artifact_with_open_sizes_takes_them_from_the_inputs_or_else_one():
    assert "Executor vm, workspace planned as it runs" in byoc("build model.onnx -o m.byoc").stdout
    assert "float32[5, 3]" in byoc("run m.byoc -i in.npz").stdout
    assert "float32[1, 3]" in byoc("run m.byoc").stdout


def test_an_artifact_with_open_sizes_runs_at_any():
    assert "Executor vm, workspace planned as it runs" in byoc("build model.onnx -o m.byoc").stdout
    assert "float32[5, 3]" in byoc("run m.byoc -i in.npz").stdout
    assert "float32[1, 3]" in byoc("run m.byoc").stdout


def test_a_device_shows_in_the_placement_and_takes_options():
    Path("m.ir").write_text("func main(%x: float32[n]) {\n %y = Neg(%x)\n return %y\n}")
    with recording("npu") as log:
        shown = rows(byoc("build m.ir -t npu --shape x=5 -o m.byoc").stdout)
        assert shown[0][:2] == ["target", "device"]
        assert ["x", "cpu", "npu", "20"] in shown
        byoc("run m.byoc --device npu:capacity=4096")
        assert log.devices["npu"].options.capacity == 4096
        assert "no option 'size'" in byoc("run m.byoc --device npu:capacity=1,size=2", 1).stderr


def test_seeded_inputs_are_the_same_each_time():
    for name in ("a", "b"):
        byoc(f"run model.onnx --shape x=8,4 -o {name}.npz")
    assert np.load("a.npz")["y"].any()
    np.testing.assert_array_equal(np.load("a.npz")["y"], np.load("b.npz")["y"])


def test_names_stay_text():
    model = dense_layer()
    model.graph.node[3].name = "[/red]:smile:"
    model.graph.node[3].output[0] = model.graph.output[0].name = "[bold]y\x1b[2J"
    onnx.save(model, "odd.onnx")
    assert "'[/red]:smile:'" in byoc("build odd.onnx -t json:ops=MatMul,Add,Relu").stdout
    assert r"[bold]y\x1b[2J" in byoc("run odd.onnx").stdout


def test_a_warning_is_one_line():
    onnx.save(dense_layer("float[2,4] x, float[4,3] w"), "weights.onnx")
    (line,) = byoc("build weights.onnx").stderr.splitlines()
    assert line.startswith("warning: the model lists weights")
    assert byoc("build weights.onnx --freeze").stderr == ""


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("build nowhere.onnx", 1, "error: cannot read nowhere.onnx"),
        ("build model.onnx --executor graph", 1, "--shape"),
        ("build model.onnx -t jsn", 1, "Did you mean 'json'?"),
        ("build model.onnx --shape x=a", 2, "the sizes of 'x' must be like 1,128"),
        ("build model.onnx --pin add", 2, "expected NODE=TARGET"),
        ("build model.onnx -o model.onnx", 2, "it would overwrite model.onnx"),
        ("run model.onnx -i model.onnx", 1, "model.onnx is not an .npz file"),
        ("run model.onnx -i in.npz --shape x=2,4", 1, "'x' must be float32[2, 4]"),
        ("run model.onnx -o no/such.npz", 1, "cannot write no/such.npz"),
        ("run model.onnx --executor jit", 1, "there is no executor 'jit'"),
        ("run model.onnx --device npu", 2, "expected NAME:KEY=VALUE"),
        ("run model.onnx --device npu:on=true", 1, "the model has no device 'npu'"),
        ("run in.npz", 1, "cannot load in.npz"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(line, status, message):
    result = byoc(line, status)
    assert message in result.stderr
    assert result.stdout == ""


def test_a_plugins_traceback_is_shown_on_request():
    with registered(backend("npu", codegen=lambda self, module: 1 / 0)):
        assert "Traceback" not in byoc("run model.onnx -t npu --strict", status=1).stderr
        assert "Traceback" in byoc("run model.onnx -t npu --strict -v", status=1).stderr


def test_plugins_lists_each_backend_with_its_state():
    with registered(backend("npu", unavailable=classmethod(lambda cls: "no [driver]"))):
        assert ["npu", "(this process)", "unavailable: no [driver]"] in rows(byoc("plugins").stdout)
        listed = {entry["name"]: entry for entry in json.loads(byoc("plugins --json").stdout)}
    assert (listed["npu"]["available"], listed["npu"]["reason"]) == (False, "no [driver]")
    assert (listed["llvm"]["package"], listed["llvm"]["host"]) == ("byoc-compiler", True)
    assert "cpu" in listed["llvm"]["options"]


def test_the_help_of_export_c_has_its_own_defaults():
    defaults = re.findall(r"\[default:\s+(\w+)\]", byoc("export-c --help").stdout)
    assert defaults == ["model", "c", "none", "aot", "greedy", "onnx"]
