"""The tiles that there are, and choosing one: by a heuristic, or by timing real launches."""

import logging
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import cached_property

from byoc.cache import DiskCache
from byoc.provisional import track
from byoc_cutlass.device import CudaDevice
from byoc_cutlass.instances import MULTIPROCESSORS, Instance, Precision
from byoc_cutlass.modules import DeviceKernel
from byoc_cutlass.problems import WIDE_ACCESS, GemmProblem, Tile
from core_ir.dim import Dim, evaluate, symbols
from core_ir.errors import ArtifactError, OptionError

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
_CANDIDATES["bf16"] = _CANDIDATES["fp16"]
log = logging.getLogger("byoc.cutlass")
_TILES = DiskCache("cutlass-tiles")
_FILLER = 0x3C
"""A byte that makes an ordinary number of each element type."""
_LAUNCHES, _ROUNDS = 16, 5
"""The first two rounds load the code and make its graph, and so are never the fastest."""


def candidates(problem: GemmProblem) -> tuple[Tile, ...]:
    """The tiles to choose from, largest first.

    Narrow accesses take a predicate each, which leaves a large tile short of registers.
    """
    tiles = _CANDIDATES[problem.precision]
    return tiles if min(problem.alignments) == WIDE_ACCESS[problem.precision] else tiles[-1:]


def narrow_tile(problem: GemmProblem) -> Tile:
    """The tile of a run whose open sizes turn out not to be aligned."""
    return _CANDIDATES[problem.precision][-1]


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
        self._headers: dict[Instance, list[int]] = {}

    def best(self, problem: GemmProblem) -> Tile:
        tiles = candidates(problem)
        key = (self._arch, repr(problem), tiles)
        best = _TILES.recall(key, Tile) if len(tiles) > 1 else tiles[0]
        if best is None:
            seconds = {tile: self._seconds(problem, tile) for tile in tiles}
            log.debug("%s %s: %s", problem.template, problem.parameters, seconds)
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

    def _seconds(self, problem: GemmProblem, tile: Tile) -> float:
        launches = problem.launches(tile, narrow_tile(problem), self._arch)
        nbytes = list(map(typical, (*problem.nbytes, launches.scratch_bytes)))
        with ExitStack() as allocations:
            addresses = [self._buffer(each, allocations) for each in nbytes]
            calls = [
                (
                    self._header(instance),
                    [addresses[n] for n in buffers],
                    [*map(typical, (blocks, *scalars)), *(nbytes[n] for n in buffers)],
                )
                for instance, blocks, buffers, scalars in launches.each
                if typical(blocks)
            ]
            return min(self._round(calls) for _ in range(_ROUNDS))

    def _header(self, instance: Instance) -> list[int]:
        if instance not in self._headers:
            kernel = DeviceKernel.of(instance.module(self._arch))
            self._headers[instance] = self._device.load(kernel)
        return self._headers[instance]

    def _buffer(self, nbytes: int, allocations: ExitStack) -> int:
        address = self._device.allocate(max(nbytes, 1))
        allocations.callback(self._device.free, address)
        self._device.fill(address, _FILLER, nbytes)
        return address

    def _round(self, calls: Sequence[tuple[list[int], list[int], list[int]]]) -> float:
        """The seconds of one solution. Launches wait in the queue, so Python is not timed."""
        for call in [*calls] * _LAUNCHES:
            self._device.queue.record(*call)
        start = time.perf_counter()
        self._device.synchronise()
        return (time.perf_counter() - start) / _LAUNCHES
