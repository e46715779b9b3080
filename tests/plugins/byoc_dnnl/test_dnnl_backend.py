import multiprocessing
import os
import subprocess
import sys

import numpy as np
import pytest

import byoc
from byoc.testing import BackendSuite
from byoc_dnnl import library
from core_ir.evaluate import evaluate
from core_ir.graph import FUSED
from core_ir.text import parse
from support.backends import backend, registered
from support.passes import main, seeded_feeds

if problem := library.why_missing():
    pytest.skip(problem, allow_module_level=True)


class TestDnnl(BackendSuite):
    target = "dnnl"
    cases_per_rule = 12


def model(nodes, results="%y", **shapes):
    """Tensors that `nodes` spell with @ are seeded constants, and the others inputs."""
    weights = {name: shape for name, shape in shapes.items() if f"@{name}" in nodes}
    random = np.random.default_rng(1)
    header = ""
    for name, shape in weights.items():
        values = random.normal(scale=np.prod(shape[1:]) ** -0.5, size=np.prod(shape))
        header += f"const @{name}: float32{shape} = {values.tolist()}\n"
    params = ", ".join(f"%{name}: float32{s}" for name, s in shapes.items() if name not in weights)
    return parse(main(params, nodes.replace(";", "\n"), results, header))


def build(module):
    with registered(backend("host")):
        return byoc.partition_and_build(module, ["dnnl"], host="host", fallback=None)


def assert_right(module, artifact, feeds=None, **options):
    feeds = feeds or seeded_feeds(module)
    before = {name: array.copy() for name, array in feeds.items()}
    with registered(backend("host")), byoc.load(artifact, **options) as loaded:
        for _ in range(2):
            for got, wanted in zip(loaded.run(feeds), evaluate(module, before), strict=True):
                np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)
    np.testing.assert_equal(feeds, before)


def rules_of(artifact):
    regions = artifact.lowered["dnnl"].regions if "dnnl" in artifact.lowered else ()
    return [node.attrs["rule"] for r in regions for node in r.nodes if node.op == FUSED]


SAME = "strides=[1, 1], dilations=[1, 1], pads=[1, 1, 1, 1]"
WINDOW = "kernel_shape=[3, 2], strides=[2, 2], dilations=[1, 1], pads=[1, 0, 0, 1]"
IMAGE = [2, 19, 9, 7]
BLOCK = model(
    f"""%a = Conv(%x, @w, @b, {SAME}); %r = Relu(%a); %c = Conv(%r, @w, {SAME}); %s = Add(%r, %c)
    %t = Relu(%s); %d = Conv(%t, @w, @b, {SAME}); %e = Conv(%d, @w, {SAME}); %u = Add(%e, %t)
    %y = Clip(%u, float32(0), float32(6))""",
    x=[1, 16, 12, 12],
    w=[16, 16, 3, 3],
    b=[16],
)

CASES = {
    "residual blocks": (BLOCK, ["convolution"] * 4),
    "a residual that is read again": (
        model(
            f"""%a = Conv(%x, @w, {SAME}); %c = Conv(%x, @v, {SAME})
            %s = Add(%c, %a); %y = Mul(%s, %a)""",
            "%y, %a",
            x=IMAGE,
            w=[5, 19, 3, 3],
            v=[5, 19, 3, 3],
        ),
        ["convolution", "convolution", "binary"],
    ),
    "an input as the residual, and as the weights": (
        model(f"%c = Conv(%x, %w, {SAME}); %y = Add(%c, %x)", x=IMAGE, w=[19, 19, 3, 3]),
        ["convolution"],
    ),
    "groups, strides, dilations and uneven pads": (
        model(
            "%y = Conv(%x, @w, @b, group=3, strides=[2, 1], dilations=[1, 2], pads=[0, 3, 2, 1])",
            x=[2, 6, 8, 9],
            w=[9, 2, 3, 2],
            b=[9],
        ),
        ["convolution"],
    ),
    "depthwise in one dimension": (
        model(
            "%y = Conv(%x, @w, group=8, strides=[1], dilations=[1], pads=[2, 0])",
            x=[1, 8, 11],
            w=[8, 1, 3],
        ),
        ["convolution"],
    ),
    "pools and a broadcast on a blocked layout": (
        model(
            f"""%c = Conv(%x, @w, {SAME}); %m = Mul(@k, %c); %s = Sigmoid(%m)
            %p = MaxPool(%s, {WINDOW}, ceil_mode=true)
            %q = AveragePool(%s, {WINDOW}, ceil_mode=true)
            %r = AveragePool(%s, {WINDOW}, count_include_pad=true); %g = GlobalAveragePool(%s)
            %y = Softmax(%s, axis=1)""",
            "%y, %p, %q, %r, %g",
            x=IMAGE,
            w=[13, 19, 3, 3],
            k=[13, 1, 1],
        ),
        ["convolution", "binary", "activation", "pool", "pool", "pool", "pool", "softmax"],
    ),
    "a transformer's feed-forward": (
        model(
            """%p = MatMul(%x, @w); %s = Add(@b, %p); %g = Gelu(%s); %q = MatMul(%g, @w)
            %t = Add(%q, @b); %u = Add(%t, %x)
            %y = LayerNormalization(%u, @b, @b, axis=2, epsilon=0.1)""",
            x=[2, 5, 17],
            w=[17, 17],
            b=[17],
        ),
        ["matmul", "matmul", "layer_norm"],
    ),
    "batches that broadcast, and an addend that is not a row": (
        model("%p = MatMul(%x, %z); %y = Add(%p, @k)", x=[2, 1, 3, 5], z=[4, 5, 3], k=[3, 1]),
        ["matmul", "binary"],
    ),
    "transposed operands": (
        model(
            "%p = Gemm(%x, @w, @b, transA=true); %r = Tanh(%p); %y = Gemm(%r, @w, transB=true)",
            x=[7, 3],
            w=[7, 5],
            b=[1, 5],
        ),
        ["inner_product", "inner_product"],
    ),
}


@pytest.mark.parametrize(("module", "rules"), CASES.values(), ids=CASES)
def test_a_model_is_one_region_of_fused_primitives(module, rules):
    artifact = build(module)
    assert list(artifact.lowered) == ["dnnl"]
    assert rules_of(artifact) == rules
    assert_right(module, artifact, threads=2)


def test_a_masked_softmax_is_right():
    module = model("%y = Softmax(%x, axis=1)", x=[2, 3])
    feeds = {"x": np.array([[0, -np.inf, 1], [-3e38, 80, 90]], np.float32)}
    assert_right(module, build(module), feeds)


def test_what_it_lacks_is_declined_with_a_reason():
    module = parse(main("%x: float64[2]", '%y = Relu(%x) from Relu "r"'))
    (rejection,) = build(module).report.rejected
    assert (rejection.node, rejection.reason) == ("r", "it takes float32, not float64")


def traced(path, threads):
    """oneDNN's own log of loading and running a model, as the lines before and after the load."""
    code = f"""if True:
        import byoc, numpy
        with byoc.load({str(path)!r}, threads={threads}) as model:
            print("loaded", flush=True)
            model.run({{"x": numpy.ones((1, 16, 12, 12), "f")}})"""
    environment = os.environ | {"ONEDNN_VERBOSE": "2"}
    log = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    return [part.splitlines() for part in log.split("loaded\n")]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_run_only_executes_and_reorders_only_at_the_boundary(tmp_path, threads):
    module = model(
        f"""%a = Conv(%x, @w, {SAME}); %b = Conv(%a, @w, {SAME})
        %c = Conv(%b, @w, {SAME}); %y = Add(%c, %a)""",
        x=[1, 16, 12, 12],
        w=[16, 16, 3, 3],
    )
    build(module).save(tmp_path / "model.byoc")
    loading, running = traced(tmp_path / "model.byoc", threads)
    assert any(line.endswith(f"nthr:{threads}") for line in loading)
    assert all(line.split(",")[1] == "exec" for line in running)
    assert [line.split(",")[3] for line in running] == ["reorder", *["convolution"] * 3, "reorder"]


def test_it_runs_in_the_child_of_a_fork():
    feeds = seeded_feeds(BLOCK)
    with byoc.load(build(BLOCK), threads=2) as loaded:
        (wanted,) = loaded.run(feeds)
        child = multiprocessing.get_context("fork").Process(
            target=lambda: np.testing.assert_array_equal(loaded.run(feeds)[0], wanted)
        )
        child.start()
        child.join(30)
        child.kill()
        assert child.exitcode == 0
        np.testing.assert_array_equal(loaded.run(feeds)[0], wanted)


def test_without_the_library_it_names_the_extra(monkeypatch):
    monkeypatch.setattr(library, "_PACKAGE", "no-such-onednn")
    with pytest.raises(byoc.PluginError, match=r"'dnnl' cannot be used: .*the extra \[dnnl\]"):
        build(BLOCK)


@pytest.mark.parametrize(
    "setting", ["OMP_THREAD_LIMIT=1", "OMP_DYNAMIC=true", "OMP_MAX_ACTIVE_LEVELS=0"]
)
def test_no_work_is_lost_where_openmp_holds_threads_back(tmp_path, setting):
    build(model("%y = MatMul(%x, %w)", x=[256, 256], w=[256, 256])).save(tmp_path / "model.byoc")
    code = f"""if True:
        import byoc, numpy
        ones = numpy.ones((256, 256), "f")
        with byoc.load({str(tmp_path / "model.byoc")!r}, threads=8) as model:
            print(numpy.unique(model.run({{"x": ones, "w": ones}})[0]))"""
    environment = os.environ | dict([setting.split("=")])
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"[256.]\n"
