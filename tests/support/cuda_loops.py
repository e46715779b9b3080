"""A backend that gives every op, products too, to the CUDA renderer, and runs in the simulator."""

import byoc
from byoc.generated import Generated
from byoc.lowering.gpu import why_sequential
from byoc_cutlass.kernels import to_cuda


class CudaLoops(byoc.Backend):
    name = "cuda_loops"
    device = "cuda"
    takes_symbolic_sizes = True

    def rules(self):
        return [
            byoc.Rule.each_op(lambda n: byoc.Reject(why) if (why := why_sequential(n)) else True)
        ]

    def codegen(self, module):
        lowered = {region.name: to_cuda(region) for region in module.regions}
        kernels = {k.symbol: k for each in lowered.values() for k in each.kernels}
        return Generated(
            [kernel.module("sm_80") for kernel in kernels.values()],
            constants={n: data for each in lowered.values() for n, data in each.constants.items()},
            calls={name: [k.call for k in each.kernels] for name, each in lowered.items()},
            baked=frozenset(name for each in lowered.values() for name in each.baked),
        )


def build(model):
    byoc.register(CudaLoops)
    try:
        return byoc.partition_and_build(model, [CudaLoops.name], fallback=None, strict=True)
    finally:
        byoc.unregister(CudaLoops.name)


def simulated(artifact):
    return byoc.load(artifact, threads=1, devices={"cuda": {"simulate": True}})
