"""From a function of the graph IR to CUDA kernels, their launches and their modules."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from byoc.generated import KernelCall
from byoc.lowering.gpu import DeviceStep, lower_for_device, why_sequential
from byoc_cutlass.kernels.source import Source, render
from byoc_cutlass.launches import Parameter, Pointer, Status, integer, kernel_module
from byoc_cutlass.nvrtc import compile_cuda
from core_ir.graph import Function, Node
from core_ir.loops.device import Geometry
from core_ir.loops.ir import Kernel, Launch
from core_ir.loops.text import kernel_text
from core_ir.types import Array
from json_runtime import RuntimeModule

_GEOMETRY = Geometry(warp=32, threads=256, shared_bytes=48 * 1024)


@dataclass(frozen=True)
class CudaKernel:
    """Kernels with the same symbol have the same module."""

    source: Source
    loops: Kernel
    launch: Launch
    call: KernelCall
    """With the arguments, sizes and origins, in terms of the function that was lowered."""

    @property
    def symbol(self) -> str:
        return self.call.symbol

    def module(self, arch: str) -> RuntimeModule:
        """Compile it."""
        source, launch, call = self.source, self.launch, self.call
        ptx, cubin = compile_cuda(source.text, arch)
        parameters: list[Parameter] = [Pointer(n) for n in range(len(call.arguments))]
        parameters += map(integer, call.dims)
        return kernel_module(
            self.symbol,
            arch=arch,
            cubin=cubin,
            ptx=ptx,
            entry=source.entry,
            grid=[launch.blocks],
            block=[launch.threads],
            parameters=[*parameters, Status()] if source.messages else parameters,
            sizes=call.dims,
            shared_bytes=launch.shared_bytes,
            messages=source.messages,
            sources={"cu": source.text, "loops": kernel_text(source.entry, self.loops)},
        )


@dataclass(frozen=True)
class CudaFunction:
    kernels: tuple[CudaKernel, ...]
    """In the order in which they run."""
    constants: Mapping[str, Array]
    baked: frozenset[str]


def to_cuda(function: Function) -> CudaFunction:
    """Parameters and results are dense and row-major, and `why_declined` passes every node."""
    lowered = lower_for_device(function, _GEOMETRY)
    return CudaFunction(tuple(map(_kernel, lowered.steps)), lowered.constants, lowered.baked)


def why_declined(node: Node) -> str | None:
    """Why `to_cuda` cannot take a node, or None if it can."""
    return node.foreign.reason if node.foreign else why_sequential(node)


def _kernel(step: DeviceStep) -> CudaKernel:
    source = render(step.kernel)
    module = (source.text, source.messages, step.launch.blocks, step.kernel.sizes)
    symbol = f"loops_{hashlib.sha256(repr(module).encode()).hexdigest()[:16]}"
    return CudaKernel(source, step.kernel, step.launch, step.step.call(symbol))
