"""Deciding which composite ops and functions a backend gets whole, and which in parts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from byoc.frontend.custom_ops import expander_of
from byoc.passes.fold import fold_constants
from byoc.placement.match import RuleMatcher
from byoc.placement.targets import Candidate, Reason, TargetSet
from core_ir.graph import Function, IRModule, Node, Origin, Value
from core_ir.names import UniqueNames
from core_ir.ops.quantised import INDIVISIBLE_OPS, QUANTISED_OPS
from core_ir.rewrite import (
    constants_replaced,
    is_composite,
    map_functions,
    parts_of,
    without_dead_nodes,
)
from core_ir.spelling import in_onnx_ops
from core_ir.traversal import post_order

HEAVY_OPS = ("MatMul", "Conv")
"""Offloading one of these is worth breaking up the op that it is part of."""
_RESPELLED = {"Div": "Mul", "Pow": "Mul"}
"""What stands for a file's op among parts that lack it: a scale is a factor, a square a product."""


def offer_whole_then_in_parts(
    module: IRModule, tier: Sequence[Candidate], target_set: TargetSet
) -> tuple[IRModule, RuleMatcher]:
    """Offer a module to a tier, expanding the composite ops that are wanted only in parts.
    Somebody must take a heavy or pinned part, or all. Returns the new module and its claims."""
    while True:
        matcher = RuleMatcher(module.main, tier, target_set.over(module.main))
        if not (left := _free_composites(matcher)):
            return module, matcher
        trial = _offer_in_parts(module, left, tier, target_set)
        producers = {value: node for node in trial.function.all_nodes for value in node.outputs}
        parts = {node: parts_in(producers, node) for node in left}
        if not (chosen := [n for n in left if _is_wanted(n, parts[n], trial, target_set)]):
            for node in left:
                _add_reason_of_heavy_part(matcher.declined[node], parts[node], trial)
            return module, matcher
        module = _expanded(module, chosen)


def _offer_in_parts(
    module: IRModule, composites: list[Node], tier: Sequence[Candidate], target_set: TargetSet
) -> RuleMatcher:
    """Try the tier on a copy with these ops expanded. A pattern may reach their neighbours."""
    while True:
        module = _expanded(module, composites)
        trial = RuleMatcher(module.main, tier, target_set.over(module.main))
        if not (composites := _free_composites(trial)):
            return trial


def _free_composites(matcher: RuleMatcher) -> list[Node]:
    free = matcher.free_nodes()
    return [node for node in free if is_composite(node) or is_divisible(node) or expander_of(node)]


def is_divisible(node: Node) -> bool:
    """Whether it is a quantised group that is offered in parts too, as a composite op is."""
    is_group = node.op in QUANTISED_OPS and node.op not in INDIVISIBLE_OPS
    return is_group and "rounding" not in node.attrs


def _expanded(module: IRModule, composites: Collection[Node]) -> IRModule:
    """Expand these ops. Parts that read only constants are folded, so a weight stays a weight."""
    names, baked = UniqueNames([*module.constants, *module.defaults, *module.baked]), set()

    def parts_for(node: Node) -> list[Node]:
        if custom := expander_of(node):
            made = custom.parts(node, names)
            baked.update(constants_replaced([node], made))
            return made
        return in_onnx_ops(node) if is_divisible(node) else parts_of(node)

    parts = {node: _with_shared_origins(parts_for(node), node.origins) for node in composites}

    def expand(function: Function) -> Function:
        nodes = tuple(part for node in function.nodes for part in parts.get(node, [node]))
        return without_dead_nodes(replace(function, nodes=nodes))

    return fold_constants(replace(map_functions(module, expand), baked=module.baked | baked))


def _with_shared_origins(parts: list[Node], origins: tuple[Origin, ...]) -> list[Node]:
    """Share out a composite op's origins: each to the part with its op type, if there is one.
    So reports and pins tell attention's Softmax from its MatMuls."""
    ops = {part.op for part in parts}
    kinds = {o: o.op if o.op in ops else _RESPELLED.get(o.op) for o in origins}
    others = tuple(origin for origin in origins if kinds[origin] not in ops)
    credit: dict[Node, tuple[Origin, ...]] = {}
    for op in ops:
        alike = [part for part in parts if part.op == op]
        own = tuple(origin for origin in origins if kinds[origin] == op)
        shares = [(o,) for o in own] if len(own) == len(alike) else [own or others] * len(alike)
        credit.update(zip(alike, shares, strict=True))
    if others not in credit.values():
        credit[parts[-1]] += others
    return [replace(part, origins=credit[part]) for part in parts]


def parts_in(producers: Mapping[Value, Node], composite: Node) -> list[Node]:
    """Find the nodes between a composite op's operands and results, once it has been expanded."""

    def sources(node: Node) -> list[Node]:
        return [producers[v] for v in node.operands if v in producers and v not in composite.inputs]

    return post_order([producers[v] for v in composite.outputs if v in producers], sources)


def _is_wanted(whole: Node, parts: list[Node], trial: RuleMatcher, target_set: TargetSet) -> bool:
    """Whether a trial's claims on the parts of a composite op are worth expanding it for."""
    taken = [part for part in parts if part in trial.claims]
    takers = {trial.claims[part].target for part in taken}
    is_taken_whole = len(taken) == len(parts) and len(takers) <= 1
    if is_taken_whole or (taken and target_set.is_divided(whole)):
        return True
    return any(is_heavy(part) or target_set.pins_on(part) for part in taken)


def is_heavy(node: Node) -> bool:
    """Whether it is a MatMul or a Conv, or has one among its parts."""
    return node.op in HEAVY_OPS or (is_composite(node) and any(map(is_heavy, parts_of(node))))


def _add_reason_of_heavy_part(
    reasons: dict[str, Reason], parts: list[Node], trial: RuleMatcher
) -> None:
    """Add why a composite op's MatMul or Conv was declined, which says more than "no rule"."""
    if heavy := next((part for part in parts if part.op in HEAVY_OPS), None):
        for target, reason in trial.declined[heavy].items():
            if reason != (own := reasons[target]):
                reasons[target] = replace(own, text=f"{own}; as for its {heavy.op}: {reason}")
