"""Code for CPUs other than this one."""

import platform
import shutil
import subprocess
from itertools import product

import numpy as np
import pytest

import byoc
from byoc.generated import NamedConstant, Param, Result
from byoc_llvm import cpu
from byoc_llvm.codegen import generate
from byoc_llvm.cpu import LEVELS
from byoc_llvm.runtime import pool_object
from core_ir.evaluate import evaluate
from core_ir.graph import Constant
from support.host import Graph, assert_close

CROSS_TOOLS = ("aarch64-linux-gnu-gcc", "qemu-aarch64")
DRIVER = """
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

void byoc_pool_init(void *, int64_t), *byoc_worker(void *), byoc_parallel_for(void);
struct { int32_t version, threads; void *parallel_for, *pool, *rest[8]; } context;

static void *buffer(const char *path, size_t bytes) {
    void *memory = calloc(1, bytes);
    FILE *file = fopen(path, "rb");
    if (file && fread(memory, 1, bytes, file) != bytes) exit(2);
    return memory;
}

int main(void) {
    pthread_t worker;
    context.parallel_for = byoc_parallel_for;
    byoc_pool_init(context.pool = calloc(1, 4096), 2);
    pthread_create(&worker, NULL, byoc_worker, context.pool);
    %s
    return 0;
}
"""


def small_network():
    """Every schedule: direct, Winograd and depthwise convolution, rows, and a matrix product."""
    g = Graph()
    y = g.add("Relu", g.conv(g.input(1, 3, 25, 29), 35, (3, 3), stride=2))
    y = g.conv(g.conv(y, 37, (3, 3)), 37, (3, 3), group=37)
    y = g.add("Reshape", y, shape=(37, 13 * 15))
    y = g.add("LayerNormalization", y, g.weights(13 * 15), axis=1)
    y = g.add("Gelu", g.add("MatMul", y, g.weights(13 * 15, 21)))
    return g, g.module(g.add("Mul", y, g.add("Sigmoid", y)))


def integer_network():
    g = Graph()
    levels, _, zero = g.node("DynamicQuantizeLinear", [g.input(9, 70)], {}).outputs
    weights = Constant.of("w", g.random.integers(-128, 128, (70, 21), "int8"))
    return g, g.module(g.add("MatMulInteger", levels, weights, zero))


def decoder_network():
    """Each kind of encoded weights, and attention for many queries and for one."""
    g = Graph()
    x, products = g.input(1, 1, 11, 70), []
    for bits, rounds in [(4, True), (8, True), (2, False)]:
        levels = Constant.of(f"w{bits}", g.random.integers(256, size=(9, 3, 4 * bits), dtype="u1"))
        scales = Constant.of(f"s{bits}", g.noise((9, 3), "f4") / 2 ** (bits + 1))
        options = {"bits": bits, "block_size": 32, "rounds_activations": rounds}
        products.append(g.add("MatMulNBits", x, levels, scales, **options))
    many = g.add("GroupQueryAttention", *products, scale=0.1, is_causal=True)
    last = g.add("Slice", many, axes=(2,), starts=(10,), ends=(11,), steps=(1,))
    one = g.add("GroupQueryAttention", last, *products[1:], scale=0.1)
    return g, g.module(g.add("Add", many, one))


@pytest.mark.parametrize("name", LEVELS)
def test_each_level_gets_its_own_vectors(name):
    g = Graph()
    module = g.module(g.add("MatMul", g.input(24, 64), g.weights(64, 96)))
    (kernel,) = byoc.partition_and_build(module, host=f"llvm:cpu={name}").modules
    assert f"llvm.fmuladd.v{LEVELS[name].vector_bytes // 4}f32" in kernel.sources[".ll"]
    assert kernel.data.startswith(b"\x7fELF")


@pytest.mark.parametrize(("hwcap", "level"), [(0x1000FF, "neondot"), (0xFF, "neon")])
def test_dot_products_are_found_where_linux_reports_them(hwcap, level, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(cpu, "_hwcap", lambda: hwcap)
    monkeypatch.setattr(cpu, "native_features", cpu.native_features.__wrapped__)
    assert cpu.native_level() == LEVELS[level]


def test_code_for_another_cpu_is_refused_at_load():
    name, lacking = ("neon", "aarch64") if platform.machine() == "x86_64" else ("avx2", "x86_64")
    g = Graph()
    artifact = byoc.partition_and_build(g.module(g.add("Neg", g.input(3))), host=f"llvm:cpu={name}")
    with pytest.raises(byoc.ByocError, match=f"needs a CPU with {lacking}"):
        byoc.load(artifact)


@pytest.mark.skipif(not all(map(shutil.which, CROSS_TOOLS)), reason=f"needs {CROSS_TOOLS}")
@pytest.mark.parametrize(
    ("network", "level"),
    [(small_network, "neon"), *product([integer_network, decoder_network], ["neon", "neondot"])],
)
def test_aarch64_kernels_and_pool_run_under_qemu(network, level, tmp_path):
    g, module = network()
    lowered = byoc.partition_and_build(module, host="llvm:cpu=neon").lowered["llvm"]
    generated = generate(lowered, level, winograd=True)
    (expected,) = evaluate(module, g.feeds)
    (calls,) = generated.calls.values()
    data = {NamedConstant(name): array for name, array in generated.constants.items()}
    data |= {Param(0): g.feeds["x0"], Result(0): np.zeros_like(expected)}

    arguments = dict.fromkeys(argument for call in calls for argument in call.arguments)
    names = {argument: f"buffer{n}" for n, argument in enumerate(arguments)}
    lines = []
    for argument, name in names.items():
        if argument in data:
            data[argument].tofile(tmp_path / name)
        lines.append(f'void *{name} = buffer("{name}", {data.get(argument, argument).nbytes});')
    for call in calls:
        buffers = ", ".join(names[argument] for argument in call.arguments)
        lines.append(f"int {call.symbol}(void **, void *, void *);")
        lines.append(f"if ({call.symbol}((void *[]){{{buffers}}}, NULL, &context)) return 3;")
    lines.append(f"fwrite({names[Result(0)]}, 1, {expected.nbytes}, stdout);")
    (tmp_path / "main.c").write_text(DRIVER % "\n".join(lines))
    for n, code in enumerate([pool_object(LEVELS["neon"]), *(m.data for m in generated.modules)]):
        (tmp_path / f"{n}.o").write_bytes(code)

    compiler, qemu = CROSS_TOOLS
    sources = ["main.c", *tmp_path.glob("*.o")]
    subprocess.run([compiler, "-static", "-pthread", *sources, "-lm"], cwd=tmp_path, check=True)
    output = subprocess.check_output([qemu, "a.out"], cwd=tmp_path, timeout=120)
    assert_close([np.frombuffer(output, expected.dtype).reshape(expected.shape)], [expected])
