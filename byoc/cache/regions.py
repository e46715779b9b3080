"""Compiling only the regions that no earlier build has compiled.

The result must be what `codegen` would give for all of them. So regions have an entry each only
where their code has been seen to come apart, and otherwise share one, which any change misses.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict

from byoc import registry
from byoc.backend import Backend
from byoc.cache import entries
from byoc.cache.digests import RegionDigests
from byoc.cache.disk import is_enabled, key_of
from byoc.cache.provenance import UnknownProvenanceError, provenance
from byoc.cache.watch import outside_reads
from byoc.generated import Generated
from byoc.program.target_code import TargetCode, same_constant
from byoc.support.blame import blaming
from core_ir.graph import Function, IRModule
from core_ir.types import Array
from json_runtime.module import RuntimeModule

log = logging.getLogger(__name__)

Codegen = Callable[[IRModule], Generated]


def generate_missing(backend: Backend, module: IRModule, codegen: Codegen) -> Generated:
    """What `codegen(module)` would return, for a module of this backend's regions."""
    if not is_enabled() or (identity := identity_of(backend)) is None:
        return codegen(module)
    digests = RegionDigests()
    keys = {region: (identity, digests.of(region)) for region in module.regions}
    joint_key = ("together", *keys.values())
    if together := entries.recall(joint_key, module.constants):
        log.info("all %d regions are in the cache", len(keys))
        return together
    hits = [found for r, key in keys.items() if (found := entries.recall(key, r.constants))]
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
    parts = _taken_apart(code, missed)
    whole = parts and _joined([*hits, *parts])
    if hits and not whole:
        return codegen(module)
    if is_known and parts and (hits or _is_seen_apart(parts)):
        for region, part in zip(missed, parts, strict=True):
            entries.remember(keys[region], part, region.constants)
    elif is_known:
        entries.remember(joint_key, code.of(missed), module.constants)
    return whole if hits and whole else fresh


def identity_of(backend: Backend) -> str | None:
    """A digest of all that its code depends on, regions apart. None if that cannot be known."""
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


def _taken_apart(code: TargetCode, regions: Sequence[Function]) -> list[Generated] | None:
    """Each region's share, unless one would hold what is there only for another's sake."""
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


def _is_seen_apart(parts: Sequence[Generated]) -> bool:
    """A backend that puts all in one module looks like any other, if all regions are alike."""
    return len({frozenset(s for m in part.modules for s in m.symbols) for part in parts}) > 1


def _joined(parts: Sequence[Generated]) -> Generated | None:
    """None if they give one name to different things, as a backend that numbers them would."""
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
