"""Bisecting a list of items that fail a test together, to find those that are to blame.

A test returns its failure, or None if the items pass. Each function starts from items that are
known to fail, and from their failure. It returns the failure of the items that it ends with.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
F = TypeVar("F")

Test: TypeAlias = Callable[[list[T]], F | None]

_MOST_TRIED_SINGLY = 12


def shortest_prefix(
    items: list[T], failure: F, test: Test[T, F], passing: int = 0
) -> tuple[list[T], F]:
    """Find the shortest prefix that fails. One of `passing` items is known to pass."""
    while len(items) - passing > 1:
        count = (passing + len(items)) // 2
        if found := test(items[:count]):
            items, failure = items[:count], found
        else:
            passing = count
    return items, failure


def minimise(items: list[T], failure: F, test: Test[T, F]) -> tuple[list[T], F]:
    """Find a few items that still fail: trim the end, then the start, then drop each in turn."""
    items, failure = shortest_prefix(items, failure, test)
    backwards, failure = shortest_prefix(items[::-1], failure, lambda some: test(some[::-1]))
    items = backwards[::-1]
    for item in items[1:-1] if len(items) <= _MOST_TRIED_SINGLY else ():
        if found := test(fewer := [other for other in items if other is not item]):
            items, failure = fewer, found
    return items, failure


def each_culprit(
    items: list[T], failure: F, test: Test[T, F], is_exhausted: Callable[[], bool]
) -> Iterator[tuple[T, F]]:
    """Yield every item that fails alone. Of those that fail only together, yield the last.

    Once `is_exhausted`, every item of a failing run is yielded without more tests.
    """
    if len(items) == 1 or is_exhausted():
        yield from ((item, failure) for item in items)
        return
    middle = len(items) // 2
    failing = [(half, found) for half in (items[:middle], items[middle:]) if (found := test(half))]
    for half, found in failing:
        yield from each_culprit(half, found, test, is_exhausted)
    if not failing:
        prefix, failure = shortest_prefix(items, failure, test, passing=middle)
        yield prefix[-1], failure
