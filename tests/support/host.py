"""Graphs written in Python, compiled by the host and compared with the evaluator."""

import platform

import numpy as np
import pytest

import byoc
from byoc_llvm.cpu import LEVELS, native_features
from core_ir import dim
from core_ir.builder import Builder
from core_ir.dim import Symbol
from core_ir.evaluate import evaluate
from core_ir.graph import MAIN, Constant, IRModule, Origin, Value
from core_ir.types import DType, TensorType

BASELINE = "llvm:cpu=" + {"x86_64": "sse2", "aarch64": "neon"}[platform.machine()]
"""For a test of which schedule is chosen. `native` would go by this CPU's vectors and cache."""


class Graph(Builder):
    """A builder with seeded inputs and weights. Each node is its own origin."""

    def __init__(self, seed=0):
        super().__init__()
        self.random = np.random.default_rng(seed)
        self.params, self.feeds = [], {}

    def noise(self, shape, dtype):
        if np.dtype(dtype).kind == "f":
            return self.random.standard_normal(shape).astype(dtype)
        return self.random.integers(0, 9, shape).astype(dtype)

    def input(self, *shape, dtype="float32"):
        name = f"x{len(self.params)}"
        self.feeds[name] = self.noise(shape, dtype)
        self.params.append(Value(name, TensorType.of(self.feeds[name])))
        return self.params[-1]

    def open_input(self, *shape, dtype="float32"):
        """An input whose sizes may be the symbols a, b and c, for `check_at`."""
        self.params.append(Value(f"x{len(self.params)}", TensorType(DType(dtype), shape)))
        return self.params[-1]

    def weights(self, *shape, dtype="float32"):
        return Constant.of(f"w{self.random.integers(2**40)}", self.noise(shape, dtype))

    def add(self, op, /, *inputs, **attrs):
        self.origins = (Origin(f"node{len(self.nodes)}", op),)
        return super().add(op, *inputs, **attrs)

    def conv(self, x, filters, kernel, *, stride=1, dilation=1, pads=None, group=1):
        rank = len(kernel)
        return self.add(
            "Conv",
            x,
            self.weights(filters, x.shape[1] // group, *kernel),
            self.weights(filters),
            strides=(stride,) * rank,
            dilations=(dilation,) * rank,
            pads=tuple(taps // 2 for taps in kernel * 2) if pads is None else pads,
            group=group,
        )

    def module(self, *results):
        return IRModule({MAIN: self.function(MAIN, self.params, results)})

    def check(self, *results, host="llvm", threads=2):
        module = self.module(*results)
        artifact = byoc.partition_and_build(module, host=host, fallback=None)
        with byoc.load(artifact, threads=threads) as model:
            assert_close(model.run(self.feeds), evaluate(module, self.feeds))
        return artifact

    def check_at(self, cases, *results, host="llvm"):
        """Build once, and check with each case's values of a, b and c."""
        module = self.module(*results)
        artifact = byoc.partition_and_build(module, host=host, fallback=None)
        with byoc.load(artifact, threads=2) as model:
            for case in cases:
                sizes = dict(zip(map(Symbol, "abc"), case, strict=False))
                shapes = {p: [dim.evaluate(d, sizes) for d in p.shape] for p in self.params}
                feeds = {p.name: self.noise(shape, p.dtype.numpy) for p, shape in shapes.items()}
                assert_close(model.run(feeds), evaluate(module, feeds))
        return artifact


def assert_close(outputs, wanted):
    """The error of a long sum goes with the size of its terms, not with that of its result."""
    for got, expected in zip(outputs, wanted, strict=True):
        if expected.dtype.kind == "f":
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            tolerance = max(1e-5, 2 * np.finfo(expected.dtype).eps)
            np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale, strict=True)
        else:
            np.testing.assert_array_equal(got, expected, strict=True)


def llvm_text(artifact):
    return "".join(module.sources.get(".ll", "") for module in artifact.modules)


def has_winograd_filters(artifact, points=36):
    """Transformed, they are one packed matrix for each point of a tile."""
    shapes = [tensor.shape for tensor in artifact.report.constants.values()]
    return any(len(shape) == 4 and shape[0] == points for shape in shapes)


def _on_levels(names):
    def host(name):
        is_here = native_features().issuperset(LEVELS[name].needs)
        skip = pytest.mark.skipif(not is_here, reason=f"this CPU lacks {name}")
        return pytest.param(f"llvm:cpu={name}", id=name, marks=skip)

    return pytest.mark.parametrize("host", list(map(host, names)))


on_every_level = _on_levels(name for name, level in LEVELS.items() if not level.dot_intrinsic)
on_every_integer_level = _on_levels(LEVELS)
