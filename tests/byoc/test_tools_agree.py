"""`explain`, `verify`, `profile` and `run` look at the placement that `build` makes."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import byoc
from byoc.cli import main
from support import branches
from support.backends import backend, registered
from support.dynamic_cases import BY_NAME
from support.onnx_cases import parse_onnx
from support.priced import priced

pytestmark = pytest.mark.filterwarnings("ignore::byoc.ByocWarning")

WITH_A_FUNCTION = parse_onnx(
    """(float[2, 3] x) => (float[] y) { t = local.F(x) y = Abs(t) }
    <domain: "local", opset_import: ["" : 18]> F (a) => (b) { c = Neg(a) b = Exp(c) }""",
    domains=', "local" : 1',
)


@pytest.fixture
def _quick_host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with registered(backend("host")):
        yield


def placement(result):
    return [(region.target, region.ops) for region in result.regions]


@pytest.mark.usefixtures("_quick_host")
@pytest.mark.parametrize("tool", [byoc.explain, byoc.verify, byoc.profile])
def test_a_function_that_a_target_takes_stays_whole(tool):
    result = tool(WITH_A_FUNCTION, ["ort:ops=F"], host="host")
    assert placement(result) == [("ort", ["F"]), ("host", ["Abs"])]


@pytest.mark.usefixtures("_quick_host")
def test_sizes_that_a_plan_leaves_open_stay_open():
    """With fixed sizes, this model's Size is folded away, and the plan has a target for it."""
    case = BY_NAME["nested_loops_that_slice"]
    byoc.partition_and_build(case.model, host="host", save_plan="plan.json")
    options = {"host": "host", "plan": "plan.json", "inputs": case.runs[0]}
    assert byoc.verify(case.model, **options)
    assert byoc.profile(case.model, runs=1, **options).executor == "vm"
    onnx.save(case.model, "m.onnx")
    np.savez("x.npz", **case.runs[0])
    result = CliRunner().invoke(main, "run m.onnx --host host --plan plan.json -i x.npz")
    assert result.exit_code == 0, result.output


def test_a_profile_of_branches_under_aot_searches_once(monkeypatch):
    with priced(monkeypatch) as trials:
        options = {"executor": "aot", "strategy": "search", "cache": False, "runs": 1}
        monkeypatch.setattr("byoc.search.timing.CandidateTimer.prepare", lambda *_: None)
        byoc.profile(branches.MODEL, inputs=branches.FEEDS[0], **options)
    assert len(trials) == 1


@pytest.mark.usefixtures("_quick_host")
@pytest.mark.parametrize(
    "words",
    [
        "build m.onnx --plan mine -o mine",
        "build m.onnx --save-plan new -o ./new",
        "run m.onnx -i mine -o mine",
        "profile m.onnx -i mine --trace mine",
        "explain m.onnx --profile mine --html mine",
    ],
)
def test_no_output_takes_the_place_of_another_file_of_the_command(words, tmp_path):
    (tmp_path / "mine").write_text("precious")
    assert "it would overwrite" in CliRunner().invoke(main, words).output
