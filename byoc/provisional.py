"""What plugins may use of this package, though it may change in any release.

That is the CPU's schedules, the parts of the C renderer, writing ONNX, and progress.
"""

from byoc.codegen.c.arithmetic import RELATIONS, Arithmetic
from byoc.codegen.c.body import FunctionBody
from byoc.codegen.c.syntax import (
    as_operand,
    element_type,
    function,
    listed,
    mentions,
    pointer_type,
    value_type,
)
from byoc.frontend.export import hidden_sizes, to_onnx
from byoc.lowering.cpu.machine import ByteDot, Machine
from byoc.lowering.cpu.module import lower_module
from byoc.support.progress import scope, track

__all__ = [
    "RELATIONS",
    "Arithmetic",
    "ByteDot",
    "FunctionBody",
    "Machine",
    "as_operand",
    "element_type",
    "function",
    "hidden_sizes",
    "listed",
    "lower_module",
    "mentions",
    "pointer_type",
    "scope",
    "to_onnx",
    "track",
    "value_type",
]
