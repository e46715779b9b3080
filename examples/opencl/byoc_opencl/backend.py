"""What OpenCL takes of a model, and how OpenCL C differs from C. byoc schedules the kernels."""

import byoc
from byoc.codegen.c import Dialect, to_c_kernels
from byoc.lowering.gpu import why_sequential
from core_ir.loops.device import Geometry

# OpenCL has no portable shuffle, so there are no warps. Every device has 32 kB of local memory.
GEOMETRY = Geometry(warp=1, threads=64, shared_bytes=32 * 1024)
INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
TO_HALF = "ushort bits;\nvstore_half_rte(a, 0, (half *)&bits);\nreturn bits;"

OPENCL = Dialect(
    # A product that is fused with a later sum would move the ties of a rounding.
    preamble="#pragma OPENCL FP_CONTRACT OFF",
    types={f"int{bits}": name for bits, name in INTEGERS.items()}
    | {f"uint{bits}": f"u{name}" for bits, name in INTEGERS.items()},
    kernel="__kernel __attribute__((reqd_work_group_size({threads}, 1, 1)))",
    global_space="__global",
    takes_offsets=True,  # nothing can be added to a cl_mem
    shared_space="__local",
    shared_memory="__local char shared[{nbytes}] __attribute__((aligned(8)));",
    block_index="get_group_id(0)",
    thread_index="get_local_id(0)",
    barrier="barrier(CLK_LOCAL_MEM_FENCE);",
    float_suffix="",
    math={
        "round": "rint(a)",
        "fma": "fma(a, b, c)",
        "cast float16 float32": "vload_half(0, (const half *)&a)",
        "cast float32 float16": TO_HALF,
        "cast float64 float16": TO_HALF,
    },
)


class OpenClBackend(byoc.Backend):
    name = "opencl"
    device = "opencl"
    takes_symbolic_sizes = True

    def rules(self):
        return [byoc.Rule.each_op(is_parallel)]

    def codegen(self, module):
        return to_c_kernels(module, OPENCL, GEOMETRY, runtime="opencl")


def is_parallel(node):
    reason = why_sequential(node)
    return reason is None or byoc.Reject(reason)
