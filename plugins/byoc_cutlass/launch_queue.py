"""The queue of launches: int64s that a region's calls fill, and that the device then submits.

A record starts with CUDA's own description of a kernel node. So a queue that comes again, word for
word, can be replayed as a graph of its records. `launcher.py` is the native code that does what
`LaunchQueue` does here.
"""

import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any

from byoc_cutlass.driver import Driver
from byoc_cutlass.modules import Header
from core_ir.errors import RunError

TOO_LARGE = "a size or a tensor is too large for its kernel on the GPU, which counts in 32 bits"
STATUS_BYTES = 4


class Queue(IntEnum):
    """The words of a queue."""

    END = 0
    """Where the next record goes."""
    ERROR = 1
    """The status of a launch that failed. Nothing more is launched until the device clears it."""
    LAUNCH = 2
    """The address of `cuLaunchKernelEx`."""
    CONFIG = 3
    """A `CUlaunchConfig`, whose first words are those of a record from `Record.GRID` on."""
    STREAM = 7
    RECORDS = 10
    FULL = 1 << 17
    """Beyond this, the queue is submitted before it takes another record."""
    WORDS = FULL + (1 << 14)
    """The rest holds a record with all the parameters that CUDA allows."""


class Record(IntEnum):
    """The words of one launch. The first nine are a `CUDA_KERNEL_NODE_PARAMS`."""

    FUNCTION = 0
    GRID = 1
    """Seven 32-bit numbers: the grid, the block, and the bytes of shared memory."""
    PARAMETERS = 5
    """The address of the pointers."""
    COUNT = 9
    POINTERS = 10
    """To each of `COUNT` values. Those come next, and then the bytes that each gives a right to,
    which only the simulator reads."""


GEOMETRY_WORDS = Record.PARAMETERS - Record.GRID
HIGH_ONE = 1 << 32


class LaunchQueue:
    """A queue's memory. It also records and submits, for an artifact that has no launcher."""

    def __init__(self, driver: Driver, stream: int) -> None:
        self._driver = driver
        self._words: Any = (ctypes.c_int64 * Queue.WORDS)()
        self.address = ctypes.addressof(self._words)
        self._words[Queue.END], self._words[Queue.STREAM] = Queue.RECORDS, stream
        self._words[Queue.LAUNCH] = int.from_bytes(driver.function("cuLaunchKernelEx"), "little")
        self.submit: Callable[[], object] = self._launch
        """Launches all that is recorded. The runtime puts its launcher here."""

    @property
    def contents(self) -> memoryview:
        return memoryview(self._words)[Queue.RECORDS : self._words[Queue.END]].cast("B")

    @property
    def is_clear(self) -> bool:
        return self._words[Queue.END] == Queue.RECORDS and not self._words[Queue.ERROR]

    @property
    def has_several(self) -> bool:
        """Whether it has more than one launch to make."""
        return not self._words[Queue.ERROR] and any(itertools.islice(self.records(), 1, 2))

    def records(self) -> Iterator[int]:
        """The position of each."""
        at = Queue.RECORDS.value
        while at < self._words[Queue.END]:
            yield at
            at += Record.POINTERS + 3 * self._words[at + Record.COUNT]

    def record(self, header: Sequence[int], addresses: Sequence[int], dims: Sequence[int]) -> None:
        """Add the launch that a call stands for, given the header of its loaded module."""
        if self._words[Queue.END] > Queue.FULL:
            self._launch()
        if any(dim > limit for dim, limit in zip(dims, header[Header.LIMITS :], strict=True)):
            raise RunError(TOO_LARGE)
        blocks, scalars, at = dims[0], header[Header.SCALARS], self._words[Queue.END]
        if blocks <= 0:
            return
        values = [*addresses, *dims[1 : 1 + scalars], header[Header.STATUS]]
        count, pointers = len(values), self.address + 8 * (at + Record.POINTERS)
        words = [
            *(header[Header.FUNCTION], blocks + HIGH_ONE, 1 + header[Header.THREADS] * HIGH_ONE),
            *(1 + HIGH_ONE, header[Header.SHARED_BYTES], pointers, 0, 0, 0, count),
            *range(pointers + 8 * count, pointers + 16 * count, 8),
            *values,
            *(*dims[1 + scalars :], *[0] * scalars, STATUS_BYTES if values[-1] else 0),
        ]
        self._words[at : at + len(words)] = words
        self._words[Queue.END] = at + len(words)

    def clear(self) -> None:
        """Empty the queue. If a launch from it has failed, raise."""
        status, self._words[Queue.ERROR] = self._words[Queue.ERROR], 0
        self._words[Queue.END] = Queue.RECORDS
        self._driver.check("cuLaunchKernelEx", status)

    def _launch(self) -> None:
        words, launch = self._words, self._driver.function("cuLaunchKernelEx")
        for at in self.records():
            words[Queue.CONFIG : Queue.STREAM] = words[at + Record.GRID : at + Record.PARAMETERS]
            node = words[at + Record.FUNCTION], words[at + Record.PARAMETERS]
            config = self.address + 8 * Queue.CONFIG
            words[Queue.ERROR] = words[Queue.ERROR] or launch(config, *node, 0)
        words[Queue.END] = Queue.RECORDS
