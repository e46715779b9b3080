"""Models in ONNX's QDQ form, with random weights."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Qdq:
    """Builds a model. Methods take and give names; only `quantise` gives that of integers."""

    def __init__(self, dtype="int8"):
        self.dtype = np.dtype(dtype)
        self.middle = 0 if dtype == "int8" else 128
        self.random = np.random.default_rng(0)
        self.nodes, self.initializers, self.inputs, self.feeds = [], [], [], {}

    def constant(self, data, dtype="float32"):
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(data, dtype), name))
        return name

    def add(self, op, *inputs, **attrs):
        name = f"{op.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attrs))
        return name

    def levels(self, *shape):
        return (self.random.integers(-128, 128, shape) + self.middle).astype(self.dtype)

    def feed(self, array):
        name = f"x{len(self.inputs)}"
        self.feeds[name] = array
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, element, array.shape))
        return name

    def input(self, *shape, scale=0.02, zero=-5):
        return self.add(
            "DequantizeLinear", self.feed(self.levels(*shape)), *self._grid(scale, zero)
        )

    def weights(self, *shape, axis=None, zero=0):
        """Their scales are kept, for the bias that follows."""
        spread = () if axis is None else (shape[axis],)
        self.scales = self.random.uniform(0.001, 0.003, spread).astype("float32")
        grid = self._grid(self.scales, np.full(spread, zero))
        levels = self.constant(self.levels(*shape), self.dtype)
        return self.add("DequantizeLinear", levels, *grid, axis=axis or 0)

    def bias(self, *shape, x_scale=0.02):
        levels = self.constant(self.random.integers(-9000, 9000, shape), "int32")
        unit = self.constant(self.scales * np.float32(x_scale))
        return self.add("DequantizeLinear", levels, unit, axis=0)

    def quantise(self, real, scale=0.02, zero=-5):
        return self.add("QuantizeLinear", real, *self._grid(scale, zero))

    def requantise(self, real, scale=0.02, zero=-5):
        levels = self.quantise(real, scale, zero)
        return self.add("DequantizeLinear", levels, *self._grid(scale, zero))

    def model(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "qdq", self.inputs, results, self.initializers)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])

    def _grid(self, scale, zero):
        return self.constant(scale), self.constant(zero + self.middle, self.dtype)


def residual_network():
    """An image classifier with one of each kind of layer. Returns the model and its inputs."""
    m = Qdq()
    x = m.add("Transpose", m.input(1, 12, 12, 3), perm=[0, 3, 1, 2])
    x = m.add("Conv", x, m.weights(8, 3, 3, 3, axis=0), m.bias(8), pads=[1] * 4)
    x = m.requantise(m.add("Relu", x))
    y = m.add("Conv", x, m.weights(8, 1, 3, 3, axis=0), m.bias(8), pads=[1] * 4, group=8)
    x = m.requantise(m.add("Relu", m.add("Add", x, m.requantise(y))))
    x = m.requantise(m.add("AveragePool", x, kernel_shape=[4, 4], strides=[4, 4]))
    x = m.add("Add", m.add("MatMul", m.add("Flatten", x), m.weights(72, 10)), m.bias(10))
    return m.model(m.quantise(m.add("Softmax", m.requantise(x)), 1 / 256, -128)), m.feeds


def assert_nearly_same(got, wanted):
    """Float sums may round to the other side of a half, but only rarely."""
    for a, b in zip(got, wanted, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        steps = np.abs(a.astype(int) - b)
        assert steps.max() <= 1
        assert steps.sum() <= 1 + steps.size // 100
