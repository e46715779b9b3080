"""Telling whether a weight has changed, mostly without reading it.

PyTorch's version counter misses writes through `.data`. So a storage is marked copy-on-write, which
any write undoes at no cost when nothing else shares it, and is read only if the mark has gone.
"""

import weakref
from contextlib import suppress

import numpy as np
import torch
from zlib_ng import zlib_ng

_checksums: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
"""Of each storage when it was marked. There is one mark, so all graphs share this."""


def fingerprint(tensor: torch.Tensor) -> tuple[int, int]:
    """Identify a tensor's contents among those of its shape and strides."""
    storage = tensor.untyped_storage()
    # A storage stops being resizable once NumPy shares it, and NumPy's writes leave the mark.
    is_untouched = torch._C._is_cow_tensor(tensor) and storage.resizable()
    if not is_untouched or storage not in _checksums:
        _checksums[storage] = _checksum(storage)
        if storage.resizable():
            with suppress(RuntimeError):  # not PyTorch's own memory: it is read every time
                torch._lazy_clone(tensor)
    return _checksums[storage], tensor.storage_offset()


def _checksum(storage: torch.UntypedStorage) -> int:
    as_bytes = torch.empty(0, dtype=torch.uint8).set_(storage)
    return zlib_ng.crc32(np.from_dlpack(as_bytes))
