"""What the JSON formats share. Each is declared as records, which also validate what is read."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, TypeAlias, TypeVar

import msgspec

from core_ir.dim import Dim
from core_ir.dim_text import parse_dim
from core_ir.errors import ArtifactError
from core_ir.types import DType, Origin, TensorType

T = TypeVar("T")

Natural: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
Size: TypeAlias = Natural | str
"""A dimension: an integer, or the text of a symbolic one."""

_ORIGINS_SHOWN = 4


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """A JSON object. A field that has its default value is left out."""


class Tensor(Record, frozen=True):
    """A dense, row-major tensor."""

    dtype: DType
    shape: tuple[Size, ...]

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, tuple(map(_extent, self.shape)))


def described(origins: Sequence[Origin], otherwise: str) -> str:
    """Name the first few ONNX nodes for a message, or say `otherwise` if there are none."""
    shown = ", ".join(map(str, origins[:_ORIGINS_SHOWN])) or otherwise
    hidden = len(origins) - _ORIGINS_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown


class _Versioned(Record, frozen=True):
    version: int


def to_size(dim: Dim) -> int | str:
    return dim if isinstance(dim, int) else str(dim)


@lru_cache(maxsize=4096)
def from_size(size: int | str) -> Dim:
    return size if isinstance(size, int) else parse_dim(size)


def _extent(size: int | str) -> Dim:
    dim = from_size(size)
    if isinstance(dim, int) and dim < 0:
        raise ArtifactError(f"the size {size} is negative")
    return dim


def tensor_fields(type_: TensorType) -> tuple[DType, tuple[Size, ...]]:
    """A type's dtype and shape, as the first arguments of any kind of `Tensor`."""
    return type_.dtype, tuple(map(to_size, type_.shape))


def encode(record: Record) -> bytes:
    return msgspec.json.encode(record)


def decode(data: bytes | memoryview, kind: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ArtifactError(f"{what} is malformed: {error}") from None


def decode_versioned(
    data: bytes | memoryview, kind: type[T], version: int, what: str, oldest: int | None = None
) -> T:
    """Decode an object that has a field `version`, which is read before anything else is.

    With `oldest`, the versions from that one on are read as `version` is.
    """
    if not (oldest or version) <= (found := decode(data, _Versioned, what).version) <= version:
        advice = "upgrade byoc" if found > version else "build the model again"
        raise ArtifactError(
            f"{what} has format version {found}, and this byoc reads version {version}: {advice}"
        )
    return decode(data, kind, what)
