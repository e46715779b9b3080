"""The instances of CUTLASS's templates, with their code, and the problems that they are run on."""

import hashlib
import re
from dataclasses import dataclass
from enum import IntEnum
from importlib import resources
from typing import Literal, TypeAlias

from byoc_cutlass.launches import Pointer, integer, kernel_module, real
from byoc_cutlass.nvrtc import compile_cuda
from core_ir.dim import Dim, Symbol, ceil_div, symbols
from json_runtime import RuntimeModule

Precision: TypeAlias = Literal["fp32", "tf32", "fp16"]
Shape: TypeAlias = tuple[int, int, int]

WIDE_ACCESS: dict[Precision, int] = {"fp32": 1, "tf32": 4, "fp16": 8}
"""The elements in a thread's widest access. Only the tensor cores' loaders move 16 bytes."""
LARGEST_CONV_BYTES = 2**31 - 1
"""CUTLASS's limit on each tensor of a convolution, whose offsets it multiplies in 32 bits."""
_INSTRUCTIONS: dict[Precision, Shape] = {"fp32": (1, 1, 1), "tf32": (16, 8, 8), "fp16": (16, 8, 16)}
_WARP = 32


class EpilogueActivation(IntEnum):
    NONE = 0
    RELU = 1
    GELU_ERF = 2
    SILU = 3


@dataclass(frozen=True)
class Tile:
    """A thread block's tile and a warp's, as rows, columns and depth, and the pipeline's stages.

    `stages` is how many steps along the depth are in shared memory at once.
    """

    block: Shape
    warp: Shape
    stages: int

    @property
    def threads(self) -> int:
        return _WARP * (self.block[0] // self.warp[0]) * (self.block[1] // self.warp[1])


@dataclass(frozen=True)
class Compiled:
    entry: str
    source: str
    ptx: str
    cubin: bytes
    shared_bytes: int


@dataclass(frozen=True)
class Instance:
    """A template with all its compile-time parameters.

    Sizes, strides and the epilogue are a launch's parameters, so a model needs few of these.
    """

    template: Literal["gemm", "conv"]
    precision: Precision
    tile: Tile
    operand_alignment: int
    output_alignment: int
    b_is_row_major: bool = False

    def compile(self, arch: str) -> Compiled:
        folder = resources.files("byoc_cutlass") / "templates"
        parts = [(folder / f"{name}.cuh").read_text() for name in ("tile", self.template)]
        text = "\n".join([self._definitions(), *parts])
        digest = hashlib.sha256(text.encode()).hexdigest()[:12]
        entry = f"cutlass_{self.template}_{self.precision}_{digest}"
        source = text.replace("ENTRY", entry)
        ptx, cubin = compile_cuda(source, arch)
        (shared_bytes,) = re.findall(r"\bshared_bytes = (\d+);", ptx)
        return Compiled(entry, source, ptx, cubin, int(shared_bytes))

    def _definitions(self) -> str:
        """The C++ that gives the template its parameters."""
        is_half = self.precision == "fp16"
        shapes = {
            "Tile": self.tile.block,
            "Warp": self.tile.warp,
            "Instruction": _INSTRUCTIONS[self.precision],
        }
        types = {
            "Element": "cutlass::half_t" if is_half else "float",
            "Unit": f"cutlass::arch::OpClass{'Simt' if self.precision == 'fp32' else 'TensorOp'}",
            "LayoutB": f"cutlass::layout::{'Row' if self.b_is_row_major else 'Column'}Major",
        } | {name: f"cutlass::gemm::GemmShape<{m}, {n}, {k}>" for name, (m, n, k) in shapes.items()}
        numbers = {
            "OPERAND_ALIGNMENT": self.operand_alignment,
            "OUTPUT_ALIGNMENT": self.output_alignment,
            # A deeper pipeline needs asynchronous copies, which move four bytes at least.
            "STAGES": 2 if is_half and self.operand_alignment == 1 else self.tile.stages,
            "THREADS": self.tile.threads,
        } | {activation.name: activation.value for activation in EpilogueActivation}
        headers = ("arch/mma", "gemm/gemm", "layout/matrix", "numeric_types")
        lines = [f"#include <cutlass/{header}.h>" for header in headers]
        lines += [f"using {name} = {definition};" for name, definition in types.items()]
        lines += [f"constexpr int {name} = {number};" for name, number in numbers.items()]
        return "\n".join([*lines, ""])


@dataclass(frozen=True)
class GemmProblem:
    """What one launch of a template computes.

    A call of it has the two factors, the bias and the residual if any, and then the result.
    """

    template: Literal["gemm", "conv"]
    precision: Precision
    batch: Dim
    rows: Dim
    columns: Dim
    """These three are the result's extents, seen as a batch of matrices."""
    extents: tuple[Dim, ...]
    """The template's `int` parameters that come before the epilogue's."""
    strides: tuple[Dim, ...]
    """Its `Index` parameters."""
    nbytes: tuple[Dim, ...]
    """The size of each argument."""
    operand_alignment: int
    output_alignment: int
    b_is_row_major: bool
    has_bias: bool
    has_residual: bool
    activation: EpilogueActivation
    alpha: float

    @property
    def sizes(self) -> tuple[Symbol, ...]:
        return symbols(self.batch, *self.extents, *self.strides)

    def blocks(self, tile: Tile) -> Dim:
        rows, columns, _ = tile.block
        return self.batch * ceil_div(self.rows, rows) * ceil_div(self.columns, columns)

    def instance(self, tile: Tile) -> Instance:
        alignments = self.operand_alignment, self.output_alignment
        return Instance(self.template, self.precision, tile, *alignments, self.b_is_row_major)

    def module(self, tile: Tile, compiled: Compiled, arch: str) -> RuntimeModule:
        """The launch of an instance's code. A call's dims are the values of `sizes`."""
        result = len(self.nbytes) - 1
        # The kernel ignores the pointer to an addend that is absent.
        addends = (2 if self.has_bias else result, result - self.has_residual)
        epilogue = map(int, (self.has_bias, self.has_residual, self.activation))
        digest = hashlib.sha256(repr((self, compiled.entry, arch)).encode()).hexdigest()[:16]
        return kernel_module(
            f"cutlass_{self.template}_{digest}",
            arch=arch,
            cubin=compiled.cubin,
            ptx=compiled.ptx,
            entry=compiled.entry,
            sizes=[size.dim for size in self.sizes],
            grid=[self.blocks(tile)],
            block=[tile.threads],
            shared_bytes=compiled.shared_bytes,
            largest_argument=LARGEST_CONV_BYTES if self.template == "conv" else None,
            parameters=[
                *map(Pointer, (0, 1, *addends, result)),
                *map(integer, self.strides),
                *(integer(number, 32) for number in (*self.extents, *epilogue)),
                real(self.alpha),
            ],
            sources={"cu": compiled.source, "ptx": compiled.ptx},
        )
