"""Splitting a model among backends: place, merge, outline and split, until no node is rejected."""

from dataclasses import dataclass, replace

from byoc.passes.manager import PassManager
from byoc.placement.absorb import absorb_into_fallback, find_gaps
from byoc.placement.devices import plan_devices, request_text
from byoc.placement.merge import merge
from byoc.placement.outline import outline
from byoc.placement.place import leaves, place
from byoc.placement.plan import SearchSummary
from byoc.placement.remarks import Remark
from byoc.placement.split import Split, find_split, split_regions
from byoc.placement.targets import Exclusions, TargetSet
from core_ir.errors import OptionError
from core_ir.graph import IF, ON_DEVICE, WHILE, Function, IRModule, Node, Origin
from core_ir.rewrite import is_composite, map_functions, origins_of, without_dead_nodes
from core_ir.types import HOST


@dataclass(frozen=True)
class Partitioned:
    module: IRModule
    """Its `main` holds nothing but calls of regions and the executor's own ops."""
    remarks: list[Remark]
    search: SearchSummary | None = None
    warnings: tuple[str, ...] = ()
    """What the strategy warns of."""
    is_planned: bool = False
    """Whether a search or a plan chose the targets."""


def partition(
    module: IRModule, target_set: TargetSet, pass_manager: PassManager, apart: str | None = None
) -> Partitioned:
    """Split a module into regions. Each node of the target `apart` gets one of its own."""
    module = _without_adapters_origins(with_origins(module))
    _require_pinned_nodes(module, target_set)
    devices = {name: backend.device for name, backend in target_set.backends.items()}
    _require_requested_devices(module, list(dict.fromkeys([HOST, *devices.values()])))
    while True:
        remarks: list[Remark] = []
        placed = pass_manager.run(place, module, target_set, remarks.extend)
        merged = pass_manager.run(merge, placed)
        if gaps := find_gaps(merged, target_set):
            absorbed = pass_manager.run(
                absorb_into_fallback, merged, gaps, target_set, remarks.extend
            )
            merged = pass_manager.run(merge, absorbed)
        outlined = pass_manager.run(outline, merged, apart)
        splits, exclusions = _check_regions(outlined, target_set)
        if not exclusions:
            if splits:
                outlined = pass_manager.run(split_regions, outlined, splits, remarks.extend)
            return Partitioned(pass_manager.run(plan_devices, outlined, devices), remarks)
        # From the start, so that a composite op that was broken up for nothing is whole again.
        target_set = replace(target_set, exclusions={**target_set.exclusions, **exclusions})


def with_origins(module: IRModule) -> IRModule:
    """Name each node that no ONNX file named after its result, for pins and reports."""
    taken = _origin_names(module)

    def named(position: int, node: Node) -> Node:
        if node.origins or not node.outputs:
            return node
        name = node.outputs[0].name
        while name in taken:
            name += f"_{position}"
        taken.add(name)
        return replace(node, origins=(Origin(name, node.op),))

    def name_nodes(function: Function) -> Function:
        nodes = without_dead_nodes(function).nodes
        return replace(function, nodes=tuple(named(*item) for item in enumerate(nodes)))

    return map_functions(module, name_nodes)


def _without_adapters_origins(module: IRModule) -> IRModule:
    """Strip a composite op's origins from the Reshapes and Transposes that only adapt to it.
    They must neither be reported as its MatMul or Softmax, nor be held by its pin."""
    in_composites = set(origins_of(filter(is_composite, module.main.all_nodes)))

    def own(node: Node) -> Node:
        if node.op not in ("Reshape", "Transpose"):
            return node
        kept = (o for o in node.origins if o.op == node.op or o not in in_composites)
        return replace(node, origins=tuple(kept))

    return map_functions(module, lambda f: replace(f, nodes=tuple(map(own, f.nodes))))


def _origin_names(module: IRModule) -> set[str]:
    return {origin.node for node in module.main.all_nodes for origin in node.origins}


def _require_pinned_nodes(module: IRModule, target_set: TargetSet) -> None:
    present = _origin_names(module)
    for name in target_set.pins:
        if name not in present:
            raise OptionError(
                f"cannot pin {name!r}: the model has no such node, or it was simplified away"
            )
    for node in module.main.all_nodes:
        if node.op in (IF, WHILE) and (pins := target_set.pins_on(node)):
            raise OptionError(
                f"cannot pin {pins[0][0]!r}: the executor runs control flow. Pin the nodes in it"
            )


def _require_requested_devices(module: IRModule, present: list[str]) -> None:
    for node in module.main.all_nodes:
        if node.op == ON_DEVICE and node.attrs["device"] not in present:
            raise OptionError(
                f"{request_text(node, node.operands[0])}, which is not in this build."
                f" It has: {', '.join(present)}."
            )


def _check_regions(module: IRModule, target_set: TargetSet) -> tuple[dict[str, Split], Exclusions]:
    """Find how each region must be split, and the nodes that no accepted piece holds.
    It stops at the first backend that has such nodes, since later regions will change."""
    splits: dict[str, Split] = {}
    for name, backend in target_set.backends.items():
        own = [region for region in module.regions if region.target == name]
        splits |= {region.name: split for region in own if (split := find_split(backend, region))}
        exclusions = {
            (name, leaf.origins): f"its region was rejected: {reason}"
            for split in splits.values()
            for node, reason in split.rejected.items()
            for leaf in leaves(node)
        }
        if exclusions:
            return splits, exclusions
    return splits, {}
