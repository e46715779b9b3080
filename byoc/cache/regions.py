"""The cache of generated code: compiling only the regions that no earlier build has compiled.

The result must be what `codegen` would give for all of them. So regions have an entry each only
where their code has been seen to come apart, and otherwise share one, which any change misses.
Large arrays are entries of their own, named by their contents.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict

import msgspec
import numpy as np

from byoc import registry
from byoc.backend import Backend
from byoc.cache.disk import DiskCache, is_enabled, key_of, size_limit
from byoc.cache.provenance import UnknownProvenanceError, outside_reads, provenance
from byoc.generated import (
    Argument,
    Generated,
    KernelCall,
    NamedConstant,
    Param,
    Result,
    Temporary,
    array_digest,
)
from byoc.program.target_code import TargetCode, same_constant
from core_ir.graph import Constant, Function, IRModule, Origin, Value
from core_ir.structure import structure_digest
from core_ir.types import Array, DType
from json_runtime.format.records import from_size
from json_runtime.module import RuntimeModule
from json_runtime.plugin.errors import blaming

log = logging.getLogger(__name__)
Codegen = Callable[[IRModule], Generated]

_REGIONS, _WEIGHTS = DiskCache("regions"), DiskCache("weights")
_SMALL_BYTES = 4096
"""An array of at most this size is kept in its region's entry."""


def generate_missing(backend: Backend, module: IRModule, codegen: Codegen) -> Generated:
    """Return what `codegen(module)` would, calling it only on regions that are not cached."""
    if not is_enabled() or (identity := identity_of(backend)) is None:
        return codegen(module)
    digests = RegionDigests()
    keys = {region: (identity, digests.of(region)) for region in module.regions}
    joint_key = ("together", *keys.values())
    if together := recall(joint_key, module.constants):
        log.info("all %d regions are in the cache", len(keys))
        return together
    hits = [found for r, key in keys.items() if (found := recall(key, r.constants))]
    served = {name for hit in hits for name in hit.calls}
    missed = [region for region in keys if region.name not in served]
    log.info("%d of %d regions are in the cache", len(hits), len(keys))
    if not missed:
        return _joined(hits) or codegen(module)

    with outside_reads() as reads:
        fresh = codegen(IRModule({region.name: region for region in missed}) if hits else module)
    is_known = not reads and identity_of(backend) == identity
    if not hits and not is_known:
        log.info("not cached: %s", next(iter(reads), "its code has changed"))
        return fresh
    code = TargetCode(backend.name, fresh, missed)
    parts = _split_by_region(code, missed)
    whole = parts and _joined([*hits, *parts])
    if hits and not whole:
        return codegen(module)
    if is_known and parts and (hits or _has_separate_modules(parts)):
        for region, part in zip(missed, parts, strict=True):
            remember(keys[region], part, region.constants)
    elif is_known:
        remember(joint_key, code.of(missed), module.constants)
    return whole if hits and whole else fresh


def identity_of(backend: Backend) -> str | None:
    """Digest all that a backend's code depends on, regions apart. None if that is unknown."""
    try:
        plugin = next((p for p in registry.plugins() if p.backend is type(backend)), None)
        if plugin is None or plugin.package is None:
            raise UnknownProvenanceError(
                "it is not installed, so its source does not tell all its state"
            )
        with blaming(backend.name, "making its cache key"):
            own = backend.cache_key()
        if own is None:
            raise UnknownProvenanceError("its cache_key is None")
        code = provenance(type(backend), [registry.DISTRIBUTION, plugin.package])
    except (UnknownProvenanceError, OSError) as error:
        log.info("not cached: %s", error)
        return None
    return key_of([backend.name, repr(asdict(backend.options)), str(own), code])


def _split_by_region(code: TargetCode, regions: Sequence[Function]) -> list[Generated] | None:
    """Split generated code by region. None if a share would hold what only another needs."""
    parts = [code.of([region]) for region in regions]
    readers = Counter(name for region in regions for name in region.constants)
    for region, part in zip(regions, parts, strict=True):
        called = {call.symbol for call in part.calls[region.name]}
        if not all(called.issuperset(module.symbols) for module in part.modules):
            return None
        # Of a weight that several read, nothing says which of them baked it.
        if any(readers[name] > 1 and name in part.constants for name in part.baked):
            return None
    return parts


def _has_separate_modules(parts: Sequence[Generated]) -> bool:
    """Whether the regions' modules differ, which shows that the backend keeps them apart.
    If all regions are alike, a backend that puts all in one module looks like any other."""
    return len({frozenset(s for m in part.modules for s in m.symbols) for part in parts}) > 1


def _joined(parts: Sequence[Generated]) -> Generated | None:
    """Merge generated code. None if one name stands for different things in two parts."""
    modules: dict[str, RuntimeModule] = {}
    constants: dict[str, Array] = {}
    for part in parts:
        if any(modules.setdefault(s, m) != m for m in part.modules for s in m.symbols):
            return None
        for name, array in part.constants.items():
            if not same_constant(constants.setdefault(name, array), array):
                return None
    return Generated(
        list({id(module): module for module in modules.values()}.values()),
        constants,
        {name: calls for part in parts for name, calls in part.calls.items()},
        frozenset(name for part in parts for name in part.baked),
    )


class RegionDigests:
    """Digests all that a backend can see of a module's regions. It reads each weight once."""

    def __init__(self) -> None:
        self._weights: dict[str, bytes] = {}

    def of(self, region: Function) -> tuple[str, list[list[str]]]:
        """A region's digest, and the order of its attributes, which a backend's code may follow."""
        orders = [list(node.attrs) for body in region.with_bodies() for node in body.nodes]
        return structure_digest(region, self._describe), orders

    def _describe(self, value: Value) -> Iterator[object]:
        yield from (value.name, str(value.type), value.device)
        if isinstance(value, Constant):
            if value.name not in self._weights:
                self._weights[value.name] = array_digest(value.data)
            yield self._weights[value.name]


class _Call(msgspec.Struct, array_like=True):
    symbol: str
    arguments: list[tuple[str, int]]
    """Each is a kind and a position: in the region's signature, or in the entry's tables."""
    dims: list[str]
    origins: tuple[Origin, ...]
    in_place: tuple[tuple[int, int], ...]
    copies: tuple[int, int] | None


class _StoredArray(msgspec.Struct, array_like=True):
    dtype: DType
    shape: tuple[int, ...]
    data: bytes
    """Its bytes if it is small, and else their key."""
    is_small: bool


class _Entry(msgspec.Struct):
    modules: list[RuntimeModule]
    constants: list[tuple[str, _StoredArray | None]]
    """None stands for the model's own constant of that name."""
    temporaries: list[tuple[str, int]]
    calls: dict[str, list[_Call]]
    baked: frozenset[str]


def remember(key: object, generated: Generated, weights: Mapping[str, Constant]) -> None:
    """Store code that has passed `TargetCode`'s checks, without the model's own `weights`."""
    made = {
        n: x for n, x in generated.constants.items() if not _is_models_weight(x, weights.get(n))
    }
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
        {
            name: [_encoded_call(c, positions) for c in each]
            for name, each in generated.calls.items()
        },
        generated.baked,
    )
    _REGIONS.remember(key, entry)


def recall(key: object, weights: Mapping[str, Constant]) -> Generated | None:
    """Rebuild the code stored under a key, with the model's `weights`. None if any part is gone."""
    if (entry := _REGIONS.recall(key, _Entry)) is None:
        return None
    constants = {}
    for name, made in entry.constants:
        if (array := weights[name].data if made is None else _restored(made)) is None:
            return None
        constants[name] = array
    names = [NamedConstant(name) for name in constants]
    temporaries = [
        Temporary(from_size(nbytes), alignment) for nbytes, alignment in entry.temporaries
    ]
    calls = {
        r: [_decoded_call(c, names, temporaries) for c in each] for r, each in entry.calls.items()
    }
    return Generated(entry.modules, constants, calls, entry.baked)


def _is_models_weight(array: Array, weight: Constant | None) -> bool:
    return weight is not None and same_constant(array, weight.data)


def _stored(array: Array) -> _StoredArray:
    dtype = DType.of(array.dtype)
    flat = np.ascontiguousarray(array, dtype.numpy).reshape(-1)
    if flat.nbytes <= _SMALL_BYTES:
        return _StoredArray(dtype, array.shape, flat.tobytes(), is_small=True)
    key = array_digest(flat)
    if _WEIGHTS.read(key) is None:
        _WEIGHTS.write(key, flat.view(np.uint8).data)
    return _StoredArray(dtype, array.shape, key, is_small=False)


def _restored(made: _StoredArray) -> Array | None:
    data = made.data if made.is_small else _WEIGHTS.read(made.data)
    return None if data is None else np.frombuffer(data, made.dtype.numpy).reshape(made.shape)


def _encoded_call(call: KernelCall, positions: Mapping[Argument, int]) -> _Call:
    arguments = [
        (type(a).__name__, a.position if isinstance(a, Param | Result) else positions[a])
        for a in call.arguments
    ]
    dims = list(map(str, call.dims))
    return _Call(call.symbol, arguments, dims, call.origins, call.in_place, call.copies)


def _decoded_call(
    call: _Call, constants: Sequence[NamedConstant], temporaries: Sequence[Temporary]
) -> KernelCall:
    named: dict[str, Sequence[Argument]] = {"NamedConstant": constants, "Temporary": temporaries}
    arguments = tuple(
        Param(i) if kind == "Param" else Result(i) if kind == "Result" else named[kind][i]
        for kind, i in call.arguments
    )
    dims = tuple(map(from_size, call.dims))
    return KernelCall(call.symbol, arguments, dims, call.origins, call.in_place, call.copies)
