"""The cache of measurements: its keys, and its SQLite file.

Keys leave names and weights out, so repeated layers are measured once.
"""

import hashlib
import sqlite3
import uuid
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

from byoc import registry
from byoc.backend import Backend
from byoc.cache.disk import key_of
from byoc.cache.provenance import UnknownProvenanceError, provenance
from byoc.cache.regions import array_digest
from byoc.search.trial import Cost, Dropped, Entry, Outcome, Setup, Trial
from core_ir.graph import Constant, Value
from core_ir.structure import structure_digest
from json_runtime.plugin.errors import blaming

_SCHEMA = "CREATE TABLE IF NOT EXISTS times (key TEXT PRIMARY KEY, seconds REAL, disturbed INTEGER)"
_BUSY_SECONDS = 30
_MOST_TELLING_ELEMENTS = 64


class MeasurementStore:
    """It keeps times, and that a target took nothing. Neither a failure nor the absence of
    hardware need last, so it keeps no failure and no estimate.

    Several builds may use one file at once. One that cannot be used only costs time.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.problem: str | None = None

    def get(self, key: str) -> Outcome | None:
        match self._execute("SELECT * FROM times WHERE key = ?", key):
            case [(_, float(seconds), disturbed)]:
                return Cost(seconds, is_disturbed=bool(disturbed))
            case [(_, None, _)]:
                return Dropped("declined")
        return None

    def put(self, key: str, outcome: Outcome) -> None:
        statement = "INSERT OR REPLACE INTO times VALUES (?, ?, ?)"
        match outcome:
            case Cost(seconds, is_estimate=False):
                self._execute(statement, key, seconds, outcome.is_disturbed)
            case Dropped("declined"):
                self._execute(statement, key, None, False)

    def _execute(self, statement: str, *values: object) -> list[tuple[object, ...]]:
        if (path := self._path) is None:
            return []
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(sqlite3.connect(path, _BUSY_SECONDS, isolation_level=None)) as database:
                database.execute("PRAGMA synchronous = OFF")
                database.execute(_SCHEMA)
                return database.execute(statement, values).fetchall()
        except (OSError, sqlite3.OperationalError) as error:
            self._path, self.problem = None, f"cannot keep measurements in {path}: {error}"
        except sqlite3.DatabaseError:  # it is damaged
            with suppress(OSError):
                path.unlink()
        return []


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
