"""A test run has a cache of its own, and in CI a test that lacks something fails."""

import gc
import re
import tempfile

import pytest

FAIR_SKIPS = (
    r"this CPU lacks",
    r"there is a driver",
    r"(oneDNN|tflite-micro) is published for x86-64 alone",
    r"benchmarks/zoo.py has not exported",
    r"runs only in Python",  # BackendSuite's test of an exported library
    r"the backend's rules make no such case",
    r"not claimed: the compiler rewrites its ops first",
    r"not claimed: (.* is defined by sequential loops|arithmetic on sizes)",  # by cutlass
    r"not claimed: (cannot write \w+ .* as ONNX|.*ValidateOpsetForDomain)",  # by ort
)
"""Reasons that installing CI's packages does not remove."""


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail on a skip that is not fair")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _strictly((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _strictly((yield), collector.config)


def _strictly(report, config):
    if report.skipped and config.getoption("--strict-skips"):
        reason = str(report.longrepr)
        if not any(re.search(fair, reason) for fair in FAIR_SKIPS):
            report.outcome, report.longrepr = "failed", f"it may not be skipped: {reason}"
    return report


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # a worker of xdist inherits its controller's folder
        return
    folder = tempfile.TemporaryDirectory(prefix="byoc-test-cache-", ignore_cleanup_errors=True)
    patch = pytest.MonkeyPatch()
    patch.setenv("XDG_CACHE_HOME", folder.name)
    patch.delenv("BYOC_CACHE_MB", raising=False)
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "byoc"


@pytest.fixture
def no_cache(monkeypatch):
    """For a test that two builds are alike, which the cache would make true."""
    monkeypatch.setenv("BYOC_CACHE_MB", "0")


@pytest.fixture
def no_collection():
    """For a test of Ctrl-C, which Python drops if it lands in a callback of the collector."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(autouse=True)
def _patched_code_is_not_cached(request):
    """No key covers a patch, so a test with one must neither leave regions nor be given any."""
    if "monkeypatch" in request.fixturenames and "empty_cache" not in request.fixturenames:
        patch = request.getfixturevalue("monkeypatch")
        patch.setattr("byoc.cache.regions.identity_of", lambda backend: None)
