"""test_acme_npu.py runs pytest on this, beside the example's `source` and with it installed."""

import ctypes
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from byoc_acme_npu.device import DRIVER, AcmeDevice

import byoc
from json_runtime import register_device, unregister_device
from support.c import STRICT, TRAPPING
from support.quantised import Qdq, residual_network
from support.shell import shell

MODEL, FEEDS = residual_network()
BYTES = np.arange(100, dtype=np.uint8)
SUITE = runpy.run_path("source/tests/test_suite.py")["TestAcmeNpu"]


class TestItsRules(SUITE):
    """Its whole suite compiles too much C to be part of every run of ours."""

    cases_per_rule, isolated = 3, False
    vars().update({name: None for name in dir(SUITE) if re.match("test_(?!rule)", name)})

    def test_failures(self):
        SUITE.test_executor(self, "aot")


def on_the_host(model, feeds):
    with byoc.load(byoc.partition_and_build(model, rounding="tflite")) as loaded:
        return loaded.run(feeds)


EXPECTED = on_the_host(MODEL, FEEDS)


@pytest.fixture(scope="module")
def artifact():
    return byoc.partition_and_build(MODEL, ["acme_npu"], fallback=None)


@pytest.mark.parametrize("executor", ["graph", "vm", "aot", "debug"])
def test_every_executor_runs_it(executor):
    built = byoc.partition_and_build(MODEL, ["acme_npu"], executor=executor, rounding="tflite")
    taken = [op for r in built.report.regions if r.device == "acme_npu" for op in r.ops]
    assert [taken.count(op) for op in ("Conv", "Add", "MatMul")] == [2, 2, 1]
    assert [copy.bytes for copy in built.report.copies] == [432, 1152, 72, 10]
    with byoc.load(built) as model:
        for _ in range(2):
            np.testing.assert_array_equal(model.run(FEEDS), EXPECTED)


def deep_network():
    """Eleven convolutions, between the transpositions that a converter from TFLite leaves."""
    m = Qdq()
    x = m.add("Transpose", m.input(1, 5, 6, 4), perm=[0, 3, 1, 2])
    for _ in range(11):
        x = m.add("Conv", x, m.weights(4, 4, 3, 3, axis=0), m.bias(4), pads=[1] * 4)
        x = m.requantise(x)
    return m.model(m.quantise(m.add("Transpose", x, perm=[0, 2, 3, 1]))), m.feeds


def test_a_deep_network_is_split_to_fit_and_never_transposed():
    network, feeds = deep_network()
    built = byoc.partition_and_build(network, ["acme_npu"])
    assert [region.target for region in built.report.regions] == ["acme_npu"] * 2
    assert [len(region.nodes) for region in built.lowered["acme_npu"].regions] == [8, 3]
    assert len(built.report.copies) == 2
    with byoc.load(built) as model:
        np.testing.assert_array_equal(model.run(feeds), on_the_host(network, feeds))


def test_the_npu_refuses_a_region_that_is_too_long(monkeypatch):
    monkeypatch.setattr("byoc_acme_npu.backend.MOST_LAYERS", 9)
    network, feeds = deep_network()
    with (
        byoc.load(byoc.partition_and_build(network, ["acme_npu"])) as model,
        pytest.raises(byoc.RunError, match="its queue is full"),
    ):
        model.run(feeds)


def test_verify_allows_for_its_rounding():
    assert byoc.verify(MODEL, ["acme_npu"], inputs=FEEDS)


def test_the_commands_of_its_readme(tmp_path):
    model = onnx.ModelProto.FromString(MODEL.SerializeToString())
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, tmp_path / "model_int8.onnx")
    FEEDS["x0"].tofile(tmp_path / "input")
    *_, run, export, compile_, _ = Path("source/README.md").read_text().split("```")[1].split("\n")
    export = export.replace("input=1,32,32,3", "x0=1,12,12,3")
    compile_ = compile_.replace("board.c", str(Path("source/board.c").resolve()))
    script = f"{run}\n{export}\n{compile_} {' '.join(STRICT + TRAPPING)}\n./run input"
    last_line = shell(script, tmp_path, Path("site").resolve()).splitlines()[-1]
    np.testing.assert_array_equal([np.array([last_line.split()], np.int8)], EXPECTED)
    metadata = json.loads((tmp_path / "net/net.json").read_text())
    assert metadata["devices"]["acme_npu"]["memory_bytes"] > 0


def test_a_deployment_needs_no_compiler(artifact, monkeypatch):
    artifact.save("model.byoc")
    monkeypatch.setenv("CC", "false")
    script = "import byoc, sys; byoc.load('model.byoc').close(); assert 'onnx' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_model_that_does_not_fit_is_refused(artifact):
    with pytest.raises(byoc.RunError, match="allocate: the NPU's memory is full"):
        byoc.load(artifact, devices={"acme_npu": {"kilobytes": 9}})


@pytest.mark.parametrize(
    "calls",
    [
        "open",
        "deactivate",
        "activate activate",
        "activate close",
        "activate open open",
        "activate open deactivate",
        "activate release",
    ],
)
def test_a_hook_out_of_order_fails(calls):
    npu, (*right, wrong) = AcmeDevice(), calls.split()
    for hook in right:
        getattr(npu, hook)()
    with pytest.raises(byoc.RunError, match="wrong order"):
        getattr(npu, wrong)()


@pytest.mark.parametrize(
    "misuse",
    [
        lambda npu, address: npu.upload(BYTES.ctypes.data, BYTES),
        lambda npu, address: npu.download(BYTES.copy(), BYTES.ctypes.data),
        lambda npu, address: npu.free(BYTES.ctypes.data),
        lambda npu, address: npu.upload(address + 1, BYTES),
        lambda npu, address: (npu.free(address), npu.upload(address, BYTES)),
    ],
)
def test_memory_that_is_not_allocated_is_refused(misuse):
    npu = AcmeDevice()
    with pytest.raises(byoc.RunError, match="a host pointer"):
        misuse(npu, npu.allocate(BYTES.size))


def test_an_address_of_the_npu_is_no_host_pointer():
    npu = AcmeDevice()
    address = ctypes.c_void_p(npu.allocate(8))
    for copy in (DRIVER.acme_upload, DRIVER.acme_download):
        status = copy(ctypes.c_void_p(npu.handle), address, address, ctypes.c_int64(8))
        assert "an address on the NPU" in npu.explain(status)


def test_freed_memory_is_used_again():
    npu = AcmeDevice()
    first, second, third = (npu.allocate(100) for _ in range(3))
    npu.free(second)
    assert first < npu.allocate(128) == second < third < npu.allocate(1)


class NeverOpens(AcmeDevice):
    open = close = AcmeDevice.synchronise


class KeepsTensorsOnTheHost(AcmeDevice):
    def allocate(self, nbytes):
        return self.storage.ctypes.data

    upload = free = lambda *arguments: None


class NeverFrees(AcmeDevice):
    def free(self, address):
        pass


@pytest.mark.parametrize(
    ("device", "message"),
    [
        (NeverOpens, "conv.* no region is open"),
        (KeepsTensorsOnTheHost, "conv.* not in its memory"),
        (NeverFrees, "failed to release: a leak"),
    ],
)
def test_a_model_that_misuses_it_fails(artifact, device, message):
    register_device("acme_npu", device)
    try:
        with pytest.raises(byoc.RunError, match=message), byoc.load(artifact) as model:
            model.run(FEEDS)
    finally:
        unregister_device("acme_npu")
