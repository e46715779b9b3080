"""From CUDA C++ to PTX and machine code, with the compiler and headers of the extra `[cuda]`."""

import functools
from collections.abc import Callable
from importlib import metadata
from typing import Any

from byoc.cache import DiskCache
from core_ir.errors import PluginError

_COMPILER = ("cuda-bindings", "nvidia-cuda-nvrtc")
_HEADERS = {
    "nvidia-cutlass": ["cutlass_library/source/include"],
    "nvidia-cuda-runtime": ["nvidia/cu13/include"],
    "nvidia-cuda-crt": ["nvidia/cu13/include"],
    "nvidia-cuda-cccl": ["nvidia/cu13/include", "nvidia/cu13/include/cccl"],
}
_FLAGS = (
    *("--std=c++17", "-default-device", "-DNDEBUG"),
    "--no-cache",  # its own cache starts CUDA, which no child of this process could then use
)
_MOST_LINES_SHOWN = 40
_COMPILED = DiskCache("cutlass")


def why_missing() -> str | None:
    """Why NVRTC or a header cannot be used, or None: an answer for `Backend.unavailable`."""
    try:
        _versions()
    except metadata.PackageNotFoundError as error:
        return f"{error.name} is not installed: install byoc-compiler with the extra [cuda]"
    return None


def compile_cuda(source: str, arch: str) -> tuple[str, bytes]:
    """The PTX and the cubin for an architecture such as `sm_80`. It needs no GPU or driver."""
    if reason := why_missing():
        raise PluginError(reason)
    key = (source, arch, _FLAGS, _versions())
    return _COMPILED.get(key, tuple[str, bytes], lambda: _compile(source, arch))


def _compile(source: str, arch: str) -> tuple[str, bytes]:
    from cuda.bindings import nvrtc

    options = [f"--gpu-architecture={arch}", *_FLAGS, *_include_flags()]
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status:
            text = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            lines = text.rstrip(b"\0").decode(errors="replace").splitlines()
            raise PluginError("\n".join([f"NVRTC failed for {arch}:", *lines[:_MOST_LINES_SHOWN]]))
        ptx = _output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        cubin = _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return ptx.rstrip(b"\0").decode(), cubin


def _output(program: object, measure: Callable[..., Any], fill: Callable[..., Any]) -> bytes:
    """Fetch one of a program's outputs, given NVRTC's functions for its size and its bytes."""
    (size,) = _checked(measure(program))
    contents = bytearray(size)
    _checked(fill(program, contents))
    return bytes(contents)


def _checked(answer: tuple[Any, ...]) -> tuple[Any, ...]:
    if answer[0]:
        raise PluginError(f"NVRTC failed with {answer[0].name}")
    return answer[1:]


def _include_flags() -> list[str]:
    """The flags that find each package's headers, wherever that was installed."""
    return [
        f"-I{metadata.distribution(package).locate_file(folder)}"
        for package, folders in _HEADERS.items()
        for folder in folders
    ]


@functools.cache
def _versions() -> tuple[str, ...]:
    return tuple(metadata.version(package) for package in (*_COMPILER, *_HEADERS))
