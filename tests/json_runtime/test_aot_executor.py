from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import byoc
from support import branches
from support.backends import TextRuntime, backend, only, registered
from support.models import dense_layer, dense_layer_of
from support.onnx_cases import assert_same, parse_onnx, run_in_onnxruntime

HOSTS = ["llvm", "c"]
X = np.linspace(-0.2, 0.2, 8, dtype=np.float32).reshape(2, 4)


def build(model, *targets, **options):
    return byoc.partition_and_build(model, targets, executor="aot", fallback=None, **options)


@pytest.mark.parametrize("host", HOSTS)
def test_calls_native_and_python_kernels_from_several_threads(host, tmp_path):
    targets = ["json:ops=MatMul", "c:ops=Add", "ort:ops=Relu"]
    artifact = build(dense_layer(), *targets, host=host)
    assert (artifact.report.executor, len(artifact.report.regions)) == ("aot", 4)
    artifact.save(tmp_path / "model.byoc")
    with byoc.load(tmp_path / "model.byoc") as model, ThreadPoolExecutor(3) as pool:
        for n, outputs in enumerate(pool.map(lambda n: model.run({"x": X * n}), range(30))):
            assert_same(outputs, [dense_layer_of(X * n)])


@pytest.mark.parametrize(("host", "targets"), [("llvm", []), ("c", ["json:ops=Add"])])
def test_takes_each_branch(host, targets, tmp_path):
    build(branches.MODEL, *targets, host=host).save(tmp_path / "model.byoc")
    with byoc.load(tmp_path / "model.byoc") as model:
        for feeds in branches.FEEDS:
            assert_same(model.run(feeds), run_in_onnxruntime(branches.MODEL, feeds))


@pytest.mark.parametrize("host", HOSTS)
def test_a_failing_kernel_is_named_and_the_model_runs_again(host):
    text = """(float[3] x, int64[1] i) => (float[1] y) {
        a = Neg(x)  [pick] b = Gather(a, i)  y = Abs(b) }"""
    feeds = {"x": np.array([1, 2, 3], "float32")}
    with byoc.load(build(parse_onnx(text), "json:ops=Neg,Abs", host=host)) as model:
        with pytest.raises(byoc.RunError, match="Gather 'pick'"):
            model.run(feeds | {"i": np.array([3])})
        assert model.run(feeds | {"i": np.array([2])}) == [3]


@pytest.mark.parametrize(
    ("raised", "seen"), [(ValueError, byoc.RunError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_an_exception_crosses_the_native_function_and_ends_the_run(raised, seen):
    calls = []

    class FailsOnce(TextRuntime):
        def load(self, module, constants):
            ((symbol, kernel),) = super().load(module, constants).items()

            def counted(buffers, dims):
                calls.append(symbol)
                if len(calls) == 1:
                    raise raised("on purpose")
                kernel(buffers, dims)

            return {symbol: counted}

    with (
        registered(backend("flaky", only("MatMul", "Tanh")), runtime=FailsOnce),
        byoc.load(build(dense_layer(), "flaky")) as model,
    ):
        with pytest.raises(seen, match="on purpose"):
            model.run({"x": X})
        assert len(calls) == 1
        assert_same(model.run({"x": X}), [dense_layer_of(X)])


def test_constants_are_replaced_at_load():
    model = parse_onnx("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=X[0, :2])
    with byoc.load(build(model), constants={"w": X[1, :2]}) as loaded:
        assert_same(loaded.run({"x": X[1, 2:]}), [X[1, 2:] + X[1, :2]])


def test_says_why_it_cannot_take_a_model():
    with pytest.raises(byoc.UnsupportedError, match=r"'x' is float32\[n, 4\]"):
        build(dense_layer("float[n,4] x"))
    loop = """(float[2] x, int64 n) => (float[t,2] y) {
        [spin] y = Loop(n, "") <body = step (int64 i, bool c) => (bool d, float[2] b) {
            d = Identity(c)  b = Neg(x) }> }"""
    with pytest.raises(byoc.UnsupportedError, match=r"'spin' has a size that is known only at run"):
        build(parse_onnx(loop))
    with registered(backend("plain")), pytest.raises(byoc.ByocError, match="'plain' cannot"):
        build(dense_layer(), host="plain")
