"""Splitting a model among backends: place, merge, outline, and again if a region is rejected."""

from dataclasses import dataclass, replace

from byoc.passes.manager import PassManager
from byoc.placement.devices import plan_devices, request_text
from byoc.placement.match import refusal_in
from byoc.placement.merge import merge
from byoc.placement.outline import outline
from byoc.placement.place import Remark, leaves, place
from byoc.placement.plan import SearchSummary
from byoc.placement.targets import Exclusions, Reason, TargetSet
from core_ir.errors import OptionError
from core_ir.graph import IF, ON_DEVICE, WHILE, Function, IRModule, Node, Origin
from core_ir.rewrite import is_composite, map_functions, origins_of, without_dead_nodes
from core_ir.types import HOST
from json_runtime.plugin.errors import blaming

_REGION_REFUSED = Reason("refused", "check_region said no")


@dataclass(frozen=True)
class Partitioned:
    module: IRModule
    """Its `main` holds nothing but calls of regions and the executor's own ops."""
    remarks: list[Remark]
    search: SearchSummary | None = None
    warnings: tuple[str, ...] = ()
    """What the strategy warns of."""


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
        outlined = pass_manager.run(outline, pass_manager.run(merge, placed), apart)
        if not (exclusions := _rejected_nodes(outlined, target_set)):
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


def _rejected_nodes(module: IRModule, target_set: TargetSet) -> Exclusions:
    """Run `check_region`, up to the first backend that rejects any: later regions will change."""
    for name, backend in target_set.backends.items():
        exclusions: Exclusions = {}
        for region in module.regions:
            if region.target != name:
                continue
            with blaming(name, f"checking the region {region.name}"):
                reason = refusal_in(backend.check_region(region), _REGION_REFUSED)
            if reason is not None:
                inner = [leaf for node in region.nodes for leaf in leaves(node)]
                exclusions |= {
                    (name, n.origins): f"its region was rejected: {reason}" for n in inner
                }
        if exclusions:
            return exclusions
    return {}
