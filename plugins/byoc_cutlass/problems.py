"""What one node of a rewritten region computes, and the launches of a template that solve it."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

from byoc_cutlass.instances import (
    WARP,
    EpilogueActivation,
    Instance,
    Launch,
    Launches,
    Precision,
    in_slices,
)
from byoc_cutlass.modules import float_bits
from core_ir.dim import Dim, ceil_div, one_if_at_most
from json_runtime.provisional import align_up

Shape: TypeAlias = tuple[int, int, int]

WIDE_ACCESS: dict[Precision, int] = {"fp32": 1, "tf32": 4, "fp16": 8, "bf16": 8}
"""The elements in a product's widest access. Only the tensor cores' loaders move 16 bytes."""
HALF_PRECISIONS = ("fp16", "bf16")
LARGEST_HEAD = 128
_INSTRUCTIONS: dict[Precision, Shape] = {"fp32": (1, 1, 1), "tf32": (16, 8, 8)}
_FEWEST_STEPS = 16
"""A slice of fewer steps along the depth would not repay its second launch."""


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
        return WARP * (self.block[0] // self.warp[0]) * (self.block[1] // self.warp[1])


@dataclass(frozen=True)
class Epilogue:
    """`activation(alpha * product + bias + residual)`. The addends follow a problem's factors."""

    has_bias: bool
    has_residual: bool
    activation: EpilogueActivation
    alpha: float = 1.0
    low: float = 0.0
    high: float = math.inf

    @property
    def buffers(self) -> tuple[int, ...]:
        """The factors, the addends and the result. A kernel ignores an addend that is absent."""
        result = 2 + self.has_bias + self.has_residual
        return 0, 1, 2 if self.has_bias else result, result - self.has_residual, result

    @property
    def scalars(self) -> tuple[int, ...]:
        flags = map(int, (self.has_bias, self.has_residual, self.activation))
        return *flags, *map(float_bits, (self.alpha, self.low, self.high))


@dataclass(frozen=True)
class GemmProblem:
    """A batch of matrix products, or a convolution that is seen as one."""

    template: Literal["gemm", "conv"]
    precision: Precision
    epilogue: Epilogue
    batch: Dim
    rows: Dim
    columns: Dim
    depth: Dim
    """Of a convolution, that at each place of its filters."""
    taps: int
    """How many such places there are."""
    parameters: tuple[Dim, ...]
    """The template's own: its strides and extents."""
    nbytes: tuple[Dim, ...]
    """Of each operand, and of the result."""
    b_is_row_major: bool
    operand_counts: tuple[Dim, ...]
    """The extents and strides that a wide access of a factor must divide."""
    output_counts: tuple[Dim, ...]

    @property
    def alignments(self) -> tuple[int, int]:
        """The elements in one access of a factor and of the result, if open sizes allow it."""
        wide, (operands, output) = WIDE_ACCESS[self.precision], self._remainders
        return 1 if _is_never_0(operands) else wide, 1 if _is_never_0(output) else wide

    def blocks(self, tile: Tile) -> Dim:
        rows, columns, _ = tile.block
        return self.batch * ceil_div(self.rows, rows) * ceil_div(self.columns, columns)

    def launches(self, tile: Tile, narrow_tile: Tile, arch: str) -> Launches:
        """Solve it with `tile`, or with `narrow_tile` in a run whose open sizes are not aligned."""
        wide = self.alignments
        proved = tuple(
            n if all(rest == 0 for rest in rests) else 1
            for n, rests in zip(wide, self._remainders, strict=True)
        )
        if proved == wide:
            return self._launches(tile, wide, 1, arch)
        unproved = (
            r for n, rests in zip(wide, self._remainders, strict=True) if n > 1 for r in rests
        )
        is_aligned = one_if_at_most(sum(dict.fromkeys(unproved)), 0)
        first = self._launches(tile, wide, is_aligned, arch)
        second = self._launches(narrow_tile, proved, 1 - is_aligned, arch)
        return Launches(first.each + second.each, first.scratch_bytes + second.scratch_bytes)

    @property
    def _remainders(self) -> list[list[Dim]]:
        wide, both = WIDE_ACCESS[self.precision], (self.operand_counts, self.output_counts)
        return [[count % wide for count in counts] for counts in both]

    def _launches(
        self, tile: Tile, alignments: tuple[int, ...], is_chosen: Dim, arch: str
    ) -> Launches:
        buffers, scalars = self.epilogue.buffers, (*self.parameters, *self.epilogue.scalars)
        blocks = self.blocks(tile) * is_chosen
        whole = Launch(self._instance(tile, *alignments), blocks, buffers, scalars)
        steps = ceil_div(self.depth, tile.block[2])
        most = steps // ceil_div(_FEWEST_STEPS, self.taps)
        sums = tile.block[0] * tile.block[1] // tile.threads
        return in_slices(whole, most, sums, len(self.nbytes), arch)

    def _instance(self, tile: Tile, operand_alignment: int, output_alignment: int) -> Instance:
        is_half = self.precision in HALF_PRECISIONS
        instruction = _INSTRUCTIONS.get(self.precision, (16, 8, 16))
        shapes = {"Tile": tile.block, "Warp": tile.warp, "Instruction": instruction}
        definitions: dict[str, int | str] = {
            "Unit": f"cutlass::arch::OpClass{'Simt' if self.precision == 'fp32' else 'TensorOp'}",
            "LayoutB": f"cutlass::layout::{'Row' if self.b_is_row_major else 'Column'}Major",
            **{
                name: "cutlass::gemm::GemmShape<{}, {}, {}>".format(*it)
                for name, it in shapes.items()
            },
            "OPERAND_ALIGNMENT": operand_alignment,
            "OUTPUT_ALIGNMENT": output_alignment,
            # A deeper pipeline needs asynchronous copies, which move four bytes at least.
            "STAGES": 2 if is_half and operand_alignment == 1 else tile.stages,
        }
        return Instance.of(self.template, self.precision, tile.threads, definitions)


def _is_never_0(remainders: list[Dim]) -> bool:
    return any(isinstance(rest, int) and rest != 0 for rest in remainders)


@dataclass(frozen=True)
class DepthwiseProblem:
    """A convolution with one filter for each channel."""

    precision: Precision
    epilogue: Epilogue
    shape: tuple[Dim, ...]
    """Of the result, with its channels last."""
    parameters: tuple[Dim, ...]

    def launches(self, arch: str) -> Launches:
        (batch, rows, columns, channels), threads, pixels = self.shape, 128, 4
        is_half = self.precision in HALF_PRECISIONS
        alignment = next(n for n in (8 if is_half else 4, 1) if channels % n == 0)
        definitions = {"ALIGNMENT": alignment, "PIXELS": pixels}
        precision = self.precision if is_half else "fp32"
        instance = Instance.of("depthwise", precision, threads, definitions)
        tasks = batch * rows * ceil_div(columns, pixels) * (channels // alignment)
        scalars = *self.parameters, *self.epilogue.scalars
        launch = Launch(instance, ceil_div(tasks, threads), self.epilogue.buffers, scalars)
        return Launches((launch,))


@dataclass(frozen=True)
class AttentionProblem:
    """An Attention or a GroupQueryAttention. Its operands are q, k, v, the mask and the lengths."""

    precision: Precision
    batch: Dim
    heads: Dim
    key_heads: Dim
    queries: Dim
    keys: Dim
    depth: int
    width: int
    strides: tuple[Dim, ...]
    """Of the first three axes of q, k, v and the result, and of all four of the mask."""
    has_mask: bool
    has_lengths: bool
    scale: float
    nan_to_zero: bool = False
    is_causal: bool = False
    window: int = 0

    def launches(self, arch: str) -> Launches:
        head, group = align_up(max(self.depth, self.width), 32), self.heads // self.key_heads
        rows, keys = 64, 64 if self.precision in HALF_PRECISIONS else 32
        saved = 4 + head // 2
        definitions = {"HEAD": head, "ROWS": rows, "KEYS": keys, "SAVED": saved}
        definitions["USES_TENSOR_CORES"] = self.precision != "fp32"
        instance = Instance.of("attention", self.precision, rows // 16 * WARP, definitions)
        result = 3 + self.has_mask + self.has_lengths
        buffers = 0, 1, 2, 3 if self.has_mask else result, result - self.has_lengths, result
        flags = self.has_mask, self.has_lengths, self.is_causal, self.window, self.nan_to_zero
        scalars = (
            *(*self.strides, self.key_heads, group, self.queries, self.keys),
            *(self.depth, self.width, *map(int, flags), float_bits(self.scale)),
        )
        blocks = self.batch * self.key_heads * ceil_div(self.queries * group, rows)
        most = self.keys // (4 * keys)
        return in_slices(Launch(instance, blocks, buffers, scalars), most, saved, result + 1, arch)


Problem: TypeAlias = GemmProblem | DepthwiseProblem | AttentionProblem
