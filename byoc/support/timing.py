"""Timing calls of a function, for the tools and the benchmarks."""

from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

T = TypeVar("T")


def time_call(job: Callable[[], T], clock: Callable[[], float] | None = None) -> tuple[T, float]:
    """Call `job` once, and return its result and its seconds, by default on the wall clock."""
    clock = clock or perf_counter
    start = clock()
    return job(), clock() - start


def time_calls(
    job: Callable[[], object], count: int = 1, *, seconds: float = 0, warm_up: int = 0
) -> list[float]:
    """Time each call of `job` after a warm-up, for at least `count` calls and `seconds` in all."""
    for _ in range(warm_up):
        job()
    times: list[float] = []
    while len(times) < count or seconds > 0:
        times.append(time_call(job)[1])
        seconds -= times[-1]
    return times
