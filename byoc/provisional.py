"""What plugins may use of this package, though it may change in any release.

That is the CPU's schedules, rendering one kernel of a device, writing ONNX, and progress.
"""

from byoc.codegen.c.grids import KernelSource, render_kernel
from byoc.frontend.export import hidden_sizes, to_onnx
from byoc.lowering.cpu.machine import ByteDot, Machine
from byoc.lowering.cpu.module import lower_module
from byoc.support.progress import scope, track

__all__ = [
    "ByteDot",
    "KernelSource",
    "Machine",
    "hidden_sizes",
    "lower_module",
    "render_kernel",
    "scope",
    "to_onnx",
    "track",
]
