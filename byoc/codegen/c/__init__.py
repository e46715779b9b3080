"""The C toolkit: regions as calls of your C library, or as C99 rendered from the loop IR."""

from byoc.codegen.c.compiler import Library, compile_library, missing_compiler
from byoc.codegen.c.regions import (
    Call,
    Derived,
    DeviceHandle,
    Scratch,
    compile_kernel,
    to_c_calls,
    to_c_loops,
)

__all__ = [
    "Call",
    "Derived",
    "DeviceHandle",
    "Library",
    "Scratch",
    "compile_kernel",
    "compile_library",
    "missing_compiler",
    "to_c_calls",
    "to_c_loops",
]
