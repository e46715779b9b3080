import itertools

import pytest

from byoc.support.timing import time_calls


@pytest.mark.parametrize(("count", "seconds", "timed"), [(3, 0, 3), (1, 7, 4), (5, 3, 5)])
def test_calls_are_timed_until_both_limits_are_reached(monkeypatch, count, seconds, timed):
    monkeypatch.setattr("byoc.support.timing.perf_counter", itertools.count(step=2).__next__)
    calls = []
    assert time_calls(lambda: calls.append(1), count, seconds=seconds, warm_up=2) == [2] * timed
    assert len(calls) == timed + 2
