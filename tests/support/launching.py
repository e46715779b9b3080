"""Launching one kernel in the simulator, through the `cuda` device and runtime."""

from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest

import byoc
from byoc_cutlass import nvrtc, simulator
from byoc_cutlass.device import CudaDevice
from byoc_cutlass.modules import NO_LIMIT, DeviceKernel, capability_of, scalar_limits
from byoc_cutlass.runtime import CudaRuntime
from byoc_cutlass.simulator.launches import Span
from json_runtime import DeviceTensor

_MISSING = nvrtc.why_missing() or simulator.why_missing()
needs_simulator = pytest.mark.skipif(_MISSING is not None, reason=_MISSING or "")

LOOKUP = """<ir_version: 9, opset_import: ["" : 18]>
main (float[5,70] table, int64[n] ids) => (float[n,70] y) {
    [lookup] rows = Gather(table, ids)
    along = Softmax<axis=1>(rows)
    y = Softmax<axis=0>(along)
}"""
LOOKUP_FEEDS = {
    "table": np.random.default_rng(0).random((5, 70), "f4"),
    "ids": np.array([4, 0, -2]),
}


def lookup_artifact(arch="sm_80", **options):
    """Several small kernels, of which one checks an index."""
    import onnx.parser  # not above: a test asserts that running needs no onnx

    model = onnx.parser.parse_model(LOOKUP)
    return byoc.partition_and_build(model, targets=[f"cutlass:arch={arch}"], **options)


class SharedGpu(simulator.SimulatedDriver):
    """One simulator for a test and the models that it loads. It counts calls and transfers."""

    @classmethod
    def installed(cls, monkeypatch):
        gpu = cls()
        gpu.calls, gpu.bytes_crossed = Counter(), 0
        monkeypatch.setattr(simulator, "SimulatedDriver", lambda: gpu)
        return gpu

    def call(self, name, *arguments):
        self.calls[name] += 1
        if name == "cuMemcpyAsync" and not all(self._holds(Span(at, 1)) for at in arguments[:2]):
            self.bytes_crossed += arguments[2]
        super().call(name, *arguments)


def module_of(source, entry, buffers, *, arch="sm_80", threads=32, shared_bytes=0, **limits):
    """`source` is CUDA C++ or PTX. The kernel takes `buffers` pointers, and then its scalars."""
    ptx, cubin = (source, b"") if ".entry" in source else nvrtc.compile_cuda(source, arch)
    limits = {
        "buffer_limits": (NO_LIMIT,) * buffers,
        "scalar_limits": scalar_limits(ptx, entry, buffers),
    } | limits
    kernel = DeviceKernel(capability_of(arch), cubin, ptx, entry, threads, shared_bytes, **limits)
    return kernel.module("kernel", {})


@contextmanager
def simulated(**options):
    device = CudaDevice(CudaDevice.Options(simulate=True, **options))
    try:
        yield device
    finally:
        device.release()


def loaded(device, module):
    """A function of tensors, scalars and the number of blocks, which queues a launch."""
    runtime = CudaRuntime(threads=1)
    runtime.device = device
    kernel = runtime.load(module, {})["kernel"]
    return lambda tensors, scalars=(), blocks=1: kernel(
        tensors, [blocks, *scalars, *(tensor.nbytes for tensor in tensors)]
    )


def uploaded(device, array):
    address = device.allocate(array.nbytes)
    device.upload(address, array)
    return DeviceTensor(address, array.dtype, array.shape, array.nbytes)


def launch(source, entry, *arrays, scalars=(), blocks=1, **description):
    """The arrays as the kernel leaves them."""
    results = [array.copy() for array in arrays]
    with simulated() as device:
        kernel = loaded(device, module_of(source, entry, len(arrays), **description))
        tensors = [uploaded(device, array) for array in results]
        kernel(tensors, scalars, blocks)
        device.synchronise()
        for result, tensor in zip(results, tensors, strict=True):
            device.download(result, tensor.address)
        device.synchronise()
    return results
