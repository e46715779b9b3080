"""Marks for tests that need what only some machines have."""

import pytest

from byoc import registry


def needs_backend(name):
    problem = registry.find(name).why_unusable()
    return pytest.mark.skipif(problem is not None, reason=problem or "")
