"""A target's regions as CPU kernels: the choice of a schedule for each fusion group."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from byoc.generated import Generated
from byoc.lowering.analysis.fusion import FusionGroup, fuse
from byoc.lowering.analysis.grouped_rows import GroupedRows
from byoc.lowering.analysis.tensor_graph import Whole
from byoc.lowering.cpu.attention_operands import OnlineAttention, as_online_attention
from byoc.lowering.cpu.byte_tiles import as_byte_layer, lower_byte_layer
from byoc.lowering.cpu.columns import lower_reduction
from byoc.lowering.cpu.dequantised import with_integer_sum
from byoc.lowering.cpu.dot_products import (
    fits_bfloat16_dot,
    fits_byte_dot,
    lower_bfloat16_product,
    lower_byte_product,
)
from byoc.lowering.cpu.encoded_gemm import lower_encoded_product
from byoc.lowering.cpu.encoded_weights import EncodedProduct, WeightEncoder
from byoc.lowering.cpu.flash_attention import lower_online_attention
from byoc.lowering.cpu.fused_attention import fuse_attention, lower_attention
from byoc.lowering.cpu.gemm import as_product, lower_product
from byoc.lowering.cpu.gemv import as_vector_product, lower_vector_product
from byoc.lowering.cpu.machine import Machine
from byoc.lowering.cpu.rows import copy_into, lower_rows
from byoc.lowering.cpu.schedule_cache import ScheduleCache
from byoc.lowering.cpu.windows import lower_window
from byoc.lowering.cpu.winograd import as_winograd, lower_winograd
from byoc.lowering.cpu.zero_points import split_integer_sum
from byoc.lowering.emit.region import (
    BoundKernel,
    KernelList,
    LoweredRegion,
    lower_procedure,
    schedule_region,
)
from byoc.support.progress import scope, track
from core_ir.compute import Procedure, Tensor
from core_ir.graph import Function, IRModule
from core_ir.loops.ir import Kernel
from json_runtime.module import RuntimeModule


@dataclass(frozen=True)
class LoweredModule:
    regions: Mapping[str, LoweredRegion]

    @property
    def all_steps(self) -> list[BoundKernel]:
        return [step for region in self.regions.values() for step in region.steps]

    def symbols(self, define: Callable[[Kernel], str]) -> dict[BoundKernel, str]:
        """The symbol of each step. `define` compiles a kernel, and is called once for each."""
        kernels = {id(step.kernel): step.kernel for step in self.all_steps}
        symbols = {key: define(kernels[key]) for key in track(kernels, "Compiling kernels")}
        return {step: symbols[id(step.kernel)] for step in self.all_steps}

    def generated(
        self, modules: Sequence[RuntimeModule], symbols: Mapping[BoundKernel, str]
    ) -> Generated:
        """The result of a codegen, given the modules that define the steps' symbols."""

        regions = self.regions.values()
        return Generated(
            modules,
            constants={name: data for r in regions for name, data in r.constants.items()},
            calls={name: [s.call(symbols[s]) for s in r.steps] for name, r in self.regions.items()},
            baked=frozenset(name for region in regions for name in region.baked),
        )


def lower_module(module: IRModule, machine: Machine) -> LoweredModule:
    """Fuse and schedule every region of a module, with one cache of schedules for all."""
    regions, cache, whole = {}, ScheduleCache(schedule_group), _whole_ops(module.regions, machine)
    for region in module.regions:
        with scope("region", region.name):
            regions[region.name] = _lower(region, machine, cache, whole)
    return LoweredModule(regions)


def lower_region(region: Function, machine: Machine) -> LoweredRegion:
    """Fuse and schedule a region whose ops all have definitions."""
    return _lower(region, machine, ScheduleCache(schedule_group), _whole_ops([region], machine))


def _lower(
    region: Function, machine: Machine, cache: ScheduleCache, whole: Whole | None
) -> LoweredRegion:
    grouped_rows = GroupedRows()

    def rewrite(tensor: Tensor) -> Tensor:
        return with_integer_sum(split_integer_sum(grouped_rows(tensor), machine), machine)

    make_groups = partial(_fuse_for, machine)
    return schedule_region(region, machine, cache.lower, copy_into, rewrite, make_groups, whole)


def _whole_ops(regions: Sequence[Function], machine: Machine) -> Whole | None:
    """Define the ops that have schedules of their own, which all need vectors."""
    if not machine.vector_bytes:
        return None
    encoder = WeightEncoder(regions, machine)
    return lambda node, operands: as_online_attention(node, operands) or encoder(node, operands)


def schedule_group(kernels: KernelList[Machine], group: FusionGroup) -> None:
    """Choose the schedule for a fusion group by its structure, and add its kernels."""
    if isinstance(group.root, Procedure):
        lower_procedure(kernels, group.root)
    elif isinstance(group.contraction, EncodedProduct):
        lower_encoded_product(kernels, group, group.contraction)
    elif isinstance(group.contraction, OnlineAttention):
        lower_online_attention(kernels, group, group.contraction)
    elif group.before:
        lower_attention(kernels, group)
    elif group.rows:
        lower_reduction(kernels, group)
    elif group.accumulation is None:
        lower_rows(kernels, group, group.wanted_order)
    elif kernels.machine.instruction_sets and (layer := as_byte_layer(group.accumulation)):
        lower_byte_layer(kernels, group, layer)
    elif kernels.machine.vector_bytes and (thin := as_vector_product(group.accumulation)):
        lower_vector_product(kernels, group, thin)
    elif kernels.machine.saves_memory or (parts := as_product(group.accumulation)) is None:
        lower_window(kernels, group, group.accumulation)
    elif any(factor.tensor.dtype != parts.source.tensor.dtype for factor in parts.source.factors):
        if (dot := kernels.machine.byte_dot) and fits_byte_dot(parts, dot):
            lower_byte_product(kernels, group, parts, dot)
        else:
            lower_window(kernels, group, group.accumulation)
    elif kernels.machine.allows_winograd and (convolution := as_winograd(parts)):
        lower_winograd(kernels, group, convolution)
    elif kernels.machine.rounds_to_bfloat16 and fits_bfloat16_dot(parts):
        lower_bfloat16_product(kernels, group, parts)
    else:
        lower_product(kernels, group, parts)


def _fuse_for(machine: Machine, outputs: Sequence[Tensor]) -> list[FusionGroup]:
    """Fuse as for any machine and then, if this one has vectors, fuse attention too."""
    groups = fuse(outputs, saves_memory=machine.saves_memory)
    return (
        fuse_attention(groups, dict.fromkeys(outputs), machine) if machine.vector_bytes else groups
    )
