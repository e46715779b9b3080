"""The tiles that there are, and choosing one: by a heuristic, or by timing real launches."""

import logging
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import cached_property

import numpy as np

from byoc.cache import DiskCache
from byoc.provisional import track
from byoc_cutlass.device import LONGEST_SEQUENCE, CudaDevice
from byoc_cutlass.instances import WIDE_ACCESS, GemmProblem, Precision, Tile
from byoc_cutlass.runtime import CudaRuntime
from core_ir.dim import Dim, evaluate, symbols
from core_ir.errors import ArtifactError, OptionError
from json_runtime import DeviceTensor

MULTIPROCESSORS = {"sm_80": 108, "sm_86": 82, "sm_89": 128, "sm_90": 132}
"""Those of an A100, an RTX 3090, an RTX 4090 and an H100."""
TYPICAL_SIZE = 32
"""What each symbolic size is taken to be."""

# Largest first. Each fits the 99 KB of shared memory that a block gets on sm_86 and sm_89.
_CANDIDATES: dict[Precision, tuple[Tile, ...]] = {
    "fp32": (Tile((128, 128, 8), (32, 64, 8), 4), Tile((64, 64, 8), (32, 32, 8), 3)),
    "tf32": (Tile((128, 128, 16), (64, 64, 16), 4), Tile((64, 64, 16), (32, 32, 16), 4)),
    "fp16": (
        Tile((128, 256, 32), (64, 64, 32), 4),
        Tile((128, 128, 32), (64, 64, 32), 4),
        Tile((64, 64, 32), (32, 32, 32), 4),
    ),
}
log = logging.getLogger("byoc.cutlass")
_TILES = DiskCache("cutlass-tiles")
_FILLER = 0x3C
"""A byte that makes an ordinary number of each element type."""
_LAUNCHES, _ROUNDS = LONGEST_SEQUENCE - 1, 5
"""The first two rounds load the code and make its graph, and so are never the fastest."""


def candidates(problem: GemmProblem) -> tuple[Tile, ...]:
    """The tiles to choose from, largest first.

    Narrow accesses take a predicate each, which leaves a large tile short of registers.
    """
    tiles = _CANDIDATES[problem.precision]
    narrowest = min(problem.operand_alignment, problem.output_alignment)
    return tiles if narrowest == WIDE_ACCESS[problem.precision] else tiles[-1:]


def estimated_tile(problem: GemmProblem, arch: str) -> Tile:
    """The largest tile that fits in the result and gives every multiprocessor a block."""

    def fills(tile: Tile) -> bool:
        rows, columns, _ = tile.block
        fits = rows <= typical(problem.rows) and columns <= typical(problem.columns)
        return fits and typical(problem.blocks(tile)) >= MULTIPROCESSORS[arch]

    tiles = candidates(problem)
    return next(filter(fills, tiles), tiles[-1])


def typical(dim: Dim) -> int:
    """A size as a number, with `TYPICAL_SIZE` for each symbol."""
    return evaluate(dim, dict.fromkeys(symbols(dim), TYPICAL_SIZE))


def measured_tiles(problems: Collection[GemmProblem], arch: str) -> dict[GemmProblem, Tile]:
    """The fastest tile for each problem. What was timed once is remembered, and needs no GPU."""
    with ExitStack() as cleanup:
        tuner = _Tuner(arch, cleanup)
        return {problem: tuner.best(problem) for problem in track(problems, "Tuning")}


class _Tuner:
    def __init__(self, arch: str, cleanup: ExitStack) -> None:
        self._arch, self._cleanup = arch, cleanup

    def best(self, problem: GemmProblem) -> Tile:
        tiles = candidates(problem)
        key = (self._arch, repr(problem), tiles)
        best = _TILES.recall(key, Tile) if len(tiles) > 1 else tiles[0]
        if best is None:
            seconds = {tile: self._seconds(problem, tile) for tile in tiles}
            log.debug("%s %s: %s", problem.template, problem.extents, seconds)
            best = min(tiles, key=seconds.__getitem__)
            _TILES.remember(key, best)
        return best

    @cached_property
    def _device(self) -> CudaDevice:
        try:
            device = CudaDevice()
        except ArtifactError as error:
            reason = error.__cause__ or error
            raise OptionError(f"target 'cutlass': tune needs a GPU: {reason}") from None
        self._cleanup.callback(device.release)
        return device

    @cached_property
    def _runtime(self) -> CudaRuntime:
        runtime = CudaRuntime(threads=1)
        runtime.device = self._device
        return runtime

    def _seconds(self, problem: GemmProblem, tile: Tile) -> float:
        runtime = self._runtime
        module = problem.module(tile, problem.instance(tile).compile(self._arch), self._arch)
        (kernel,) = runtime.load(module, {}).values()
        assert callable(kernel)
        dims = [typical(size.dim) for size in problem.sizes]
        with ExitStack() as allocations:
            buffers = [self._buffer(typical(nbytes), allocations) for nbytes in problem.nbytes]
            return min(self._round(lambda: kernel(buffers, dims)) for _ in range(_ROUNDS))

    def _buffer(self, nbytes: int, allocations: ExitStack) -> DeviceTensor:
        address = self._device.allocate(max(nbytes, 1))
        allocations.callback(self._device.free, address)
        self._device.driver.fill(address, _FILLER, nbytes)
        return DeviceTensor(address, np.dtype(np.uint8), (nbytes,), nbytes)

    def _round(self, launch: Callable[[], object]) -> float:
        """The seconds of one launch. They are gathered until `close`, so Python is not timed."""
        self._device.open()
        for _ in range(_LAUNCHES):
            launch()
        start = time.perf_counter()
        self._device.close()
        self._device.synchronise()
        return (time.perf_counter() - start) / _LAUNCHES
