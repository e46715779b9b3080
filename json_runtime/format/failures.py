"""The wording of a run's failures over sizes, for the interpreter and the compiled Program alike.

A message is text and numbers. The interpreter passes values as the numbers. The compiler passes the
slots that will hold them, and so gets a template.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from core_ir.dim import MAX_SIZE, Symbol, as_symbol, symbols
from core_ir.types import DType
from json_runtime.format.program import Check, Control, Input, Update
from json_runtime.format.records import Tensor, described, from_size

Message: TypeAlias = list[str | int]
Numbers: TypeAlias = Callable[[int | str], int]
"""Gives the number for a size."""


def text_of(message: Iterable[str | int]) -> str:
    return "".join(map(str, message))


@dataclass(frozen=True)
class InputExtent:
    """A symbolic extent of an input."""

    input: int
    axis: int
    size: str
    defines: Symbol | None
    """The symbol that takes its value from here."""
    where: str
    source: str
    """Where the size takes its value from, if it is a symbol."""

    def too_long(self, extent: int) -> Message:
        return [f"{self.where} is ", extent, f" long, and the limit is {MAX_SIZE}"]

    def mismatch(self, extent: int, expected: int) -> Message:
        must = f" long, but must be {self.size}, which is "
        return [f"{self.where} is ", extent, must, expected, self.source]


def input_extents(inputs: Sequence[Input]) -> Iterator[InputExtent]:
    sources: dict[str, str] = {}
    for index, spec in enumerate(inputs):
        for axis, size in enumerate(spec.shape):
            if isinstance(size, str):
                where = f"axis {axis} of the input {spec.name!r}"
                defines = None if size in sources else as_symbol(from_size(size))
                if defines:
                    sources[size] = f" on {where}"
                yield InputExtent(index, axis, size, defines, where, sources.get(size, ""))


def unmet(check: Check, number: Numbers, *, with_hint: bool) -> Message:
    """Say that a check failed.

    The hint of `==` is for an open size that is 1. That of `bytes within` gives the bytes.
    """
    needed = f"{check.left} {check.relation} {check.right}"
    hint: Message = [" (a size broadcasts only if it is fixed at 1 in the build)"]
    if check.relation == "stretches to":
        needed = f"{check.left} to be 1 or {check.right}"
    elif check.relation == "bytes within":
        needed = f"a tensor of at most {check.right} bytes"
        hint = [", which makes ", number(check.left)]
    start = f"{described(check.origins, 'the model')} needs {needed}, but "
    return [start, *_values((check.left, check.right), number), *(hint if with_hint else ())]


def negative_extent(tensor: Tensor, number: Numbers) -> Message:
    return [f"a tensor {tensor.type} cannot exist, as ", *_values(tensor.shape, number)]


def divided_by_zero(size: str, dividend: int) -> Message:
    return [f"cannot compute the size {size}: the size ", dividend, " is divided by zero"]


def update_does_not_fit(update: Update) -> Message:
    return [
        f"{described(update.origins, 'a state')}: the update does not fit in axis {update.axis}"
    ]


def of_control(control: Control, *what: str | int) -> Message:
    return [f"{described(control.origins, type(control).__name__)}: ", *what]


def out_of_range(control: Control, size: str, value: int) -> Message:
    return of_control(control, f"the size {size} is ", value, f", not from 0 to {MAX_SIZE}")


def uneven_rows(control: Control, trip: int, row: Sequence[int], first: Sequence[int]) -> Message:
    this: Message = ["trip ", trip, " gives a row of shape ", *_listed(row)]
    return of_control(control, *this, ", and trip 0 gave one of ", *_listed(first))


def wrong_stack(
    control: Control, shape: Sequence[int], dtype: DType, expected: Sequence[int]
) -> Message:
    must = f", and must make {dtype}"
    return of_control(control, "its rows make ", *_listed(shape), must, *_listed(expected))


def _values(sizes: Iterable[int | str], number: Numbers) -> Message:
    """Say what values the symbols in these sizes have."""
    names = (symbol.text for symbol in symbols(*map(from_size, sizes)))
    return _joined(" and ", ([f"{name} is ", number(name)] for name in names))


def _listed(shape: Sequence[int]) -> Message:
    return ["[", *_joined(", ", ([extent] for extent in shape)), "]"]


def _joined(separator: str, messages: Iterable[Message]) -> Message:
    return [part for message in messages for part in (separator, *message)][1:]
