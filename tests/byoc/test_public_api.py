"""What users and plugins rely on. A change here is a change to the contract."""

import dataclasses
import importlib
import inspect
import subprocess
import sys

import pytest

import byoc
from support.models import dense_layer


def parameters(function):
    """The signature, without annotations."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(bare))


def test_the_names():
    errors = ["Artifact", "Byoc", "Input", "Model", "Option", "Plugin", "Run", "Unsupported"]
    assert set(byoc.__all__) == {f"{kind}Error" for kind in errors} | {
        *("partition_and_build", "BuiltArtifact", "Target", "ByocWarning", "load", "export_c"),
        *("API_VERSION", "Backend", "Rule", "Reject", "hookimpl", "register", "unregister"),
        *("Search", "explain", "verify", "profile"),
    }
    assert all(issubclass(getattr(byoc, f"{kind}Error"), byoc.ByocError) for kind in errors)
    assert all(hasattr(byoc, name) and name in dir(byoc) for name in byoc.__all__)
    assert not hasattr(byoc, "compile")


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("cache", "DiskCache Shelf cache_folder"),
        ("codegen", "to_json"),
        (
            "codegen.c",
            "Call Derived DeviceHandle Library Scratch compile_kernel compile_library"
            " missing_compiler to_c_calls to_c_loops",
        ),
        ("testing", "BackendSuite"),
        ("explanation", "Explanation explain"),
        ("verification", "Verification verify"),
        ("profiling", "Profile profile"),
        ("export", "Exported export_c"),
    ],
)
def test_the_names_in_subpackages(module, names):
    assert importlib.import_module(f"byoc.{module}").__all__ == names.split()


def test_the_keys_of_a_report():
    report = byoc.partition_and_build(dense_layer(), ["json:ops=Relu"]).report.to_dict()
    assert " ".join(report) == (
        "executor workspace_bytes constant_bytes constants regions copies functions rejected"
        " search failures warnings"
    )
    assert list(report["regions"][0]) == ["symbol", "target", "device", "ops", "nodes"]
    assert list(report["rejected"][0]) == ["node", "op", "target", "reason"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (
            byoc.partition_and_build,
            "(model, targets=(), *, host='llvm', fallback='ort', executor='auto', shapes=None,"
            " strategy='greedy', plan=None, save_plan=None, pin=None,"
            " freeze=False, strict=False, require=None, cache=True,"
            " dump_ir=None)",
        ),
        (
            byoc.export_c,
            "(model, folder, targets=(), *, name='model', packed=False, host='c', fallback=None,"
            " executor='aot', **options)",
        ),
        (
            byoc.profile,
            "(model, targets=(), *, inputs=None, runs=20, threads=None, devices=None,"
            " simulate=False, keep_open=False, **options)",
        ),
        (
            byoc.verify,
            "(model, targets=(), *, inputs=None, seed=0, reference='auto', reproducers=None,"
            " timeout=300, threads=None, devices=None, simulate=False, keep_open=False,"
            " **options)",
        ),
        (byoc.explain, "(model, targets=(), **options)"),
        (byoc.load, "(source, *, threads=None, constants=None, devices=None)"),
        (
            byoc.Search,
            "(*, budget=120.0, timeout=120.0, threads=None, inputs=None, devices=None,"
            " executor=None)",
        ),
        (byoc.Target, "(name, ops=None, **options)"),
        (byoc.Rule, "(name, pattern, check=None)"),
        (byoc.Rule.each_op, "(check)"),
        (byoc.Reject, "(reason)"),
        (byoc.register, "(backend, runtimes=None)"),
        (byoc.BuiltArtifact.save, "(self, path)"),
    ],
)
def test_the_signatures(function, expected):
    assert parameters(function) == expected


def test_the_contract_of_a_backend():
    assert byoc.API_VERSION == 1
    assert byoc.Backend.__abstractmethods__ == {"rules", "codegen"}
    optional = {"Options", "api_version", "check_region", "compile_program", "unavailable"}
    optional |= {"cache_key", "device", "estimate", "host_modules", "host_runtime", "precision"}
    optional |= {"takes_symbolic_sizes"}
    public = {name for name in vars(byoc.Backend) if not name.startswith("_")}
    assert public == optional | byoc.Backend.__abstractmethods__
    assert {"lowered", "report"} <= {f.name for f in dataclasses.fields(byoc.BuiltArtifact)}


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import byoc; byoc.load", ["onnx", "core_ir.graph", "byoc.building", "click"]),
        ("import byoc.cli", ["onnx", "core_ir.graph", "byoc.building"]),
        ("import byoc.registry as r; r.plugins()", ["onnxruntime", "llvmlite.binding"]),
    ],
)
def test_nothing_heavy_is_imported_early(code, unwanted):
    code += f"; import sys; print([name for name in {unwanted} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
