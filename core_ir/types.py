"""Element types and tensor types."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from core_ir.dim import Dim, product
from core_ir.errors import ModelError, UnsupportedError

__all__ = ["HOST", "Array", "DType", "Shape", "TensorType"]

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[Dim, ...]

HOST = "cpu"
"""The device that the executor runs on, and that holds a model's inputs and outputs."""
MAX_RANK = 32
MAX_BYTES = 1 << 40
"""Of one tensor, stored or not. So no index, stride or offset comes near overflowing."""
MAX_REPEATS = 1 << 30
"""The elements of a constant whose file does not spell them all out. A build stores them all."""


class DType(StrEnum):
    """An element type. It equals its NumPy name: `DType.FLOAT32 == "float32"`."""

    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    @classmethod
    def of(cls, dtype: DTypeLike) -> DType:
        name = np.dtype(dtype).name
        try:
            return cls(name)
        except ValueError:
            raise UnsupportedError(f"the element type {name} is not supported") from None

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(self.value)

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return self.numpy.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.numpy.kind in "iu"

    @property
    def is_signed(self) -> bool:
        """Whether it has negative values."""
        return self.numpy.kind in "if"


@dataclass(frozen=True)
class TensorType:
    """An element type and a shape."""

    dtype: DType
    shape: Shape

    @classmethod
    def of(cls, array: Array) -> TensorType:
        return cls(DType.of(array.dtype), array.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    @property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.shape)

    def require_within_limits(self) -> None:
        """Check the rank and the size. 0 or a symbol counts as 1: the others still make strides."""
        require_rank(len(self.shape))
        fixed = (dim for dim in self.shape if isinstance(dim, int) and dim)
        if math.prod(fixed) * self.dtype.itemsize > MAX_BYTES:
            raise ModelError(f"a tensor {self} is too large: the limit is {MAX_BYTES} bytes")

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def require_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise ModelError(f"a tensor cannot have rank {rank}: the limit is {MAX_RANK}")


class Typed:
    """Short spellings for anything that has a tensor type."""

    type: TensorType

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)


@dataclass(frozen=True)
class Origin:
    """A node of the ONNX file."""

    node: str
    """Its name, made unique if it was not."""
    op: str

    def __str__(self) -> str:
        return f"{self.op} {self.node!r}"


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's file says of itself, under onnxruntime's names."""

    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)
