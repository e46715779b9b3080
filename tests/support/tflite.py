"""TensorFlow Lite Micro as an oracle: one quantised node, written as a .tflite model and run."""

import platform

import numpy as np
import pytest

from core_ir.graph import Constant
from core_ir.ops._requantisation import ACTIVATIONS

_LAYERS = {
    "QMatMul": ("FULLY_CONNECTED", "FullyConnected"),
    "QConv": ("CONV_2D", "Conv2D"),
    "depthwise": ("DEPTHWISE_CONV_2D", "DepthwiseConv2D"),
    "QAdd": ("ADD", "Add"),
    "QAveragePool": ("AVERAGE_POOL_2D", "Pool2D"),
    "QMaxPool": ("MAX_POOL_2D", "Pool2D"),
    "QSoftmax": ("SOFTMAX", "Softmax"),
    "QReduceMean": ("MEAN", "Reducer"),
    "QSub": ("SUB", "Sub"),
    "QMul": ("MUL", "Mul"),
    "QLeakyRelu": ("LEAKY_RELU", "LeakyRelu"),
    "QSigmoid": ("LOGISTIC", None),
    "QHardSwish": ("HARD_SWISH", None),
    "QTanh": ("TANH", None),
    "QIdentity": ("QUANTIZE", "Quantize"),
    "QuantizeLinear": ("QUANTIZE", "Quantize"),
}
"""The builtin operator for each op, and the name of its options."""
_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def run_in_tflite_micro(node, feeds):
    """Pads must be none, or those of SAME. The bounds must be none, or those of a ReLU."""
    if platform.machine() != "x86_64":
        pytest.skip("tflite-micro is published for x86-64 alone")
    runtime = pytest.importorskip("tflite_micro").runtime
    model = _Model(node, feeds)
    interpreter = runtime.Interpreter.from_bytes(model.to_bytes(), arena_size=1 << 20)
    for position, array in enumerate(model.feeds):
        interpreter.set_input(np.ascontiguousarray(array), position)
    interpreter.invoke()
    result = interpreter.get_output(0)
    return result.transpose(_CHANNELS_FIRST) if model.is_image else result


class _Model:
    def __init__(self, node, feeds):
        from tflite_micro.tensorflow.lite.micro.python import schema_py_generated

        self.schema, self.kind, attrs = schema_py_generated, node.op, node.attrs
        self.is_image = "strides" in attrs
        self.tensors, self.buffers = [], [self.make("Buffer")]
        arrays = [v.data if isinstance(v, Constant) else feeds[v.name] for v in node.operands]
        self.options = {"beta": 1.0, "depthMultiplier": 1, "keepDims": True, **attrs}
        result = self.laid_out(np.zeros(node.output.shape, np.int8))
        if node.op == "QuantizeLinear":
            self.feeds = arrays[:1]
            self.add(arrays[0])
            self.add(result, *arrays[1:])
            return
        sides = ACTIVATIONS[node.op]
        self.feeds = list(map(self.laid_out, arrays[: len(sides)]))
        for side, x in zip(sides, self.feeds, strict=True):
            self.add(x, attrs[f"{side}_scale"], attrs[f"{side}_zero"])
        self.options["fusedActivationFunction"] = int(attrs["low"] > -128)
        if self.is_image:
            self.add_window(attrs)
        if node.op in ("QConv", "QMatMul"):
            self.add_weights(attrs, *arrays[1:])
        if node.op == "QAveragePool" and attrs["x_scale"] != attrs["y_scale"]:
            self.kind = "QReduceMean"
        if self.kind == "QReduceMean":
            self.add(np.array(attrs.get("axes", [1, 2]), np.int32), is_constant=True)
        self.add(result, attrs["y_scale"], attrs["y_zero"])

    def laid_out(self, array):
        return array.transpose(_CHANNELS_LAST) if self.is_image else array

    def add_window(self, attrs):
        self.options["padding"] = int(not any(attrs["pads"]))
        for name, fields in {
            "strides": ("strideH", "strideW"),
            "dilations": ("dilationHFactor", "dilationWFactor"),
            "kernel_shape": ("filterHeight", "filterWidth"),
        }.items():
            self.options.update(zip(fields, attrs.get(name, ()), strict=False))

    def add_weights(self, attrs, w, w_scale, bias):
        axis, w = 0, self.laid_out(w) if self.is_image else w.T
        if attrs.get("group", 1) > 1:
            self.kind, axis, w = "depthwise", 3, w.swapaxes(0, 3)
            self.options["depthMultiplier"] = w.shape[3] // attrs["group"]
        self.add(w, w_scale, axis=axis, is_constant=True)
        self.add(bias, w_scale * attrs["x_scale"], is_constant=True)

    def add(self, array, scale=None, zero=0, axis=0, is_constant=False):
        type_ = getattr(self.schema.TensorType, array.dtype.name.upper())
        tensor = self.make("Tensor", shape=array.shape, type=type_)
        if is_constant:
            tensor.buffer = len(self.buffers)
            self.buffers.append(self.make("Buffer", data=np.frombuffer(array.tobytes(), np.uint8)))
        if scale is not None:
            scales = np.ravel(scale).tolist()
            grid = {"scale": scales, "zeroPoint": [int(zero)] * len(scales)}
            tensor.quantization = self.make(
                "QuantizationParameters", **grid, quantizedDimension=axis
            )
        self.tensors.append(tensor)

    def make(self, table, **fields):
        made = getattr(self.schema, f"{table}T")()
        vars(made).update(fields)
        return made

    def to_bytes(self):
        import flatbuffers

        name, options = _LAYERS[self.kind]
        *inputs, output = range(len(self.tensors))
        ends = {"inputs": inputs, "outputs": [output]}
        operator = self.make("Operator", **ends)
        if options:
            operator.builtinOptions = self.make(f"{options}Options", **self.options)
            operator.builtinOptionsType = getattr(self.schema.BuiltinOptions, f"{options}Options")
        ends["inputs"] = inputs[: len(self.feeds)]
        graph = self.make("SubGraph", tensors=self.tensors, operators=[operator], **ends)
        code = getattr(self.schema.BuiltinOperator, name)
        codes = [self.make("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code)]
        parts = {"operatorCodes": codes, "subgraphs": [graph], "buffers": self.buffers}
        builder = flatbuffers.Builder()
        builder.Finish(self.make("Model", version=3, **parts).Pack(builder), b"TFL3")
        return bytes(builder.Output())
