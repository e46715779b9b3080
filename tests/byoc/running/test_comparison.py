"""`verify` and `BackendSuite` judge a result alike."""

import numpy as np
import pytest

from byoc import Target
from byoc.testing.checks import CaseRunner
from byoc.tools.verify.reference import compare_all

SUITE = CaseRunner(Target("json"), "llvm", 1e-4, "auto", "cpu", {})
INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("got", "expected", "is_right"),
    [
        ([0, 0], [5e-5, 5e-5], False),
        ([5.0001e-5, 5e-5], [5e-5, 5e-5], True),
        ([0, 100, 100], [5e-5, 100, 100], True),
        ([1e-7, 0], [0, 0], True),
        ([INF, -INF, 1], [INF, -INF, 1], True),
        ([3e38, 1], [INF, 1], False),
        ([-INF, 1], [INF, 1], False),
        ([INF, 1], [1, 1], False),
        ([INF, INF, 2], [INF, INF, 1], False),
        ([NAN, 1], [1, 1], False),
        ([7, 1], [NAN, 1], True),
        ([], [], True),
    ],
)
def test_floats(got, expected, is_right):
    got, expected = np.float32(got), np.float32(expected)
    assert compare_all([got], [expected], "fp32")[0].passes == is_right
    assert (not SUITE.difference(got, expected)) == is_right


def test_integers_must_be_equal():
    got, expected = np.int64([2**60 + 1]), np.int64([2**60])
    assert not compare_all([got], [expected], "fp32")[0].passes
    assert SUITE.difference(got, expected).startswith("differs")


def test_the_suite_allows_the_cancellation_in_a_tiny_case():
    """A right float32 Gelu(-5) is 5 * (erf - 1) / 2, with few digits left."""
    assert not SUITE.difference(np.float32([-1.49e-6]), np.float32([-1.433e-6]))
