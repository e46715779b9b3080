"""The C toolkit: regions as calls of your C library, or as loops in C or a dialect of it."""

from byoc.codegen.c.calls import (
    Call,
    Derived,
    DeviceHandle,
    Scratch,
    Struct,
    to_c_calls,
    to_c_regions,
)
from byoc.codegen.c.compiler import Library, compile_library, missing_compiler
from byoc.codegen.c.dialect import Dialect
from byoc.codegen.c.grids import to_c_kernels
from byoc.codegen.c.regions import compile_kernel, to_c_loops

__all__ = [
    "Call",
    "Derived",
    "DeviceHandle",
    "Dialect",
    "Library",
    "Scratch",
    "Struct",
    "compile_kernel",
    "compile_library",
    "missing_compiler",
    "to_c_calls",
    "to_c_kernels",
    "to_c_loops",
    "to_c_regions",
]
