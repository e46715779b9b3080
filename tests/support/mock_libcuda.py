"""A mock of NVIDIA's libcuda.so.1, which cuda-bindings calls as it would the real one.

So the code for a real GPU runs down to the C interface. Each function has the signature that
cuda.h gives it, and hands its work to the simulator. A process that installs it keeps it.

It has two of CUDA's rules. Once a process has called `cuInit`, every call fails in a child that it
forks. And no thread may synchronise the context while a stream is being captured.
"""

import ctypes
import itertools
import os
import re
import subprocess
import threading
from collections import Counter
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

from byoc_cutlass.driver import KernelLaunch, MemorySpan
from byoc_cutlass.simulator import SimulatedDriver
from core_ir.errors import RunError

STUB = """
#include <unistd.h>
extern "C" {
int starter;
int start() {
  if (!starter) starter = getpid();
  return starter == getpid() ? 0 : 3;
}
// NVRTC finds this one by its name. Told that there is no GPU, it asks for nothing more.
int cuInit(unsigned) { return start(), 100; }
void *(*find)(const char *);
int cuGetProcAddress_v2(const char *name, void **function, int, unsigned long long, int *) {
  *function = find(name);
  return 0;
}
}
"""
NOT_INITIALISED, INVALID_CONTEXT, LAUNCH_FAILED, CAPTURE_UNSUPPORTED = 3, 201, 719, 900
CAPABILITY_MAJOR, CAPABILITY_MINOR, MAX_DYNAMIC_SHARED = 75, 76, 8
CONTEXT, STREAM = 0xC0, 0x50
OUT_INT, OUT_HANDLE = POINTER(c_int), POINTER(c_uint64)


class KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("shape", c_uint * 7),
        ("pointers", OUT_HANDLE),
        ("extra", c_void_p),
    )


class MockLibcuda:
    def __init__(self, folder, kernels=()):
        """Machine code can be loaded only if it is that of one of `kernels`."""
        self.capability, self.version = (8, 0), 13000
        self.calls, self.images, self.faults = Counter(), [], []
        self.after_each_call = _nothing
        self._driver, self._kernels = SimulatedDriver(), kernels
        self._objects, self._handles, self._memory = {}, itertools.count(0x1000), {}
        self._thread = threading.local()
        self._functions = {}
        for needs_context, table in enumerate([self._anywhere(), self._in_context()]):
            for name, (function, *types) in table.items():
                wrapped = self._wrapped(name, function, needs_context)
                self._functions[name.encode()] = ctypes.CFUNCTYPE(c_int, *types)(wrapped)
        self._install(folder)

    @property
    def leaks(self):
        calls = self.calls
        pairs = [("cuDevicePrimaryCtxRetain", "cuDevicePrimaryCtxRelease")]
        pairs += [("cuStreamCreate", "cuStreamDestroy"), ("cuCtxPushCurrent", "cuCtxPopCurrent")]
        return [*self._memory, *self._objects, *(a for a, b in pairs if calls[a] != calls[b])]

    @property
    def starter(self):
        """The process that called `cuInit`, or 0."""
        return c_int.in_dll(self._stub, "starter").value

    def _install(self, folder):
        path = folder / "libcuda.so.1"
        flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc++", "-"]
        if not path.exists():
            subprocess.run(["c++", *flags, "-o", path], input=STUB.encode(), check=True)
        self._stub = ctypes.CDLL(path)
        self._find = ctypes.CFUNCTYPE(c_void_p, c_char_p)(
            lambda name: ctypes.cast(self._functions.get(name), c_void_p).value
        )
        c_void_p.in_dll(self._stub, "find").value = ctypes.cast(self._find, c_void_p).value

    def _wrapped(self, name, function, needs_context):
        def call(*arguments):
            self.calls[name] += 1
            if name == "cuInit":
                return self._stub.start()
            if self.starter != os.getpid():
                return NOT_INITIALISED
            if needs_context and self._stack() != [CONTEXT]:
                return INVALID_CONTEXT
            is_capturing = self.calls["cuStreamBeginCapture"] > self.calls["cuStreamEndCapture"]
            if name == "cuCtxSynchronize" and is_capturing:
                return CAPTURE_UNSUPPORTED
            try:
                function(*arguments)
            except Exception as error:  # which could not cross the C interface
                self.faults += [] if isinstance(error, RunError) else [f"{name}: {error!r}"]
                return LAUNCH_FAILED
            self.after_each_call()
            return 0

        return call

    def _stack(self):
        return vars(self._thread).setdefault("stack", [])

    def _anywhere(self):
        def attribute(which, _):
            return self.capability[[CAPABILITY_MAJOR, CAPABILITY_MINOR].index(which)]

        return {
            "cuInit": (_nothing, c_uint),
            "cuDriverGetVersion": (_giving(lambda: self.version), OUT_INT),
            "cuDeviceGetCount": (_giving(lambda: 1), OUT_INT),
            "cuDeviceGet": (_giving(int), OUT_INT, c_int),
            "cuDeviceGetAttribute": (_giving(attribute), OUT_INT, c_int, c_int),
            "cuDeviceGetName": (lambda to, *_: ctypes.memmove(to, b"Mock GPU", 9), c_void_p, c_int),
            "cuDevicePrimaryCtxRetain": (_giving(lambda _: CONTEXT), OUT_HANDLE, c_int),
            "cuDevicePrimaryCtxRelease": (_nothing, c_int),
            "cuCtxPushCurrent": (lambda context: self._stack().append(context), c_void_p),
            "cuCtxPopCurrent": (_giving(lambda: self._stack().pop()), OUT_HANDLE),
        }

    def _in_context(self):
        driver, objects, new = self._driver, self._objects, self._new
        copy, handle = (c_uint64, c_uint64, c_size_t, c_void_p), c_void_p
        return {
            "cuStreamCreate": (_giving(lambda _: STREAM), OUT_HANDLE, c_uint),
            "cuStreamDestroy": (_on_stream(_nothing), handle),
            "cuStreamSynchronize": (_on_stream(driver.synchronise), handle),
            "cuMemAlloc": (_giving(self._allocate), OUT_HANDLE, c_size_t),
            "cuMemHostAlloc": (_giving(self._allocate), OUT_HANDLE, c_size_t, c_uint),
            "cuMemFree": (self._free, c_uint64),
            "cuMemFreeHost": (self._free, c_void_p),
            "cuMemcpyHtoDAsync": (_on_stream(driver.copy_to_device), *copy),
            "cuMemcpyDtoHAsync": (_on_stream(driver.copy_to_host), *copy),
            "cuMemsetD8Async": (_on_stream(driver.fill), c_uint64, c_ubyte, c_size_t, handle),
            "cuModuleLoadData": (_giving(self._load), OUT_HANDLE, c_void_p),
            "cuModuleGetFunction": (_giving(self._function), OUT_HANDLE, handle, c_char_p),
            "cuModuleUnload": (objects.pop, handle),
            "cuFuncSetAttribute": (self._set_attribute, handle, c_int, c_int),
            "cuLaunchKernel": (self._launch, handle, *[c_uint] * 7, handle, OUT_HANDLE, c_void_p),
            "cuCtxSynchronize": (driver.synchronise,),
            "cuStreamBeginCapture": (_nothing, handle, c_int),
            "cuGraphCreate": (_giving(lambda _: new([])), OUT_HANDLE, c_uint),
            "cuGraphAddKernelNode": (
                _giving(self._add_node),
                *(OUT_HANDLE, handle, OUT_HANDLE, c_size_t, POINTER(KernelNode)),
            ),
            "cuGraphInstantiateWithFlags": (
                _giving(lambda graph, _: new(driver.make_graph(objects[graph]))),
                *(OUT_HANDLE, handle, c_uint64),
            ),
            "cuGraphLaunch": (
                _on_stream(lambda g: driver.launch_graph(objects[g])),
                handle,
                handle,
            ),
            "cuGraphDestroy": (objects.pop, handle),
            "cuGraphExecDestroy": (objects.pop, handle),
        }

    def _new(self, thing):
        self._objects[handle := next(self._handles)] = thing
        return handle

    def _allocate(self, nbytes, *_):
        self._memory[address := self._driver.allocate(nbytes)] = nbytes
        return address

    def _free(self, address):
        del self._memory[address]
        self._driver.free(address)

    def _load(self, image):
        is_cubin = ctypes.string_at(image, 4) == b"\x7fELF"
        self.images.append("cubin" if is_cubin else "ptx")
        if not is_cubin:
            return self._new(ctypes.string_at(image).decode())
        for kernel in self._kernels:
            is_alike = ctypes.string_at(image, 64) == kernel.cubin[:64]
            if is_alike and ctypes.string_at(image, len(kernel.cubin)) == kernel.cubin:
                return self._new(kernel.ptx)
        raise LookupError("the image is none of the artifact's")

    def _function(self, module, name):
        ptx = self._objects[module]
        arch = re.search(r"\.target (\w+)", ptx)[1]
        kernel = SimpleNamespace(ptx=ptx, arch=arch, entry=name.decode())
        self._objects[module] = self._driver.load(kernel)
        return module

    def _set_attribute(self, function, attribute, value):
        assert attribute == MAX_DYNAMIC_SHARED
        self._driver.allow_shared_bytes(self._objects[function], value)

    def _launch(self, handle, *rest):
        *shape, stream, pointers, extra = rest
        assert (stream, extra) == (STREAM, None)
        self._driver.launch(self._described(handle, shape, pointers))

    def _add_node(self, graph, dependencies, count, node):
        """Nodes are numbered from 1. One that did not wait for the last could run before it."""
        nodes, node = self._objects[graph], node.contents
        assert (dependencies[:count], node.extra) == ([len(nodes)] if nodes else [], None)
        nodes.append(self._described(node.function, node.shape, node.pointers))
        return len(nodes)

    def _described(self, handle, shape, pointers):
        function = self._objects[handle]
        arguments = tuple(
            ctypes.string_at(pointers[i], place.stop - place.start)
            for i, place in enumerate(function.kernel.parameters)
        )
        spans = tuple(itertools.starmap(MemorySpan, self._memory.items()))
        grid, block, shared_bytes = tuple(shape[:3]), tuple(shape[3:6]), shape[6]
        return KernelLaunch(function, grid, block, shared_bytes, arguments, spans)


def _nothing(*_):
    pass


def _giving(function):
    """Its result goes where the first argument points."""

    def call(result, *arguments):
        result[0] = function(*arguments)

    return call


def _on_stream(function):
    """The last argument is the stream."""

    def call(*arguments):
        assert arguments[-1] == STREAM
        function(*arguments[:-1])

    return call
