from pathlib import Path

import pytest

import byoc
from byoc_c.backend import CBackend
from json_runtime import NativeDevice, register_device, unregister_device
from json_runtime.native import NativeForm


class HeapDevice(NativeDevice):
    @classmethod
    def native_form(cls, options):
        source = Path(__file__).with_name("heap_device.c").read_bytes()
        return NativeForm({"driver.c": source}, "start")


class OnTheHeap(CBackend):
    name = device = "heap"
    host_runtime = None


@pytest.fixture
def heap():
    """The target `heap`, which takes every op, on a device that only a library can start."""
    byoc.register(OnTheHeap)
    register_device("heap", HeapDevice)
    yield
    unregister_device("heap")
    byoc.unregister("heap")
