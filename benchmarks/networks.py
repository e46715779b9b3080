"""Networks with seeded weights, each written once for both ONNX and eager PyTorch.

A network is a function of `(ops, x)`, where `ops` is an `OnnxOps` or a `TorchOps`.
"""

import math
import zlib
from functools import partial, partialmethod

import numpy as np
from onnx import TensorProto, helper, numpy_helper

CHAIN_WORDS = 509


def seeded(name, shape, scale=1.0):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    return random.standard_normal(shape, np.float32) * np.float32(scale)


def dense(ops, x, name, inputs, outputs):
    weight = ops.weight(f"{name}.w", (inputs, outputs), inputs**-0.5)
    return ops.linear(x, weight, ops.weight(f"{name}.b", (outputs,), 0.1))


def convolved(ops, x, name, inputs, outputs, size, stride=1):
    """Add a convolution, whose bias stands for a folded batch normalisation."""
    weight = ops.weight(f"{name}.w", (outputs, inputs, size, size), (inputs * size**2) ** -0.5)
    return ops.conv(x, weight, ops.weight(f"{name}.b", (outputs,), 0.1), stride, size // 2)


def depthwise(ops, x, channels):
    weight, bias = ops.weight("w", (channels, 1, 3, 3), 0.4), ops.weight("b", (channels,), 0.1)
    return ops.relu(ops.conv(x, weight, bias, 1, 1, groups=channels))


def encoder(ops, ids, length=128, layers=12, heads=12, width=768, hidden=3072, words=30522):
    """Add a transformer's encoder: by default, BERT-base."""

    def normalised(x, y, name):
        scale, bias = (ops.weight(f"{name}.{part}", (width,), 0.5) for part in ("scale", "bias"))
        return ops.layer_norm(ops.add(x, y), scale, bias)

    tokens = ops.lookup(ops.weight("words", (words, width)), ids)
    x = normalised(tokens, ops.weight("positions", (length, width)), "embedded")
    for n in range(layers):
        q, k, v = (dense(ops, x, f"{n}.{part}", width, width) for part in "qkv")
        context = ops.attention(q, k, v, heads, width // heads)
        x = normalised(dense(ops, context, f"{n}.out", width, width), x, f"{n}.attended")
        inner = ops.gelu(dense(ops, x, f"{n}.up", width, hidden))
        x = normalised(dense(ops, inner, f"{n}.down", hidden, width), x, f"{n}.fed")
    return x


def resnet(ops, image, blocks=(3, 4, 6, 3), width=64, classes=1000):
    """Add a residual network: by default, ResNet-50."""
    x, channels = ops.max_pool(ops.relu(convolved(ops, image, "stem", 3, width, 7, 2))), width
    for stage, count in enumerate(blocks):
        inner = width * 2**stage
        for block in range(count):
            name, stride = f"{stage}.{block}", 2 if stage and not block else 1
            y = ops.relu(convolved(ops, x, f"{name}.a", channels, inner, 1))
            y = ops.relu(convolved(ops, y, f"{name}.b", inner, inner, 3, stride))
            y = convolved(ops, y, f"{name}.c", inner, 4 * inner, 1)
            if not block:
                x = convolved(ops, x, f"{name}.skip", channels, 4 * inner, 1, stride)
            x, channels = ops.relu(ops.add(y, x)), 4 * inner
    return dense(ops, ops.mean_of_pixels(x), "classifier", channels, classes)


def chain(ops, ids, size, length):
    """Add square products, between an input and a result that take no time to copy."""
    x = ops.lookup(ops.weight("rows", (CHAIN_WORDS, size)), ids)
    for _ in range(length):
        x = ops.matmul(x, ops.weight("w", (size, size), size**-0.5))
    return ops.matmul(x, ops.weight("narrow", (size, 8), size**-0.5))


def as_onnx(network, example, shape=None):
    """Make a model whose input `x` is like the example, or has a shape with named sizes."""
    ops = OnnxOps()
    dtype = helper.np_dtype_to_tensor_dtype(example.dtype)
    x = helper.make_tensor_value_info("x", dtype, shape or example.shape)
    y = helper.make_tensor_value_info(network(ops, "x"), TensorProto.FLOAT, None)
    graph = helper.make_graph(ops.nodes, "network", [x], [y], list(ops.weights.values()))
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])


class OnnxOps:
    def __init__(self):
        self.nodes, self.weights = [], {}

    def node(self, op, *inputs, **attrs):
        name = f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attrs))
        return name

    add = partialmethod(node, "Add")
    relu = partialmethod(node, "Relu")
    gelu = partialmethod(node, "Gelu")
    softmax = partialmethod(node, "Softmax")
    matmul = partialmethod(node, "MatMul")
    lookup = partialmethod(node, "Gather")
    layer_norm = partialmethod(node, "LayerNormalization")

    def constant(self, name, array):
        self.weights[name] = numpy_helper.from_array(array, name)
        return name

    def weight(self, name, shape, scale=1.0):
        return name if name in self.weights else self.constant(name, seeded(name, shape, scale))

    def linear(self, x, weight, bias):
        return self.add(self.matmul(x, weight), bias)

    def conv(self, x, weight, bias, stride, pad, groups=1):
        return self.node(
            "Conv", x, weight, bias, strides=[stride] * 2, pads=[pad] * 4, group=groups
        )

    def max_pool(self, x):
        return self.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def mean_of_pixels(self, x):
        return self.node("Flatten", self.node("GlobalAveragePool", x))

    def attention(self, q, k, v, heads, depth):
        def reshaped(x, *last):
            return self.node("Reshape", x, self.constant(f"to {last}", np.array([0, 0, *last])))

        def by_head(x, perm=(0, 2, 1, 3)):
            return self.node("Transpose", reshaped(x, heads, depth), perm=perm)

        scale = self.constant("scale", np.array(1 / math.sqrt(depth), np.float32))
        scores = self.node("Mul", self.matmul(by_head(q), by_head(k, (0, 2, 3, 1))), scale)
        context = self.matmul(self.node("Softmax", scores), by_head(v))
        return reshaped(self.node("Transpose", context, perm=(0, 2, 1, 3)), heads * depth)


class TorchOps:
    """PyTorch's own fused kernels wherever it has one, and images with their channels last."""

    def __init__(self, torch, device, precision):
        self.torch, self.functional, self.weights = torch, torch.nn.functional, {}
        self.device = device
        self.dtype = {"fp16": torch.half, "bf16": torch.bfloat16}.get(precision, torch.float)
        self.add, self.relu, self.matmul = torch.add, torch.relu, torch.matmul
        self.gelu, self.softmax = self.functional.gelu, partial(torch.softmax, dim=-1)
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        torch.backends.cudnn.allow_tf32 = precision == "tf32"
        torch.backends.cudnn.benchmark = True

    def run(self, network, array):
        """Run a network from the host's memory to the host's memory, as byoc does."""
        with self.torch.inference_mode():
            return network(self, self.uploaded(array)).float().cpu().numpy()

    def run_resident(self, network, x):
        """Run a network on a tensor of the device, and wait for its result there."""
        with self.torch.inference_mode():
            y = network(self, x)
        if x.is_cuda:
            self.torch.cuda.synchronize()
        return y

    def uploaded(self, array):
        x = self.torch.from_numpy(array).to(self.device)
        x = x.to(self.dtype) if x.is_floating_point() else x
        return x.contiguous(memory_format=self.torch.channels_last) if x.ndim == 4 else x

    def weight(self, name, shape, scale=1.0):
        if name not in self.weights:
            self.weights[name] = self.uploaded(seeded(name, shape, scale))
        return self.weights[name]

    def linear(self, x, weight, bias):
        return self.functional.linear(x, weight.T, bias)

    def conv(self, x, weight, bias, stride, pad, groups=1):
        return self.functional.conv2d(x, weight, bias, stride, pad, groups=groups)

    def lookup(self, table, ids):
        return self.functional.embedding(ids, table)

    def layer_norm(self, x, scale, bias):
        return self.functional.layer_norm(x, scale.shape, scale, bias)

    def max_pool(self, x):
        return self.functional.max_pool2d(x, 3, 2, 1)

    def mean_of_pixels(self, x):
        return x.mean((2, 3))

    def attention(self, q, k, v, heads, depth):
        by_head = (x.unflatten(-1, (heads, depth)).transpose(1, 2) for x in (q, k, v))
        return self.functional.scaled_dot_product_attention(*by_head).transpose(1, 2).flatten(2)
