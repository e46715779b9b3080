"""A mock of NVIDIA's libcuda.so.1: a library whose functions hand their work to the simulator.

So the code for a real GPU runs down to the C interface. A process that installs it keeps it.

It has two of CUDA's rules. Once a process has called `cuInit`, every call fails in a child that it
forks. And no thread may synchronise the context while a stream is being captured.
"""

import ctypes
import os
import site
import subprocess
import sys
import sysconfig
from collections import Counter
from pathlib import Path

from byoc_cutlass.driver import FUNCTIONS, LIBRARY, PARAMETERS
from byoc_cutlass.simulator import SimulatedDriver
from core_ir.errors import RunError

LIBPYTHON = Path(*map(sysconfig.get_config_var, ("LIBDIR", "INSTSONAME")))

START_PYTHON = """
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

// A program in C has no simulator, so the first call brings one, in an interpreter of its own.
static void start_python(void) {
  void *python = dlopen(getenv("MOCK_LIBPYTHON"), RTLD_NOW | RTLD_GLOBAL);
  ((void (*)(int))dlsym(python, "Py_InitializeEx"))(0);
  if (((int (*)(char *))dlsym(python, "PyRun_SimpleString"))(getenv("MOCK_SCRIPT"))) abort();
  ((void *(*)(void))dlsym(python, "PyEval_SaveThread"))();
}
"""


def compile_stub(folder):
    """Write the library. Each function calls what its pointer `to_NAME` has been set to."""
    source = START_PYTHON
    for name, letters in FUNCTIONS.items():
        types = [PARAMETERS[letter][1] for letter in letters]
        parameters = ", ".join(f"{type_} a{n}" for n, type_ in enumerate(types))
        call = f"to_{name}({', '.join(f'a{n}' for n in range(len(types)))})"
        source += f"int (*to_{name})({parameters});\n"
        source += f"int {name}({parameters}) {{ if (!to_{name}) start_python(); return {call}; }}\n"
    if not (path := Path(folder, LIBRARY)).exists():
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", "-xc", "-", "-ldl"]
        subprocess.run(["cc", *flags, "-o", path], input=source.encode(), check=True)
    return path


def environment_for_c(folder, script=""):
    """What lets a program in C find the mock. `script` is run with it as `cuda`."""
    compile_stub(folder)
    lines = ["import site", *(f"site.addsitedir({each!r})" for each in site.getsitepackages())]
    lines += [
        "from support.mock_libcuda import MockLibcuda",
        f"cuda = MockLibcuda({str(folder)!r})",
    ]
    return os.environ | {
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONHOME": sys.base_prefix,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "MOCK_LIBPYTHON": str(LIBPYTHON),
        "MOCK_SCRIPT": "\n".join([*lines, script]),
    }


class MockLibcuda(SimulatedDriver):
    name, capability = "Mock GPU", (9, 0)

    def __init__(self, folder, kernels=()):
        """Machine code can be loaded only if it is that of one of `kernels`."""
        super().__init__()
        self.calls, self.images, self.starter = Counter(), [], None
        self.after_each_call = lambda: None
        self._kernels, self._stub = kernels, ctypes.CDLL(compile_stub(folder))
        for name in FUNCTIONS:
            address = int.from_bytes(self.function(name), "little")
            ctypes.c_void_p.in_dll(self._stub, f"to_{name}").value = address

    @property
    def leaks(self):
        pairs = [("cuDevicePrimaryCtxRetain", "cuDevicePrimaryCtxRelease_v2")]
        pairs += [("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2")]
        unpaired = (a for a, b in pairs if self.calls[a] != self.calls[b])
        return [*self.memory, *self.objects, *unpaired]

    def call(self, name, *arguments):
        self.calls[name] += 1
        if name == "cuInit" and not self.starter:
            self.starter = os.getpid()
        if self.starter != os.getpid() and name != "cuGetErrorName":
            raise RunError("CUDA_ERROR_NOT_INITIALIZED")
        super().call(name, *arguments)
        self.after_each_call()

    def cuCtxSynchronize(self):  # noqa: N802
        if self.calls["cuStreamBeginCapture_v2"] > self.calls["cuStreamEndCapture"]:
            raise RunError("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")
        for stream in [each for each in self.objects.values() if hasattr(each, "marker")]:
            stream.marker()()

    def cuModuleLoadData(self, result, image):  # noqa: N802
        is_cubin = ctypes.string_at(image, 4) == b"\x7fELF"
        self.images.append("cubin" if is_cubin else "ptx")
        if is_cubin:
            (ptx,) = {k.ptx for k in self._kernels if _starts_with(image, k.cubin)}
            text = ctypes.create_string_buffer(ptx.encode())
            image = ctypes.addressof(text)
        super().cuModuleLoadData(result, image)


def _starts_with(address, data):
    return all(ctypes.string_at(address, n) == data[:n] for n in (64, len(data)))
