"""State in an exported library, beside the same artifact in Python."""

from pathlib import Path

import numpy as np
import pytest

import byoc
from support.dynamic_cases import floats
from support.library import WRAPPED, compiled, exported, output_of
from support.onnx_cases import assert_same, parse_onnx

MODEL = parse_onnx(
    """(float[2,n,4] x, int64[1] i, float[2,t,4] past, float[4] total)
        => (float[2,1,4] y, float[2,?,4] present, float[4] new_total) {
            present = Concat<axis=1>(past, x)
            sum = ReduceSum<keepdims=0>(present, axes)
            new_total = Add(total, sum)
            [pick] row = Gather<axis=1>(present, i)
            y = Mul(row, new_total)
        }""",
    axes=np.array([0, 1]),
)
STATE = {"past": "present", "total": "new_total"}


def step(rows, index=0):
    return {"x": floats(2, rows, 4), "i": np.array([index])}


def contents(state):
    return [state[name] for name in STATE]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    artifact = byoc.partition_and_build(MODEL, state=STATE)
    return artifact, exported(artifact, tmp_path_factory.mktemp("state"))


@pytest.mark.parametrize("initial", [{}, {"past": floats(2, 3, 4), "total": floats(4)}])
def test_it_grows_as_in_python_and_outlasts_a_failed_run(built, initial):
    artifact, net = built
    with net.Model() as model, byoc.load(artifact) as python:
        assert [port.name for port in (*model.inputs, *model.states)] == ["x", "i", *STATE]
        ours, theirs = model.new_state(initial), python.new_state(initial)
        for rows in (1, 1, 0, 7, 1, 40):
            assert_same(model.run(step(rows), ours), python.run(step(rows), state=theirs))
            with pytest.raises(net.ModelError, match="Gather 'pick'"):
                model.run(step(rows + 9, index=999), ours)
            assert_same(contents(ours), contents(theirs))


def test_a_copy_goes_its_own_way_and_a_reset_starts_again(built):
    with built[1].Model() as model:
        first = model.run(step(3), state := model.new_state())
        second = model.run(step(1), copy := state.copy())
        assert (state["past"].shape, copy["past"].shape) == ((2, 3, 4), (2, 4, 4))
        assert_same(model.run(step(1), state), second)
        state.reset()
        assert_same(model.run(step(3), state), first)


def test_a_state_that_does_not_suit_is_refused(built):
    net = built[1]
    with net.Model() as model, net.Model() as other:
        for call, message in [
            (lambda: model.run(step(1)), "a run needs a state"),
            (lambda: model.run(step(1), other.new_state()), "belongs to another model"),
            (lambda: model.new_state({"total": floats(5)}), r"'total' must be float32\[4\]"),
        ]:
            with pytest.raises(net.ModelError, match=message):
                call()


def test_the_first_run_that_succeeds_decides_an_open_batch_and_overwritten_rows_return(tmp_path):
    text = """(float[b,1,2] x, int64[b] at, int64[1] i, float[b,3,2] cache)
        => (float[b,1,2] y, float[b,3,2] updated) {
            updated = TensorScatter(cache, x, at)
            [pick] y = Gather<axis=1>(updated, i)
        }"""
    artifact = byoc.partition_and_build(parse_onnx(text, 24), state={"cache": "updated"})
    assert artifact.executable.layout.undo
    net = exported(artifact, tmp_path)

    def feeds(batch, at, index):
        return {"x": floats(batch, 1, 2) + index, "at": np.full(batch, at), "i": np.array([index])}

    with net.Model() as model, byoc.load(artifact) as python:
        ours, theirs = model.new_state(), python.new_state()
        for failing, at in ((5, 0), (2, 2), (2, 2)):
            with pytest.raises(net.ModelError, match="Gather 'pick'"):
                model.run(feeds(failing, 0, 9), ours)
            assert_same([ours["cache"]], [theirs["cache"]])
            assert_same(model.run(feeds(2, at, 0), ours), python.run(feeds(2, at, 0), state=theirs))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["llvm", "heap"])
def test_it_is_clean_under_the_sanitizers(tmp_path, monkeypatch, heap, target):
    monkeypatch.setenv("CC", "cc -fsanitize=address,undefined -fno-sanitize-recover=all")
    library = byoc.export_lib(MODEL, tmp_path, [target], name="net", state=STATE)
    assert any(x.device == "heap" for x in library.artifact.program.inputs) == (target == "heap")
    program = compiled(Path(__file__).with_name("state_caller.c"), tmp_path, WRAPPED)
    assert output_of(program, tmp_path / "net.weights") == "20 rows, total 420\n"
