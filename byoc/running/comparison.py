"""Saying how two arrays differ."""

import numpy as np

from byoc.backend import tolerance_of
from core_ir.types import Array, DType, TensorType

_MOST_SHOWN = 24


def difference(
    got: Array, expected: Array, tolerance: float, labels: tuple[str, str] = ("expected", "got")
) -> str | None:
    """The rest of a sentence about `got`, or None if it is close enough."""
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"is {TensorType.of(got)}, not {TensorType.of(expected)}."
    wrong = _wrong_elements(got, expected, tolerance)
    return where_wrong(got, expected, wrong, labels) if wrong.any() else None


def where_wrong(
    got: Array, expected: Array, wrong: Array, labels: tuple[str, str] = ("expected", "got")
) -> str:
    """The rest of a sentence about `got`, whose elements are wrong where `wrong` is true."""
    summary = f"differs in {wrong.sum()} of {wrong.size} elements" if wrong.size > 1 else "differs"
    if wrong.size > _MOST_SHOWN:
        first = tuple(int(i) for i in np.argwhere(wrong)[0])
        summary, expected, got = f"{summary}, first at {list(first)}", expected[first], got[first]
    return f"{summary}:\n{listing(dict(zip(labels, (expected, got), strict=True)))}"


def listing(arrays: dict[str, Array]) -> str:
    """Indented and aligned, with the middle of a large array left out."""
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


def _wrong_elements(got: Array, expected: Array, tolerance: float) -> Array:
    if expected.dtype.kind != "f" or not tolerance or not expected.size:
        return np.asarray(got != expected)
    if expected.dtype == np.float16:
        tolerance = max(tolerance, tolerance_of(DType.FLOAT16, "fp32"))
    # A small element may be the difference of large ones, so the typical size counts too.
    wide = expected.astype(np.float64)
    typical = max(float(np.median(np.abs(wide))), 1.0)
    with np.errstate(invalid="ignore"):
        return np.asarray(~(np.abs(got - wide) <= tolerance * (np.abs(wide) + typical)))
