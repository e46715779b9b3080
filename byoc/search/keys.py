"""What a measurement depends on. Names and weights are left out, so repeated layers are one."""

import hashlib
import uuid
from collections.abc import Mapping

from byoc import registry
from byoc.backend import Backend
from byoc.cache.digests import array_digest
from byoc.cache.disk import key_of
from byoc.cache.provenance import UnknownProvenanceError, provenance
from byoc.search.trial import Entry, Setup, Trial
from byoc.support.blame import blaming
from core_ir.graph import Constant, Value
from core_ir.structure import structure_digest

_MOST_TELLING_ELEMENTS = 64


def code_of(backend: Backend, local_plugins: str) -> str:
    """Stands for a backend's code and options. `local_plugins` does for those of this process."""
    code: list[object]
    try:
        if (package := registry.find(backend.name).package) is None:
            code = [local_plugins, provenance(Backend, [registry.DISTRIBUTION])]
        else:
            code = provenance(type(backend), [registry.DISTRIBUTION, package])
    except (UnknownProvenanceError, OSError):
        return uuid.uuid4().hex  # so that no other search takes these times for its own
    with blaming(backend.name, "making its cache key"):
        return key_of([backend.name, repr(backend.options), backend.cache_key(), code])


def keys_of(trial: Trial, setup: Setup, where: object, code: Mapping[str, object]) -> list[str]:
    """One for each entry. `code` stands for each backend, with its options and hardware.

    Whole models are compared by small margins, so their times hold only beside the same rivals.
    """
    main = trial.module.main
    origins = (origin.node for function in main.with_bodies() for origin in function.origins)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(origins))}
    excluded = [
        (t, numbers[o.node]) for t, some in setup.exclusions for o in some if o.node in numbers
    ]
    always = {target.name for target in (setup.host, setup.fallback) if target}

    def placement(entry: Entry) -> list[object]:
        used = always.union(entry.targets.values())
        roles = [(t.name, t.ops) for t in (*setup.targets, setup.host) if t.name in used]
        nodes = [(entry.targets.get(name), setup.pins.get(name)) for name in numbers]
        return [entry.needs, nodes, roles, [code[name] for name in sorted(used)]]

    shared = [
        structure_digest(main, _describe, lambda origin: (numbers[origin.node], origin.op)),
        [(size.name, setup.sizes.get(size)) for size in main.sizes],
        sorted(excluded),
        trial.feeds and [array_digest(array) for array in trial.feeds.values()],
        trial.is_whole and list(map(placement, trial.entries)),
        (trial.cold_bytes, setup.executor, setup.loading, where),
    ]
    digest = _digest(shared)
    return [_digest([digest, placement(entry)]) for entry in trial.entries]


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _describe(value: Value) -> tuple[object, ...]:
    return str(value.type), _telling_contents(value)


def _telling_contents(value: Value) -> bytes | None:
    """Scalars and short lists of integers may shape the code. Weights seldom do."""
    limit = 1 if value.dtype.is_float else _MOST_TELLING_ELEMENTS
    is_telling = isinstance(value, Constant) and value.data.size <= limit
    return value.data.tobytes() if isinstance(value, Constant) and is_telling else None
