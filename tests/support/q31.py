"""A backend for integer hardware: it rounds as TensorFlow Lite does, whatever it is asked for."""

from dataclasses import dataclass, replace

import byoc
from byoc.passes.quantised import set_rounding
from core_ir.graph import IRModule
from core_ir.ops.quantised import QUANTISED_OPS
from core_ir.pattern import const, maybe, op, optional, value
from core_ir.rewrite import inline_fused
from support.backends import TextBackend

_LAYER = value("x"), const("w"), const("w_scale"), optional(const("bias"))


class Q31(TextBackend):
    name = "q31"

    @dataclass(frozen=True)
    class Options:
        steps: int = 1
        off_by: int = 0
        """What its convolutions add to the zero point of their results."""

    def __init__(self, options):
        super().__init__(options)
        self.quantised_tolerance = options.steps

    def rules(self):
        return [
            byoc.Rule("conv", maybe("QAdd", op("QConv", *_LAYER), value("skip"))),
            byoc.Rule.each_op(lambda node: node.op in QUANTISED_OPS),
        ]

    def module_of(self, region):
        region = inline_fused(region)
        region = replace(region, nodes=tuple(map(self.with_fault, region.nodes)))
        rounded = set_rounding(IRModule({region.name: region}), "tflite")
        return super().module_of(rounded.functions[region.name])

    def with_fault(self, node):
        if node.op != "QConv":
            return node
        zero = node.attrs["y_zero"] + self.options.off_by
        return replace(node, attrs={**node.attrs, "y_zero": zero})
