"""Everything between the matrix products: the loop IR rendered as CUDA C++, with no header.

lowered = to_cuda(function)
modules = {kernel.symbol: kernel.module("sm_80") for kernel in lowered.kernels}
calls = [kernel.call for kernel in lowered.kernels]
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from byoc.codegen.c import Dialect
from byoc.generated import Argument, KernelCall, NamedConstant, Param, Result, Temporary
from byoc.lowering.gpu import DeviceStep, lower_for_device
from byoc.provisional import KernelSource, render_kernel
from byoc_cutlass.modules import NO_LIMIT, DeviceKernel, capability_of
from byoc_cutlass.nvrtc import compile_cuda
from core_ir.dim import Dim
from core_ir.graph import Function
from core_ir.loops.device import Geometry
from core_ir.loops.ir import Kernel, Launch
from core_ir.loops.text import kernel_text
from core_ir.types import Array
from json_runtime import RuntimeModule

_GEOMETRY = Geometry(warp=32, threads=256, shared_bytes=48 * 1024, vector_bytes=16, blocks=256)
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_CONVERSION = '$T b;\nasm("cvt.{} %0, %1;" : "={}"(b) : "{}"(a));\nreturn b;'

CUDA = Dialect(
    preamble="#define INFINITY __int_as_float(0x7f800000)\n#define NAN __int_as_float(0x7fc00000)",
    types={f"int{bits}": f"signed {name}" for bits, name in _INTEGERS.items()}
    | {f"uint{bits}": f"unsigned {name}" for bits, name in _INTEGERS.items()},
    helper="static __device__",
    kernel='extern "C" __global__ __launch_bounds__({threads})',
    restrict="__restrict__",
    shared_memory="extern __shared__ __align__(16) char shared[];",
    aligned="__align__({nbytes})",
    block_index="blockIdx.x",
    thread_index="threadIdx.x",
    barrier="__syncthreads();",
    shuffle="__shfl_xor_sync(0xffffffff, {value}, {distance})",
    math={
        # `*` may be fused with a later sum, which would move the ties of a Resize or a rounding.
        "mul float32": "__fmul_rn(a, b)",
        "mul float64": "__dmul_rn(a, b)",
        "fma float32": "fmaf(a, b, c)",
        "fma float64": "fma(a, b, c)",
        "cast float16 float32": _CONVERSION.format("f32.f16", "f", "h"),
        "cast float32 float16": _CONVERSION.format("rn.f16.f32", "h", "f"),
        "cast float64 float16": _CONVERSION.format("rn.f16.f64", "h", "d"),
    },
)


@dataclass(frozen=True)
class CudaKernel:
    """A generated kernel, with its launch and its call. Equal symbols mean equal modules."""

    source: KernelSource
    loops: Kernel
    launch: Launch
    call: KernelCall
    """With the arguments, dims and origins, in terms of the function that was lowered."""

    @property
    def symbol(self) -> str:
        return self.call.symbol

    def module(self, arch: str) -> RuntimeModule:
        """Compile the kernel for an architecture."""
        source, launch, loops = self.source, self.launch, self.loops
        ptx, cubin = compile_cuda(source.text, arch)
        kernel = DeviceKernel(
            *(capability_of(arch), cubin, ptx, source.entry, launch.threads, launch.shared_bytes),
            *((NO_LIMIT,) * len(loops.buffers), (NO_LIMIT,) * len(loops.sizes), source.messages),
        )
        sources = {"cu": source.text, "loops": kernel_text(source.entry, loops)}
        return kernel.module(self.symbol, sources)


@dataclass(frozen=True)
class CudaFunction:
    kernels: tuple[CudaKernel, ...]
    """In the order in which they run."""
    constants: Mapping[str, Array]
    baked: frozenset[str]


def to_cuda(function: Function) -> CudaFunction:
    """Lower and render a function whose nodes all pass `why_sequential`. Tensors are row-major."""
    lowered = lower_for_device(function, _GEOMETRY)
    nbytes: dict[Argument, Dim] = {NamedConstant(n): x.nbytes for n, x in lowered.constants.items()}
    nbytes |= {Param(n): value.type.nbytes for n, value in enumerate(function.params)}
    nbytes |= {Result(n): value.type.nbytes for n, value in enumerate(function.results)}
    kernels = tuple(_kernel(step, nbytes) for step in lowered.steps)
    return CudaFunction(kernels, lowered.constants, lowered.baked)


def _kernel(step: DeviceStep, nbytes: Mapping[Argument, Dim]) -> CudaKernel:
    source = render_kernel(step.kernel, CUDA)
    module = (source.text, source.messages, step.launch.shared_bytes)
    call = step.step.call(f"loops_{hashlib.sha256(repr(module).encode()).hexdigest()[:16]}")
    extents = (x.nbytes if isinstance(x, Temporary) else nbytes[x] for x in call.arguments)
    dims = (step.launch.blocks, *call.dims, *extents)
    return CudaKernel(source, step.kernel, step.launch, replace(call, dims=dims))
