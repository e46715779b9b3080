"""The sizes of a matrix product's register tiles and cache blocks."""

from dataclasses import dataclass

from byoc.lowering.cpu.machine import Machine
from core_ir.dim import Dim, ceil_div, proves_at_most
from core_ir.types import DType

_ASSUMED_EXTENT = 252
"""Stands in for a symbolic size. Most tile heights divide it."""
_MAX_ROWS = 12
"""Each row may need an address register."""
_MAX_VECTORS = 4
_NARROWEST_BYTES = 16
_SUMS_IN_FLIGHT = 10
"""Two multiply-add units with a latency of four cycles need eight sums, and a little slack."""


@dataclass(frozen=True)
class Tiling:
    rows: int
    vectors: int
    lanes: int
    tiles_per_block: Dim
    """How many tiles of rows visit a panel before the next panel is taken."""

    @property
    def columns(self) -> int:
        """The width of a tile, and of a panel of the packed operand."""
        return self.vectors * self.lanes


def choose_tiling(batch: Dim, m: Dim, n: Dim, k: Dim, dtype: DType, machine: Machine) -> Tiling:
    """Tile a batch of m-by-k times k-by-n products."""
    rows_total, columns, depth = (d if isinstance(d, int) else _ASSUMED_EXTENT for d in (m, n, k))
    lanes = machine.lanes(dtype)
    while lanes // 2 >= max(columns, _NARROWEST_BYTES // dtype.itemsize):
        lanes //= 2
    vectors_total = -(-columns // lanes)

    def cost(tile: tuple[int, int]) -> float:
        rows, vectors = tile
        whole, rest = divmod(vectors_total, vectors)
        per_step = whole * _step_cost(rows, vectors) + (_step_cost(rows, rest) if rest else 0)
        spills_cache = depth * vectors * lanes * dtype.itemsize > machine.cache_bytes // 2
        return -(-rows_total // rows) * per_step * (1.03 if spills_cache else 1)

    candidates = [
        (rows, vectors)
        for vectors in range(1, min(_MAX_VECTORS, vectors_total) + 1)
        for rows in range(1, min(_MAX_ROWS, rows_total) + 1)
        # One register for the broadcast, and one to spare: with none, LLVM spills sums.
        if rows * vectors + vectors + 2 <= machine.registers
    ]
    rows, vectors = min(candidates, key=cost)

    if proves_at_most(batch * k * n * dtype.itemsize, machine.cache_bytes // 4):
        return Tiling(rows, vectors, lanes, 1)  # every panel stays in cache
    blocks = ceil_div(m * depth * dtype.itemsize, machine.cache_bytes)
    return Tiling(rows, vectors, lanes, ceil_div(ceil_div(m, rows), blocks))


def _step_cost(rows: int, vectors: int) -> float:
    """The issue slots for one step along k: multiply-adds, or loads if those are more."""
    loads = rows + vectors
    return max(rows * vectors, loads, _SUMS_IN_FLIGHT) + loads / 4
