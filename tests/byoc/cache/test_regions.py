"""What a second build compiles, and that it is what a first one would be."""

from dataclasses import replace

import numpy as np
import pytest

import byoc
from byoc.cache import cache_folder
from byoc.generated import Generated, KernelCall, Param, Result
from byoc_json.backend import JsonBackend
from byoc_llvm import backend as llvm_backend
from byoc_llvm import codegen as llvm_codegen
from core_ir.builder import Builder
from core_ir.dim import symbol
from core_ir.graph import MAIN, Constant, Function, IRModule, Value
from core_ir.types import DType, TensorType
from json_runtime import RuntimeModule
from support.backends import TextBackend, backend, registered

pytestmark = pytest.mark.usefixtures("empty_cache")

WEIGHTS = np.random.default_rng(0).normal(size=(3, 40, 40)).astype(np.float32)
ON_JSON = ["json:ops=LeakyRelu"]


def model(weights=WEIGHTS, rows=2, alphas=(0.1, 0.2, 0.3), ops=("Neg", "Abs", "Tanh")):
    """Three layers. With `ON_JSON`, each is a region of the host's and one of json's."""
    b = Builder()
    y = x = Value("x", TensorType(DType.FLOAT32, (rows, 40)))
    for n, (w, op, alpha) in enumerate(zip(weights, ops, alphas, strict=False)):
        y = b.add("LeakyRelu", b.add(op, b.add("MatMul", y, Constant.of(f"w{n}", w))), alpha=alpha)
    return IRModule({MAIN: Function(MAIN, (x,), tuple(b.nodes), (y,))})


def spy(monkeypatch, owner, name, note):
    calls, original = [], getattr(owner, name)

    def noting(*args, **kwargs):
        calls.append(note(*args))
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, noting)
    return calls


@pytest.fixture
def rebuild(monkeypatch, tmp_path):
    """Builds with the cache, checks that against a build without, and says what was compiled."""
    asked = {
        kind.name: spy(monkeypatch, kind, "codegen", lambda self, module: len(module.regions))
        for kind in (JsonBackend, llvm_backend.LlvmBackend)
    }
    asked["kernels"] = spy(monkeypatch, llvm_codegen, "compile_object", lambda *_: 1)

    def rebuild(source, targets=ON_JSON, **options):
        for calls in asked.values():
            calls.clear()
        warm = byoc.partition_and_build(source, targets, **options)
        compiled = {name: sum(calls) for name, calls in asked.items() if calls}
        cold = byoc.partition_and_build(source, targets, cache=False, **options)
        warm.save(tmp_path / "warm")
        cold.save(tmp_path / "cold")
        assert (tmp_path / "warm").read_bytes() == (tmp_path / "cold").read_bytes()
        assert warm.report == cold.report
        assert [list(m.functions) for m in warm.lowered.values()] == [
            list(m.functions) for m in cold.lowered.values()
        ]
        return compiled

    return rebuild


@pytest.mark.parametrize(("rows", "executor"), [(2, "aot"), (symbol("the rows"), "vm")])
def test_a_second_build_compiles_nothing(rebuild, rows, executor):
    first = rebuild(model(rows=rows), executor=executor)
    assert (first["json"], first["llvm"]) == (3, 3)
    assert rebuild(model(rows=rows), executor=executor) == {}


def test_only_what_changed_is_compiled_again(rebuild):
    byoc.partition_and_build(model(), ON_JSON)
    changed = WEIGHTS.copy()
    changed[1, 39, 39] += 1
    assert rebuild(model(changed)) == {"llvm": 1}
    assert rebuild(model(changed)) == {}
    assert rebuild(model(alphas=(0.1, 0.2, 0.4))) == {"json": 1}
    assert rebuild(model(ops=("Neg", "Abs", "Exp"))).items() >= {"llvm": 1, "kernels": 1}.items()


def test_the_kernels_of_one_region_are_cached_one_by_one(rebuild):
    assert rebuild(model(), []) == {"llvm": 1, "kernels": 3}
    assert rebuild(model(alphas=(0.1, 0.5, 0.3)), []) == {"llvm": 1, "kernels": 1}


def test_other_shapes_options_and_processors_miss(rebuild, monkeypatch):
    small = WEIGHTS[:1]
    byoc.partition_and_build(model(small), ON_JSON)
    assert rebuild(model(small, rows=3)) == {"json": 1, "llvm": 1, "kernels": 1}
    assert rebuild(model(small), host="llvm:winograd=false") == {"llvm": 1}
    other = replace(llvm_backend.find_cpu("native"), tuning="generic", cache_bytes=12345)
    for module in (llvm_backend, llvm_codegen):
        monkeypatch.setattr(module, "find_cpu", lambda *_: other)
    assert rebuild(model(small))["llvm"] == 1


@pytest.mark.parametrize("cache", ["regions", "weights"])
def test_damaged_entries_are_made_again(rebuild, cache):
    byoc.partition_and_build(model(), ON_JSON)
    for entry in (cache_folder() / cache).iterdir():
        entry.write_bytes(entry.read_bytes()[:-9] + bytes(9))
    assert rebuild(model())["llvm"] == 3
    assert rebuild(model()) == {}


def test_without_the_cache_nothing_is_written():
    byoc.partition_and_build(model(WEIGHTS[:1]), ON_JSON, cache=False)
    assert not cache_folder().exists()


def in_one_module(self, module):
    symbols = {region.name: 2 for region in module.regions}
    return Generated([RuntimeModule("json", repr(list(symbols)).encode(), symbols)])


def numbered(self, module):
    calls = {
        region.name: [KernelCall(f"k{n}", (Param(0), Result(0)))]
        for n, region in enumerate(module.regions)
    }
    modules = [RuntimeModule("json", r.encode(), {c.symbol: 2}) for r, (c,) in calls.items()]
    return Generated(modules, calls=calls)


@pytest.mark.parametrize("codegen", [in_one_module, numbered])
def test_code_that_does_not_come_apart_by_region_is_never_mixed(codegen, monkeypatch, request):
    monkeypatch.setattr(JsonBackend, "codegen", codegen)
    rebuild = request.getfixturevalue("rebuild")
    byoc.partition_and_build(model(WEIGHTS[:1]), ON_JSON)
    assert rebuild(model())["json"] == 3
    assert rebuild(model()) == {}
    assert rebuild(model(alphas=(0.1, 0.2, 0.4)))["json"] >= 3


def test_a_backends_own_key_counts(rebuild, monkeypatch):
    compiled = []
    for key in ("sdk 1", "sdk 1", "sdk 2", None, None):
        monkeypatch.setattr(JsonBackend, "cache_key", lambda self, key=key: key)
        compiled.append(rebuild(model(WEIGHTS[:1]), ["json"]).get("json", 0))
    assert compiled == [1, 0, 1, 1, 1]


def test_a_backend_of_this_process_alone_is_never_cached(monkeypatch):
    calls = spy(monkeypatch, TextBackend, "codegen", lambda *_: 1)
    with registered(backend("npu")):
        for _ in range(2):
            byoc.partition_and_build(model(WEIGHTS[:1]), ["npu"])
    assert len(calls) == 2
