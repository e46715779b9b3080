"""Tiles: the heuristic, tuning, the code of each, and the cache that keeps it."""

import pytest

import byoc
from byoc_cutlass import codegen, nvrtc, tiles
from byoc_cutlass.products import rewrite_products
from byoc_cutlass.simulator import SimulatedDriver
from core_ir.evaluate import evaluate
from support.cutlass import (
    TOLERANCES,
    assert_close,
    build,
    kernels_of,
    machine_opcodes,
    model,
    networks,
    simulated,
)
from support.launching import needs_simulator

GEMM = model("%m = MatMul(%x, @w); %y = Add(%m, %r)", x=[133, 136], w=[136, 264], r=[133, 264])
CONV = model(
    "%y = Conv(%x, @w, @b, strides=[1, 1], dilations=[1, 1], pads=[1, 1, 1, 1])",
    x=[1, 8, 11, 13],
    w=[264, 8, 3, 3],
    b=[264],
)


def problem_of(module, precision):
    (problem,) = rewrite_products(module.main, precision).problems.values()
    return problem


def check(artifact, module, precision):
    feeds = {p.name: networks.seeded(p.name, p.shape, 0.3) for p in module.main.params}
    with simulated(artifact) as loaded:
        assert_close(loaded.run(feeds)[0], evaluate(module, feeds)[0], precision)


@pytest.mark.parametrize(
    ("m", "k", "n", "block"),
    [
        (4096, 4096, 4096, (128, 256)),
        (2048, 64, 1024, (128, 128)),
        (128, 768, 768, (64, 64)),
        (1 << 20, 64, 64, (64, 64)),
        (4096, 4095, 4096, (64, 64)),
    ],
)
def test_the_largest_tile_that_fills_the_gpu_is_chosen(m, k, n, block):
    problem = problem_of(model("%y = MatMul(%a, %b)", a=[m, k], b=[k, n]), "fp16")
    assert tiles.estimated_tile(problem, "sm_80").block[:2] == block


def every_tile():
    for precision in TOLERANCES:
        for tile in tiles.candidates(problem_of(GEMM, precision)):
            yield pytest.param(precision, tile, id=f"{precision}-{tile.block[0]}x{tile.block[1]}")


@needs_simulator
@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tile"), list(every_tile()))
@pytest.mark.parametrize("module", [GEMM, CONV], ids=["gemm", "conv"])
def test_every_tile_is_right_and_spills_nothing(module, precision, tile, monkeypatch, tmp_path):
    """On sm_86, which has the least shared memory."""
    monkeypatch.setattr(codegen, "estimated_tile", lambda problem, arch: tile)
    artifact = build(module, precision=precision, arch="sm_86")
    check(artifact, module, precision)
    (kernel,) = (k for entry, k in kernels_of(artifact).items() if entry.startswith("cutlass_"))
    opcodes = machine_opcodes(kernel.cubin, tmp_path)
    assert ("HMMA" in opcodes) == (precision != "fp32")
    assert not opcodes & {"LDL", "STL"}


@needs_simulator
@pytest.mark.slow
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("channels", [7, 24])
def test_a_depthwise_convolution_is_right_and_spills_nothing(channels, precision, tmp_path):
    window = f"group={channels}, strides=[1, 1], dilations=[1, 1], pads=[2, 2, 2, 2]"
    shapes = {"x": [2, channels, 9, 11], "w": [channels, 1, 5, 5], "b": [channels]}
    module = model(f"%c = Conv(%x, @w, @b, {window}); %y = HardSwish(%c)", **shapes)
    check(artifact := build(module, precision=precision), module, precision)
    (kernel,) = (k for entry, k in kernels_of(artifact).items() if "depthwise" in entry)
    assert not machine_opcodes(kernel.cubin, tmp_path) & {"LDL", "STL"}


@pytest.fixture
def remembered(monkeypatch):
    """Tuning starts from nothing, while compiled code stays cached."""
    tuned = {}
    memory = type(
        "Memory", (), {"recall": lambda key, _: tuned.get(key), "remember": tuned.__setitem__}
    )
    monkeypatch.setattr(tiles, "_TILES", memory)
    return tuned


@needs_simulator
def test_the_fastest_tile_is_chosen_and_remembered(remembered, monkeypatch):
    module = model("%y = MatMul(%x, @w)", x=[3, 4], w=[4, 5])
    measure, seconds = tiles._Tuner._seconds, {}

    def recorded(tuner, problem, tile):
        seconds[tile] = measure(tuner, problem, tile)
        return seconds[tile]

    monkeypatch.setattr(tiles._Tuner, "_seconds", recorded)
    monkeypatch.setattr("byoc_cutlass.device.Driver", SimulatedDriver)
    artifact = build(module, tune=True)
    check(artifact, module, "fp32")
    fastest = min(seconds, key=seconds.get)
    assert len(seconds) == 2
    assert list(remembered.values()) == [fastest]
    assert [k.threads for k in kernels_of(artifact).values()] == [fastest.threads]

    monkeypatch.delattr(tiles._Tuner, "_seconds")
    assert build(module, tune=True).modules == artifact.modules


@needs_simulator
def test_tuning_with_no_gpu_is_refused(remembered, monkeypatch):
    def no_gpu():
        raise OSError("no driver")

    monkeypatch.setattr("byoc_cutlass.device.Driver", no_gpu)
    with pytest.raises(byoc.ByocError, match="tune needs a GPU: no driver"):
        build(model("%y = MatMul(%x, @w)", x=[3, 4], w=[4, 5]), tune=True)


@needs_simulator
def test_code_is_compiled_once_and_again_if_its_entry_is_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compile_, arches = nvrtc._compile, []
    monkeypatch.setattr(nvrtc, "_compile", lambda s, a: arches.append(a) or compile_(s, a))
    source = 'extern "C" __global__ void one(int *x) { *x = 1; }'
    first = nvrtc.compile_cuda(source, "sm_80")
    assert nvrtc.compile_cuda(source, "sm_80") == first
    (entry,) = (tmp_path / "byoc" / "cutlass").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert nvrtc.compile_cuda(source, "sm_80") == first
    assert ".target sm_90" in nvrtc.compile_cuda(source, "sm_90")[0]
    assert arches == ["sm_80", "sm_80", "sm_90"]


@needs_simulator
def test_a_compiler_error_is_shown():
    with pytest.raises(byoc.PluginError, match='"nonsense" is undefined'):
        nvrtc.compile_cuda("__global__ void f() { nonsense(); }", "sm_80")


def test_a_tile_comes_back_from_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tile = tiles.estimated_tile(problem_of(GEMM, "fp16"), "sm_80")
    tiles._TILES.remember(("tile", tile), tile)
    assert tiles._TILES.recall(("tile", tile), type(tile)) == tile
