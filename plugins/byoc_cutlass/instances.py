"""The instances of the CUDA templates, with their code, and the launches that they are run by."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from importlib import resources
from typing import Literal, NamedTuple, TypeAlias

from byoc_cutlass.modules import LARGEST_INT, NO_LIMIT, DeviceKernel, capability_of, scalar_limits
from byoc_cutlass.nvrtc import compile_cuda
from core_ir.dim import Dim, maximum, minimum, one_if_at_most
from json_runtime import RuntimeModule

Precision: TypeAlias = Literal["fp32", "tf32", "fp16", "bf16"]

MULTIPROCESSORS = {"sm_80": 108, "sm_86": 82, "sm_89": 128, "sm_90": 132}
"""Those of an A100, an RTX 3090, an RTX 4090 and an H100."""
WARP = 32
_ELEMENTS = {"fp16": "cutlass::half_t", "bf16": "cutlass::bfloat16_t"}
_MOST_SLICES = 32


class EpilogueActivation(IntEnum):
    NONE = 0
    CLIP = 1
    GELU_ERF = 2
    SILU = 3
    HARD_SWISH = 4


class _Template(NamedTuple):
    files: tuple[str, ...]
    buffers: int
    largest_buffer: int = NO_LIMIT
    """A convolution multiplies its offsets in 32 bits."""


_TEMPLATES = {
    "gemm": _Template(("tile", "gemm"), 6),
    "conv": _Template(("tile", "conv"), 6, LARGEST_INT),
    "depthwise": _Template(("depthwise",), 5, LARGEST_INT),
    "attention": _Template(("attention",), 7),
}


@dataclass(frozen=True)
class Instance:
    """A template with all its compile-time parameters.

    Sizes, strides and the epilogue are a launch's parameters, so a model needs few of these.
    """

    template: str
    precision: Precision
    threads: int
    definitions: tuple[tuple[str, int | str], ...]
    """Of numbers and of types, by name."""

    @classmethod
    def of(
        cls, template: str, precision: Precision, threads: int, named: Mapping[str, int | str]
    ) -> "Instance":
        return cls(template, precision, threads, tuple(named.items()))

    @cached_property
    def symbol(self) -> str:
        digest = hashlib.sha256(self._text.encode()).hexdigest()[:12]
        return f"cutlass_{self.template}_{self.precision}_{digest}"

    def module(self, arch: str) -> RuntimeModule:
        """Compile it for an architecture."""
        entry, template = self.symbol, _TEMPLATES[self.template]
        ptx, cubin = compile_cuda(source := self._text.replace("ENTRY", entry), arch)
        shared_bytes = sum(map(int, re.findall(r"\bshared_bytes = (\d+);", ptx)))
        kernel = DeviceKernel(
            *(capability_of(arch), cubin, ptx, entry, self.threads, shared_bytes),
            (template.largest_buffer,) * template.buffers,
            scalar_limits(ptx, entry, template.buffers),
        )
        return kernel.module(entry, {"cu": source, "ptx": ptx})

    @cached_property
    def _text(self) -> str:
        named = {"Element": _ELEMENTS.get(self.precision, "float"), "THREADS": self.threads}
        named |= dict(self.definitions) | {each.name: each.value for each in EpilogueActivation}
        headers = ("arch/mma", "gemm/gemm", "layout/matrix", "numeric_types")
        lines = [f"#include <cutlass/{header}.h>" for header in headers]
        lines += [
            f"using {name} = {it};" if isinstance(it, str) else f"constexpr int {name} = {it:d};"
            for name, it in named.items()
        ]
        return "\n".join([*lines, "", _source_of(self.template)])


@cache
def _source_of(template: str) -> str:
    folder, names = resources.files("byoc_cutlass") / "templates", _TEMPLATES[template].files
    return "\n".join((folder / f"{name}.cuh").read_text() for name in ("common", *names))


class Launch(NamedTuple):
    instance: Instance
    blocks: Dim
    buffers: tuple[int, ...]
    """Positions among a problem's operands, then its result, and then the scratch."""
    scalars: tuple[Dim, ...]


class Launches(NamedTuple):
    """What solves one problem. Open sizes may leave some of them with no blocks."""

    each: tuple[Launch, ...]
    scratch_bytes: Dim = 0


def in_slices(whole: Launch, most: Dim, registers: int, scratch: int, arch: str) -> Launches:
    """Cut each block's work into at most `most` slices, if that fills idle multiprocessors.

    `Slicing` in `common.cuh` has the protocol. A thread saves so many `registers`, in the buffer at
    the position `scratch`.
    """
    spare = MULTIPROCESSORS[arch] // maximum(whole.blocks, 1)
    slices = maximum(minimum(minimum(spare, most), _MOST_SLICES), 1)
    merged = whole.blocks * one_if_at_most(2, slices)
    buffers = (*whole.buffers, whole.buffers[-1] if merged == 0 else scratch)
    phases: Sequence[Dim] = [whole.blocks * slices, merged]
    each = (
        Launch(whole.instance, blocks, buffers, (*whole.scalars, slices, is_merging))
        for is_merging, blocks in enumerate(phases)
        if blocks != 0
    )
    return Launches(tuple(each), merged * slices * whole.instance.threads * registers * 4)
