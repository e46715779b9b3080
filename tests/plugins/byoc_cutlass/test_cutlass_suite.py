"""The whole suite in the simulator. It compiles some hundreds of kernels."""

from functools import cache
from typing import ClassVar

import pytest

from byoc.testing import BackendSuite
from byoc_cutlass import nvrtc
from support.launching import needs_simulator

pytestmark = [
    pytest.mark.slow,
    needs_simulator,
    pytest.mark.filterwarnings("ignore:.*the model computes nothing at run time"),
]


@pytest.fixture(autouse=True, scope="module")
def _compile_each_source_once():
    """The suite builds without the cache, and NVRTC takes seconds for each of a few instances."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nvrtc, "_compile", cache(nvrtc._compile))
        yield


class TestFp32(BackendSuite):
    target = "cutlass"
    device_options: ClassVar = {"simulate": True}


class TestTf32(TestFp32):
    target = "cutlass:precision=tf32"


class TestFp16(TestFp32):
    target = "cutlass:precision=fp16"


class TestBf16(TestFp32):
    target = "cutlass:precision=bf16"
