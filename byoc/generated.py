"""What a backend's `codegen` returns."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from core_ir.dim import Dim
from core_ir.graph import Origin
from core_ir.types import Array, TensorType
from json_runtime.module import RuntimeModule
from json_runtime.system.allocation import chunks

__all__ = [
    "Argument",
    "Generated",
    "KernelCall",
    "NamedConstant",
    "Param",
    "Result",
    "Temporary",
    "derived_name",
]


@dataclass(frozen=True)
class Param:
    """The region's parameter at this position. Kernels only read it."""

    position: int


@dataclass(frozen=True)
class Result:
    """The region's result at this position."""

    position: int


@dataclass(frozen=True)
class NamedConstant:
    """One of `Generated.constants`."""

    name: str


@dataclass(frozen=True, eq=False)
class Temporary:
    """Memory that lives from the first call that names it to the last. The planner places it."""

    nbytes: Dim
    alignment: int = 64


Argument: TypeAlias = Param | Result | NamedConstant | Temporary


@dataclass(frozen=True)
class KernelCall:
    """One step of a region."""

    symbol: str
    arguments: tuple[Argument, ...]
    dims: tuple[Dim, ...] = ()
    origins: tuple[Origin, ...] = ()
    in_place: tuple[tuple[int, int], ...] = ()
    """Pairs `(written, read)` of positions in `arguments`, of equal size, for which the kernel is
    right even if both are the same memory. Link makes them so where nothing later needs `read`."""
    copies: tuple[int, int] | None = None
    """`(written, read)`, if it only copies the bytes of a `Param` to a `Result` that no other call
    writes. Link drops the call where the one can be a view of the other."""


@dataclass(frozen=True)
class Generated:
    """The code and constants for all the regions of one target."""

    modules: Sequence[RuntimeModule]
    constants: Mapping[str, Array] = field(default_factory=dict)
    """What the modules and calls name: the model's own constants, or ones made from them."""
    calls: Mapping[str, Sequence[KernelCall]] = field(default_factory=dict)
    """The steps of a region, by its name. A region that is absent is one call of the symbol with
    its name, on its parameters and then its results, with `Function.sizes` as its dims."""
    baked: frozenset[str] = frozenset()
    """The model's constants that went into code or into other constants. One that a region reads
    and its code never names counts as baked without being listed."""


def derived_name(source: str, data: Array) -> str:
    """Name dense data that was made from the constant `source`, by a digest of its contents."""
    return f"{source}#{array_digest(data).hex()[:12]}"


def array_digest(array: Array) -> bytes:
    digest = hashlib.sha256(str(TensorType.of(array)).encode())
    for chunk in chunks(array):
        digest.update(chunk)
    return digest.digest()
