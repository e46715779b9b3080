"""What the NPU takes of a model, and the calls of its driver that it makes of that."""

import math
from pathlib import Path

import numpy as np

import byoc
from byoc.codegen.c import (
    Call,
    Derived,
    DeviceHandle,
    Library,
    Struct,
    missing_compiler,
    to_c_calls,
)
from core_ir.pattern import const, op, optional, value
from core_ir.quantisation import multipliers

HERE = Path(__file__).parent
LIBRARY = Library(headers=[HERE / "acme.h"], sources=[HERE / "driver.c", HERE / "layers.c"])
MOST_LAYERS = 8
REFUSED = (
    "the NPU refused the layer: no region is open, its queue is full,"
    " or an operand is not in its memory"
)
POINT = (1, 1, 1, 1, 1, 0)
"""An `acme_axis` of one element."""


class AcmeBackend(byoc.Backend):
    name = "acme_npu"
    device = "acme_npu"
    takes_symbolic_sizes = True
    channels_last = True
    quantised_tolerance = 1  # it rounds as TensorFlow Lite does, which ONNX does not

    @classmethod
    def unavailable(cls):
        return missing_compiler()

    def rules(self):
        x, b = (value(name, dtype="int8") for name in "xb")
        rest = const("w_scale"), optional(const("bias", dtype="int32"))
        filters, matrix = (const("w", dtype="int8", rank=rank) for rank in (4, 2))
        return [
            byoc.Rule("conv", op("QConv", x, filters, *rest), self.has_fixed_images),
            byoc.Rule("dense", op("QMatMul", x, matrix, *rest)),
            byoc.Rule("add", op("QAdd", x, b), self.has_equal_shapes),
        ]

    def has_fixed_images(self, match):
        is_fixed = all(isinstance(size, int) for size in match["x"].shape[1:])
        return is_fixed or byoc.Reject("only the batch may be symbolic")

    def has_equal_shapes(self, match):
        return match["x"].shape == match["b"].shape or byoc.Reject("the NPU does not broadcast")

    def check_region(self, region):
        fits = len(region.nodes) <= MOST_LAYERS
        return fits or byoc.Reject(f"the NPU's queue holds {MOST_LAYERS} layers")

    def codegen(self, module):
        return to_c_calls(module, LIBRARY, conv=conv, dense=dense, add=add)


def conv(node, x, w, w_scale, bias=None):
    attrs = attrs_of(node)
    sizes = x.shape[1:3], node.output.shape[1:3], w.shape[1:3]
    rows, columns = zip(
        *sizes, attrs["strides"], attrs["dilations"], attrs["pads"][:2], strict=True
    )
    shape = {"batch": x.shape[0], "channels": x.shape[3], "filters": w.shape[0]}
    windows = {"groups": attrs["group"], "rows": rows, "columns": columns}
    return convolve(node, shape | windows, x, w, w_scale, bias)


def dense(node, x, w, w_scale, bias=None):
    """To the NPU, each row is an image of one pixel."""
    shape = {"batch": math.prod(x.shape[:-1]), "channels": w.shape[0], "filters": w.shape[1]}
    windows = {"groups": 1, "rows": POINT, "columns": POINT}
    return convolve(node, shape | windows, x, Derived(w.data.T, w), w_scale, bias)


def convolve(node, geometry, x, filters, w_scale, bias):
    attrs = attrs_of(node)
    layer = Struct("acme_conv_layer *", **geometry, x_zero=attrs["x_zero"], y=levels(attrs))
    factors = Derived(np.stack(multipliers(node)["y"], axis=1), w_scale)
    operands = layer, node.output, x, filters, factors, bias
    return Call("acme_conv", DeviceHandle(), *operands, error=REFUSED)


def add(node, x, b):
    attrs = attrs_of(node)
    zeros = {name: attrs[name] for name in ("a_zero", "b_zero")}
    factors = {f"{side}_factor": list(map(int, pair)) for side, pair in multipliers(node).items()}
    layer = Struct("acme_add_layer *", count=x.type.size, **zeros, **factors, y=levels(attrs))
    return Call("acme_add", DeviceHandle(), layer, node.output, x, b, error=REFUSED)


def levels(attrs):
    """The result's `acme_levels`."""
    return {"zero": attrs["y_zero"], "low": attrs["low"], "high": attrs["high"]}


def attrs_of(node):
    """Those of the one op that the rule matched."""
    return node.bodies[0].nodes[0].attrs
