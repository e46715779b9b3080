"""`state=` and `--state`, in a build and in each tool."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import byoc
from byoc.cli import main
from core_ir.text import parse, to_text
from support.backends import TextRuntime, backend, only, registered
from support.onnx_cases import parse_onnx

MODEL = parse_onnx(
    """
(float[b,n,2] x, float[b,p,2] past_k, float[b,2] past_h)
    => (float[b,t,2] next_k, float[b,1,2] y, float[b,2] next_h) {
    [append] next_k = Concat<axis=1>(past_k, x)
    [scores] squares = Mul(next_k, next_k)
    y = ReduceSum(squares, one)
    total = ReduceSum<keepdims=0>(x, one)
    next_h = Add(past_h, total)
}""",
    one=np.array([1]),
)
STATE = {"past_*": "next_*"}
X = np.array([[[1, 2]]], np.float32)


def test_patterns_pair_inputs_with_outputs(tmp_path):
    artifact = byoc.partition_and_build(MODEL, state=STATE, dump_ir=tmp_path)
    with byoc.load(artifact) as model:
        state = model.new_state()
        sums = [model.run({"x": X}, state=state)[0].ravel().tolist() for _ in range(3)]
    assert sums == [[1, 4], [2, 8], [3, 12]]
    assert (state["past_k"].shape, state["past_h"].tolist()) == ((1, 3, 2), [[3, 6]])
    (outlined,) = (path.read_text() for path in tmp_path.glob("*outline*"))
    assert "update(" in outlined
    assert parse(to_text(parse(outlined))).states == {"past_k": "next_k", "past_h": "next_h"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": ["past_k"]}, "must be a dict of output names"),
        ({"state": {"past_*": "next_k"}}, "must have as many"),
        ({"state": {"pastk": "next_k"}}, "no input 'pastk' to be state. Did you mean 'past_k'"),
        ({"state": {"past_*": "new_*"}}, "'past_k' needs an output 'new_k', and there is none"),
        (
            {"state": {"past_h": "y"}},
            r"is float32\[b, 2\], but its output 'y' is float32\[b, 1, 2\]",
        ),
        ({"state": STATE | {"past_k": "y"}}, "cannot be both 'next_k' and 'y'"),
        ({"state": {"past_k": "y", "x": "y"}}, "an output of its own"),
        ({"state": STATE, "shapes": {"past_k": (1, 3, 2)}}, r"'past_k' is float32\[1, 3, 2\], but"),
    ],
)
def test_a_state_that_does_not_fit_the_model_is_refused(options, message):
    with pytest.raises(byoc.OptionError, match=message):
        byoc.partition_and_build(MODEL, **options)


def test_run_goes_on_from_the_state_that_it_saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    np.savez("in.npz", x=X)
    for _ in range(2):
        result = CliRunner().invoke(main, "run m.onnx --state past_*=next_* -i in.npz -o out.npz")
        assert result.exit_code == 0, result.output
        saved = dict(np.load("out.npz"))
        np.savez("in.npz", x=X, past_k=saved["past_k"], past_h=saved["past_h"])
    assert saved["y"].tolist() == [[[2, 8]]]
    assert CliRunner().invoke(main, "run m.onnx --state past_*=next_*").exit_code == 0


def test_verify_checks_the_next_state_too():
    class Off(TextRuntime):
        def load(self, module, constants):
            ((symbol, kernel),) = super().load(module, constants).items()
            return {symbol: lambda buffers, dims: (kernel(buffers, dims), buffers[-1].fill(9))}

    inputs = {"x": X, "past_k": np.ones((1, 5, 2), "f")}
    result = byoc.verify(MODEL, state=STATE, inputs=inputs)
    assert (result.passed, list(result.outputs)) == (True, ["next_k", "y", "next_h"])
    with registered(backend("off", only("Add")), runtime=Off):
        result = byoc.verify(MODEL, ["off"], state=STATE)
    assert [name for name, verdict in result.outputs.items() if not verdict.passes] == ["next_h"]


def test_profile_and_explain_show_the_update():
    inputs = {"x": X, "past_k": np.ones((1, 500, 2), "f")}
    steps = byoc.profile(MODEL, state=STATE, inputs=inputs, runs=2).steps
    assert [(s.nodes, s.bytes) for s in steps if s.name == "update"] == [(["append"], X.nbytes)]
    assert "update" in str(byoc.explain(MODEL, state=STATE).to_dict())


def test_a_plan_is_saved_and_replayed(tmp_path):
    plan, targets = tmp_path / "plan.json", ["json:ops=Mul"]
    saved = byoc.partition_and_build(MODEL, targets, state=STATE, save_plan=plan)
    assert byoc.partition_and_build(MODEL, state=STATE, plan=plan).program == saved.program
    assert saved.program.states[0].in_place
