"""The two inputs that a model with random ops gains. A run that leaves them out gets new values."""

import itertools
import secrets
from collections.abc import Collection

import numpy as np

from core_ir.types import Array

ENTROPY = "byoc.entropy"
"""A uint64 scalar, which the ops that have no seed draw from."""
RUN_NUMBER = "byoc.run"
"""A uint64 scalar that counts the runs since the load, for the ops that have a seed."""
RANDOM_INPUTS = (ENTROPY, RUN_NUMBER)


class Randomness:
    def __init__(self, optional_inputs: Collection[str]) -> None:
        sources = {ENTROPY: lambda: secrets.randbits(64), RUN_NUMBER: itertools.count().__next__}
        self._sources = {name: draw for name, draw in sources.items() if name in optional_inputs}

    def for_next_run(self) -> dict[str, Array]:
        return {name: np.array(draw(), np.uint64) for name, draw in self._sources.items()}
