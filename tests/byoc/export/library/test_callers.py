"""Programs in C that use a library: under the sanitizers, and on other CPUs."""

import platform
import re
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import byoc
from byoc.cli import main
from byoc.export import library
from byoc.testing.library import binding_of
from byoc_llvm.cpu import LEVELS
from json_runtime.plugin.discovery import DEVICES
from support.dynamic_cases import floats
from support.library import WRAPPED, compiled, needs_tools, output_of
from support.models import dense_layer
from support.onnx_cases import parse_onnx, run_in_onnxruntime

CALLER = Path(__file__).with_name("caller.c")
MODEL = parse_onnx(
    """(float[n,64] x, int64[k] indices)
    => (float[n,64] y, float[k,64] picked, float[?,k,64] rows) {
        [first] hidden = MatMul(x, w)
        active = Relu(hidden)
        [second] again = MatMul(active, v)
        y = Tanh(again)
        [pick] picked = Gather(y, indices)
        last, rows = Loop(trips, , picked) <body = body (int64 i, bool c, float[k,64] a)
            => (bool d, float[k,64] b, float[k,64] row) {
                d = Identity(c)
                b = Add(a, picked)
                row = Neg(b)
            }>
    }""",
    w=floats(64, 256) / 8,
    v=floats(256, 64) / 16,
    trips=np.int64(40),
)
FEEDS = {
    "x": (np.arange(96 * 64).reshape(96, 64) % 7 - 3).astype("f4") / 4,
    "indices": np.array([2, 0]),
}


def check_caller(folder, *targets, emulator=(), flags=(), **options):
    byoc.export_lib(MODEL, folder, targets, name="net", **options)
    printed = output_of(
        *emulator, compiled(CALLER, folder, WRAPPED, *flags), folder / "net.weights"
    )
    lasts = [y.flat[-1] for y in run_in_onnxruntime(MODEL, FEEDS)]
    np.testing.assert_allclose(np.array(printed.split(), float), lasts, rtol=1e-4)


@pytest.mark.parametrize(
    ("sanitizers", "host"),
    [
        ("address,undefined", "llvm"),
        pytest.param("address,undefined", "c", marks=pytest.mark.slow),
        pytest.param("thread", "llvm", marks=pytest.mark.slow),
        pytest.param("thread", "c", marks=pytest.mark.slow),
    ],
)
def test_it_is_clean_under_the_sanitizers(tmp_path, monkeypatch, sanitizers, host):
    monkeypatch.setenv("CC", f"cc -fsanitize={sanitizers} -fno-sanitize-recover=all")
    check_caller(tmp_path, host=host)


@pytest.mark.slow
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_a_device_is_switched_off_and_freed_whatever_fails(tmp_path, monkeypatch, heap, sanitizers):
    monkeypatch.setenv("CC", f"cc -fsanitize={sanitizers} -fno-sanitize-recover=all")
    check_caller(tmp_path, byoc.Target("heap", ["Tanh", "Gather", "Add"]))


def test_a_device_with_no_native_form_is_refused(tmp_path, monkeypatch, heap):
    monkeypatch.delattr(DEVICES.find("heap", None), "native_form")
    with pytest.raises(
        byoc.UnsupportedError, match="device 'heap': its driver runs only in Python"
    ):
        byoc.export_lib(dense_layer(), tmp_path, ["heap"])


@pytest.mark.slow
def test_a_program_under_thread_sanitizer_may_use_a_plain_library(tmp_path):
    check_caller(tmp_path, flags=["-fsanitize=thread"])


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="this CPU lacks a need for an emulator")
@needs_tools("aarch64-linux-gnu-gcc", "qemu-aarch64", "qemu-x86_64")
class TestOtherCpus:
    ARM = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")

    def test_a_library_for_aarch64_runs(self, tmp_path, monkeypatch):
        monkeypatch.setenv("CC", "aarch64-linux-gnu-gcc")
        check_caller(tmp_path, emulator=self.ARM, host="llvm:cpu=neon")

    @pytest.mark.parametrize(
        ("level", "compiler", "emulator", "old", "new", "lacking"),
        [
            ("neondot", "aarch64-linux-gnu-gcc", ARM, "cortex-a53", "max", "dotprod"),
            (
                "avx2",
                "cc",
                ["qemu-x86_64"],
                "Nehalem",
                "max",
                "avx2, bmi, bmi2, f16c, fma, lzcnt, movbe",
            ),
        ],
    )
    def test_a_cpu_that_lacks_a_feature_is_refused(
        self, tmp_path, monkeypatch, level, compiler, emulator, old, new, lacking
    ):
        monkeypatch.setenv("CC", compiler)
        byoc.export_lib(dense_layer(), tmp_path, name="net", host=f"llvm:cpu={level}")
        example = compiled(tmp_path / "example/main.c", tmp_path), tmp_path / "net.weights"
        assert output_of(*emulator, "-cpu", new, *example).startswith("y [2, 3] 0.761594 0 0.995")
        refusal = output_of(*emulator, "-cpu", old, *example, status=3)
        assert f"needs a CPU with {lacking}, which this one lacks" in refusal


def test_the_runtime_can_look_for_every_feature_of_the_hosts_levels():
    source = (Path(library.__file__).parent / "runtime/system.c").read_text()
    features = {feature for level in LEVELS.values() for feature in level.features}
    assert features <= set(re.findall(r'"([\w.-]+)"', source))


@pytest.mark.slow
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_scaffolds_runtime_is_clean_too(tmp_path, monkeypatch, request, sanitizers):
    CliRunner().invoke(main, ["new-plugin", "npu", "--kind", "json-c", "-o", str(tmp_path)])
    backend, runtime = (binding_of(tmp_path / f"byoc_npu/{n}.py") for n in ("backend", "runtime"))
    byoc.register(backend.NpuBackend, {"npu": runtime.NpuRuntime})
    request.addfinalizer(lambda: byoc.unregister("npu"))
    monkeypatch.setenv("CC", f"cc -fsanitize={sanitizers} -fno-sanitize-recover=all")
    check_caller(tmp_path / "out", "npu", pin={"first": "npu", "second": "npu"})
