"""The container of an artifact: a zip file whose members map into memory.

Members are stored uncompressed, each at a multiple of `ALIGNMENT`. The CRC-32s of a zip cover the
members alone, so the file ends in a comment, the seal, with the CRC-32 of every byte before it.
"""

import contextlib
import mmap
import os
import struct
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32

from core_ir.errors import ArtifactError
from json_runtime.system.allocation import ALIGNMENT
from json_runtime.system.files import HEAD_BYTES, opened, other_kind, reason_of, replacing

_MAGIC = b"PK\x03\x04"
_SEAL = b"byoc crc32=%08x"
_SEAL_BYTES = len(_SEAL % 0)
_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends in the lengths of the name and of the extras
_ZIP64_EXTRA_BYTES = 20
_PADDING_EXTRA = struct.Struct("<HHH")  # its id, its length and the alignment; zeros follow
_PADDING_ID = 0xD935
_READ_BYTES = 1 << 20


def write_archive(path: Path, members: Mapping[str, Iterable[bytes]]) -> None:
    """Stream the members into a file, which replaces `path` only once it is whole."""
    try:
        with replacing(path) as file:
            with zipfile.ZipFile(file, "w") as archive:
                for name, pieces in members.items():
                    info = _aligned_member(name, file.tell())
                    with archive.open(info, "w", force_zip64=True) as member:
                        member.writelines(pieces)
                archive.comment = _SEAL % 0
            _seal(file)
    except OSError as error:
        raise ArtifactError(f"cannot write {path}: {reason_of(error)}") from None


def is_artifact(path: Path) -> bool:
    """Whether a file is meant as an artifact, by its suffix or its start. It may be damaged."""
    with contextlib.suppress(OSError), opened(path) as file:
        if file.read(len(_MAGIC)) == _MAGIC:
            return True
    return path.suffix == ".byoc"


def read_archive(path: Path) -> dict[str, memoryview]:
    """Map a file, check every byte of it, and return read-only views of its members."""
    try:
        with opened(path) as file:
            head = file.read(HEAD_BYTES)
            if (kind := other_kind(head)) or not head.startswith(_MAGIC):
                raise ArtifactError(f"it is not a byoc artifact{f', but {kind}' if kind else ''}")
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            contents = memoryview(mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ))
            members = _members(file, contents)
    except OSError as error:
        raise ArtifactError(reason_of(error)) from None
    if contents[-_SEAL_BYTES:] != _SEAL % crc32(contents[:-_SEAL_BYTES]):
        raise ArtifactError("it was altered after it was saved, or is not a byoc artifact")
    return members


def _aligned_member(name: str, position: int) -> zipfile.ZipInfo:
    info = zipfile.ZipInfo(name)  # its date is fixed, so that equal builds give equal files
    info.external_attr = 0o644 << 16
    header = _LOCAL_HEADER.size + len(name) + _PADDING_EXTRA.size + _ZIP64_EXTRA_BYTES
    padding = -(position + header) % ALIGNMENT
    info.extra = _PADDING_EXTRA.pack(_PADDING_ID, 2 + padding, ALIGNMENT) + bytes(padding)
    return info


def _seal(file: BinaryIO) -> None:
    """Write the checksum of all that comes before it into the file's last bytes."""
    end = file.seek(-_SEAL_BYTES, os.SEEK_END)
    file.seek(0)
    checksum = 0
    while piece := file.read(min(_READ_BYTES, end - file.tell())):
        checksum = crc32(piece, checksum)
    file.write(_SEAL % checksum)


def _members(file: BinaryIO, contents: memoryview) -> dict[str, memoryview]:
    try:
        with zipfile.ZipFile(file) as archive:
            return {info.filename: _member(info, contents) for info in archive.infolist()}
    except (zipfile.BadZipFile, NotImplementedError, OverflowError, ValueError, struct.error):
        raise ArtifactError("it is truncated or damaged") from None


def _member(info: zipfile.ZipInfo, contents: memoryview) -> memoryview:
    if info.compress_type != zipfile.ZIP_STORED:
        raise ArtifactError(f"its member {info.filename!r} is compressed, so byoc did not write it")
    start = info.header_offset + _LOCAL_HEADER.size
    start += sum(_LOCAL_HEADER.unpack_from(contents, info.header_offset))
    data = contents[start : start + info.file_size]
    if len(data) != info.file_size or crc32(data) != info.CRC:
        raise ArtifactError(f"its member {info.filename!r} is damaged")
    return data
