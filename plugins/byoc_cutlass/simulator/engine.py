"""The C++ that executes micro-operations. It is compiled once, cached, and serves every kernel."""

import ctypes
import enum
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from byoc.cache import DiskCache
from core_ir.errors import PluginError

MOST_OPERANDS = 14
SPACE_SHIFT = 56
SPECIAL_REGISTERS = (
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    *("%laneid", "%warpid"),
)

_FOLDER = Path(__file__).parent
_FLAGS = (
    *("-std=c++17", "-O2", "-ftree-vectorize", "-shared", "-fPIC", "-fvisibility-inlines-hidden"),
    *("-fwrapv", "-ffp-contract=off", "-fno-math-errno"),
)

Flow = enum.IntEnum("Flow", "NEXT BRANCH EXIT BARRIER WITH_MEMBERS WITH_WARP", start=0)
Rounding = enum.IntEnum("Rounding", "NEAREST TO_ZERO DOWN UP", start=0)
Space = enum.IntEnum("Space", "GLOBAL SHARED LOCAL PARAM CONST GENERIC", start=0)

INSTRUCTION = np.dtype(
    [
        ("handler", "u8"),
        ("offset", "i8"),
        ("guard", "i4"),
        *((name, "u1") for name in ("flow", "rounding", "space", "count")),
        ("operands", "i4", MOST_OPERANDS),
    ]
)


class EngineLaunch(ctypes.Structure):
    _fields_ = (
        *((n, ctypes.c_char_p) for n in ("code", "literals", "parameters", "constants", "spans")),
        *((f"{n}_count", ctypes.c_uint32) for n in ("literal", "register", "span")),
        *((f"{n}_bytes", ctypes.c_uint32) for n in ("parameter", "constant", "local", "shared")),
        *((n, ctypes.c_uint32 * 3) for n in ("grid", "block")),
    )


class EngineReport(ctypes.Structure):
    _fields_ = (
        ("place", ctypes.c_uint32),
        ("thread", ctypes.c_uint32),
        ("block", ctypes.c_uint32 * 3),
        ("what", ctypes.c_char * 200),
    )


def why_missing() -> str | None:
    """Why the simulator cannot run on this machine, if it cannot."""
    program = _compiler()[0]
    if shutil.which(program):
        return None
    return f"the simulator needs a C++ compiler, and there is no {program!r}: set CXX to one"


@functools.cache
def handler(name: str) -> int:
    """The address of a micro-operation's code, or 0 if there is none of that name."""
    return library().find_handler(name.encode()) or 0


def run(launch: EngineLaunch) -> EngineReport | None:
    """Execute a launch, and return the report of its fault, if it has one."""
    report = EngineReport()
    return None if library().run_kernel(ctypes.byref(launch), ctypes.byref(report)) else report


@functools.cache
def library() -> Any:
    """The engine's shared library, compiled or taken from the cache, and loaded."""
    flags = (*_FLAGS, *_vector_flags())
    sources = [path.read_text() for path in sorted(_FOLDER.glob("*.[hc]*")) if path.is_file()]
    key = (sources, flags, platform.machine(), platform.libc_ver())
    binary = DiskCache("cutlass-simulator").get(key, bytes, lambda: _compiled(flags))
    descriptor = os.memfd_create("simulator")  # left open, so that its path stays this library's
    with os.fdopen(descriptor, "wb", closefd=False) as file:
        file.write(binary)
    loaded = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    loaded.find_handler.restype, loaded.run_kernel.restype = ctypes.c_void_p, ctypes.c_bool
    return loaded


def _compiled(flags: tuple[str, ...]) -> bytes:
    if reason := why_missing():
        raise PluginError(reason)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "engine.so")
        command = [*_compiler(), *flags, str(_FOLDER / "engine.cpp"), "-o", str(output)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise PluginError(
                f"{command[0]} failed to compile the simulator:\n{done.stderr[:2000]}"
            )
        return output.read_bytes()


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["c++"]


def _vector_flags() -> tuple[str, ...]:
    features = Path("/proc/cpuinfo").read_text().split()
    return ("-mavx2", "-mfma") if {"avx2", "fma"}.issubset(features) else ()
