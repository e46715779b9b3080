"""The NPU as the executors see it. A deployment imports only this."""

import ctypes
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from json_runtime import NativeDevice, native

HERE = Path(__file__).parent
DRIVER = ctypes.CDLL(str(HERE / "libacme.so"))
DRIVER.acme_start.argtypes = [ctypes.c_void_p, ctypes.c_int64]
DRIVER.acme_stop.argtypes = [ctypes.c_void_p]
DRIVER.acme_explain.restype = ctypes.c_char_p


class AcmeDevice(NativeDevice):
    @dataclass(frozen=True)
    class Options:
        kilobytes: int = 16384  # users write --device acme_npu:kilobytes=512

    def __init__(self, options=None):
        super().__init__(options)
        self.storage = np.empty(self.options.kilobytes * 1024, np.uint8)
        self.driver = native.Device.of(DRIVER, "acme_", handle=self.storage.ctypes.data)
        self.check(DRIVER.acme_start(self.handle, self.storage.size))

    def release(self):
        self.check(DRIVER.acme_stop(self.handle))

    def explain(self, status):
        return DRIVER.acme_explain(status).decode()

    @classmethod
    def native_form(cls, options):
        files = {name: (HERE / name).read_bytes() for name in ("acme.h", "driver.c", "start.c")}
        flags = [f"-DACME_KILOBYTES={options.kilobytes}"]
        return native.NativeForm(files, "acme_start_driver", flags)
