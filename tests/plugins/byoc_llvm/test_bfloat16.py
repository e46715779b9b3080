"""`precision=bf16`. Its instruction is emulated, so that any CPU can check the schedules."""

import numpy as np
import pytest

import byoc
from byoc_llvm import assembly, backend, cpu, render
from core_ir.dim import symbol
from core_ir.evaluate import evaluate
from core_ir.graph import Constant
from core_ir.types import DType
from support.host import BASELINE, Graph, assert_close, llvm_text

HOST = "llvm:cpu=avx512bf16,precision=bf16,winograd=false"


def emulated_dot(f, a, b, total):
    for move, amount in (("and", -(2**16)), ("shl", 16)):
        halves = (
            assembly.apply(f, move, x.type, [x, assembly.constant(x.type, amount)]) for x in (a, b)
        )
        factors = [assembly.apply(f, "bitcast", x.type.of(DType.FLOAT32), [x]) for x in halves]
        total = assembly.apply(f, "fma", total.type, [*factors, total])
    return total


@pytest.fixture
def emulated(monkeypatch):
    baseline = cpu.LEVELS[BASELINE.partition("=")[2]]
    monkeypatch.setitem(cpu.LEVELS, cpu.BFLOAT16, baseline)
    monkeypatch.setattr(backend.LlvmBackend.Options, "__post_init__", lambda self: None)
    monkeypatch.setattr(render, "bfloat16_dot", emulated_dot)


def rounded(x):
    """To the nearest with 8 significant bits, and halves to the even side."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * 256), exponent - 8).astype("f4")


def layers(g, weights, x, image):
    w, filters = (
        Constant.of(n, weights(g.noise(s, "f4"))) for n, s in [("w", (37, 21)), ("f", (9, 3, 3, 3))]
    )
    window = {"strides": (2, 1), "dilations": (1, 1), "pads": (1, 1, 1, 1)}
    return g.module(g.add("Relu", g.add("MatMul", x, w)), g.add("Conv", image, filters, **window))


def built_with(weights):
    g = Graph()
    return layers(g, weights, g.open_input(symbol("a"), 37), g.input(2, 3, 8, 7)), g


@pytest.mark.parametrize("rows", [1, 19])
def test_factors_are_rounded_to_the_nearest_and_summed_in_float32(emulated, rows):
    module, g = built_with(lambda w: w)
    feeds = g.feeds | {"x0": g.noise((rows, 37), "f4")}
    feeds["x0"][0, :2] = 1 + 2**-8, 1 + 3 * 2**-8
    feeds["x1"][1, 2, 3, 3] = np.uint32(0x7FFFFFFF).view("f4")
    with byoc.load(byoc.partition_and_build(module, host=HOST, cache=False, strict=True)) as model:
        outputs = model.run(feeds)
    with np.errstate(invalid="ignore"):
        assert_close(
            outputs, evaluate(built_with(rounded)[0], {n: rounded(x) for n, x in feeds.items()})
        )


def test_only_that_option_uses_the_instruction():
    def text(host):
        artifact = byoc.partition_and_build(built_with(lambda w: w)[0], host=host, strict=True)
        assert any("avx512bf16" in module.cpu_features for module in artifact.modules)
        return llvm_text(artifact)

    assert "dpbf16ps" in text(HOST)
    assert "dpbf16ps" not in text("llvm:cpu=avx512bf16")


@pytest.mark.parametrize(("level", "lacking"), [("native", "this CPU"), ("avx2", "the level avx2")])
def test_a_cpu_without_it_is_told_so(monkeypatch, level, lacking):
    monkeypatch.setattr(backend, "native_features", frozenset)
    with pytest.raises(byoc.OptionError, match=f"bfloat16 instructions, which {lacking} lacks"):
        byoc.partition_and_build(
            built_with(lambda w: w)[0], host=f"llvm:cpu={level},precision=bf16"
        )
