"""The constant store: each distinct run of bytes once, and names that point into it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from zlib_ng.zlib_ng import crc32

from core_ir.types import Array, TensorType
from json_runtime.format.records import Natural, Tensor, tensor_fields
from json_runtime.system.allocation import (
    ALIGNMENT,
    address_of,
    align_up,
    allocate,
    chunks,
    is_dense,
    view,
)


class StoredConstant(Tensor, frozen=True):
    blob: Natural
    """The position of its bytes in the store."""


@dataclass(frozen=True, eq=False)
class ConstantStore:
    entries: Mapping[str, StoredConstant]
    blobs: Sequence[Array]
    """Each stands for its bytes in row-major order, whatever its type and strides."""

    @classmethod
    def of(cls, arrays: Mapping[str, Array]) -> ConstantStore:
        """Store the arrays without copying them."""
        entries: dict[str, StoredConstant] = {}
        blobs: list[Array] = []
        alike: dict[tuple[int, int], list[int]] = {}
        for name, array in arrays.items():
            candidates = alike.setdefault((array.nbytes, _checksum(array)), [])
            blob = next((i for i in candidates if same_bytes(blobs[i], array)), len(blobs))
            if blob == len(blobs):
                candidates.append(blob)
                blobs.append(array)
            entries[name] = StoredConstant(*tensor_fields(TensorType.of(array)), blob)
        return cls(entries, blobs)

    @cached_property
    def types(self) -> Mapping[str, TensorType]:
        return {name: entry.type for name, entry in self.entries.items()}

    @property
    def nbytes(self) -> int:
        return sum(blob.nbytes for blob in self.blobs)

    def bind(self, replacements: Mapping[str, Array]) -> dict[str, Array]:
        """Get every constant as runtimes want it: read-only, dense and aligned.

        A blob is copied only if it is not so already. A replacement always is, since its owner may
        change it later.
        """
        kept = {name: e.blob for name, e in self.entries.items() if name not in replacements}
        blobs = {position: self.blobs[position] for position in kept.values()}
        unfit = [
            i for i, blob in blobs.items() if not is_dense(blob) or address_of(blob) % ALIGNMENT
        ]
        blobs.update(zip(unfit, _aligned_copies([blobs[i] for i in unfit]), strict=True))
        bound = {name: view(blobs[position], self.types[name]) for name, position in kept.items()}
        bound.update(zip(replacements, _aligned_copies([*replacements.values()]), strict=True))
        for array in bound.values():
            array.flags.writeable = False
        return bound


def same_bytes(a: Array, b: Array) -> bool:
    """Equality by bits, so that NaN equals itself and 0.0 differs from -0.0."""
    if a.__array_interface__ == b.__array_interface__:
        return True
    return a.nbytes == b.nbytes and all(x == y for x, y in zip(chunks(a), chunks(b), strict=True))


def _checksum(array: Array) -> int:
    checksum = 0
    for chunk in chunks(array):
        checksum = crc32(chunk, checksum)
    return checksum


def _aligned_copies(arrays: Sequence[Array]) -> list[Array]:
    memory = allocate(sum(align_up(array.nbytes, ALIGNMENT) for array in arrays))
    copies, offset = [], 0
    for array in arrays:
        copies.append(view(memory, TensorType.of(array), offset))
        copies[-1][...] = array
        offset += align_up(array.nbytes, ALIGNMENT)
    return copies
