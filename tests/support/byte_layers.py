"""Seeded random quantised layers: odd channels, strides, dilations, padding and extreme scales."""

import math

import numpy as np

from core_ir.graph import Constant
from core_ir.ops.quantisation import limits
from support.host import Graph


class RandomLayers(Graph):
    """Each method adds one layer. Results spread over their range, so that few saturate."""

    def __init__(self, seed, rounding="onnx"):
        super().__init__(seed)
        self.rounding = {} if rounding == "onnx" else {"rounding": rounding}

    def noise(self, shape, dtype):
        limits = np.iinfo(dtype)
        return self.random.integers(limits.min, limits.max, shape, dtype, endpoint=True)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def image(self, channels):
        """An input of one or two spatial axes, which lies channels first or channels last."""
        sizes = [self.pick(5, 6, 7, 9, 12) for _ in range(self.pick(1, 2, 2, 2))]
        batch, dtype = self.pick(1, 1, 2), self.pick("int8", "int8", "uint8")
        if self.pick(True, False, False):
            return self.input(batch, channels, *sizes, dtype=dtype)
        x = self.input(batch, *sizes, channels, dtype=dtype)
        return self.add("Transpose", x, perm=(0, x.rank - 1, *range(1, x.rank - 1)))

    def levels(self, dtype, y_scale, *inputs):
        """The attributes of a result, and the zero points of these inputs."""
        least, greatest = limits(dtype)
        zeros = {f"{name}_zero": least + self.pick(0, 3, 128, 201) for name in (*inputs, "y")}
        low, high = self.pick(least, least, zeros["y_zero"]), self.pick(greatest, greatest - 20)
        return {**zeros, "y_scale": y_scale, "low": low, "high": high, **self.rounding}

    def window(self, x):
        kernel = [self.pick(1, 2, 3, 3, 5) for _ in x.shape[2:]]
        dilations = [self.pick(1, 1, 2) if taps < 5 else 1 for taps in kernel]
        is_padded = self.pick(True, True, False)
        pads = [int(self.random.integers(taps)) * is_padded for taps in kernel * 2]
        strides = [self.pick(1, 1, 2, 3) for _ in kernel]
        attrs = {"strides": strides, "dilations": dilations, "pads": pads}
        return tuple(kernel), {name: tuple(values) for name, values in attrs.items()}

    def weighted(self, op, x, shape, filters, **attrs):
        w = self.weights(*shape, dtype=self.pick("int8", "int8", "int8", x.dtype.numpy))
        spread = 10_000 * math.sqrt(w.type.size / filters)
        scales = self.random.uniform(20, 80, self.pick(1, filters, filters)) / spread
        if scales.size > 2:
            scales[:2] = self.pick(1e-12, 1e-7), self.pick(1e-4, 1.5, 300)
        bias = self.random.integers(-spread, spread, filters, "int32")
        w_zero = self.weights(filters, dtype=w.dtype.numpy) if self.random.random() < 0.15 else None
        parts = (("scale", scales.astype("float32")), ("bias", bias))
        constants = (Constant.of(f"{name}{len(self.nodes)}", data) for name, data in parts)
        scale = self.pick(2.0**-30, 0.0234, 1e6)
        levels = self.levels(x.dtype, scale, "x")
        return self.add(op, x, w, *constants, w_zero, x_scale=scale, **levels, **attrs)

    def convolve(self, x, filters, kernel, group=1, **attrs):
        shape = (filters, x.shape[1] // group, *kernel)
        return self.weighted("QConv", x, shape, filters, group=group, **attrs)

    def convolution(self):
        group = self.pick(1, 1, 1, 2, 3)
        x = self.image(group * self.pick(1, 3, 5, 8, 16, 19))
        kernel, attrs = self.window(x)
        return self.convolve(x, group * self.pick(1, 2, 3, 4, 7, 8, 13), kernel, group, **attrs)

    def depthwise(self):
        x = self.image(channels := self.pick(2, 4, 7, 16, 21, 32))
        kernel, attrs = self.window(x)
        return self.convolve(x, channels * self.pick(1, 1, 1, 2), kernel, channels, **attrs)

    def same_size(self, x, taps, group=1):
        ones, pads = (1,) * (x.rank - 2), (taps // 2,) * (2 * x.rank - 4)
        attrs = {"strides": ones, "dilations": ones, "pads": pads}
        return self.convolve(x, x.shape[1], (taps,) * len(ones), group, **attrs)

    def residual(self):
        """A sum in a layer's epilogue, of a tensor that it may or may not also read as an image."""
        x = self.same_size(self.image(channels := self.pick(4, 6, 16)), 1)
        image = self.pick(lambda: x, lambda: self.same_size(x, 1))()
        y = self.same_size(image, self.pick(1, 3), self.pick(1, channels))
        levels = self.levels(x.dtype, 0.11, "a", "b")
        return self.same_size(self.add("QAdd", x, y, a_scale=0.05, b_scale=0.03, **levels), 1)

    def product(self):
        rows, depth = self.pick(1, 1, 2, 5), self.pick(1, 7, 16, 50, 96)
        x = self.input(*self.pick((), (), (2,)), rows, depth, dtype=self.pick("int8", "uint8"))
        batch, columns = self.pick((), x.shape[:-2]), self.pick(1, 3, 4, 10)
        return self.weighted("QMatMul", x, (*batch, depth, columns), columns)

    def pool(self):
        x = self.image(self.pick(1, 3, 8, 21))
        kernel, attrs = self.window(x)
        levels = self.levels(x.dtype, 0.05, "x")
        op, scale = self.pick("QAveragePool", "QMaxPool"), self.pick(0.05, 0.03)
        return self.add(op, x, kernel_shape=kernel, x_scale=scale, **attrs, **levels)


def random_layers(seed, rounding="onnx"):
    """A model with a layer of each kind side by side, and its inputs."""
    g = RandomLayers(seed, rounding)
    kinds = (g.convolution, g.convolution, g.depthwise, g.depthwise, g.residual, g.product, g.pool)
    return g.module(*(kind() for kind in kinds)), g.feeds
