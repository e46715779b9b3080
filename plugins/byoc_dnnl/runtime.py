"""One method for each rule. They run once, at load, and record primitives in a `Network`."""

import math
from collections.abc import Mapping, Sequence
from ctypes import c_float
from typing import Any, cast

from byoc_dnnl.library import (
    ACTIVATIONS,
    BINARY,
    INFERENCE,
    POOLS,
    SOFTMAX,
    USE_SCALE,
    USE_SHIFT,
    Algorithm,
    Arg,
    Eltwise,
    Engine,
    dims,
)
from byoc_dnnl.network import DnnlTensor, Network, Shape
from core_ir.types import Array
from json_runtime import Graph, Interpreter, JsonRuntime, KernelNode
from json_runtime.module import Kernel
from json_runtime.provisional import allocate


class DnnlRuntime(JsonRuntime):
    """Runs JSON graphs on oneDNN. It is not re-entrant, so all its regions share one arena."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._engine = Engine()
        self._network = Network(self._engine)
        self._arena = allocate(0)

    def prepare(self, node: KernelNode, operand: str | int, constant: Array) -> DnnlTensor | float:
        return constant.item() if operand in ("low", "high") else self._network.constant(constant)

    def compile(self, graph: Graph, interpreter: Interpreter) -> Kernel:
        network = self._network = Network(self._engine)
        inputs = [network.buffer(i, cast(Shape, node.shape)) for i, node in enumerate(graph.inputs)]
        with self._engine.using_threads(self.threads):
            for position, result in enumerate(interpreter(inputs), len(inputs)):
                network.copy(result, network.buffer(position, result.shape))
            bound = network.finish(self._arena_for)

        def run(buffers: Sequence[Array], sizes: Sequence[int]) -> None:
            with self._engine.using_threads(self.threads):
                bound.run(buffers)

        return run

    def close(self) -> None:
        self._engine.close()

    def convolution(
        self,
        node: KernelNode,
        x: DnnlTensor,
        w: DnnlTensor,
        bias: DnnlTensor | None = None,
        **epilogue: Any,
    ) -> DnnlTensor:
        network, attrs, shape = self._network, node.part("Conv").attrs, _shape(node)
        if (groups := attrs["group"]) > 1:
            w = network.reshaped(w, (groups, w.shape[0] // groups, *w.shape[1:]))
        bias = bias and network.reshaped(bias, shape[1:2])
        rank, gaps = len(shape) - 2, [dilation - 1 for dilation in attrs["dilations"]]
        window = map(dims, (attrs["strides"], gaps, attrs["pads"][:rank], attrs["pads"][rank:]))
        source, weights, result = map(network.any_layout, (x.shape, w.shape, shape))
        layouts = (source, weights, bias and bias.layout, result)
        arguments = (INFERENCE, Algorithm.CONVOLUTION_DIRECT, *layouts, *window)
        return self._product("convolution_forward", arguments, node, x, w, bias, **epilogue)

    def matmul(
        self,
        node: KernelNode,
        x: DnnlTensor,
        w: DnnlTensor,
        bias: DnnlTensor | None = None,
        **epilogue: Any,
    ) -> DnnlTensor:
        network, shape = self._network, _shape(node)
        x, w = self._with_rank(x, len(shape)), self._with_rank(w, len(shape))
        bias = bias and self._with_rank(bias, len(shape))
        weights = w.layout if w.backing.constant is None else network.any_layout(w.shape)
        arguments = (x.layout, weights, bias and bias.layout, network.plain_layout(shape))
        return self._product("matmul", arguments, node, x, w, bias, **epilogue)

    def inner_product(
        self,
        node: KernelNode,
        x: DnnlTensor,
        w: DnnlTensor,
        bias: DnnlTensor | None = None,
        **epilogue: Any,
    ) -> DnnlTensor:
        network, attrs, shape = self._network, node.part("Gemm").attrs, _shape(node)
        x = self._transposed(x) if attrs["transA"] else x
        w = w if attrs["transB"] else self._transposed(w)
        bias = bias and network.reshaped(bias, shape[1:])
        layouts = (network.plain_layout(x.shape), network.any_layout(w.shape), bias and bias.layout)
        arguments = (INFERENCE, *layouts, network.plain_layout(shape))
        return self._product("inner_product_forward", arguments, node, x, w, bias, **epilogue)

    def pool(self, node: KernelNode, x: DnnlTensor) -> DnnlTensor:
        (op,), attrs, shape = node.ops, node.parts[0].attrs, _shape(node)
        algorithm = Algorithm.POOL_MEAN_WITH_PADS if attrs.get("count_include_pad") else POOLS[op]
        window = map(dims, _pool_window(attrs, x.shape[2:], shape[2:]))
        arguments = (INFERENCE, algorithm, x.layout, self._network.any_layout(shape), *window)
        return self._network.add("pooling_forward", arguments, {Arg.SRC: x}, shape)

    def softmax(self, node: KernelNode, x: DnnlTensor) -> DnnlTensor:
        (part,), plain = node.parts, self._network.plain_layout(x.shape)
        arguments = (INFERENCE, SOFTMAX[part.name], plain, plain, part.attrs["axis"])
        return self._network.add("softmax_forward", arguments, {Arg.SRC: x}, x.shape)

    def layer_norm(
        self, node: KernelNode, x: DnnlTensor, scale: DnnlTensor, bias: DnnlTensor | None = None
    ) -> DnnlTensor:
        network, width = self._network, math.prod(scale.shape)
        rows = network.reshaped(x, (math.prod(x.shape) // width, width))
        operands = {
            Arg.SRC: rows,
            Arg.SCALE: network.reshaped(scale, (width,)),
            Arg.SHIFT: bias and network.reshaped(bias, (width,)),
        }
        epsilon, flags = node.parts[0].attrs["epsilon"], USE_SCALE | (USE_SHIFT if bias else 0)
        arguments = (INFERENCE, rows.layout, rows.layout, None, c_float(epsilon), flags)
        result = network.add("layer_normalization_forward", arguments, operands, rows.shape)
        return network.reshaped(result, x.shape)

    def binary(self, node: KernelNode, x: DnnlTensor, y: DnnlTensor) -> DnnlTensor:
        y = y if y.shape == x.shape else self._with_rank(y, len(x.shape))
        layouts = (x.layout, x.layout if y.shape == x.shape else y.layout, x.layout)
        operands = {Arg.SRC: x, Arg.SRC_1: y}
        return self._network.add("binary", (BINARY[node.ops[0]], *layouts), operands, x.shape)

    def activation(self, node: KernelNode, x: DnnlTensor, **bounds: float) -> DnnlTensor:
        activation = _activation(node, **bounds)
        assert activation is not None
        arguments = (INFERENCE, activation.algorithm, x.layout, x.layout, *activation.parameters)
        return self._network.add("eltwise_forward", arguments, {Arg.SRC: x}, x.shape)

    def _product(
        self,
        kind: str,
        arguments: Sequence[object],
        node: KernelNode,
        x: DnnlTensor,
        w: DnnlTensor,
        bias: DnnlTensor | None,
        residual: DnnlTensor | None = None,
        **bounds: float,
    ) -> DnnlTensor:
        """Record a convolution or a matrix product, with its epilogue as post-ops."""
        operands = {Arg.SRC: x, Arg.WEIGHTS: w, Arg.BIAS: bias}
        activation = _activation(node, **bounds)
        return self._network.add(kind, arguments, operands, _shape(node), residual, activation)

    def _with_rank(self, x: DnnlTensor, rank: int) -> DnnlTensor:
        return self._network.reshaped(x, (1,) * (rank - len(x.shape)) + x.shape)

    def _transposed(self, matrix: DnnlTensor) -> DnnlTensor:
        rows, columns = matrix.shape
        return self._network.reshaped(matrix, (columns, rows), strides=(1, columns))

    def _arena_for(self, nbytes: int) -> Array:
        if nbytes > self._arena.nbytes:
            self._arena = allocate(nbytes)
        return self._arena


def _shape(node: KernelNode) -> Shape:
    return cast(Shape, node.outputs[0].shape)


def _activation(node: KernelNode, low: float = -math.inf, high: float = math.inf) -> Eltwise | None:
    last = node.parts[-1]
    if last.name == "Clip":
        return Eltwise(Algorithm.CLIP, min(low, high), high)
    return ACTIVATIONS[last.name](**last.attrs) if last.name in ACTIVATIONS else None


def _pool_window(attrs: Mapping[str, Any], sizes: Shape, positions: Shape) -> list[Sequence[int]]:
    """Strides, kernel, gaps and the pads at both ends. Without attributes, the pool is global."""
    zeros = (0,) * len(sizes)
    if not attrs:
        return [sizes, sizes, zeros, zeros, zeros]
    strides, kernel, pads = attrs["strides"], attrs["kernel_shape"], attrs["pads"]
    before, after = pads[: len(sizes)], list(pads[len(sizes) :])
    for axis, count in enumerate(positions):  # with ceil_mode, the last window may overhang
        end = (count - 1) * strides[axis] + kernel[axis] - before[axis]
        after[axis] = max(end - sizes[axis], 0)
    return [strides, kernel, zeros, before, after]
