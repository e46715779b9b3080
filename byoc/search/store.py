"""Measurements that outlive a build, in SQLite."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from byoc.search.trial import Cost, Dropped, Outcome

_SCHEMA = "CREATE TABLE IF NOT EXISTS times (key TEXT PRIMARY KEY, seconds REAL, disturbed INTEGER)"
_BUSY_SECONDS = 30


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
