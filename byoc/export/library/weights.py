"""The weights file: a header, and then runs of bytes that the library knows by their offsets.

It holds the model's constants, and all else that grows with the model but is not machine code.
`runtime/weights.c` is its reader.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from core_ir.types import Array
from json_runtime.system.allocation import ALIGNMENT, align_up, chunks

_MAGIC = b"byoc weights 1\n\0"
_HEADER = struct.Struct("<16sQ4Q8x")
"""The magic, the file's size, and the checksum of all that follows the header."""


class Span(NamedTuple):
    offset: int
    nbytes: int


class WeightsFile:
    """Lays out arrays, without copying them."""

    def __init__(self) -> None:
        self._arrays: list[Array] = []
        self._nbytes = _HEADER.size

    def add(self, data: Array | bytes) -> Span:
        array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data
        span = Span(self._nbytes, array.nbytes)
        self._arrays.append(array)
        self._nbytes += align_up(array.nbytes, ALIGNMENT)
        return span

    def header(self) -> bytes:
        """Checksum what was added. The library has a copy of the result, to know its file by."""
        return _HEADER.pack(_MAGIC, self._nbytes, *fletcher4(self.body()))

    def body(self) -> Iterator[bytes]:
        """The bytes after the header, in pieces of whole words."""
        for array in self._arrays:
            for chunk in chunks(array):  # only the last can need padding
                yield chunk + bytes(-len(chunk) % ALIGNMENT)


def fletcher4(pieces: Iterable[bytes]) -> list[int]:
    """Fletcher's checksum as ZFS has it: four running sums of 32-bit words, each of the last.

    Plain C computes it about as fast as it can read memory, which it would not a CRC.
    """
    sums = np.zeros(4, np.uint64)
    for piece in pieces:
        running = np.frombuffer(piece, "<u4").astype(np.uint64)
        for order in range(len(sums)):
            running[:1] += sums[order]
            sums[order] = np.cumsum(running, out=running)[-1]
    return [int(total) for total in sums]
