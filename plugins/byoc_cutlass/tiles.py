"""The tiles that there are, and the heuristic that picks one."""

from byoc_cutlass.instances import WIDE_ACCESS, Precision, Tile
from byoc_cutlass.problems import GemmProblem
from core_ir.dim import Dim, evaluate, symbols

MULTIPROCESSORS = {"sm_80": 108, "sm_86": 82, "sm_89": 128, "sm_90": 132}
"""Those of an A100, an RTX 3090, an RTX 4090 and an H100."""
TYPICAL_SIZE = 32
"""What each symbolic size is taken to be."""

# Largest first. Each fits the 99 KB of shared memory that a block gets on sm_86 and sm_89.
_TILES: dict[Precision, tuple[Tile, ...]] = {
    "fp32": (Tile((128, 128, 8), (32, 64, 8), 4), Tile((64, 64, 8), (32, 32, 8), 3)),
    "tf32": (Tile((128, 128, 16), (64, 64, 16), 4), Tile((64, 64, 16), (32, 32, 16), 4)),
    "fp16": (
        Tile((128, 256, 32), (64, 64, 32), 4),
        Tile((128, 128, 32), (64, 64, 32), 4),
        Tile((64, 64, 32), (32, 32, 32), 4),
    ),
}


def candidates(problem: GemmProblem) -> tuple[Tile, ...]:
    """Narrow accesses take a predicate each, which leaves a large tile short of registers."""
    tiles = _TILES[problem.precision]
    narrowest = min(problem.operand_alignment, problem.output_alignment)
    return tiles if narrowest == WIDE_ACCESS[problem.precision] else tiles[-1:]


def estimated_tile(problem: GemmProblem, arch: str) -> Tile:
    """The largest that fits in the result and gives every multiprocessor a block."""

    def fills(tile: Tile) -> bool:
        rows, columns, _ = tile.block
        fits = rows <= typical(problem.rows) and columns <= typical(problem.columns)
        return fits and typical(problem.blocks(tile)) >= MULTIPROCESSORS[arch]

    tiles = candidates(problem)
    return next(filter(fills, tiles), tiles[-1])


def typical(dim: Dim) -> int:
    return evaluate(dim, dict.fromkeys(symbols(dim), TYPICAL_SIZE))
