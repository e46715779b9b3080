"""State: against the plain graph, whose outputs are handed back to it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import byoc
from core_ir.evaluate import evaluate
from core_ir.text import parse
from json_runtime import DeviceTensor
from json_runtime.execute.state import StateTensor
from json_runtime.format.program import Call, Update, walk
from support.recording_device import recording

# Attention over a cache. Its Gather can fail after the cache has been written.
DECODER = """
state past.k = present.k
state past.v = present.v
outputs present.k, y, present.v
func main(%x: float32[b, 2, n, 4], %past.k: float32[b, 2, p, 4], %i: int64[1],
          %past.v: float32[b, 2, p, 4]) {
  %negated = Neg(%x)
  %k = Concat(%past.k, %x, axis=2)
  %v = Concat(%past.v, %negated, axis=2)
  %keys = Transpose(%k, perm=[0, 1, 3, 2])
  %scores = MatMul(%x, %keys)
  %mixed = MatMul(%scores, %v)
  %y = Gather(%mixed, %i, axis=3)
  return %k, %y, %v
}
"""
RING = """
state cache = next
state total = sum
outputs y, next, sum
func main(%cache: float32[2, 2, 5, 3], %total: float32[], %x: float32[2, 2, LENGTH, 3],
          %at: int64[2], %i: int64[1]) {
  %next = TensorScatter(%cache, %x, %at, axis=2, mode="MODE") from TensorScatter "/put"
  %y = Gather(%next, %i, axis=3)
  %sum = Add(%total, float32(1))
  return %y, %next, %sum
}
"""
SUM = """
state total = sum
outputs sum, y
func main(%total: float32[n], %x: float32[n]) {
  %sum = Add(%total, %x)
  %y = Neg(%x)
  return %sum, %y
}
"""
WAYS = {
    "compiled": {},
    "interpreted": {},
    "json": {"targets": ("json:ops=MatMul+Transpose+Slice+Concat",)},
    "debug": {"executor": "debug"},
}
RANDOM = np.random.default_rng(0)


def integers(*shape):
    return RANDOM.integers(-3, 4, shape).astype(np.float32)


def ring(mode, length="n"):
    return RING.replace("MODE", mode).replace("LENGTH", length)


@cache
def built(text, way="compiled"):
    artifact = byoc.partition_and_build(parse(text), **WAYS[way])
    return replace(artifact, executable=None) if way == "interpreted" else artifact


def assert_steps_like_the_graph(model, text, state, runs, start=None):
    module, carried = parse(text), start or dict(state)
    for feeds in runs:
        expected = dict(zip(module.output_names, evaluate(module, carried | feeds), strict=True))
        carried = {name: expected.pop(output) for name, output in module.states.items()}
        got = zip(expected, model.run(feeds, state=state), strict=True)
        np.testing.assert_equal(dict(got), expected)
        np.testing.assert_equal(dict(state), carried)


def tokens(*lengths, batch=1):
    return [{"x": integers(batch, 2, n, 4), "i": np.array([1])} for n in lengths]


@pytest.mark.parametrize("way", WAYS)
def test_a_cache_grows_in_place(way, tmp_path):
    built(DECODER, way).save(tmp_path / "model.byoc")
    program = built(DECODER, way).program
    assert [(pair.axis, pair.room) for pair in program.states] == [(2, "room")] * 2
    with byoc.load(tmp_path / "model.byoc") as model:
        assert [
            [spec.name for spec in each] for each in (model.inputs, model.states, model.outputs)
        ] == [
            ["x", "i"],
            ["past.k", "past.v"],
            ["y"],
        ]
        empty = dict.fromkeys(["past.k", "past.v"], integers(3, 2, 0, 4))
        runs = tokens(3, 1, 1, 0, 1, 1, 9, 1, batch=3)
        assert_steps_like_the_graph(model, DECODER, model.new_state(), runs, empty)
        given = {"past.k": integers(1, 2, 7, 4), "past.v": integers(1, 2, 7, 4)}
        assert_steps_like_the_graph(model, DECODER, model.new_state(given), tokens(1, 20), given)


@pytest.mark.parametrize("way", ["compiled", "interpreted"])
def test_appending_moves_a_cache_only_when_its_room_doubles(way, monkeypatch):
    rooms, make_room = [], StateTensor.make_room
    monkeypatch.setattr(StateTensor, "make_room", lambda t, n: (rooms.append(n), make_room(t, n)))
    with byoc.load(artifact := built(DECODER, way)) as model:
        state = model.new_state()
        for feeds in tokens(*[1] * 40):
            model.run(feeds, state=state)
    assert rooms[::2] == rooms[1::2] == [2, 6, 14, 30, 62]
    calls = [each for each in walk(artifact.program.instructions) if isinstance(each, Call)]
    named = {artifact.program.buffers[i] for call in calls for i in call.buffers}
    assert named.isdisjoint(artifact.program.outputs[::2])


@pytest.mark.parametrize("way", ["compiled", "interpreted", "debug"])
@pytest.mark.parametrize(("mode", "starts"), [("linear", [3, 0]), ("circular", [-6, 9])])
def test_a_scatter_writes_in_place(way, mode, starts):
    artifact = built(text := ring(mode), way)
    assert [type(each) for each in artifact.program.instructions].count(Update) == 1
    runs = [
        {"x": integers(2, 2, n, 3), "at": np.array(at), "i": np.array([2])}
        for n, at in [(5, [0, 0]), (2, starts), (0, [1, 1]), (1, [4, 2])]
    ]
    with byoc.load(artifact) as model:
        assert_steps_like_the_graph(model, text, model.new_state(), runs)


@pytest.mark.parametrize("way", ["compiled", "interpreted"])
@pytest.mark.parametrize(
    ("text", "fault", "message"),
    [
        (DECODER, {"i": [9]}, "out of range"),
        (DECODER, {"x": integers(2, 2, 1, 4)}, "axis 0 of the input 'past.k' is 1 long"),
        (ring("circular"), {"i": [9]}, "out of range"),
        (ring("linear", "2"), {"i": [9]}, "out of range"),
        (ring("linear", "2"), {"at": [1, 4]}, "'/put': the update does not fit in axis 2"),
        (ring("linear", "2"), {"at": [1, -1]}, "'/put': the update does not fit in axis 2"),
    ],
    ids=range(6),
)
def test_a_run_that_fails_leaves_the_state_as_it_was(text, fault, message, way):
    def feeds():
        if text == DECODER:
            return tokens(3)[0]
        return {"x": integers(2, 2, 2, 3) + 9, "at": np.array([3, 1]), "i": np.array([0])}

    with byoc.load(built(text, way)) as model:
        model.run(feeds(), state=(state := model.new_state()))
        before = dict(state)
        for _ in range(2):
            with pytest.raises(byoc.InputError if "x" in fault else byoc.RunError, match=message):
                model.run(feeds() | fault, state=state)
            np.testing.assert_equal(dict(state), before)
        assert_steps_like_the_graph(model, text, state, [feeds()])


def test_states_are_independent_and_can_be_copied_and_reset():
    given, ones = np.array([1, 2], "f"), {"x": np.ones(2, "f")}
    with byoc.load(built(SUM)) as model:
        state = model.new_state({"total": given})
        model.run(ones, state=state)
        other = state.copy()
        state["total"][:] = 99
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: model.run(ones, state=other), range(100)))
        assert [x.tolist() for x in (given, state["total"], other["total"])] == [
            [1, 2],
            [2, 3],
            [102, 103],
        ]
        state.reset()
        y = np.zeros(3, "f")
        assert model.run({"x": np.ones(3, "f")}, state=state, out=[y])[0] is y
        assert (state["total"].tolist(), y.tolist()) == ([1, 1, 1], [-1, -1, -1])


def test_a_state_that_is_missing_or_wrong_is_refused():
    x = {"x": np.ones(2, "f")}
    with byoc.load(built(SUM)) as model, byoc.load(built(SUM)) as other:
        cases = {
            "needs a state from the model's new_state": lambda: model.run(x),
            "and has a dict": lambda: model.run(x, state={}),
            "belongs to another model": lambda: model.run(x, state=other.new_state()),
            "no input 'total'": lambda: model.run(x | {"total": 1}, state=model.new_state()),
            "no state 'totl'. Did you mean 'total'": lambda: model.new_state({"totl": 1}),
            "no state 'x'": lambda: model.new_state()["x"],
            r"state 'total' must be float32\[n\]": lambda: model.new_state({"total": np.ones(2)}),
            "as a dict by name, not as list": lambda: model.new_state([]),
        }
        for message, attempt in cases.items():
            with pytest.raises(byoc.InputError, match=message):
                attempt()


def on_device(text, way):
    artifact = byoc.partition_and_build(parse(text), ["a:ops=Add"])
    return replace(artifact, executable=None) if way == "interpreted" else artifact


@pytest.mark.parametrize("way", ["compiled", "interpreted"])
def test_a_state_stays_on_its_device(way):
    ones = {"x": np.ones(4, "f")}
    with recording("a") as log, byoc.load(on_device(SUM, way)) as model:
        state = model.new_state({"total": [1, 2, 3, 4]})
        for _ in range(20):
            log.take()
            model.run(ones, state=state)
            assert log.take() == "a.activate a.upload a.open a.Add a.close a.deactivate"
        assert len(log.devices["a"].blocks) <= 3
        log.failing["a", "deactivate"] = OSError("late")
        with pytest.raises(byoc.RunError, match="late"):
            model.run(ones, state=state)
        assert state.copy()["total"].tolist() == [21, 22, 23, 24]
    assert log.devices["a"].blocks == {}
    with pytest.raises(byoc.RunError, match="the model is closed"):
        state["total"]


@pytest.mark.parametrize("way", ["compiled", "interpreted"])
@pytest.mark.parametrize("error", [OSError("late"), KeyboardInterrupt()])
def test_a_scatter_on_a_device_is_undone_whatever_fails_after_it(way, error):
    text = ring("circular").replace("Gather(%next, %i, axis=3)", "Add(%next, %next)")
    text = text.replace("Add(%total, float32(1))", "Sub(%total, float32(1))")
    runs = [{"x": integers(2, 2, 3, 3), "at": np.array([n, 4]), "i": np.array([0])} for n in (0, 3)]
    with recording("a") as log, byoc.load(on_device(text, way)) as model:
        assert [spec.device for spec in model.states] == ["a", "cpu"]
        assert_steps_like_the_graph(model, text, state := model.new_state(), runs)
        before = dict(state)
        for hook in ("activate", "Add", "deactivate"):
            log.failing["a", hook] = error
            with pytest.raises((byoc.RunError, KeyboardInterrupt)):
                model.run(runs[0] | {"x": runs[0]["x"] + 9}, state=state)
            np.testing.assert_equal(dict(state), before)


def test_a_target_that_takes_a_concat_but_no_slice_keeps_it():
    artifact = byoc.partition_and_build(parse(DECODER), ["json:ops=Concat"])
    assert [pair.in_place for pair in artifact.program.states] == [False, False]
    with byoc.load(artifact) as model:
        assert_steps_like_the_graph(model, DECODER, model.new_state(), tokens(2, 1))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("%negated = Neg(%x)", "%last = ReduceSum(%past.v, axes=[2])\n %negated = Add(%x, %last)"),
        ("Concat(%past.v, %negated", "Concat(%negated, %past.v"),
    ],
)
def test_a_concat_that_cannot_be_in_place_is_computed_whole(old, new):
    artifact = built(text := DECODER.replace(old, new))
    assert [pair.in_place for pair in artifact.program.states] == [True, False]
    with byoc.load(artifact) as model:
        assert_steps_like_the_graph(model, text, model.new_state(), tokens(2, 1, 4))


def test_a_cache_may_also_be_an_output_and_is_traced():
    text = DECODER.replace("y, present.v", "y, present.v, k").replace("%y, %v", "%y, %v, %k")
    with byoc.load(built(text, "debug")) as model:
        assert_steps_like_the_graph(model, text, state := model.new_state(), tokens(2, 1))
        trace = model.trace(tokens(1)[0], state=state)
        np.testing.assert_array_equal(trace.tensors["k"], state["past.k"])
        assert trace.outputs[1].shape == (1, 2, 4, 4)


def test_a_device_tensor_that_no_device_adopted_is_refused():
    with byoc.load(built(DECODER, "compiled")) as model:
        (feeds,) = tokens(1)
        name, x = next(iter(feeds.items()))
        stray = DeviceTensor(x.ctypes.data, x.dtype, x.shape, x.nbytes)
        with pytest.raises(byoc.InputError, match=f"the input '{name}' must be"):
            model.run(feeds | {name: stray}, state=model.new_state())
