"""No name in a model reaches generated code, a path or the terminal's controls."""

import re

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import byoc
from byoc.cli import main
from byoc.frontend.functions import rename_values
from support.models import dense_layer, dense_layer_of
from support.needs import needs_backend

MARK = "zqxj"
HOSTILE = f'../../{MARK} */ "\\\n#error %s {{0}} [/red] \x1b[31m \0 é;'
X = np.linspace(-0.2, 0.2, 8, dtype=np.float32).reshape(2, 4)


def hostile_layer(batch):
    model = dense_layer(f"float[{batch},4] x")
    rename_values(model.graph, lambda name: HOSTILE + name)
    for node in model.graph.node:
        node.name = HOSTILE + node.name
    model.graph.name = HOSTILE
    if (dim := model.graph.input[0].type.tensor_type.shape.dim[0]).dim_param:
        dim.dim_param = HOSTILE
    return model


def assert_no_code_or_path_has_it(folder, suffixes):
    files = [path for path in folder.rglob("*") if path.is_file()]
    code = [path for path in files if path.suffix not in (".ir", ".json")]
    assert {path.suffix for path in code} >= set(suffixes)
    assert [path for path in files if MARK in str(path)] == []
    assert [path for path in code if MARK.encode() in path.read_bytes()] == []


@pytest.mark.parametrize(("batch", "executor"), [(2, "aot"), ("n", "vm")])
@pytest.mark.parametrize(("host", "suffix"), [("llvm", ".ll"), ("c", ".c")])
def test_the_hosts_code(tmp_path, host, suffix, batch, executor):
    options = {"host": host, "executor": executor, "dump_ir": tmp_path / "a/b/c"}
    artifact = byoc.partition_and_build(hostile_layer(batch), **options)
    assert_no_code_or_path_has_it(tmp_path, [suffix])
    artifact.save(tmp_path / "model.byoc")
    with byoc.load(tmp_path / "model.byoc") as model:
        np.testing.assert_allclose(model.run({f"{HOSTILE}x": X})[0], dense_layer_of(X), atol=1e-6)


@needs_backend("cutlass")
def test_cuda(tmp_path):
    byoc.partition_and_build(
        hostile_layer(2), ["cutlass:ops=Relu,Tanh"], dump_ir=tmp_path / "a/b/c"
    )
    assert_no_code_or_path_has_it(tmp_path, [".cu"])


def test_exported_c(tmp_path):
    exported = byoc.export_c(hostile_layer(2), tmp_path / "a/b/c")
    assert_no_code_or_path_has_it(tmp_path, [".c", ".h"])
    assert exported.metadata["inputs"][0]["name"] == f"{HOSTILE}x"


@pytest.mark.parametrize("line", ["build -t json:ops=Add -v", "run", "build --shape wrong=1"])
def test_the_terminal(tmp_path, line):
    onnx.save(hostile_layer(2), tmp_path / "model.onnx")
    command, *flags = line.split()
    result = CliRunner().invoke(main, [command, str(tmp_path / "model.onnx"), *flags], color=True)
    assert result.exit_code == ("wrong" in line)
    assert not re.search(r"[\0\x1b]", result.output)
    assert "-v" in flags or ("[/red]" in result.output and r"\x1b[31m" in result.output)
