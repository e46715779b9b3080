"""An OpenCL device, and the runtime that launches kernels on it. A deployment imports only this."""

from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pyopencl as cl

from core_ir.errors import OptionError, RunError
from json_runtime import OpaqueDevice, Runtime


@cache
def context_of(device):
    """Models share a context, since a driver starts its compiler anew for each."""
    return cl.Context([device])


class OpenClDevice(OpaqueDevice):
    @dataclass(frozen=True)
    class Options:
        index: int = 0  # users write --device opencl:index=1

    def __init__(self, options=None):
        super().__init__(options)
        found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
        if self.options.index not in range(len(found)):
            raise OptionError(f"OpenCL has no device {self.options.index}, only {found}")
        device = found[self.options.index]
        self.hardware = device.name
        self.context = context_of(device)
        self.queue = cl.CommandQueue(self.context)
        # A quantisation divides, and OpenCL may by default be wrong by enough to move its ties.
        is_exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self.flags = ["-w", "-cl-fp32-correctly-rounded-divide-sqrt"] if is_exact else ["-w"]
        self.unread = {}
        """The status words that kernels may have written since the last wait, with messages."""

    def create(self, nbytes):
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)

    def destroy(self, buffer):
        buffer.release()

    def write(self, buffer, offset, source):
        cl.enqueue_copy(self.queue, buffer, source, dst_offset=offset)

    def read(self, target, buffer, offset):
        cl.enqueue_copy(self.queue, target, buffer, src_offset=offset)

    def synchronise(self):
        self.queue.finish()
        unread, self.unread, failures = self.unread, {}, []
        for status, messages in unread.items():
            self.read(word := np.empty(1, np.int32), status, 0)
            if word[0]:
                failures.append(messages[word[0] - 1])
                self.write(status, 0, np.zeros_like(word))
        if failures:
            raise RunError(failures[0])

    def deactivate(self):
        self.synchronise()  # so that a run that was cut short leaves no status to the next


class OpenClRuntime(Runtime):
    def load(self, module, constants):
        device = self.device
        program = cl.Program(device.context, module.data.decode()).build(device.flags)
        device.write(status := device.create(4), 0, np.zeros(1, np.int32))
        launch = partial(self.launch, status, module.messages)
        return {name: partial(launch, cl.Kernel(program, name)) for name in module.symbols}

    def launch(self, status, messages, kernel, tensors, dims):
        blocks, threads, _shared_bytes, *sizes = dims
        if blocks <= 0:
            return
        arguments = []
        for buffer, offset in map(self.device.locate, tensors):
            arguments += [buffer, np.int64(offset)]
        for position, argument in enumerate([*arguments, *map(np.int64, sizes), status]):
            kernel.set_arg(position, argument)
        cl.enqueue_nd_range_kernel(self.device.queue, kernel, [blocks * threads], [threads])
        if messages:
            self.device.unread[status] = messages
