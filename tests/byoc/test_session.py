"""`byoc.InferenceSession`, beside onnxruntime's."""

import queue

import numpy as np
import onnx
import onnxruntime
import pytest

import byoc
from support.onnx_cases import parse_onnx

pytestmark = pytest.mark.filterwarnings("ignore:the model lists weights among its inputs")

X = np.arange(6, dtype="float32").reshape(2, 3)
METADATA = (
    "producer_name",
    "graph_name",
    "domain",
    "description",
    "graph_description",
    "version",
    "custom_metadata_map",
)


@pytest.fixture
def model():
    model = parse_onnx(
        """(float[rows, 3] x, float[3] bias) => (float[rows, 3] sum, bool[rows, 3] large) {
            sum = Add(x, bias)
            large = Greater(sum, x)
        }""",
        bias=np.array([1, -1, 2], "float32"),
    )
    model.producer_name, model.domain, model.model_version = "maker", "org.example", 7
    model.doc_string, model.graph.doc_string = "of the model", "of the graph"
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    return model


def described(session):
    lists = (session.get_inputs(), session.get_outputs(), session.get_overridable_initializers())
    metadata = session.get_modelmeta()
    return (
        [[(arg.name, arg.type, arg.shape) for arg in each] for each in lists],
        [getattr(metadata, name) for name in METADATA],
        session.get_providers(),
    )


def theirs(model):
    return onnxruntime.InferenceSession(model.SerializeToString(), None, ["CPUExecutionProvider"])


@pytest.mark.parametrize("form", ["path", "bytes", "artifact"])
def test_it_describes_and_runs_a_model_as_onnxruntime_does(model, tmp_path, form):
    onnx.save(model, source := tmp_path / "model.onnx")
    if form == "artifact":
        byoc.partition_and_build(model).save(source := tmp_path / "model.byoc")
    ours = byoc.InferenceSession(source.read_bytes() if form == "bytes" else source)
    expected = theirs(model)
    assert described(ours) == described(expected)
    for names in (None, [], ["large", "sum"], ["sum"]):
        for feeds in ({"x": X}, {"x": X.tolist(), "bias": X[1]}):
            np.testing.assert_equal(ours.run(names, feeds), expected.run(names, feeds))


def test_it_takes_threads_and_build_options(model, monkeypatch):
    loads = []
    monkeypatch.setattr(
        "byoc.session.load", lambda a, threads: loads.append((a, threads)) or byoc.load(a)
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    session = byoc.InferenceSession(
        model, options, [("CPUExecutionProvider", {})], targets=["json"]
    )
    ((artifact, threads),) = loads
    assert (threads, artifact.report.regions[0].target) == (3, "json")
    assert session.get_session_options() is options


def test_an_input_of_no_rank_is_built_for_each_rank_with_open_sizes(tmp_path):
    model = parse_onnx("(float[] x) => (float[] y) { y = Mul(x, w) }", w=X[1])
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    session = byoc.InferenceSession(tmp_path / "m.onnx", fallback=None)
    for x in (X, X[0], X[:1]):
        np.testing.assert_equal(session.run(None, {"x": x}), [x * X[1]])
    assert sorted(session._runners) == [(1,), (2,)]


def test_a_model_of_strings_runs_on_onnxruntime_even_when_we_stand_in_for_it(monkeypatch):
    model = parse_onnx("(string[n] x) => (string[n] y) { y = StringConcat(x, x) }", opset=20)
    expected = described(theirs(model))
    monkeypatch.setattr(onnxruntime, "InferenceSession", byoc.InferenceSession)
    with pytest.warns(byoc.ByocWarning, match="the whole model runs on onnxruntime, since .*'x'"):
        session = theirs(model)
    assert described(session)[0] == expected[0]
    assert session.run(["y"], {"x": np.array(["ab"])})[0].tolist() == ["abab"]
    with pytest.raises(byoc.UnsupportedError, match="'x'"):
        byoc.InferenceSession(model, fallback=None)


def test_the_fallback_works_when_we_stand_in_for_onnxruntime(monkeypatch):
    model = parse_onnx(
        "(float[2, 3] x) => (float[2, 3] y) { y = ai.onnx.ml.Binarizer(x) }",
        domains=', "ai.onnx.ml" : 1',
    )
    monkeypatch.setattr(onnxruntime, "InferenceSession", byoc.InferenceSession)
    with pytest.warns(byoc.ByocWarning, match="Binarizer"):
        session = theirs(model)
    np.testing.assert_equal(session.run(None, {"x": X}), [X > 0])


def test_a_run_in_the_background_reports_its_results_or_its_error(model):
    session, calls = byoc.InferenceSession(model), queue.Queue()
    session.run_async(["sum"], {"x": X}, lambda *said: calls.put(said), "mine")
    np.testing.assert_equal(calls.get(timeout=60), ([X + np.array([1, -1, 2])], "mine", ""))
    session.run_async(None, {}, lambda *said: calls.put(said), None)
    assert "the input 'x' is missing" in calls.get(timeout=60)[2]


def test_another_provider_gets_a_warning(model):
    with pytest.warns(byoc.ByocWarning, match="does not use CUDAExecutionProvider"):
        byoc.InferenceSession(model, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda m: byoc.InferenceSession(m).run(["sun"], {"x": X}), "no output 'sun'. Did you"),
        (lambda m: byoc.InferenceSession(m, {"threads": 1}), "must be onnxruntime's SessionOpt"),
        (lambda m: byoc.InferenceSession(m, target="json"), "no option 'target'"),
        (lambda m: byoc.InferenceSession(m.SerializeToString()[:40]), "is cut short"),
        (lambda m: byoc.InferenceSession(3), "a path or bytes, not int"),
        (lambda m: byoc.InferenceSession(byoc.partition_and_build(m), freeze=True), "no freeze="),
    ],
)
def test_bad_input_is_named(model, act, message):
    with pytest.raises(byoc.ByocError, match=message):
        act(model)
