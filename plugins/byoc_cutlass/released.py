"""Reading the `cuda` modules of artifact format 2, whose launches have their sizes as text."""

import zlib
from collections.abc import Sequence
from typing import Any

import msgspec

from byoc_cutlass.modules import LARGEST_INT, NO_LIMIT, DeviceKernel, capability_of, float_bits
from core_ir.errors import ArtifactError
from json_runtime import DeviceTensor, RuntimeModule
from json_runtime.provisional import SizeResolver, symbols_in


class ReleasedLaunch:
    """A module that is compressed MessagePack. Each of its parameters is a tagged record."""

    def __init__(self, module: RuntimeModule) -> None:
        try:
            self._read(msgspec.msgpack.decode(zlib.decompress(module.data)), module.messages)
        except (zlib.error, msgspec.DecodeError, LookupError, TypeError, ValueError) as error:
            names = ", ".join(module.symbols)
            raise ArtifactError(f"the CUDA module of {names} is malformed: {error}") from None

    def arguments(
        self, tensors: Sequence[DeviceTensor], dims: Sequence[int]
    ) -> tuple[list[DeviceTensor], list[int]]:
        """Turn a call's buffers and dims into those that `kernel` takes."""
        sizes = SizeResolver(dict(zip(self._symbols, dims, strict=True)))
        buffers = [tensors[position] for position in self._positions]
        return buffers, [*map(sizes.value, self._dims), *(each.nbytes for each in buffers)]

    def _read(self, fields: dict[str, Any], messages: tuple[str, ...]) -> None:
        parameters = fields["parameters"]
        scalars = [each for each in parameters if each["type"] in ("Integer", "Real")]
        self._positions = [each["position"] for each in parameters if each["type"] == "Pointer"]
        self._symbols = [symbol for size in fields["sizes"] for symbol in symbols_in([size])]
        self._dims = [fields["grid"][0], *map(_dim_of, scalars)]
        self.kernel = DeviceKernel(
            *(capability_of(fields["arch"]), fields["cubin"], fields["ptx"], fields["entry"]),
            *(fields["block"][0], fields["shared_bytes"]),
            (fields.get("largest_argument") or NO_LIMIT,) * len(self._positions),
            tuple(LARGEST_INT if _is_int32(each) else NO_LIMIT for each in scalars),
            messages,
        )


def _dim_of(scalar: dict[str, Any]) -> Any:
    if scalar["type"] == "Integer":
        return scalar["value"]
    return float_bits(scalar["value"])


def _is_int32(scalar: dict[str, Any]) -> bool:
    return (scalar["type"], scalar["bits"]) == ("Integer", 32)
