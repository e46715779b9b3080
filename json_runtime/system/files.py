"""Opening the files that users name, and replacing them in one step."""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

HEAD_BYTES = 1 << 16
LFS_POINTER = b"version https://git-lfs"

_DRAFT = ".byoc-{}.tmp"
_ZIP = rb"PK\x03\x04.{26}"
_OTHER_KINDS = {
    rb"\Z": "empty",
    LFS_POINTER: "a Git LFS pointer: fetch the file itself with `git lfs pull`",
    rb"(?i)\s*<(!doctype|html)": "a web page: its download went wrong",
    rb".{4}TFL3": "a TFLite model: convert it to ONNX",
    _ZIP + rb"[^\0]*/data\.pkl": "a PyTorch checkpoint: export the model with torch.onnx.export",
    rb"\x80[\x02-\x05]": "a pickle, perhaps a PyTorch checkpoint: export the model to ONNX",
    rb'..[\0-\5]\0{5}\{"': "a safetensors file, which holds weights and no graph",
    rb"GGUF": "a GGUF model: export the original to ONNX",
    rb"\x89HDF": "an HDF5 file, perhaps a Keras model: convert it to ONNX",
    rb".{4}ORTM": "in onnxruntime's own format: use the ONNX file that it was made from",
    rb"\x93NUMPY|" + _ZIP + rb"[^\0]*\.npy": "a file of NumPy arrays",
    rb"\x1f\x8b": "compressed with gzip: unpack it",
}


def other_kind(head: bytes) -> str | None:
    """Say what a file that starts so is, if it is a kind often mistaken for a model or artifact."""
    return next((kind for start, kind in _OTHER_KINDS.items() if re.match(start, head, re.S)), None)


def opened(path: Path) -> BinaryIO:
    """Open a regular file to read. A pipe or a device may never end, and cannot be mapped."""
    mode = _checked(path).stat().st_mode
    if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
        raise OSError("it is not a regular file")
    return path.open("rb")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a new file, which takes the place of `path` if the block ends without an exception."""
    target = Path(os.path.realpath(_checked(path)))
    if target.exists() and not target.is_file():
        raise OSError("it is not a regular file")
    _remove_stale_drafts(target.parent)
    with _new_draft(target.parent) as (draft, file):
        if target.exists():
            shutil.copymode(target, draft)
        yield file
        file.flush()
        os.fsync(file.fileno())
        draft.replace(target)


@contextlib.contextmanager
def _new_draft(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """Open a temporary file, with a lock on it which shows that its writer is alive."""
    while True:
        draft = folder / _DRAFT.format(secrets.token_hex(8))
        try:
            with draft.open("x+b") as file:
                with contextlib.suppress(OSError):  # with no locks, none is removed as stale either
                    fcntl.flock(file, fcntl.LOCK_EX)
                if draft.exists():  # unless it was taken for stale just before the lock
                    yield draft, file
                    return
        finally:
            draft.unlink(missing_ok=True)


def _remove_stale_drafts(folder: Path) -> None:
    """Remove the temporary files of writers that were killed."""
    for draft in folder.glob(_DRAFT.format("[0-9a-f]" * 16)):
        with contextlib.suppress(OSError), draft.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()


def reason_of(error: OSError) -> str:
    return error.strerror or str(error)


def _checked(path: Path) -> Path:
    if "\0" in str(path):
        raise OSError("a path cannot hold a null character")
    return path
