"""Everything between the matrix products: the loop IR rendered as CUDA C++, with no header.

lowered = to_cuda(function)
modules = {kernel.symbol: kernel.module("sm_80") for kernel in lowered.kernels}
calls = [kernel.call for kernel in lowered.kernels]
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from byoc.generated import KernelCall
from byoc.lowering.gpu import DeviceStep, lower_for_device, why_sequential
from byoc.provisional import (
    RELATIONS,
    Arithmetic,
    FunctionBody,
    as_operand,
    element_type,
    function,
    listed,
    mentions,
    pointer_type,
    value_type,
)
from byoc_cutlass.launches import Parameter, Pointer, Status, integer, kernel_module
from byoc_cutlass.nvrtc import compile_cuda
from core_ir.dim import Dim, Operation, terms
from core_ir.graph import Function, Node
from core_ir.loops import ir
from core_ir.loops.device import Geometry
from core_ir.loops.ir import Kernel, Launch
from core_ir.loops.text import kernel_text
from core_ir.provisional import Expr, Messages, dims_in, statements, written_in
from core_ir.types import Array, DType
from json_runtime import RuntimeModule

_GEOMETRY = Geometry(warp=32, threads=256, shared_bytes=48 * 1024)
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_STANDARD_NAMES = {
    **{f"int{bits}_t": f"typedef signed {c} int{bits}_t;" for bits, c in _INTEGERS.items()},
    **{f"uint{bits}_t": f"typedef unsigned {c} uint{bits}_t;" for bits, c in _INTEGERS.items()},
    "INT64_MIN": "#define INT64_MIN (-9223372036854775807LL - 1)",
    "INFINITY": "#define INFINITY __int_as_float(0x7f800000)",
    "NAN": "#define NAN __int_as_float(0x7fc00000)",
}
_REGISTERS = {DType.FLOAT16: ("f16", "h"), DType.FLOAT32: ("f32", "f"), DType.FLOAT64: ("f64", "d")}
"""PTX's name for each type of float, and its constraint in `asm`."""
_PRODUCTS = {DType.FLOAT32: ("__fmul_rn", "fmaf"), DType.FLOAT64: ("__dmul_rn", "fma")}
"""`*` may be fused with a later sum, which would move the ties of a Resize or a quantisation."""


@dataclass(frozen=True)
class CudaSource:
    """A kernel's text. It takes the buffers, the sizes and, if it has messages, the status."""

    text: str
    entry: str
    messages: tuple[str, ...]


@dataclass(frozen=True)
class CudaKernel:
    """A generated kernel, with its launch and its call. Equal symbols mean equal modules."""

    source: CudaSource
    loops: Kernel
    launch: Launch
    call: KernelCall
    """With the arguments, sizes and origins, in terms of the function that was lowered."""

    @property
    def symbol(self) -> str:
        return self.call.symbol

    def module(self, arch: str) -> RuntimeModule:
        """Compile the kernel for an architecture."""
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
    """Lower and render a function whose nodes all pass `why_declined`. Tensors are row-major."""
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


def render(kernel: ir.Kernel) -> CudaSource:
    """Render a kernel of the device module, whose body is one `Grid`."""
    (grid,) = kernel.body
    assert isinstance(grid, ir.Grid)
    arithmetic, messages = CudaArithmetic(), Messages()
    body = _DeviceBody(kernel, arithmetic, messages)
    body.grid(grid)

    written = set(written_in(kernel.body))
    parameters = [
        pointer_type(b.dtype, is_written=b in written)
        + ("" if b in kernel.overlapping else "__restrict__ ")
        + b.name
        for b in kernel.buffers
    ]
    parameters += [f"int64_t {name}" for name in body.size_names]
    parameters += ["volatile int *status"] if messages.table else []
    entry = f"kernel_{hashlib.sha256(f'{parameters}{body.lines}'.encode()).hexdigest()[:16]}"
    head = f'extern "C" __global__ __launch_bounds__({grid.threads})\n'
    definition = head + function(listed(f"void {entry}", parameters), str(body.lines))
    code = "\n\n".join([*arithmetic.helpers.values(), definition])
    names = (line for name, line in _STANDARD_NAMES.items() if mentions(code, name))
    return CudaSource(
        "\n".join(["// Generated by byoc.", *names, "", code, ""]), entry, messages.table
    )


class CudaArithmetic(Arithmetic):
    """Overrides the arithmetic that CUDA writes differently from C."""

    qualifiers = "static __device__"

    def apply(self, function: str, dtype: DType, operands: Sequence[str]) -> str:
        if function in ("mul", "fma") and dtype in _PRODUCTS:
            return f"{_PRODUCTS[dtype][function == 'fma']}({', '.join(operands)})"
        if function in RELATIONS and dtype.is_integer:
            return f" {RELATIONS[function]} ".join(map(as_operand, operands))
        return super().apply(function, dtype, operands)

    def cast(self, x: str, source: DType, result: DType) -> str:
        """Convert `x`. One instruction converts to or from float16, which is held as its bits."""
        if source == result or DType.FLOAT16 not in (source, result):
            return super().cast(x, source, result)
        if not (source.is_float and result.is_float):
            return self.cast(self.cast(x, source, DType.FLOAT32), DType.FLOAT32, result)
        (old, a), (new, b) = _REGISTERS[source], _REGISTERS[result]
        name, rounding = f"{old}_to_{new}", ".rn" if result == DType.FLOAT16 else ""
        self.helpers[name] = function(
            f"{self.qualifiers} {value_type(result)} {name}({value_type(source)} a)",
            f"{value_type(result)} b;",
            f'asm("cvt{rounding}.{new}.{old} %0, %1;" : "={b}"(b) : "{a}"(a));',
            "return b;",
        )
        return f"{name}({x})"


class _DeviceBody(FunctionBody):
    """Adds threads, barriers, shared memory and shuffles to the C renderer."""

    def __init__(self, kernel: ir.Kernel, arithmetic: CudaArithmetic, messages: Messages) -> None:
        super().__init__(kernel.sizes, arithmetic, messages)
        self._on_failure = "return;"
        # A GPU has no 64-bit integer unit.
        if not kernel.sizes and all(_magnitude(dim) < 2**31 for dim in dims_in(kernel.body)):
            self.index_dtype = DType.INT32

    def grid(self, grid: ir.Grid) -> None:
        if grid.shared_bytes:
            self.lines.add("extern __shared__ __align__(16) char shared[];")
        self.define_index(grid.block, "blockIdx.x")
        self.define_index(grid.thread, "threadIdx.x")
        self.block(grid.body)

    def loop(self, loop: ir.For, begin: str, end: str) -> None:
        """Write a loop. A thread that fails in a parallel one leaves only that: its team waits."""
        if not (loop.is_parallel and any(isinstance(s, ir.Fail) for s in statements(loop.body))):
            super().loop(loop, begin, end)
            return
        label = f"after_{loop.index.name}"
        outside, self._on_failure = self._on_failure, f"goto {label};"
        super().loop(loop, begin, end)
        self.lines.add(f"{label}:;")
        self._on_failure = outside

    def fail(self, message: str) -> None:
        self.lines.add(f"*status = {self.messages.status(message)};\n{self._on_failure}")

    def statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Barrier():
                self.lines.add("__syncthreads();")
            case ir.Share(buffer, _, offset):
                pointer = f"{element_type(buffer.dtype)} *"
                self.lines.add(f"{pointer}const {buffer.name} = ({pointer})(shared + {offset});")
            case _:
                super().statement(statement)

    def expression(self, expr: Expr, operands: list[str]) -> str:
        if not isinstance(expr, ir.Exchange):
            return super().expression(expr, operands)
        narrowing = f"({value_type(expr.dtype)})" if expr.dtype.itemsize < 4 else ""
        return f"{narrowing}__shfl_xor_sync(0xffffffff, {operands[0]}, {expr.distance})"


def _magnitude(dim: Dim) -> int:
    """A bound on every intermediate value in the computation of `dim`."""
    total = inner = 0
    for monomial, coefficient in terms(dim):
        term = abs(coefficient)
        for atom in monomial:
            term *= max(1, *map(abs, atom.bounds))
            if isinstance(atom, Operation):
                inner = max(inner, _magnitude(atom.left), _magnitude(atom.right))
        total += term
    return max(total, inner)
