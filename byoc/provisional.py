"""What plugins may use of this package, though it may change in any release.

That is the CPU's schedules, rendering one kernel of a device, writing ONNX, and progress.
"""

from byoc.codegen.c.grids import KernelSource, render_kernel
from byoc.frontend.export import BASE_OPSET, hidden_sizes, in_opset, means_the_same, to_onnx
from byoc.frontend.fallback import COLLECTS, MEASURES, OWN_DOMAIN
from byoc.frontend.functions import rename_values
from byoc.lowering.cpu.machine import ByteDot, Machine
from byoc.lowering.cpu.module import lower_module
from byoc.passes.float16 import widen_float16
from byoc.passes.siblings import merge_sibling_products
from byoc.support.progress import scope, track

__all__ = [
    "BASE_OPSET",
    "COLLECTS",
    "MEASURES",
    "OWN_DOMAIN",
    "ByteDot",
    "KernelSource",
    "Machine",
    "hidden_sizes",
    "in_opset",
    "lower_module",
    "means_the_same",
    "merge_sibling_products",
    "rename_values",
    "render_kernel",
    "scope",
    "to_onnx",
    "track",
    "widen_float16",
]
