"""Exported folders, compiled for this machine."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import byoc
from byoc.cli import main
from byoc.codegen.c import Call, DeviceHandle, Library, to_c_calls
from core_ir.evaluate import evaluate
from core_ir.text import parse
from support import branches
from support.backends import only, registered
from support.c import STRICT, TRAPPING
from support.control_graphs import control_graph, feeds_for
from support.models import dense_layer, dense_layer_of
from support.onnx_cases import assert_same, parse_onnx, run_in_onnxruntime

TOY = Path(__file__).with_name("toy")
X = np.linspace(-0.2, 0.2, 8, dtype=np.float32).reshape(2, 4)


class Toy(byoc.Backend):
    name = "toy"

    def rules(self):
        return [only("Add")]

    def codegen(self, module):
        def add(node, a, b):
            y = node.output
            return Call("toy_add", DeviceHandle(), y, a, b, y.type.size, error="it broke")

        library = Library(headers=[TOY / "toy.h"], sources=[TOY / "toy.c"])
        return to_c_calls(module, library, Add=add)


class ToyOnDevice(Toy):
    device = "toy"


def compiled(folder, *more):
    program = folder / "run"
    command = ["cc", *STRICT, *TRAPPING, *folder.glob("*.c"), *more, "-lm", "-o", program]
    subprocess.run(command, check=True)
    return program


class Example:
    """The example program of an exported model."""

    def __init__(self, folder, model, *backends):
        with registered(*backends):
            exported = byoc.export_c(model, folder, [b.name for b in backends], name="net")
        self.folder, self.metadata = folder, exported.metadata
        driver = [TOY / "driver.c", f"-I{folder}"] if self.metadata["devices"] else []
        self.program = compiled(folder, folder / "example" / "main.c", *driver)

    def start(self, feeds, **environment):
        paths = [self.folder / f"{tensor['name']}.bin" for tensor in self.metadata["inputs"]]
        for path in paths:
            feeds[path.stem].tofile(path)
        command = [self.program, *paths]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def run(self, feeds):
        rows = zip(self.start(feeds).stdout.splitlines(), self.metadata["outputs"], strict=True)
        return [
            np.array(row.split(), float).astype(y["dtype"]).reshape(y["shape"]) for row, y in rows
        ]


@pytest.mark.parametrize("backends", [(), (Toy,), (ToyOnDevice,)])
def test_takes_each_branch(tmp_path, backends):
    example = Example(tmp_path, branches.MODEL, *backends)
    for feeds in branches.FEEDS:
        assert_same(example.run(feeds), run_in_onnxruntime(branches.MODEL, feeds))


def test_constants_keep_their_values_and_may_be_outputs(tmp_path):
    constants = {
        "a": np.array([np.nan, -np.inf, 1e-45, 1 / 3], "float32"),
        "b": np.array([-(2**63), 7]),
        "c": np.array([True, False]),
        "d": np.zeros((0, 2), "int8"),
    }
    model = parse_onnx("() => (float[4] a, int64[2] b, bool[2] c, int8[0,2] d) {}", **constants)
    assert_same(Example(tmp_path, model).run({}), constants.values())


def test_a_failing_kernel_gives_the_number_of_its_message(tmp_path):
    model = parse_onnx("(float[2,4] x, int64 i) => (float[4] y) { y = Gather(x, i) }")
    example = Example(tmp_path, model)
    assert "status 1" in example.start({"x": X, "i": np.array(2)}).stderr
    assert "range" in example.metadata["messages"]["c"][0]


def test_two_models_with_one_plugin_link_into_one_program(tmp_path):
    with registered(Toy):
        for name, w in (("one", 1), ("two", 2)):
            text = "(float[2] x) => (float[2] y) { a = Add(x, w)  y = Neg(a) }"
            model = parse_onnx(text, w=np.full(2, w, "float32"))
            byoc.export_c(model, tmp_path, ["toy"], name=name, packed=True)
    (tmp_path / "both.c").write_text("""
        #include "one.h"
        #include "two.h"
        int main(void) {
            float x[2] = {10, 20}, y[2], z[2], workspace[ONE_WORKSPACE_BYTES + TWO_WORKSPACE_BYTES];
            void *buffers[] = {y, z, workspace};
            return one_run(x, y, workspace) || two_run_packed(buffers, 0, 0) || z[1] != 19;
        }\n""")
    subprocess.run([compiled(tmp_path)], check=True)

    subprocess.run(["cc", "-c", *tmp_path.glob("one*.c")], cwd=tmp_path, check=True)
    listing = subprocess.check_output(["nm", "-AP", *tmp_path.glob("*.o")], text=True)
    symbols = [line.split()[1:3] for line in listing.splitlines()]
    assert {kind for _, kind in symbols} <= set("TtRrU"), "nothing is writable"
    assert all(name.startswith("one_") for name, kind in symbols if kind in "TR")


LOAD = "allocate allocate upload"
RUN = "activate upload open add add close download synchronise deactivate"
UNLOAD = "synchronise free free"


@pytest.fixture(scope="module")
def on_device(tmp_path_factory):
    text = "(float[2,4] x) => (float[2,4] y) { a = Neg(x)  b = Add(a, w)  y = Add(b, w) }"
    return Example(tmp_path_factory.mktemp("net"), parse_onnx(text, w=X), ToyOnDevice)


def test_a_device_is_loaded_run_and_unloaded(on_device):
    assert on_device.start({"x": X}).stderr.strip() == f"{LOAD} {RUN} {UNLOAD}"
    assert_same(on_device.run({"x": X * 3}), [-X])


@pytest.mark.parametrize(
    ("failing", "events", "status"),
    [
        ("2 2", "allocate allocate synchronise free", 102),
        ("3 9", f"{LOAD} {UNLOAD}", 103),
        ("4 4", f"{LOAD} activate {UNLOAD}", 104),
        ("6 6", f"{LOAD} activate upload open deactivate {UNLOAD}", 106),
        ("7 99", f"{LOAD} activate upload open add close deactivate {UNLOAD}", 1),
        ("9 99", f"{LOAD} activate upload open add add close deactivate {UNLOAD}", 109),
        ("10 10", f"{LOAD} {RUN.replace(' synchronise', '')} {UNLOAD}", 110),
        ("12 12", f"{LOAD} {RUN} {UNLOAD}", 112),
    ],
)
def test_a_failure_undoes_what_succeeded_and_is_reported_first(on_device, failing, events, status):
    log = on_device.start({"x": X}, FAIL=failing).stderr
    assert log == f"{events} failed with status {status}\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["json:ops=Relu"]}, "the backend 'json' cannot be exported"),
        ({"host": "llvm"}, "the backend 'llvm' cannot be exported"),
        ({"name": "my-net"}, "'my-net' must be"),
        ({"name": "math"}, "'math' would clash"),
        ({"name": "stdarg"}, "'stdarg' would clash"),
        ({"executor": "vm"}, "not for the executor 'vm'"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(byoc.ByocError, match=message):
        byoc.export_c(dense_layer(), tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("no_cache")
def test_the_command_writes_the_same_bytes_each_time(tmp_path, monkeypatch):
    def export(line):
        return CliRunner().invoke(main, f"export-c model.onnx {line}".split())

    def contents(folder):
        return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*.*")}

    monkeypatch.chdir(tmp_path)
    onnx.save(dense_layer("float[n,4] x"), "model.onnx")
    assert "--shape" in export("-o a").output
    assert "cannot write" in export("--shape x=2,4 -o model.onnx/a").output
    assert "a/model.h" in export("--shape x=2,4 -o a").output
    metadata = json.loads(export("--shape x=2,4 -o b --json").stdout)
    assert metadata == json.loads(Path("a/model.json").read_text())
    assert metadata["inputs"] == [{"name": "x", "dtype": "float32", "shape": [2, 4], "bytes": 32}]
    assert contents("a") == contents("b")
    printed = subprocess.check_output([compiled(tmp_path / "a", "a/example/main.c")], text=True)
    assert_same([np.array(printed.split(), "float32")], [dense_layer_of(X * 0).ravel()])


def test_the_host_saves_memory_unless_it_is_told_not_to(tmp_path):
    model = parse_onnx(
        "(float[1,4,8,8] x) => (float[] y) { y = Conv <pads = [1,1,1,1]> (x, w) }",
        w=np.ones((4, 4, 3, 3), np.float32),
    )
    frugal, padded = (
        byoc.export_c(model, tmp_path, **options).metadata["workspace_bytes"]
        for options in ({}, {"host": "c:saves_memory=false"})
    )
    assert frugal == 0 < padded


@pytest.mark.parametrize(("seed", "backends"), [(101, ()), (103, (ToyOnDevice,))])
def test_random_control_flow(seed, backends, tmp_path):
    module = parse(control_graph(seed, is_open=False))
    example = Example(tmp_path, module, *backends)
    assert "for (size_t trip" in (tmp_path / "net.c").read_text()
    for feeds in feeds_for(3):
        assert_same(example.run(feeds), evaluate(module, feeds))


def test_a_gru_of_a_fixed_length(tmp_path):
    random = np.random.default_rng(0)
    x, w, r = (random.standard_normal(s, "f") for s in [(17, 1, 3), (1, 6, 3), (1, 6, 2)])
    text = "(float[17,1,3] x) => (float[17,1,1,2] y) { y = GRU<hidden_size=2>(x, w, r) }"
    model = parse_onnx(text, w=w, r=r)
    assert_same(Example(tmp_path, model).run({"x": x}), run_in_onnxruntime(model, {"x": x}))
    assert "for (size_t trip" in (tmp_path / "net.c").read_text()


def test_state_is_advanced_by_each_run_that_succeeds(tmp_path):
    text = """(float[3] window, float[1] x, int64[1] i) => (float[3] shifted, float[1] y) {
        kept = Slice(window, one, three)  shifted = Concat<axis=0>(kept, x)
        y = Gather(shifted, i) }"""
    model = parse_onnx(text, one=np.array([1]), three=np.array([3]))
    metadata = byoc.export_c(model, tmp_path, name="net", state={"window": "shifted"}).metadata
    assert [
        [each["name"] for each in metadata[key]] for key in ("inputs", "states", "outputs")
    ] == [
        ["x", "i"],
        ["window"],
        ["y"],
    ]
    compiled(tmp_path, tmp_path / "example" / "main.c")
    (tmp_path / "example" / "steps.c").write_text(r"""
        #include <stdio.h>
        #include <stdlib.h>
        #include "../net.h"
        int main(void) {
            static net_state state;
            void *workspace = malloc(NET_WORKSPACE_BYTES);
            for (int n = 1; n <= 5; n++) {
                float x = (float)n, y = -1;
                int64_t i = n == 3 ? 7 : 0;
                if (net_run(&x, &i, &y, &state, workspace) == 0) printf("%g ", (double)y);
            }
            free(workspace);
        }""")
    program = compiled(tmp_path, tmp_path / "example" / "steps.c")
    assert subprocess.check_output([program], text=True).split() == ["0", "0", "1", "2"]
