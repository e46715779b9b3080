"""Runs that are forked or interrupted."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
import pytest

import byoc
from json_runtime.execute.model import EXECUTORS
from support.models import dense_layer, dense_layer_of
from support.onnx_cases import parse_onnx
from support.recording_device import Log, RecordingDevice, recording
from support.toy_runtime import ToyRuntime, registered, shifted_negation

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

X = np.array([1, -2, 3, -4], np.float32)
ON_DEVICE = parse_onnx("(float[4] x) => (float[4] y) { a = Neg(x) b = Relu(a) y = Abs(b) }")
ENDLESS = parse_onnx("""(bool go, float[4] x) => (float[4] y) {
    n = Neg(x)
    y = Loop <body = trip (int64 i, bool c, float[4] v) => (bool c, float[4] w) { w = Relu(v) }>
        ("", go, n)
}""")


def assert_in_a_child(check):
    process = multiprocessing.get_context("fork").Process(target=check)
    process.start()
    process.join(30)
    process.kill()
    assert process.exitcode == 0


class Gate:
    """Stops the first caller, until the block of `holding` ends."""

    def __init__(self):
        self._reached, self._opened = threading.Event(), threading.Event()

    def __call__(self):
        if not self._reached.is_set():
            self._reached.set()
            self._opened.wait(60)

    @contextmanager
    def holding(self, job):
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(job)
            assert self._reached.wait(30)
            try:
                yield
            finally:
                self._opened.set()
            running.result()


def test_a_child_forked_during_a_run_can_run_and_close():
    gate = Gate()

    class Gated(ToyRuntime):
        reentrant = False

        def python_kernel(self, function, arity):
            kernel = super().python_kernel(function, arity)
            return lambda buffers, dims: (gate(), kernel(buffers, dims))

    def child():
        assert model.run({"x": X})[0].tolist() == [0, 4, 0, 8]
        model.close()

    with registered(Gated), byoc.load(shifted_negation()) as model:  # noqa: SIM117
        with gate.holding(lambda: model.run({"x": X})):
            assert_in_a_child(child)


def test_a_device_that_was_in_use_at_a_fork_is_refused_in_the_child(monkeypatch):
    gate = Gate()
    monkeypatch.setattr(RecordingDevice, "synchronise", lambda _: gate())

    def child():
        log.take()
        with pytest.raises(byoc.RunError, match="'a' was in use when this process was forked"):
            model.run({"x": X})
        model.close()
        assert log.take() == ""

    with recording("a") as log, byoc.load(byoc.partition_and_build(ON_DEVICE, ["a"])) as model:
        with gate.holding(lambda: model.run({"x": X})):
            assert_in_a_child(child)
        assert_in_a_child(lambda: model.run({"x": X}))


@pytest.mark.parametrize("target", ["ort", "json"])
def test_a_child_can_run_and_close_other_runtimes(target):
    x = np.stack([X, X])

    def child():
        np.testing.assert_allclose(model.run({"x": x})[0], dense_layer_of(x), atol=1e-6)
        model.close()

    with byoc.load(byoc.partition_and_build(dense_layer(), [target]), threads=3) as model:
        model.run({"x": x})
        assert_in_a_child(child)


@pytest.fixture
def ctrl_c(no_collection):
    """Calling it presses Ctrl-C, after this much of the process's own time."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGVTALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
    yield lambda seconds: signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@cache
def on_device(executor):
    return byoc.partition_and_build(ON_DEVICE, ["a"], executor=executor)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("event", ["activate", "open", "Neg", "close", "deactivate"])
def test_ctrl_c_in_any_hook_leaves_the_hooks_paired(executor, event, ctrl_c, monkeypatch):
    def add(log, device, name):
        log.append((device, name))
        if name == event and presses:
            signal.raise_signal(presses.pop())

    presses = [signal.SIGINT]
    monkeypatch.setattr(Log, "add", add)
    with recording("a") as log, byoc.load(on_device(executor)) as model:
        with pytest.raises(KeyboardInterrupt):
            model.run({"x": X})
        events = log.take()
        assert events.count("a.open") == events.count("a.close")
        assert events.endswith("a.deactivate")
        assert model.run({"x": X})[0].tolist() == [0, 2, 0, 4]


def test_a_second_ctrl_c_leaves_a_hook_that_hangs(ctrl_c, monkeypatch):
    def hang(_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("it was held back too")

    with recording("a"), byoc.load(on_device("graph")) as model:
        monkeypatch.setattr(RecordingDevice, "open", hang)
        with pytest.raises(KeyboardInterrupt):
            model.run({"x": X})


@pytest.mark.parametrize("targets", [[], ["a"]])
def test_ctrl_c_stops_an_endless_loop(targets, ctrl_c):
    with recording("a"), byoc.load(byoc.partition_and_build(ENDLESS, targets)) as model:
        model.run({"go": False, "x": X})
        ctrl_c(0.05)
        with pytest.raises(KeyboardInterrupt):
            model.run({"go": True, "x": X})
        np.testing.assert_array_equal(model.run({"go": False, "x": X})[0], -X)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_during_native_code_is_not_lost_in_the_next_callback(ctrl_c):
    w = np.eye(256, dtype=np.float32)
    text = "(float[256,256] x) => (float[256,256] y) { a = MatMul(x, w) y = Neg(a) }"
    artifact = byoc.partition_and_build(parse_onnx(text, w=w), ["json:ops=Neg"], executor="aot")
    with byoc.load(artifact, threads=1) as model:
        for _ in range(10):
            with suppress(KeyboardInterrupt):
                ctrl_c(0.001)
                for _ in range(2000):
                    model.run({"x": w})
                pytest.fail("it was lost")
            np.testing.assert_array_equal(model.run({"x": w})[0], -w)
