"""The choices and the values that make a case. Lowering the choices shrinks it."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from typing import TypeAlias, TypeVar, cast

import numpy as np

from core_ir.dim import evaluate
from core_ir.types import Array, DType, TensorType

T = TypeVar("T")

Choices: TypeAlias = Mapping[str, int]
"""By name, so that leaving one op out of a case changes nothing about the others."""

SIZE, SHAPE, DTYPE, EITHER, REPEATED = "size ", "shape ", "dtype ", "either ", "repeated "
"""What the names of these kinds of choice start with."""

_RANK = "rank"
_MOST_ELEMENTS = 1 << 15
_MOST_SHRINKS = 200


class NoCaseError(Exception):
    """These choices make no valid model."""


class Recipe:
    """Makes each choice once: as given, or else at random, or else the simplest."""

    def __init__(
        self, sizes: Sequence[int], given: Choices | None = None, random: Random | None = None
    ) -> None:
        self.sizes = sizes
        self.choices: dict[str, int] = {}
        self._given = given or {}
        self._random = random
        # A backend that accepts few variations is reached by cases that vary little.
        self._variation = random.choice((0.25, 0.6, 1.0)) if random else 0.0

    def pick(self, name: str, options: Sequence[T], *, always_varies: bool = False) -> T:
        """Choose one of `options`, which are listed simplest first."""
        if not options:
            raise NoCaseError
        if name not in self.choices:
            index = self._given.get(name, 0)
            if self._random and (always_varies or self._random.random() < self._variation):
                index = self._random.randrange(len(options))
            self.choices[name] = index % len(options)
        return options[self.choices[name] % len(options)]

    def given(self, name: str, options: Sequence[T]) -> T:
        """Choose as given, or else the first option, and never at random."""
        return options[self.choices.setdefault(name, self._given.get(name, 0))]

    def require_small(self, type_: TensorType) -> None:
        if evaluate(type_.size, {}) > max(_MOST_ELEMENTS, max(self.sizes) ** 2):
            raise NoCaseError

    def shape(self, ranks: Sequence[int]) -> tuple[int, ...]:
        """Draw a shape. All those of a case that nothing else settles agree, from the back."""
        rank = self.pick(_RANK, ranks, always_varies=True)
        return tuple(self.size(f"axis {axis}") for axis in range(-rank, 0))

    def size(self, name: str) -> int:
        """Draw an extent. In some cases all are equal, since almost any pattern then fits."""
        is_square = self.pick("all sizes are equal", (False, False, True), always_varies=True)
        return self.pick(SIZE + ("all" if is_square else name), self.sizes, always_varies=True)


def shrink(choices: Choices, still_fails: Callable[[Choices], Choices | None]) -> None:
    """Lower one choice at a time, for as long as that keeps the failure.

    `still_fails` answers with the choices that the failing case really made, or with None.
    """
    tried = {frozenset(choices.items())}
    while len(tried) < _MOST_SHRINKS:
        for simpler in _simplifications(choices):
            if (key := frozenset(simpler.items())) not in tried:
                tried.add(key)
                if (made := still_fails(simpler)) is not None:
                    choices = made
                    break
        else:
            return


def _simplifications(choices: Choices) -> list[Choices]:
    """List simpler choices, the boldest first: all sizes at once, then each by itself."""
    sizes = [name for name in choices if name.startswith(SIZE)]
    changes = [{name: min(choices[name], cap) for name in sizes} for cap in (0, 1, 2)]
    changes += [{name: 0} for name, index in choices.items() if index]
    changes += [{name: lower} for name, index in choices.items() for lower in range(1, index)]
    return [{**choices, **change} for change in (*changes, _without_last_axis(choices))]


def _without_last_axis(choices: Choices) -> Choices:
    """Change the choices to drop the last axis. Lowering the rank alone drops the first."""
    if not choices.get(_RANK):
        return {}
    axes = [name for name in choices if name.startswith(f"{SIZE}axis")]
    moved = {later: choices[earlier] for earlier, later in pairwise(axes)}
    return {_RANK: choices[_RANK] - 1, **moved}


@dataclass(frozen=True)
class ValueRange:
    """The values from `low` to `high`, both included."""

    low: float
    high: float
    step: float = 0.25
    has_zero: bool = True

    def draw(self, type_: TensorType, seed: str) -> Array:
        values = np.arange(self.low, self.high + self.step / 2, self.step)
        if type_.dtype == DType.BOOL:
            values = np.array([0, 1])
        elif type_.dtype.is_integer:
            values = np.unique(np.ceil(values) if type_.dtype.is_signed else np.abs(values) // 1)
        if not self.has_zero:
            values = values[values != 0]
        random = np.random.default_rng(zlib.crc32(seed.encode()))
        return np.array(random.choice(values, cast(tuple[int], type_.shape)), type_.dtype.numpy)


VALUE_RANGES = (ValueRange(-8, 8), ValueRange(0.25, 8), ValueRange(0.25, 0.75), ValueRange(1, 1.25))
"""A case uses the first in which its results are finite. Log and Acos need the later ones."""
