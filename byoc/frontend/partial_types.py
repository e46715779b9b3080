"""The types of opaque results, of which inference or the file may tell only a part."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnx import TensorShapeProto, TypeProto

from byoc.frontend.protos import dtype_of
from core_ir.dim import Dim
from core_ir.errors import UnsupportedError
from core_ir.types import DType, TensorType

_UNTOLD = "neither inference nor the model's value_info tells"


@dataclass(frozen=True)
class PartialType:
    """A type with None for whatever is unknown."""

    dtype: DType | None = None
    shape: tuple[Dim | None, ...] | None = None
    unsupported: str = ""
    """Why no value of the IR can have it."""

    @classmethod
    def of(cls, proto: TypeProto | None, sizes: Mapping[str, Dim]) -> PartialType:
        """Read ONNX's form. A size that has a name outside `sizes` is unknown."""

        def extent(dim: TensorShapeProto.Dimension) -> Dim | None:
            is_number = dim.HasField("dim_value") and dim.dim_value >= 0
            return dim.dim_value if is_number else sizes.get(dim.dim_param)

        if proto is None or proto.WhichOneof("value") is None:
            return cls()
        if not proto.HasField("tensor_type"):
            return cls(unsupported="it is not a tensor")
        tensor = proto.tensor_type
        shape = tuple(map(extent, tensor.shape.dim)) if tensor.HasField("shape") else None
        try:
            return cls(dtype_of(tensor.elem_type) if tensor.elem_type else None, shape)
        except UnsupportedError as error:
            return cls(unsupported=str(error))

    @property
    def has_rank(self) -> bool:
        """Whether it lacks sizes at most."""
        return not self.unsupported and self.dtype is not None and self.shape is not None

    @property
    def problem(self) -> str:
        """Why it is no `TensorType`, or nothing if it is."""
        if not self.has_rank:
            return self.unsupported or f"{_UNTOLD} its {'rank' if self.dtype else 'type'}"
        unknown = [axis for axis, dim in enumerate(self.shape or ()) if dim is None]
        return f"{_UNTOLD} the size of axis {unknown[0]}" if unknown else ""

    def completed(self, sizes: tuple[Dim, ...] = ()) -> TensorType:
        """The type, with the extent of each unknown axis from `sizes`."""
        assert self.dtype is not None and self.shape is not None  # noqa: PT018
        shape = (sizes[axis] if dim is None else dim for axis, dim in enumerate(self.shape))
        return TensorType(self.dtype, tuple(shape))

    def or_else(self, other: PartialType) -> PartialType:
        """Fill in what is unknown from other evidence."""
        shape = other.shape if self.shape is None else self.shape
        if shape is not None and other.shape is not None and len(shape) == len(other.shape):
            shape = tuple(b if a is None else a for a, b in zip(shape, other.shape, strict=True))
        return PartialType(self.dtype or other.dtype, shape, self.unsupported or other.unsupported)

    def without_sizes(self) -> PartialType:
        return replace(self, shape=self.shape and (None,) * len(self.shape))
