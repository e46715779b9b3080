"""A `Generated` on the shelves. Its arrays are entries of their own, named by their contents."""

from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec
import numpy as np

from byoc.cache.digests import array_digest
from byoc.cache.disk import DiskCache
from byoc.cache.upkeep import size_limit
from byoc.generated import Argument, Generated, KernelCall, NamedConstant, Param, Result, Temporary
from byoc.program.target_code import same_constant
from core_ir.dim import Dim
from core_ir.dim_text import parse_dim
from core_ir.graph import Constant, Origin
from core_ir.types import Array, DType
from json_runtime.module import RuntimeModule

_REGIONS, _WEIGHTS = DiskCache("regions"), DiskCache("weights")
_SMALL_BYTES = 4096
"""An array of at most this size is kept in its region's entry."""


class _Call(msgspec.Struct, array_like=True):
    symbol: str
    arguments: list[tuple[Literal["param", "result", "constant", "temporary"], int]]
    """Each is a kind and a position: in the region's signature, or in the entry's tables."""
    dims: list[str]
    origins: tuple[Origin, ...]
    in_place: tuple[tuple[int, int], ...]
    copies: tuple[int, int] | None


class _Made(msgspec.Struct, array_like=True):
    dtype: DType
    shape: tuple[int, ...]
    data: bytes
    """Its bytes if it is small, and else their key."""
    is_small: bool


class _Entry(msgspec.Struct):
    modules: list[RuntimeModule]
    constants: list[tuple[str, _Made | None]]
    """None stands for the model's own constant of that name."""
    temporaries: list[tuple[str, int]]
    calls: dict[str, list[_Call]]
    baked: frozenset[str]


def remember(key: object, generated: Generated, weights: Mapping[str, Constant]) -> None:
    """`generated` must have passed `TargetCode`'s checks. `weights` are the model's."""
    made = {n: x for n, x in generated.constants.items() if not _is_own(x, weights.get(n))}
    if sum(array.nbytes for array in made.values()) > size_limit() // 2:
        return
    calls = [call for each in generated.calls.values() for call in each]
    temporaries = dict.fromkeys(a for c in calls for a in c.arguments if isinstance(a, Temporary))
    positions: dict[Argument, int] = {t: n for n, t in enumerate(temporaries)}
    positions |= {NamedConstant(name): n for n, name in enumerate(generated.constants)}
    entry = _Entry(
        list(generated.modules),
        [(name, _stored(made[name]) if name in made else None) for name in generated.constants],
        [(str(temporary.nbytes), temporary.alignment) for temporary in temporaries],
        {name: [_spelled(c, positions) for c in each] for name, each in generated.calls.items()},
        generated.baked,
    )
    _REGIONS.remember(key, entry)


def recall(key: object, weights: Mapping[str, Constant]) -> Generated | None:
    if (entry := _REGIONS.recall(key, _Entry)) is None:
        return None
    constants = {}
    for name, made in entry.constants:
        if (array := weights[name].data if made is None else _restored(made)) is None:
            return None
        constants[name] = array
    names = [NamedConstant(name) for name in constants]
    temporaries = [Temporary(_dim(nbytes), alignment) for nbytes, alignment in entry.temporaries]
    calls = {r: [_read(c, names, temporaries) for c in each] for r, each in entry.calls.items()}
    return Generated(entry.modules, constants, calls, entry.baked)


def _is_own(array: Array, weight: Constant | None) -> bool:
    return weight is not None and same_constant(array, weight.data)


def _stored(array: Array) -> _Made:
    dtype = DType.of(array.dtype)
    flat = np.ascontiguousarray(array, dtype.numpy).reshape(-1)
    if flat.nbytes <= _SMALL_BYTES:
        return _Made(dtype, array.shape, flat.tobytes(), is_small=True)
    key = array_digest(flat)
    if _WEIGHTS.read(key) is None:
        _WEIGHTS.write(key, flat.view(np.uint8).data)
    return _Made(dtype, array.shape, key, is_small=False)


def _restored(made: _Made) -> Array | None:
    data = made.data if made.is_small else _WEIGHTS.read(made.data)
    return None if data is None else np.frombuffer(data, made.dtype.numpy).reshape(made.shape)


def _spelled(call: KernelCall, positions: Mapping[Argument, int]) -> _Call:
    spelled = _Call(
        call.symbol, [], list(map(str, call.dims)), call.origins, call.in_place, call.copies
    )
    for argument in call.arguments:
        match argument:
            case Param(position):
                spelled.arguments.append(("param", position))
            case Result(position):
                spelled.arguments.append(("result", position))
            case NamedConstant():
                spelled.arguments.append(("constant", positions[argument]))
            case Temporary():
                spelled.arguments.append(("temporary", positions[argument]))
    return spelled


def _read(
    call: _Call, constants: Sequence[NamedConstant], temporaries: Sequence[Temporary]
) -> KernelCall:
    def argument(kind: str, position: int) -> Argument:
        if kind in ("param", "result"):
            return Param(position) if kind == "param" else Result(position)
        return constants[position] if kind == "constant" else temporaries[position]

    arguments = tuple(argument(*each) for each in call.arguments)
    dims = tuple(map(_dim, call.dims))
    return KernelCall(call.symbol, arguments, dims, call.origins, call.in_place, call.copies)


def _dim(text: str) -> Dim:
    return int(text) if text.isdecimal() else parse_dim(text)
