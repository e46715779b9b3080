"""From a region of the graph IR to launches, and the kernels that they start."""

from collections.abc import Mapping
from dataclasses import dataclass

from byoc.generated import Result
from byoc.lowering.analysis.fusion import FusionGroup
from byoc.lowering.analysis.tensor_graph import permutation, tensor_graph
from byoc.lowering.emit.nests import IterationSpace, natural_order
from byoc.lowering.emit.region import (
    BoundKernel,
    KernelList,
    lower_joined,
    lower_procedure,
    schedule_region,
)
from byoc.lowering.emit.storage import BufferLayout, row_major
from byoc.lowering.gpu.schedules import add_kernel, copy_into, space_of
from core_ir.compute import Joined, Procedure
from core_ir.graph import Constant, Function, Node
from core_ir.loops.device import Geometry, to_host_and_device
from core_ir.loops.ir import Kernel, Launch
from core_ir.types import Array


@dataclass(frozen=True)
class DeviceStep:
    """One launch, and the kernel that it starts."""

    launch: Launch
    kernel: Kernel
    """Its body is one `Grid`."""
    step: BoundKernel
    """`step.call(symbol)` is the call that stands for the launch."""


@dataclass(frozen=True)
class DeviceRegion:
    """A region's launches in order, the constants that they read, and those that they rely on."""

    steps: tuple[DeviceStep, ...]
    constants: Mapping[str, Array]
    baked: frozenset[str]


def lower_for_device(region: Function, geometry: Geometry) -> DeviceRegion:
    """Fuse, schedule and split a region whose ops have definitions, none of them sequential."""
    lowered = schedule_region(region, geometry, _lower_group, copy_into)
    steps = {f"{region.name}_{n}": step for n, step in enumerate(lowered.steps)}
    modules = to_host_and_device({name: step.kernel for name, step in steps.items()}, geometry)
    launched = tuple(
        DeviceStep(launch, modules.device[launch.kernel], steps[name])
        for name, host in modules.host.items()
        for launch in host.body
        if isinstance(launch, Launch)
    )
    return DeviceRegion(launched, lowered.constants, lowered.baked)


def why_sequential(node: Node) -> str | None:
    """Why a node that has a definition cannot be spread over threads, if it cannot."""
    params = dict.fromkeys(x for x in node.inputs if x and not isinstance(x, Constant))
    graph = tensor_graph(Function(node.op, tuple(params), (node,), node.outputs))
    if any(isinstance(tensor, Procedure) for tensor in graph.origins):
        return f"{node.op} is defined by sequential loops, which one thread would have to run"
    return None


def _lower_group(kernels: KernelList[Geometry], group: FusionGroup) -> None:
    root = group.root
    if isinstance(root, Procedure):
        lower_procedure(kernels, root)
    elif isinstance(root, Joined):
        lower_joined(kernels, root, copy_into)
    elif kernels.storage.find(root) is None:
        space = space_of(kernels, group)
        output = _place(kernels, group, space)
        add_kernel(kernels, group, space, output)
        kernels.storage.record(root, output)


def _place(
    kernels: KernelList[Geometry], group: FusionGroup, space: IterationSpace
) -> BufferLayout:
    """Find memory for a root: in its main input's order, or in the result that transposes it."""
    root, storage = group.root, kernels.storage
    if group.wanted_order:
        for view, position in storage.results.items():
            if view.sources == (root,) and permutation(view) and view.type.size == root.type.size:
                storage.record(view, BufferLayout(Result(position), view.type, row_major(view)))
                return BufferLayout(Result(position), root.type, group.wanted_order)
    if group.accumulation and len(group.accumulation.factors) > 1:
        return storage.place(root, group.wanted_order or row_major(root))
    return storage.place(root, group.wanted_order or natural_order(kernels.storage, root, space))
