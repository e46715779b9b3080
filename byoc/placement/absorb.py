"""Giving the fallback the light work between its regions, in a model that it runs most of.

A 4-bit decoder has an activation between each two products. Leaving the fallback for each of those
and coming back takes longer than the fallback would need for all of them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from byoc.backend import EachOp
from byoc.placement.match import RuleMatcher
from byoc.placement.remarks import Declined, Remark
from byoc.placement.targets import Reason, TargetSet
from core_ir.cost import at_sizes, operation_count
from core_ir.graph import BIND_SIZES, Constant, Function, IRModule, Node
from core_ir.rewrite import map_functions

_FEWEST_GAPS = 3
"""With fewer, the trips cost little, and the host's fusion is worth having."""
_LIGHT_OPERATIONS = 16
"""For each element that a node reads or writes, weights apart. Products take more."""
_TYPICAL_SIZE = 64
_REASON = Reason("not offered", "it lies between two regions of the fallback, which runs the most")


def absorb_into_fallback(
    merged: IRModule,
    gaps: Sequence[Sequence[Node]],
    target_set: TargetSet,
    on_remarks: Callable[[Iterable[Remark]], None],
) -> IRModule:
    """Move each of `find_gaps` to the fallback, if that takes all of its nodes as they are."""
    host, fallback = target_set.host, target_set.fallback
    assert fallback is not None
    moved: set[Node] = set()
    for gap in gaps:
        free = Function("gap", (), tuple(replace(node, target=None) for node in gap), ())
        claims = RuleMatcher(free, (fallback,), target_set).claims
        plain = (n for n, c in claims.items() if isinstance(c.rule, EachOp) and c.match.root is n)
        if set(plain) == set(free.nodes):
            moved.update(gap)
            on_remarks(Declined(node, host.name, _REASON) for node in gap)

    def retargeted(function: Function) -> Function:
        nodes = (replace(n, target=fallback.name) if n in moved else n for n in function.nodes)
        return replace(function, nodes=tuple(nodes))

    return map_functions(merged, retargeted)


def find_gaps(merged: IRModule, target_set: TargetSet) -> list[list[Node]]:
    """The host's runs between two of the fallback's, if they are many and the host has only light
    work. A plan says by itself where such nodes go."""
    host, fallback = target_set.host, target_set.fallback
    if fallback is None or target_set.assigned:
        return []
    if fallback.name in (earlier.name for earlier in (*target_set.targets, host)):
        return []
    gaps = []
    for function in merged.main.with_bodies():
        nodes = (node for node in function.nodes if node.op != BIND_SIZES)
        runs = [list(run) for _, run in groupby(nodes, lambda node: node.target)]
        for before, run, after in zip(runs, runs[1:], runs[2:], strict=False):
            if before[0].target == after[0].target == fallback.name and run[0].target == host.name:
                gaps.append(run)
    hosted = (node for node in merged.main.all_nodes if node.target == host.name)
    return gaps if len(gaps) >= _FEWEST_GAPS and all(map(_is_light, hosted)) else []


def _is_light(node: Node) -> bool:
    values = (v for v in (*node.operands, *node.outputs) if not isinstance(v, Constant))
    sizes = dict.fromkeys(node.sizes, _TYPICAL_SIZE)
    elements = at_sizes(sum(value.type.size for value in values), sizes)
    return at_sizes(operation_count(node), sizes) <= _LIGHT_OPERATIONS * elements
