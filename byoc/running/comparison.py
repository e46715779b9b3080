"""Comparing a result with the expected one, for `verify` and for `BackendSuite`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from core_ir.types import Array, TensorType

Status: TypeAlias = Literal["right", "rounding", "wrong", "error", "crash", "hang"]
"""The first two pass. "rounding" is beyond the tolerance, but no further than rounding can go."""

_MOST_SHOWN = 24


@dataclass(frozen=True)
class Verdict:
    status: Status
    error: float | None = None
    """The largest of any element, relative to its size plus that of a typical one."""
    tolerance: float | None = None
    details: str = ""
    """For a wrong result, the rest of a sentence that starts with its name."""

    @property
    def passes(self) -> bool:
        return self.status in ("right", "rounding")


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda v: (not v.passes, v.status != "right", v.error or 0))


def compare(
    got: Array,
    expected: Array,
    tolerance: float,
    least_scale: float = 0,
    labels: tuple[str, str] = ("expected", "got"),
) -> Verdict:
    """Check that no element's `relative_errors` exceed the tolerance. With 0, all must be equal."""
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return Verdict("wrong", details=f"is {TensorType.of(got)}, not {TensorType.of(expected)}.")
    errors = relative_errors(got, expected, expected, least_scale)
    largest = float(errors.max(initial=0))
    wrong = np.asarray(errors > tolerance if tolerance else got != expected)
    if not wrong.any():
        return Verdict("right", largest, tolerance)
    summary = f"differs in {wrong.sum()} of {wrong.size} elements" if wrong.size > 1 else "differs"
    if wrong.size > _MOST_SHOWN:
        first = tuple(int(i) for i in np.argwhere(wrong)[0])
        summary, expected, got = f"{summary}, first at {list(first)}", expected[first], got[first]
    details = f"{summary}:\n{format_arrays(dict(zip(labels, (expected, got), strict=True)))}"
    return Verdict("wrong", largest if np.isfinite(largest) else None, tolerance, details)


def relative_errors(a: Array, b: Array, expected: Array, least_scale: float = 0) -> Array:
    """Divide each |a - b| by the expected element's magnitude plus the tensor's scale.

    The scale counts because a small element may be the difference of large ones. It is the median
    magnitude, and at least `least_scale`. An infinity must be matched exactly, and an expected
    NaN is matched by anything.
    """
    size = np.abs(expected.astype(np.float64))
    is_float = expected.dtype.kind == "f"
    # Masks hold the lowest float, which says nothing of the other elements.
    largest = np.finfo(expected.dtype).max / 2 if is_float else np.inf
    ordinary = size[(size > 0) & (size < largest)]
    # Below this a float loses digits, or is flushed to 0.
    tiny = float(np.finfo(expected.dtype).tiny) if is_float else 0
    scale = max(float(np.median(ordinary)) if ordinary.size else 1.0, tiny, least_scale)
    with np.errstate(all="ignore"):
        errors = np.abs(a.astype(np.float64) - b) / (size * is_float + scale)
    return np.where((a == b) | np.isnan(size), 0, np.where(np.isnan(errors), np.inf, errors))


def format_arrays(arrays: dict[str, Array]) -> str:
    """Print named arrays, indented and aligned, with the middle of a large one left out."""
    width = max(map(len, arrays), default=0)
    lines = []
    for name, array in arrays.items():
        prefix = f"    {name:{width}} = "
        text = np.array2string(
            np.asarray(array),
            96,
            6,
            separator=", ",
            prefix=prefix,
            threshold=_MOST_SHOWN,
            edgeitems=2,
        )
        lines += [line for line in (prefix + text).splitlines() if line]
    return "\n".join(lines)
