import json
import os

import numpy as np
import pytest
from click.testing import CliRunner

import byoc
from byoc.cli import main as command
from support.backends import layout, only
from support.models import dense_layer
from support.passes import main
from support.priced import build, chain, priced
from support.shell import shell

MODEL = chain("Exp", "Sin", "Abs")
PRICES = {"a": {"Exp": 1, "Sin": 9}, "b": {"Exp": 9, "Sin": 1}, "host": {"Exp": 5, "Sin": 5}}
NODES = {"exp0": "a", "sin1": "b", "abs2": "host"}


@pytest.fixture
def trials(monkeypatch):
    with priced(monkeypatch, **PRICES) as trials:
        yield trials


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plan.json"


def text_of(nodes=NODES, **fields):
    plan = {"version": 1, "host": "host", "parts": [{"nodes": nodes}], **fields}
    return json.dumps(plan, indent=2, ensure_ascii=False)


def saved(artifact, folder):
    artifact.save(folder / "model.byoc")
    return (folder / "model.byoc").read_bytes()


def test_a_replay_measures_nothing_and_gives_the_same_bytes(trials, path, tmp_path):
    text = chain("Exp", "Sin", "Abs", shape="n")
    searched = build(text, strategy="search", shapes={"x": (4,)}, save_plan=path, cache=False)
    plan = json.loads(path.read_text())
    assert plan["parts"][0] == {"ms": {"host": 5, "a": 1, "b": 9}, "nodes": {"exp0": "a"}}
    assert (plan["search"]["chosen"], plan["shapes"]) == ("mixed", {"x": [4]})
    trials.clear()
    for given in ({"shapes": {"x": (4,)}}, {"targets": []}):
        replayed = build(text, plan=path, cache=False, **given)
        assert saved(replayed, tmp_path) == saved(searched, tmp_path)
    assert not trials
    with pytest.warns(byoc.ByocWarning, match=r"the plan was made for 'x' of shape \[4\]"):
        build(text, plan=path, shapes={"x": (400,)})


@pytest.mark.usefixtures("trials")
def test_an_edit_is_followed(path):
    path.write_text(text_of(NODES | {"exp0": "b"}))
    assert layout(build(MODEL, plan=path)) == [("b", ["Exp", "Sin"]), ("host", ["Abs"])]


@pytest.mark.usefixtures("trials")
def test_a_target_that_no_node_is_on_need_not_be_installed(path):
    path.write_text(text_of(targets=["gone:fast=true", "a", "b"]))
    assert len(layout(build(MODEL, plan=path, targets=[]))) == 3


def test_what_falls_back_is_in_the_plan_and_is_still_warned_of(monkeypatch, path):
    members = {"host": {"rules": lambda self: [only("Exp", "Abs")]}}
    with priced(monkeypatch, members, **PRICES):
        for options in ({"strategy": "search", "save_plan": path}, {"plan": path}):
            with pytest.warns(byoc.ByocWarning, match="the fallback 'b' runs what the host lacks"):
                artifact = build(MODEL, targets=["a:ops=Exp"], fallback="b", **options)
            assert [target for target, _ in layout(artifact)] == ["a", "b", "host"]


@pytest.mark.usefixtures("trials")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_survives_a_windows_editor(path, encoding):
    path.write_bytes(text_of().replace("abs2", "größe").replace("\n", "\r\n").encode(encoding))
    text = MODEL.replace("Abs(%sin1)", 'Abs(%sin1) from Abs "größe"')
    assert [target for target, _ in layout(build(text, plan=path))] == ["a", "b", "host"]


@pytest.mark.usefixtures("trials")
@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (text_of(NODES | {"old": "a"}), {}, "it places 'old': the model has no such node"),
        (text_of({"exp0": "a", "abs2": "host"}), {}, "no target for the node 'sin1'"),
        (text_of(NODES | {"abs2": "a"}), {}, "'abs2' on 'a', which does not take it: no rule"),
        (text_of(NODES | {"abs2": "tpu"}), {}, "'abs2' on 'tpu', which is not in this build"),
        (text_of(), {"targets": ["a:ops=Sin", "b"]}, "'exp0' on 'a', .* left out by ops="),
        (text_of(), {"pin": {"exp0": "b"}}, "'exp0' on 'a', .* pinned to b"),
        (text_of(), {"strategy": "search"}, "one or the other"),
        (text_of(host="c"), {}, "its host is 'c', and this build's is 'host'"),
        (text_of({}, shapes={"x": [9]}), {}, r"made for 'x' of shape \[9\].*\n.* no target"),
        (text_of(targets=["a."]), {}, "cannot read the plan .*'a.' is not the name of a backend"),
        (" \n", {}, "cannot read the plan .*: the file is empty"),
        (text_of(shapes={"x": [-1]}), {}, r"\[-1\] is not a shape for the input 'x'"),
        (text_of(version=2), {}, "format version 2, and this byoc reads 1"),
        (text_of(tragets=[]), {}, "unknown field `tragets`"),
        (text_of(NODES | {"abs2": 3}), {}, r"Expected `str`, got `int` - at `\$.parts\[0\]"),
        (text_of(parts=[{"nodes": NODES}] * 2), {}, "the node 'exp0' is in two parts"),
        (text_of().replace("sin1", "exp0"), {}, "'exp0' is given twice"),
        (text_of().replace('"a",', '"a"'), {}, "not JSON at line 8, column 9"),
        ("[]", {}, 'not an object with a "version"'),
        (None, {}, "No such file"),
    ],
)
def test_a_plan_that_does_not_fit_says_where(path, text, options, message):
    if text is not None:
        path.write_text(text)
    with pytest.raises(byoc.OptionError, match=message):
        build(MODEL, plan=path, **options)


@pytest.mark.usefixtures("trials")
def test_shapes_that_come_from_the_plan_are_blamed_on_it(path):
    path.write_text(text_of(shapes={"z": [1]}))
    with pytest.raises(byoc.OptionError, match=r"the plan's shapes do not fit .* no input 'z'"):
        build(chain("Exp", "Sin", "Abs", shape="n"), plan=path)


ATTENTION = main(
    "%q: float32[2, 3, 4], %k: float32[2, 4, 3], %v: float32[2, 3, 4]",
    """
    %s = MatMul(%q, %k) from MatMul "s"
    %p = Softmax(%s, axis=2) from Softmax "p"
    %y = MatMul(%p, %v) from MatMul "y"
    """,
)


def test_a_plan_divides_an_op_that_was_recognised_in_several_nodes(monkeypatch, path):
    with priced(monkeypatch, a={"MatMul": 1, "Softmax": 1}, host={}):
        path.write_text(text_of({"s": "host", "p": "a", "y": "host"}))
        regions = build(ATTENTION, plan=path).report.regions
    assert [r.nodes for r in regions if r.target == "a"] == [["p"]]


def test_a_greedy_placement_is_saved_and_replayed(monkeypatch, path, tmp_path):
    members = {"a": {"rules": lambda self: [only("MatMul", "Transpose", "Reshape")]}}
    with priced(monkeypatch, members, a={}, host={}):
        greedy = build(ATTENTION, save_plan=path)
        assert saved(build(ATTENTION, plan=path), tmp_path) == saved(greedy, tmp_path)
    assert {target for target, _ in layout(greedy)} == {"a", "host"}


def test_the_command_searches_on_real_backends_once_and_replays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(dense_layer("float[n,4] x").SerializeToString())
    np.savez("x.npz", x=np.ones((2, 4), np.float32))
    search = "-t json:ops=MatMul,Tanh --strategy search:inputs=x.npz --save-plan p.json -o a"
    shown = CliRunner().invoke(command, f"build m.onnx {search}").output
    assert "The search chose" in shown
    assert "json alone" in shown
    assert CliRunner().invoke(command, "build m.onnx --plan p.json -o b").exit_code == 0
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    again = f"PYTHONHASHSEED=1 python -m byoc.cli build m.onnx {search} --json"
    report = json.loads(shell(again, tmp_path, os.environ.get("PYTHONPATH", "")))
    assert report["search"]["measured"] == 0
    refused = CliRunner().invoke(command, "build m.onnx --save-plan m.onnx")
    assert "m.onnx is not a plan" in refused.output
