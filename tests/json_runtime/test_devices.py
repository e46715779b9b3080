import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import onnx.parser
import pytest

import byoc
from core_ir.text import parse
from json_runtime.execute.model import EXECUTORS
from json_runtime.format.artifact import MemoryUsage, read_artifact
from support.recording_device import RecordingDevice, recording

X = np.array([1, -2, 3, -4], np.float32)
W = np.array([1, 2, 3, 4], np.float32)

# `shifted` stays on a between its two regions there, and both read the one copy of w.
MODEL = """
const @w: float32[4] = [1, 2, 3, 4]

func main(%x: float32[4]) {
  %negated = Neg(%x)
  %shifted = Add(%negated, @w)
  %magnitude = Abs(%shifted)
  %squared = Mul(%magnitude, %magnitude)
  %sum = Add(%squared, %shifted)
  %y = Add(%sum, @w)
  return %y
}
"""
EXPECTED = (W - X) ** 2 + (W - X) + W
WHOLE_RUN = (
    "a.activate b.activate a.upload a.open a.Neg a.Add a.close a.download"
    " b.upload b.open b.Abs b.close b.download"
    " a.upload a.open a.Add a.Add a.close a.download b.deactivate a.deactivate"
)

LOOP = """
const @w: float32[4] = [1, 2, 3, 4]

func main(%x: float32[4], %trips: int64[]) {
  %any = Greater(%trips, int64(0))
  %y: float32[4], %left: int64[] = while(%any, %x, %trips, carried=2, binds=[])
    body trip(%sum: float32[4], %count: int64[]) {
      %next = Add(%sum, @w)
      %fewer = Sub(%count, int64(1))
      %more = Greater(%fewer, int64(0))
      return %more, %next, %fewer
    }
  return %y
}
"""

BRANCH = """
func main(%x: float32[4]) {
  %negated = Neg(%x)
  %total = ReduceSum(%x, axes=[0], keepdims=0)
  %is_small = Less(%total, float32(0))
  %chosen: float32[4] = if(%is_small, %negated, binds=[])
    body small(%a: float32[4]) {
      %twice = Add(%a, %a)
      return %twice
    }
    body large(%b: float32[4]) {
      %magnitude = Abs(%b)
      return %magnitude
    }
  %y = Add(%chosen, %negated)
  return %y
}
"""

NAMED = """
<ir_version: 9, opset_import: ["" : 18]>
main (float[4] x) => (float[4] y) {
    [once] a = Neg(x)
    b = Tanh(a)
    [again] y = Abs(b)
}
"""


@pytest.fixture(autouse=True)
def log():
    with recording("a", "b") as log:
        yield log


@cache
def built(executor, text=MODEL):
    targets = ["a:ops=Add,Neg", "b"] if text == MODEL else ["a"]
    return byoc.partition_and_build(parse(text), targets, executor=executor)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_hooks_and_copies_come_in_their_order_and_nothing_leaks(executor, log, tmp_path):
    built(executor).save(tmp_path / "model.byoc")
    with byoc.load(tmp_path / "model.byoc") as model:
        assert log.take() == "a.upload"
        for _ in range(2):
            np.testing.assert_array_equal(model.run({"x": X})[0], EXPECTED)
            assert log.take() == WHOLE_RUN
    assert log.take() == "b.release a.release"
    assert [device.blocks for device in log.devices.values()] == [{}, {}]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    ("failing", "afterwards"),
    [
        ("a.activate", ""),
        ("b.activate", "a.deactivate"),
        ("b.upload", "b.deactivate a.deactivate"),
        ("b.open", "b.deactivate a.deactivate"),
        ("b.Abs", "b.close b.deactivate a.deactivate"),
        ("b.Abs b.close b.deactivate", "b.close b.deactivate a.deactivate"),
        ("b.close", "b.deactivate a.deactivate"),
        ("b.download", "b.deactivate a.deactivate"),
        ("b.deactivate a.deactivate", "a.deactivate"),
    ],
)
def test_a_failure_undoes_what_was_done_and_the_model_goes_on(executor, failing, afterwards, log):
    first, *_ = events = failing.split()
    with byoc.load(built(executor)) as model:
        log.take()
        log.failing = {tuple(event.split(".")): OSError(f"in {event}") for event in events}
        with pytest.raises(byoc.RunError, match=f"'{first[0]}' .*in {first}"):
            model.run({"x": X})
        assert log.take() == f"{WHOLE_RUN.partition(first)[0]}{first} {afterwards}".strip()
        np.testing.assert_array_equal(model.run({"x": X})[0], EXPECTED)
        assert log.take() == WHOLE_RUN


@pytest.mark.parametrize("executor", EXECUTORS)
def test_an_interrupt_switches_the_devices_off(executor, log):
    with byoc.load(built(executor)) as model:
        log.failing["b", "Abs"] = KeyboardInterrupt()
        with pytest.raises(KeyboardInterrupt):
            model.run({"x": X})
        assert log.take().endswith("b.Abs b.close b.deactivate a.deactivate")


def test_runs_from_several_threads_take_turns(log):
    with byoc.load(built("graph")) as model, ThreadPoolExecutor(4) as pool:
        log.take()
        results = list(pool.map(lambda _: model.run({"x": X})[0], range(200)))
        assert log.take() == " ".join([WHOLE_RUN] * 200)
    np.testing.assert_array_equal(results, [EXPECTED] * 200)


def test_an_arena_grows_with_the_sizes_and_survives_a_size_that_is_too_large(log):
    text = "func main(%x: float32[n]) {\n %t = Neg(%x)\n %y = Add(%t, %t)\n return %y\n}"
    with byoc.load(built("vm", text), devices={"a": {"capacity": 4096}}) as model:
        for n in (0, 4, 100, 4, 2000, 4, 100):
            x = np.arange(n, dtype=np.float32)
            if n == 2000:
                with pytest.raises(byoc.RunError, match="'a' failed to allocate: MemoryError"):
                    model.run({"x": x})
            else:
                np.testing.assert_array_equal(model.run({"x": x})[0], -2 * x)
            assert len(log.devices["a"].blocks) <= 1


@pytest.mark.parametrize("executor", ["vm", "debug"])
def test_a_loop_opens_its_region_on_each_trip_and_reuses_device_memory(executor, log):
    with byoc.load(built(executor, LOOP)) as model:
        for trips in (0, 50):
            np.testing.assert_array_equal(model.run({"x": X, "trips": trips})[0], X + trips * W)
            events = log.take()
            assert (events.count("a.open a.Add a.close"), events.count("a.activate")) == (trips, 1)
        assert len(log.devices["a"].blocks) < 8
    assert log.devices["a"].blocks == {}


def test_a_replaced_constant_is_the_one_that_is_uploaded():
    with byoc.load(built("graph"), constants={"w": W * 0}) as model:
        np.testing.assert_array_equal(model.run({"x": X})[0], X**2 - X)


def test_a_trace_holds_the_tensors_that_are_on_devices():
    with byoc.load(built("debug")) as model:
        trace = model.trace({"x": X})
    np.testing.assert_array_equal(trace.tensors["shifted"], W - X)
    assert [call.device for call in trace.calls] == ["a", "a", "b", "cpu", "a", "a"]


def test_the_report_and_the_artifact_give_copies_and_memory_by_device(tmp_path):
    report = built("graph").report.to_dict()
    assert [region["device"] for region in report["regions"]] == ["a", "b", "cpu", "a"]
    assert report["copies"][0] == {"value": "x", "source": "cpu", "target": "a", "bytes": 16}
    assert len(report["copies"]) == WHOLE_RUN.count("load")
    built("graph").save(tmp_path / "model.byoc")
    functions = read_artifact(tmp_path / "model.byoc").functions
    assert functions["main"] == {
        "cpu": MemoryUsage(report["workspace_bytes"], constant_bytes=16, io_bytes=32),
        "a": MemoryUsage(192, 16, 0),
        "b": MemoryUsage(128, 0, 0),
    }
    assert functions[report["regions"][0]["symbol"]] == {"a": MemoryUsage(64, 16, 32)}


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ({"c": {}}, "no device 'c': it uses 'a', 'b'"),
        ({"b": {"size": 1}}, "'b' has no option 'size'. It has: capacity"),
        ({"b": {"capacity": "many"}}, "device 'b': capacity must be int.*, not 'many'"),
        ({"b": 1}, "device 'b': the options must be a dict"),
        (["a"], "devices must map"),
    ],
)
def test_bad_options_are_refused_and_what_had_started_is_released(devices, message, log):
    with pytest.raises(byoc.OptionError, match=message):
        byoc.load(built("graph"), devices=devices)
    assert log.take() == " ".join(f"{name}.release" for name in log.devices)


def test_a_missing_device_names_its_package():
    with recording("d"):
        artifact = byoc.partition_and_build(parse(MODEL), ["d"])
    with pytest.raises(byoc.PluginError, match="device 'd': install the package byoc-d"):
        byoc.load(replace(artifact, packages={"d": "byoc-d"}))


@pytest.mark.parametrize(("executor", "text"), [*((e, MODEL) for e in EXECUTORS), ("aot", BRANCH)])
def test_every_tensor_has_the_alignment_that_its_device_states(executor, text, monkeypatch):
    addresses, bytes_at = set(), RecordingDevice.bytes_at
    monkeypatch.setattr(RecordingDevice, "alignment", 512)
    monkeypatch.setattr(
        RecordingDevice, "bytes_at", lambda self, at, n: addresses.add(at) or bytes_at(self, at, n)
    )
    with byoc.load(byoc.partition_and_build(parse(text), ["a"], executor=executor)) as model:
        model.run({"x": X})
    assert len(addresses) > 2
    assert {address % 512 for address in addresses} == {0}


def test_a_model_that_was_built_for_less_alignment_is_refused(monkeypatch):
    artifact = built("graph")
    monkeypatch.setattr(RecordingDevice, "alignment", 512)
    with pytest.raises(byoc.ArtifactError, match=r"'a' aligns tensors to 512 .* built for 64"):
        byoc.load(artifact)


@pytest.mark.parametrize("alignment", [0, 48, 8192, 64.0])
def test_an_alignment_is_a_small_power_of_two(alignment, monkeypatch):
    monkeypatch.setattr(RecordingDevice, "alignment", alignment)
    with pytest.raises(byoc.PluginError, match=f"'a' must be a power of two .* not {alignment}"):
        byoc.partition_and_build(parse(MODEL), ["a"])


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_late_failure_names_the_regions_that_were_in_flight(executor, log):
    artifact = byoc.partition_and_build(onnx.parser.parse_model(NAMED), ["a"], executor=executor)
    first, last = (region.symbol for region in artifact.report.regions if region.device == "a")
    with byoc.load(artifact) as model:
        device, waits = log.devices["a"], []
        synchronise = device.synchronise

        def fail_at_the_second_wait():
            synchronise()
            waits.append(None)
            if len(waits) == 2:
                raise OSError("a bus error")

        device.synchronise = fail_at_the_second_wait
        with pytest.raises(byoc.RunError, match=r"failed to synchronise: .*a bus error") as caught:
            model.run({"x": X})
    assert re.search(f"In flight: {last} \\(.*'again'.*\\)$", str(caught.value))
    assert first not in str(caught.value)


def test_a_device_may_allocate_at_address_zero(log, monkeypatch):
    allocate = RecordingDevice.allocate

    def from_zero(self, nbytes):
        self._count = self._count if self.blocks else -1
        return allocate(self, nbytes)

    monkeypatch.setattr(RecordingDevice, "allocate", from_zero)
    artifact = byoc.partition_and_build(parse(LOOP.replace("%sum, @w", "%sum, %sum")), ["a"])
    with byoc.load(artifact) as model:
        assert model.run({"x": X, "trips": 3})[0].tolist() == (8 * X).tolist()
    assert log.devices["a"].blocks == {}
