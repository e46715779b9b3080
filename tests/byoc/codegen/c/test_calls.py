"""A vendor's C library, starting from the manual's example."""

import re
import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import byoc
from byoc.codegen.c import Call, Library, Scratch, Struct, to_c_calls, to_c_regions
from core_ir.text import parse
from support.backends import registered
from support.c import STRICT, files_of

MANUAL = (Path(__file__).parents[4] / "docs" / "c-backends.md").read_text()
SOURCE = """\
#include "acme.h"
void acme_quantise(int8_t *out, const float *x, int64_t count, float step) {
    for (int64_t i = 0; i < count; i++) out[i] = (int8_t)(x[i] / step);
}
int acme_product(
    float *y, const int8_t *x, const int8_t *w, int64_t m, int64_t k, int64_t n, float scale) {
    if (k > 2) return -1;
    for (int64_t at = 0; at < m * n; at++) {
        y[at] = 0;
        for (int64_t i = 0; i < k; i++) y[at] += scale * x[at / n * k + i] * w[i * n + at % n];
    }
    return 0;
}
"""
TWO_PRODUCTS = """
const @w: float32[2, 2] = [1, -0.5, 2, 1]
func main(%x: float32[3, 2]) {
  %h = MatMul(%x, @w) from MatMul "/first"
  %y = MatMul(%h, @w) from MatMul "/second"
  return %y
}"""
CLIP = """
const @top: float32[] = [2]
func main(%x: float32[3, 2]) {
  %y = Clip(%x, _, @top) from Clip "/clip"
  return %y
}"""
X = np.arange(6, dtype=np.float32).reshape(3, 2)
W = np.array([[1, -0.5], [2, 1]], np.float32)


@pytest.fixture(autouse=True)
def _keep_failures_here(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def from_the_manual(folder, source=SOURCE, backend="Acme"):
    folder.mkdir(exist_ok=True)
    headers = re.findall(r"```c\n(.*?)```", MANUAL, re.S)
    for name, text in zip(["acme.h", "acme_stream.h"], headers, strict=False):
        (folder / name).write_text(text)
    (folder / "acme.c").write_text(source)
    namespace = {"__file__": str(folder / "backend.py")}
    exec("\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.S)), namespace)
    return namespace[backend]


def each_op(library, **handlers):
    class EachOp(byoc.Backend):
        name = "acme"

        def rules(self):
            return [byoc.Rule.each_op(lambda node: True)]

        def codegen(self, module):
            return to_c_calls(module, library, **handlers)

    return EachOp


def build(backend, text, **options):
    with registered(backend):
        return byoc.partition_and_build(parse(text), [backend.name], strict=True, **options)


def run(artifact, x=X, **options):
    with byoc.load(artifact, **options) as model:
        return model.run({"x": x})[0]


@pytest.mark.parametrize("host", ["llvm", "c"])
def test_the_manuals_backend_runs_without_its_files(tmp_path, host):
    artifact = build(from_the_manual(tmp_path / "acme"), TWO_PRODUCTS, host=host)
    artifact.save(tmp_path / "model.byoc")
    shutil.rmtree(tmp_path / "acme")
    np.testing.assert_array_equal(run(tmp_path / "model.byoc"), X @ W @ W)
    module = artifact.modules[0]
    assert len(module.symbols) == 2, "equal calls are one kernel"
    assert files_of(module)["acme.c"].decode() == SOURCE
    assert [str(type_) for type_ in artifact.report.constants.values()] == ["int8[2, 2]"]
    assert artifact.report.workspace_bytes >= X.nbytes + X.size
    with pytest.raises(byoc.ByocError, match="'w'"):
        run(artifact, constants={"w": W})


@pytest.mark.usefixtures("no_cache")
def test_builds_in_different_folders_are_identical(tmp_path):
    source = SOURCE + "const char *acme_file(void) { return __FILE__; }\n"
    a, b = (build(from_the_manual(tmp_path / name, source), TWO_PRODUCTS) for name in "ab")
    assert a.modules == b.modules


def test_a_failing_call_names_its_node(tmp_path):
    text = TWO_PRODUCTS.replace("[2, 2] = [1, -0.5, 2, 1]", f"[3, 3] = {[1] * 9}")
    artifact = build(from_the_manual(tmp_path), text.replace("[3, 2]", "[3, 3]"))
    with pytest.raises(byoc.RunError, match="MatMul '/first': K is too large"):
        run(artifact, np.ones((3, 3), np.float32))


def test_an_error_in_the_library_points_at_the_vendors_own_file(tmp_path):
    backend = from_the_manual(tmp_path, SOURCE.replace("/ step", "/ stride"))
    with pytest.raises(byoc.PluginError, match=rf"{tmp_path}/acme.c:3:\d+: error: .*stride"):
        build(backend, TWO_PRODUCTS)


@pytest.fixture
def clip_library(tmp_path):
    """A header, and a static library that is linked by its flags."""
    head = "void clip(float *y, const float *x, const float *low, const float *high, int n)"
    body = "while (n--) y[n] = low && x[n] < *low ? *low : x[n] > *high ? *high : x[n];"
    (tmp_path / "clip.h").write_text(f"{head};\n")
    (tmp_path / "clip.c").write_text(f"{head} {{ {body} }}\n")
    subprocess.run(["cc", "-fPIC", "-c", "clip.c"], cwd=tmp_path, check=True)
    subprocess.run(["ar", "rc", "libclip.a", "clip.o"], cwd=tmp_path, check=True)
    link_flags = [f"-L{tmp_path}", "-lclip"]
    return Library(headers=[tmp_path / "clip.h"], flags=STRICT, link_flags=link_flags)


def test_a_constant_that_is_passed_can_be_replaced(clip_library):
    def clip(node, x, low, high):
        return Call("clip", node.output, x, low, high, x.type.size)

    artifact = build(each_op(clip_library, Clip=clip), CLIP)
    np.testing.assert_array_equal(run(artifact), np.minimum(X, 2))
    np.testing.assert_array_equal(run(artifact, constants={"top": np.float32(4)}), np.minimum(X, 4))


def test_a_call_that_does_not_fit_points_at_the_generated_line(clip_library):
    backend = each_op(clip_library, Clip=lambda node, x, *_: Call("clip", node.output, x, 7, x, 6))
    with pytest.raises(byoc.PluginError) as raised:
        build(backend, CLIP)
    path, line = re.search(r"(/\S+\.c):(\d+):\d+: error", str(raised.value)).groups()
    assert "clip(b0, b1, 7, b1, 6);" in Path(path).read_text().splitlines()[int(line) - 1]


@pytest.mark.parametrize(
    ("handlers", "message"),
    [
        ({}, "no handler called 'Clip'"),
        ({"Clip": lambda *_: None}, "must return a Call"),
        ({"Clip": lambda node, x, *_: Call("f", x)}, "no call for Clip '/clip' takes the node's"),
        ({"Clip": lambda node, *_: Call("f()", node.output)}, "not the name of a C function"),
        ({"Clip": lambda node, *_: Call("f", node.output, X)}, "an array goes in a Derived"),
        ({"Clip": lambda node, *_: Call("f", [node.output])}, "or in a Struct"),
        ({"Clip": lambda node, *_: Call("f", Struct("T;", node.output))}, "type is like 'T'"),
        ({"Clip": lambda node, *_: Call("f", Struct("T", 1, y=node.output))}, "not both"),
        ({"Clip": lambda n, *_: Call("f", Struct("T", a={"b c": n.output}))}, "'b c' is not"),
        ({"Clip": lambda node, *_: Call("undeclared", node.output)}, "error: .*undeclared"),
    ],
)
def test_a_faulty_handler_is_refused(handlers, message):
    with pytest.raises(byoc.PluginError, match=message):
        build(each_op(Library(), **handlers), CLIP)


def test_a_missing_file_is_named(tmp_path):
    backend = each_op(
        Library(sources=[tmp_path / "gone.c"]), Clip=lambda n, *_: Call("f", n.output)
    )
    with pytest.raises(byoc.PluginError, match=r"cannot read .*gone\.c"):
        build(backend, CLIP)


STRUCTS = """\
#include <stdint.h>
typedef struct { float low, high; } range;
typedef struct { range limits; float *x, *unused; void *room; int32_t strides[2]; } job;
static inline void clip(float *y, const job *j, range more, const int32_t shape[]) {
    float *room = j->room;
    for (int i = 0; i < shape[0] * j->strides[0] && !j->unused; i++) {
        room[i] = j->x[i] > j->limits.high ? j->limits.high : j->x[i];
        y[i] = room[i] < more.low ? more.low : room[i];
    }
}
"""


def test_structs_hold_tensors_open_sizes_and_other_structs(tmp_path):
    def clip(node, x, _, high):
        limits, room = {"high": float(high.data)}, Scratch(x.type.nbytes)
        job = Struct("job *", limits=limits, x=x, room=room, strides=[x.shape[1], 1])
        return Call("clip", node.output, job, Struct("range", 1, 9), Struct("int32_t[]", *x.shape))

    (tmp_path / "clip.h").write_text(STRUCTS)
    backend = each_op(Library(headers=[tmp_path / "clip.h"], flags=STRICT), Clip=clip)
    backend.takes_symbolic_sizes = True
    artifact = build(backend, CLIP.replace("[3, 2]", "[n, 2]"))
    assert "top" in artifact.baked
    for x in (X, X[:1]):
        np.testing.assert_array_equal(run(artifact, x), np.clip(x, 1, 2))


CHAIN = """
func main(%x: float32[3, 2]) {
  %a = Neg(%x) from Neg "first"
  %b = Relu(%a) from Relu "second"
  %y = Neg(%b) from Neg "third"
  return %y
}"""
SUBMIT = """\
#include "acme_stream.h"
int acme_submit(const acme_job *job, float *const tensors[]) {
    for (const int32_t *c = job->commands; c < job->commands + 4 * job->count; c += 4) {
        const float *x = tensors[c[1]];
        for (int i = 0; i < c[3]; i++) tensors[c[2]][i] = c[0] == 0 ? -x[i] : x[i] > 0 ? x[i] : 0;
    }
    return tensors[0][0] > 9;
}
"""


def test_a_region_is_one_call_of_a_command_stream(tmp_path):
    backend = from_the_manual(tmp_path, SUBMIT, "Streaming")
    backend.library = replace(backend.library, sources=[tmp_path / "acme.c"], flags=STRICT)
    artifact = build(backend, CHAIN)
    assert [len(calls) for calls in artifact.generated["streaming"].calls.values()] == [1]
    np.testing.assert_array_equal(run(artifact, X - 3), np.minimum(X - 3, 0))
    with pytest.raises(byoc.RunError, match=r"'first', .*'third': the NPU stopped"):
        run(artifact, X + 10)


def test_a_regions_handler_must_pass_its_results():
    backend = each_op(Library())
    backend.codegen = lambda _, module: to_c_regions(
        module, Library(), lambda region: Call("f", region.nodes[0].output)
    )
    with pytest.raises(byoc.PluginError, match="takes the region's output 'y'"):
        build(backend, CHAIN)


def export_and_run(backend, folder, *firmware):
    """Export the chain, link it with the firmware's files, and run it on X - 3."""
    with registered(backend):
        exported = byoc.export_c(parse(CHAIN), folder, [backend.name])
    assert [region["target"] for region in exported.metadata["regions"]] == [backend.name]
    (X - 3).tofile(folder / "x.bin")
    sources = [*exported.metadata["sources"], "example/main.c", *firmware]
    subprocess.run(["cc", *STRICT, "-DBOARD", *sources, "-o", "run"], cwd=folder, check=True)
    printed = subprocess.check_output(["./run", "x.bin"], cwd=folder, text=True)
    np.testing.assert_array_equal(np.float32(printed.split()), np.minimum(X - 3, 0).ravel())
    return exported


def test_what_a_header_only_declares_is_left_to_the_firmware(tmp_path):
    backend = from_the_manual(tmp_path, SUBMIT, "Streaming")
    exported = export_and_run(backend, tmp_path / "net", tmp_path / "acme.c")
    with pytest.raises(byoc.PluginError, match=r"(?s)undefined .*acme_submit"):
        exported.artifact  # noqa: B018


def test_what_a_header_defines_gets_the_prefix_so_two_models_link(tmp_path):
    backend = from_the_manual(tmp_path, SUBMIT, "Streaming")
    backend.library = Library(headers=[(tmp_path / "acme.c").rename(tmp_path / "whole.h")])
    backend.library = replace(backend.library, sources=[tmp_path / "acme_stream.h"])
    with registered(backend):
        other = byoc.export_c(parse(CHAIN), tmp_path / "other", [backend.name], name="other")
    sources = [tmp_path / "other" / name for name in other.metadata["sources"]]
    export_and_run(backend, tmp_path / "net", *sources)


def test_sources_that_call_the_board_are_exported_with_a_prefix(tmp_path):
    source = SUBMIT.replace("int acme", "int halted(void);\nint acme").replace("> 9", "> halted()")
    backend = from_the_manual(tmp_path, source, "Streaming")
    files = {"sources": [tmp_path / "acme.c"], "link_flags": ["-lonly_on_the_board"]}
    backend.library = replace(backend.library, **files)
    (tmp_path / "board.c").write_text("int halted(void) { return 9; }\n")
    export_and_run(backend, tmp_path / "net", tmp_path / "board.c")
    assert b"model_acme_submit" in (tmp_path / "net" / "run").read_bytes()


def test_sources_that_compile_only_for_the_board_are_exported_if_they_say_so(tmp_path, monkeypatch):
    source = f"#ifndef BOARD\n#error no board\n#endif\n{SUBMIT}"
    backend = from_the_manual(tmp_path, source, "Streaming")
    backend.library = replace(backend.library, sources=[tmp_path / "acme.c"])
    with pytest.raises(byoc.PluginError, match=r"(?s)no board.*board_only=True"):
        export_and_run(backend, tmp_path / "net")
    assert not (tmp_path / "net").exists(), "the host does not take over"

    backend.library = replace(backend.library, board_only=True)
    monkeypatch.setenv("CC", "there-is-none")
    assert "driver_streaming_0.c" in export_and_run(backend, tmp_path / "net").metadata["sources"]
    monkeypatch.delenv("CC")
    with pytest.raises(byoc.PluginError, match="board_only: the model can be exported"):
        build(backend, CHAIN)
