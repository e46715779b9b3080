"""Raw memory: allocating it, viewing it as tensors, and finding its address."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from core_ir.errors import RunError
from core_ir.types import MAX_BYTES, Array, TensorType

ALIGNMENT = 64
"""Of constants, and of the tensors in a workspace: a cache line, and the widest vector."""
MAX_ALIGNMENT = 4096
"""Of all that `allocate` returns: the smallest page."""
POISON = 0xFF
"""Bytes of this value are NaN as floats, and -1 or the largest value as integers."""

_HUGE_PAGE = 2 << 20
_CHUNK_BYTES = 1 << 20
_start_of = (ctypes.c_char * 0).from_buffer


class _Window(ctypes.Array[ctypes.c_char]):
    """Memory from some address on, as far as any tensor reaches."""

    _type_, _length_ = ctypes.c_char, MAX_BYTES
    owner: object


def align_up(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def allocate(nbytes: int) -> Array:
    """Allocate zeroed, page-aligned bytes, which are freed when the last view of them dies."""
    # A huge page backs only a whole aligned range, so both ends are rounded.
    alignment = _HUGE_PAGE if nbytes >= _HUGE_PAGE // 2 else MAX_ALIGNMENT
    try:
        pages = mmap.mmap(-1, align_up(nbytes, alignment) + alignment, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise RunError(f"cannot allocate {nbytes} bytes: {error}") from None
    if alignment == _HUGE_PAGE:
        with contextlib.suppress(OSError):  # a kernel may be built without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    start = -address_of(memory) % alignment
    return memory[start : start + nbytes]


def new_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise RunError(f"cannot allocate {dtype}{list(shape)}: {error}") from None


def array_at(address: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: object) -> Array:
    """The dense array at an address. It keeps `owner` alive, which must keep the memory so."""
    window: Any = _Window.from_address(address)
    window.owner = owner
    return np.ndarray(shape, dtype, window)


def view(memory: Array, type_: TensorType, offset: int = 0) -> Array:
    """The tensor of a static type that starts `offset` bytes into dense memory."""
    return np.ndarray(cast(tuple[int, ...], type_.shape), type_.dtype.numpy, memory, offset)


def address_of(array: Array) -> int:
    try:
        return ctypes.addressof(_start_of(array))  # type: ignore[arg-type]
    except TypeError:  # read-only or strided; this way takes five times as long
        return array.ctypes.data


def is_dense(array: Array) -> bool:
    """Whether its memory is what a kernel expects: row-major, aligned, in native byte order."""
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative


def chunks(array: Array) -> Iterator[bytes]:
    """The bytes that a dense copy of `array` would have, a bounded piece at a time."""
    count = _CHUNK_BYTES // array.itemsize
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    native = array.dtype.newbyteorder("=")
    for start in range(0, array.size, count):
        yield flat[start : start + count].astype(native, copy=False).tobytes()
