"""What one launch of a template computes, and the launch that does it."""

import hashlib
from dataclasses import dataclass
from typing import Literal

from byoc_cutlass.instances import (
    LARGEST_CONV_BYTES,
    Compiled,
    EpilogueActivation,
    Instance,
    Precision,
    Tile,
)
from byoc_cutlass.launches import Pointer, integer, kernel_module, real
from core_ir.dim import Dim, Symbol, ceil_div, symbols
from json_runtime import RuntimeModule


@dataclass(frozen=True)
class GemmProblem:
    """A call of it has the two factors, the bias and the residual if any, and then the result."""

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
