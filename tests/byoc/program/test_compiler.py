"""The compiled Program, held to the interpreter and to the evaluator."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import byoc
from core_ir.evaluate import evaluate
from core_ir.text import parse
from json_runtime.execute.interpreter import ProgramInterpreter
from json_runtime.format.artifact import read_artifact
from support.backends import TextRuntime, backend, only, registered
from support.control_graphs import control_graph, feeds_for
from support.models import dense_layer, dense_layer_of
from support.needs import needs_backend
from support.recording_device import recording


def interpreted(artifact):
    return replace(artifact, executable=None)


def assert_agree(text, runs, *targets, **options):
    module = parse(text)
    artifact = byoc.partition_and_build(module, targets, **options)
    with byoc.load(artifact, threads=1) as compiled, byoc.load(interpreted(artifact)) as oracle:
        for feeds in runs:
            results = evaluate(module, feeds), compiled.run(feeds), oracle.run(feeds)
            for expected, *others in zip(*results, strict=True):
                for got in others:
                    np.testing.assert_array_equal(got, expected, strict=True)


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, slow))]


@pytest.mark.parametrize("seed", seeds(6, 40))
def test_random_control_flow_at_open_sizes(seed):
    runs = [feeds for length in (3, 0, 2000, 1) for feeds in feeds_for(length)]
    assert_agree(control_graph(seed, is_open=True), runs)


@pytest.mark.filterwarnings("ignore:the target .a.")  # a few graphs have no Add
@pytest.mark.parametrize("executor", ["vm", "aot"])
@pytest.mark.parametrize("seed", seeds(4, 24))
def test_random_control_flow_on_a_device(seed, executor):
    with recording("a") as log:
        text = control_graph(100 + seed, is_open=False)
        assert_agree(text, feeds_for(3), "a:ops=Add", executor=executor)
    assert all(not device.blocks for device in log.devices.values())


@pytest.mark.parametrize("host", ["llvm", pytest.param("c", marks=needs_backend("c"))])
def test_each_host_compiles_a_default_build_and_saves_it(host, tmp_path, monkeypatch):
    monkeypatch.delattr(ProgramInterpreter, "run")
    artifact = byoc.partition_and_build(parse(text := control_graph(3, is_open=True)), host=host)
    artifact.save(tmp_path / "model.byoc")
    assert read_artifact(tmp_path / "model.byoc").executable == artifact.executable
    with byoc.load(tmp_path / "model.byoc") as model:
        for feeds in feeds_for(5):
            for got, expected in zip(model.run(feeds), evaluate(parse(text), feeds), strict=True):
                np.testing.assert_array_equal(got, expected)


def test_a_model_with_no_native_kernel_loads_on_any_cpu():
    artifact = byoc.partition_and_build(dense_layer(), ["json"])
    machine = replace(artifact.executable.machine, cpu_features=("vax",))
    artifact = replace(artifact, executable=replace(artifact.executable, machine=machine))
    x = np.ones((2, 4), "f")
    with byoc.load(artifact) as model:
        np.testing.assert_allclose(model.run({"x": x})[0], dense_layer_of(x), atol=1e-6)
    with pytest.raises(byoc.ArtifactError, match="vax"):
        byoc.load(replace(artifact, executor="aot"))


@pytest.mark.parametrize(
    ("body", "shapes", "message"),
    [
        ("%y = Add(%a, %b)", (3, 1), "n == m, but n is 3 and m is 1 .a size broadcasts only"),
        ("%y = Add(%a, %b)", (3, 2), "n == m, but n is 3 and m is 2$"),
        ("%y = Reshape(%a, shape=[m, n // m])", (4, 0), "the size 4 is divided by zero"),
        ("%y = Reshape(%a, shape=[m, n // m])", (4, 3), "but n is 4 and m is 3"),
        ("%y = Expand(%a, shape=[m, m, m, m, n])", (1, 2**16), "at most .* bytes, but m is 65536"),
    ],
)
def test_a_refusal_is_worded_as_the_interpreter_words_it(body, shapes, message):
    text = f"func main(%a: float32[n], %b: float32[m]) {{\n{body}\nreturn %y\n}}"
    artifact, errors = byoc.partition_and_build(parse(text)), []
    for each in (artifact, interpreted(artifact)):
        with byoc.load(each) as model, pytest.raises(byoc.InputError, match=message) as error:
            model.run({name: np.ones(n, "f") for name, n in zip("ab", shapes, strict=True)})
        errors.append(str(error.value))
    assert errors[0] == errors[1]


def test_sizes_are_divided_rounding_down():
    text = """func main(%a: float32[n], %b: float32[m]) {
      %y = Expand(float32(1), shape=[(n - 7) // (m + 2) + 4, max(n, m), min(n, m + 1)])
      return %y
    }"""
    sizes = [(0, 0), (1, 3), (9, 1), (6, 2)]
    assert_agree(text, [{"a": np.ones(n, "f"), "b": np.ones(m, "f")} for n, m in sizes])


def test_only_the_kernels_of_a_runtime_that_is_not_reentrant_take_turns():
    together, alone = threading.Barrier(2, timeout=30), threading.Barrier(2)

    class Meeting(TextRuntime):
        reentrant = True
        meet = together.wait

        def load(self, module, constants):
            ((symbol, kernel),) = super().load(module, constants).items()
            return {symbol: lambda *arguments: (self.meet(), kernel(*arguments))}

    class Avoiding(Meeting):
        reentrant = False

        def meet(self):
            with pytest.raises(threading.BrokenBarrierError):
                alone.wait(0.2)

    x = np.ones((2, 4), "f")
    with (
        registered(backend("shared", only("Relu")), runtime=Meeting),
        registered(backend("locked", only("Tanh")), runtime=Avoiding),
        byoc.load(byoc.partition_and_build(dense_layer(), ["shared", "locked"])) as model,
        ThreadPoolExecutor(2) as pool,
    ):
        for (y,) in pool.map(model.run, [{"x": x}] * 2):
            np.testing.assert_allclose(y, dense_layer_of(x), atol=1e-6)


def test_an_array_that_a_kernel_keeps_outlives_the_model():
    kept = []

    class Keeping(TextRuntime):
        def load(self, module, constants):
            ((symbol, kernel),) = super().load(module, constants).items()
            return {symbol: lambda buffers, dims: (kept.extend(buffers), kernel(buffers, dims))}

    text = "func main(%x: float32[n]) {\n %a = Neg(%x)\n %y = Abs(%a)\n return %y\n}"
    with (
        registered(backend("keeping", only("Abs")), runtime=Keeping),
        byoc.load(byoc.partition_and_build(parse(text), ["keeping"])) as model,
    ):
        for n in (100_000, 1_000_000):
            model.run({"x": np.ones(n, "f")})
    assert [array.sum() for array in kept] == [-1e5, 1e5, -1e6, 1e6]
