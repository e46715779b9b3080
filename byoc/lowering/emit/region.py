"""From a region of the graph IR to kernels in the loop IR."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from byoc.generated import Argument, NamedConstant, Result
from byoc.lowering.analysis.fusion import FusionGroup, fuse
from byoc.lowering.analysis.tensor_graph import (
    Rewrite,
    TensorGraph,
    is_view,
    tensor_graph,
)
from byoc.lowering.emit.kernel_list import BoundKernel, KernelList
from byoc.lowering.emit.space import IterationSpace, natural_order
from byoc.lowering.emit.storage import BufferLayout, Storage, row_major
from byoc.support.progress import track
from core_ir.compute import Joined, Placeholder, Reshaped, Tensor
from core_ir.dim import Dim, bounds
from core_ir.graph import Function, Origin
from core_ir.traversal import post_order
from core_ir.types import Array

_P = TypeVar("_P", bound=KernelList)


@dataclass(frozen=True)
class LoweredRegion:
    steps: tuple[BoundKernel, ...]
    constants: Mapping[str, Array]
    baked: frozenset[str]


def schedule_region(
    region: Function,
    new_plan: Callable[[Storage], _P],
    lower_group: Callable[[_P, FusionGroup], None],
    copy: Callable[[_P, Tensor, BufferLayout], None],
    rewrite: Rewrite | None = None,
    make_groups: Callable[[Sequence[Tensor]], list[FusionGroup]] = fuse,
) -> LoweredRegion:
    """Fuse a region, and leave the kernels of its groups and its copies to these schedules."""
    graph = tensor_graph(region, rewrite)
    # A result has the bytes of what it was reshaped from, so that can be written in its place.
    bases = [result.source if isinstance(result, Reshaped) else result for result in graph.results]
    computed = {base: n for n, base in enumerate(bases) if not isinstance(base, Placeholder)}
    plan = new_plan(Storage(graph.params, computed))
    for group in track(make_groups(list(computed)), "Scheduling kernels"):
        plan.origins = _origins(graph, group)
        lower_group(plan, group)
    for position, base in enumerate(bases):
        stored = plan.storage.find(base)
        if stored is None or stored.argument != Result(position):
            plan.origins = region.producers[region.results[position]].origins
            copy(plan, base, BufferLayout(Result(position), base.type, row_major(base)))
            if base in graph.params and base.type.size != 0:
                plan.steps[-1] = replace(plan.steps[-1], is_copy=True)

    steps = _live(plan.steps)
    names = [a.name for step in steps for a in step.arguments if isinstance(a, NamedConstant)]
    constants = {name: plan.storage.constants[name] for name in names}
    return LoweredRegion(steps, constants, frozenset(plan.storage.baked))


def _origins(graph: TensorGraph, group: FusionGroup) -> tuple[Origin, ...]:
    """The ONNX nodes of a group's members, and of the views that they read through."""

    def views(tensor: Tensor) -> list[Tensor]:
        return [source for source in tensor.sources if is_view(source)]

    members = [member for each in (*group.before, group) for member in each.members]
    tensors = (*members, *post_order(members, views))
    return tuple(dict.fromkeys(origin for t in tensors for origin in graph.origins[t]))


def _live(steps: Sequence[BoundKernel]) -> tuple[BoundKernel, ...]:
    """Drop the kernels whose results were wanted only by weights that are now precomputed."""
    needed: set[Argument] = set()
    kept = []
    for step in reversed(steps):
        if isinstance(step.arguments[0], Result) or step.arguments[0] in needed:
            needed.update(step.arguments)
            kept.append(step)
    return tuple(reversed(kept))


def lower_joined(plan: KernelList, joined: Joined, copy: Callable[..., None]) -> None:
    """`copy` is the schedule's `copy_into`."""
    largest = max(joined.parts, key=lambda part: bounds(part.type.size)[1])
    output = plan.storage.place(
        joined, natural_order(plan, joined, IterationSpace.of(plan, FusionGroup([largest])))
    )
    start: list[Dim] = [0] * joined.rank
    for part in joined.parts:
        copy(plan, part, output, tuple(start))
        start[joined.axis] += part.shape[joined.axis]
    plan.storage.record(joined, output)
