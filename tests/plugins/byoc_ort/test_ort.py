import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import byoc
from byoc.testing import BackendSuite
from byoc_ort.runtime import OrtRuntime
from core_ir.evaluate import evaluate
from core_ir.text import parse
from support.backends import backend, layout, reasons, registered
from support.models import B, W, dense_layer, dense_layer_of
from support.passes import main, seeded_feeds

X = np.arange(8, dtype=np.float32).reshape(2, 4) / 8 - 0.4


class TestOrt(BackendSuite):
    target = "ort"
    cases_per_op = 1


@pytest.fixture(autouse=True)
def host():
    with registered(backend("host")):
        yield


def build(model, *targets, **options):
    return byoc.partition_and_build(model, targets, host="host", **options)


def run(artifact, feeds, **options):
    with byoc.load(artifact, **options) as model:
        return model.run(feeds)


def onnx_model(graph, opsets='"" : 18', **constants):
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{opsets}]> main {graph}")
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    return model


@pytest.mark.parametrize("target", ["ort", "ort:repack=true"])
def test_as_a_target(target, tmp_path):
    artifact = build(dense_layer(), target)
    assert layout(artifact) == [("ort", ["MatMul", "Add", "Relu", "Tanh"])]
    artifact.save(path := tmp_path / "model.byoc")
    np.testing.assert_allclose(run(path, {"x": X})[0], dense_layer_of(X), atol=1e-6)


def test_weights_are_named_constants_that_load_can_replace():
    artifact = build(dense_layer(), "ort")
    assert set(artifact.report.to_dict()["constants"]) == {"w", "b"}
    (y,) = run(artifact, {"x": X}, constants={"w": -W})
    np.testing.assert_allclose(y, np.tanh(np.maximum(X @ -W + B, 0)), atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "node"),
    [
        ((16, 16), "Mul(%x, @w)"),
        ((16, 16, 1, 1), "Conv(%x, @w, strides=[1, 1], dilations=[1, 1], pads=[0, 0, 0, 0])"),
    ],
)
def test_weights_are_not_copied(shape, node):
    header = f"const @w: float32{list(shape)} = 1"
    text = main("%x: float32[1, 16, 16, 16]", f"%y = {node}", header=header)
    (module,) = build(parse(text), "ort").modules
    x, w = np.ones((1, 16, 16, 16), np.float32), np.ones(shape, np.float32)
    (kernel,) = OrtRuntime(threads=1).load(module, {"w": w}).values()
    w *= 0
    kernel([x, y := np.ones_like(x)], [])
    assert not y.any()


@pytest.mark.parametrize(
    ("params", "nodes"),
    [
        ("%x: float32[]", "%y = Neg(%x)"),
        ("%x: float32[0, 3]", "%y = Neg(%x)"),
        ("%x: float16[3]", "%y = Add(%x, %x)"),
        ("%x: float32[3]", "%b = Less(%x, float32(0)) %y = Not(%b)"),
        ("%x: float32[1, 2, 3, 4]", "%y = Attention(%x, %x, %x, scale=0.3, nan_to_zero=true)"),
    ],
)
def test_unusual_regions(params, nodes):
    module = parse(main(params, nodes))
    artifact, feeds = build(module, "ort"), seeded_feeds(module)
    assert [target for target, _ in layout(artifact)] == ["ort"]
    (got,), (wanted,) = run(artifact, feeds), evaluate(module, feeds)
    np.testing.assert_allclose(got, wanted, atol=1e-6, strict=True)


def test_what_has_no_kernel_is_declined_with_the_reason():
    text = main("%x: float64[3]", '%y = Atan(%x) from Atan "atan"')
    artifact = build(parse(text), "ort")
    assert layout(artifact) == [("host", ["Atan"])]
    assert "Could not find an implementation for Atan" in reasons(artifact)["ort", "atan"]


def test_as_the_fallback_for_an_opaque_op_and_a_custom_domain():
    graph = """(float[2,4] x, int64[1] axes) => (float[1,2,4] y) <float[2,4] q> {
        n = Neg(x)
        q = com.microsoft.Trilu <upper = 0> (n)
        y = Unsqueeze(q, axes)
    }"""
    with pytest.warns(byoc.ByocWarning, match="Trilu"):
        artifact = build(onnx_model(graph, '"" : 18, "com.microsoft" : 1'))
    assert layout(artifact)[:2] == [("host", ["Neg"]), ("ort", ["Trilu", "Unsqueeze"])]
    (got,) = run(artifact, {"x": X, "axes": np.array([0])})
    np.testing.assert_allclose(got, [np.tril(-X)])


def test_an_op_that_nobody_knows_is_refused_by_name():
    model = onnx_model("(float[2] x) => (float[2] y) { y = acme.Magic(x) }", '"acme" : 1')
    with pytest.raises(byoc.UnsupportedError, match=r"(?s)Magic.*onnxruntime says"):
        build(model)


def test_a_library_of_custom_ops_that_is_missing(tmp_path):
    with pytest.raises(byoc.PluginError, match=r"cannot load .*absent\.so"):
        build(dense_layer(), byoc.Target("ort", custom_ops=str(tmp_path / "absent.so")))


def test_a_failed_run_leaves_the_model_usable(capfd):
    text = main("%i: int64[1]", "%y = Gather(@w, %i)", header="const @w: float32[2] = [5, 6]")
    with byoc.load(build(parse(text), "ort")) as model:
        with pytest.raises(byoc.RunError, match="out of data bounds"):
            model.run({"i": np.array([2])})
        assert model.run({"i": np.array([1])})[0] == 6
    assert not capfd.readouterr().err


def test_runs_on_several_threads():
    inputs = [X * i for i in range(64)]
    with byoc.load(build(dense_layer(), "ort"), threads=2) as model, ThreadPoolExecutor(4) as pool:
        for x, (y,) in zip(inputs, pool.map(lambda x: model.run({"x": x}), inputs), strict=True):
            np.testing.assert_allclose(y, dense_layer_of(x), atol=1e-4)


def test_closing_ends_its_threads():
    artifact, tasks = build(dense_layer(), "ort"), Path("/proc/self/task")
    before = set(tasks.iterdir())
    with byoc.load(artifact, threads=3) as model:
        model.run({"x": X})
        assert set(tasks.iterdir()) - before
    assert not set(tasks.iterdir()) - before


@pytest.mark.parametrize(
    ("code", "spared"),
    [
        ("import byoc_ort.backend as b; b.OrtBackend.unavailable()", {"onnx", "onnxruntime"}),
        ("import byoc_ort.runtime", {"onnx", "byoc"}),
    ],
)
def test_imports_stay_light(code, spared):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    assert spared.isdisjoint(subprocess.check_output(command, text=True).split())


@pytest.mark.parametrize("target", ["ort", "ort:repack=true"])
def test_a_weight_that_onnxruntime_would_transpose_under_its_own_name(target):
    nodes = """%t = Transpose(%x, perm=[1, 0]) %s = Add(%t, @w) %y = Transpose(%s, perm=[1, 0])"""
    header = f"const @w: float32[8, 8] = {list(range(64))}"
    module = parse(main("%x: float32[8, 8]", nodes, header=header))
    feeds = seeded_feeds(module)
    np.testing.assert_array_equal(run(build(module, target), feeds), evaluate(module, feeds))
