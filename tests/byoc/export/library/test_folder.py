"""What `export-lib` writes, what it refuses, and what its library refuses."""

import json
import os
import platform
import re
import shlex
import shutil
import sys

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import byoc
from byoc.cli import main
from byoc.export.library.weights import fletcher4
from byoc.testing.library import binding_of
from support.c import STRICT
from support.dynamic_cases import floats
from support.library import exported, needs_tools, output_of, run_example_by_cmake
from support.models import dense_layer, dense_layer_of
from support.onnx_cases import assert_same, parse_onnx

EXAMPLES_LINE = "y [2, 3] 0.761594 0 0.995055 0.761594 0 0.995055\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It is exported from a saved artifact by the command, and then moved."""
    root = tmp_path_factory.mktemp("library")
    byoc.partition_and_build(dense_layer("float[n,4] x")).save(root / "saved")
    words = ["export-lib", str(root / "saved"), "--name", "net", "-o", str(root / "out"), "--json"]
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    written = {str(p.relative_to(root / "out")) for p in (root / "out").rglob("*") if p.is_file()}
    assert set(json.loads(result.output)["files"]) == written
    return (root / "out").rename(root / "moved")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A model with a default value, random ops, and a name that C must escape."""
    text = """(float[2] x, float[2] b) => (float[2] y, float[2] seeded, float[2] fresh) {
        y = Add(x, b)
        seeded = RandomUniformLike<seed=1.0>(x)
        fresh = RandomUniformLike(x)
    }"""
    model = parse_onnx(text, b=np.float32([10, 20]))
    model.graph.output[0].name = model.graph.node[0].output[0] = 'é"*/??/\n\\'
    folder = tmp_path_factory.mktemp("other")
    with pytest.warns(byoc.ByocWarning, match="lists weights among its inputs"):
        return folder, byoc.export_lib(model, folder, name="other").artifact


def test_the_library_is_small_needs_only_libc_and_exports_only_its_prefix(folder):
    needed = re.findall(r"NEEDED.*\[(\w+)", output_of("readelf", "-d", folder / "libnet.so"))
    assert set(needed) <= {"libc", "libm", "libpthread", "ld"}
    declared = set(re.findall(r"\b(net_\w+)\(", (folder / "net.h").read_text()))
    for flags in (["-D", folder / "libnet.so"], ["-g", folder / "libnet.a"]):
        assert set(re.findall(r" \w (\S+)", output_of("nm", "--defined-only", *flags))) == declared
    assert int(output_of("size", folder / "libnet.so").split()[9]) < 60_000


def test_the_module_for_python_needs_only_numpy(folder):
    script = """import sys, net
(y,) = net.Model(threads=2).run({"x": net.np.zeros((2, 4), "f4")})
print(y.shape, "byoc" in sys.modules)"""
    assert output_of(sys.executable, "-Bc", script, cwd=folder) == "(2, 3) False\n"


def test_it_runs_at_any_size_until_it_is_closed(folder):
    net = binding_of(folder / "net.py")
    with net.Model() as model:
        assert model.inputs == [("x", np.float32, (-1, 4))]
        for x in (floats(5, 4), floats(0, 4), floats(4, 300).T):
            assert_same(model.run({"x": x}), [dense_layer_of(x)])
    with pytest.raises(net.ModelError, match="the model is closed"):
        model.run({"x": x})


def test_the_child_of_a_fork_runs_and_closes_what_it_inherits(folder):
    script = """import os, net
model = net.Model(threads=3)
if os.fork() == 0:
    print(model.run({"x": net.np.zeros((9999, 4), "f4")})[0][-1, 1], flush=True)
    model.close()
    os._exit(0)
print(os.wait()[1])"""
    assert output_of(sys.executable, "-Bc", script, cwd=folder, timeout=60) == "0.0\n0\n"


@needs_tools("cmake")
def test_the_example_builds_with_cmake(folder):
    assert run_example_by_cmake(folder, 2) == EXAMPLES_LINE


@needs_tools("pkg-config", "c++")
def test_the_example_builds_with_pkg_config_and_the_header_is_cpp(folder, tmp_path):
    environment = os.environ | {"PKG_CONFIG_PATH": str(folder), "LD_LIBRARY_PATH": str(folder)}
    flags = shlex.split(output_of("pkg-config", "--cflags", "--libs", "net", env=environment))
    output_of("cc", *STRICT, folder / "example/main.c", *flags, "-o", tmp_path / "run")
    assert output_of(tmp_path / "run", folder / "net.weights", 2, env=environment) == EXAMPLES_LINE
    output_of("c++", "-fsyntax-only", "-Wall", "-Werror", "-xc++", folder / "net.h")


def test_two_models_link_into_one_program(folder, other, tmp_path):
    (tmp_path / "both.c").write_text("""
        #include <stdio.h>
        #include "net.h"
        #include "other.h"
        int main(int argc, char **argv) {
            byoc_model *a, *b;
            printf("%d %d ", net_open(argv[1], 2, &a), other_open(argv[argc - 1], 2, &b));
            net_close(a);
            other_close(b);
            printf("%d ", net_open(argv[2], 2, &a));
            printf("%d[%s]\\n", other_signature()->output_count, other_error());
            return 0;
        }""")
    words = f"-I{folder}", f"-I{other[0]}", folder / "libnet.a", other[0] / "libother.a"
    output_of(
        "cc", *STRICT, tmp_path / "both.c", *words, "-pthread", "-lm", "-o", tmp_path / "both"
    )
    weights = folder / "net.weights", other[0] / "other.weights"
    assert output_of(tmp_path / "both", *weights) == "0 0 3 3[]\n"


def test_defaults_and_random_ops_are_as_in_python(other):
    x = np.float32([1, 2])
    with binding_of(other[0] / "other.py").Model() as model, byoc.load(other[1]) as python:
        assert [port.name for port in model.inputs] == ["x", "b"]
        assert model.outputs[0].name == python.outputs[0].name
        runs = [(model.run(feeds), python.run(feeds)) for feeds in ({"x": x}, {"x": x, "b": x})]
    for got, wanted in runs:
        assert_same(got[:2], wanted[:2])
    assert len({y.tobytes() for got, _ in runs for y in got[1:]}) == 4


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x80]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: b"", "it is too short"),
        (lambda data: flipped(data, 3), "it is not a byoc weights file"),
        (lambda data: data[:-64], "it is truncated or damaged"),
        (lambda data: data + b"\0", "it is truncated or damaged"),
        *((lambda data, at=at: flipped(data, at), "or damaged") for at in (16, 30, 63, 64, -1)),
        (lambda data: data[:64] + data[128:192] + data[64:128] + data[192:], "or damaged"),
    ],
)
def test_damaged_weights_are_refused(folder, tmp_path, damage, reason):
    net, path = binding_of(folder / "net.py"), tmp_path / "damaged"
    path.write_bytes(damage((folder / "net.weights").read_bytes()))
    with pytest.raises(net.ModelError, match=f"cannot load {path}: .*{reason}"):
        net.Model(path)


def test_missing_and_foreign_weights_are_refused(folder, other, tmp_path):
    net = binding_of(folder / "net.py")
    os.mkfifo(tmp_path / "pipe")
    for path, reason in [
        (tmp_path / "none", "No such file"),
        (tmp_path, "it is not a regular file"),
        (tmp_path / "pipe", "it is not a regular file"),
        (other[0] / "other.weights", "it was exported with another library"),
    ]:
        with pytest.raises(net.ModelError, match=reason):
            net.Model(path)


def test_the_checksum_is_fletchers_however_it_is_cut():
    data = np.array([1, 2, 3], "<u4").tobytes()
    assert fletcher4([data]) == fletcher4([data[:4], data[4:]]) == [6, 10, 15, 21]


def test_failures_are_worded_as_in_python(tmp_path):
    text = """(float[n,2] x, float[n,2] z, float[m,2] u, int64[1] i, int64[1] count)
        => (float[?,2] y, float[?] filled) {
            [sum] s = Sum(x, z, u)
            [pick] y = Gather(s, i)
            [fill] filled = ConstantOfShape(count)
        }"""
    artifact, x = byoc.partition_and_build(parse_onnx(text)), floats(3, 2)
    good = {"x": x, "z": x, "u": x, "i": np.array([1]), "count": np.array([2])}
    changes = [
        {"x": x.astype("f8")},
        {"x": x[None]},
        {"i": np.array([True])},
        {"z": x[:2]},
        {"u": x[:2]},
        {"i": np.array([3])},
        {"count": np.array([-1])},
        {"count": np.array([2**40])},
    ]
    net = exported(artifact, tmp_path)
    with net.Model() as model, byoc.load(artifact) as python:
        for feeds in [*(good | change for change in changes), dict(list(good.items())[1:])]:
            with pytest.raises(byoc.ByocError) as wanted:
                python.run(feeds)
            with pytest.raises(net.ModelError) as got:
                model.run(feeds)
            assert str(got.value) == str(wanted.value)
            assert got.value.status == {byoc.InputError: 1, byoc.RunError: 2}[wanted.type]
        assert_same(model.run(good), python.run(good))


FOREIGN = {"x86_64": "neon", "aarch64": "sse2"}[platform.machine()]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "-t json",
            r"region json_\w+ \(MatMul 'matmul'.*'json' runs only in Python. Build without",
        ),
        ("--executor debug", "no compiled Program"),
        (f"--host llvm:cpu={FOREIGN}", r"code is for (\w+), but .* CC=\1-linux-gnu-gcc"),
        ("--name 9lives", "must be a letter"),
        ("--name m", "would clash with one of the system's libraries"),
        ("--device npu:a=1", "the model has no device 'npu'"),
    ],
)
def test_a_refusal_says_what_to_do_and_writes_nothing(tmp_path, flags, message):
    onnx.save(dense_layer(), tmp_path / "model.onnx")
    words = [
        "export-lib",
        str(tmp_path / "model.onnx"),
        "-o",
        str(tmp_path / "out"),
        *flags.split(),
    ]
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == 1
    assert re.search(message, " ".join(result.output.split()))
    assert not (tmp_path / "out").exists()


def test_an_artifact_takes_no_option_of_a_build(folder, tmp_path):
    with pytest.raises(byoc.OptionError, match="host is for a model"):
        byoc.export_lib(folder.parent / "saved", tmp_path, host="c")


def test_a_failed_export_leaves_the_last_one(folder, tmp_path, monkeypatch):
    shutil.copytree(folder, tmp_path / "out")
    monkeypatch.setenv("CC", "cc -Dpthread_create=no_such_function -w")
    with pytest.raises(byoc.PluginError, match=r"(?s)failed to link .*no_such_function"):
        byoc.export_lib(dense_layer(), tmp_path / "out", name="net")
    assert (tmp_path / "out/net.weights").read_bytes() == (folder / "net.weights").read_bytes()
