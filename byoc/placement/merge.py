"""Ordering placed nodes so that each region is one run of consecutive nodes.

A run in a valid order can be contracted without making a cycle, so the order is the whole proof.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import dataclass, field, replace

from core_ir.graph import Function, IRModule, Node
from core_ir.rewrite import map_functions
from core_ir.traversal import post_order


@dataclass(eq=False)
class _Run:
    target: str | None
    nodes: list[Node] = field(default_factory=list)


def merge(module: IRModule) -> IRModule:
    """Reorder `main` and its bodies into runs, no two of which could be joined without a cycle.
    The executor's own ops have no target, and make runs too."""
    return map_functions(module, _in_runs)


def _in_runs(function: Function) -> Function:
    sources = {node: function.sources(node) for node in function.nodes}
    runs = _join_independent(_greedy_runs(function.nodes, sources), sources)
    position = {node: i for i, node in enumerate(function.nodes)}
    nodes = tuple(node for run in runs for node in sorted(run.nodes, key=position.__getitem__))
    return replace(function, nodes=nodes)


def _greedy_runs(nodes: tuple[Node, ...], sources: dict[Node, list[Node]]) -> list[_Run]:
    """Sort nodes topologically, staying on one target for as long as it has one that is ready."""
    waiting = [len(sources[node]) for node in nodes]
    followers: dict[Node, list[int]] = defaultdict(list)
    ready: dict[str | None, list[int]] = defaultdict(list)
    for i, node in enumerate(nodes):
        for source in sources[node]:
            followers[source].append(i)
        if not waiting[i]:
            ready[node.target].append(i)
    runs = []
    while heads := [queue[0] for queue in ready.values() if queue]:
        run = _Run(nodes[min(heads)].target)
        while queue := ready[run.target]:
            run.nodes.append(nodes[heapq.heappop(queue)])
            for i in followers[run.nodes[-1]]:
                waiting[i] -= 1
                if not waiting[i]:
                    heapq.heappush(ready[nodes[i].target], i)
        runs.append(run)
    return runs


def _join_independent(runs: list[_Run], sources: dict[Node, list[Node]]) -> list[_Run]:
    """Join each run to its target's previous one, unless another run lies on a path between them.

    The earlier runs of that target need no look: each has such a path to the next.
    """
    order: list[_Run] = []
    owner: dict[Node, _Run] = {}
    needs: dict[_Run, dict[_Run, None]] = defaultdict(dict)
    for run in runs:
        needed = dict.fromkeys(owner[s] for node in run.nodes for s in sources[node] if s in owner)
        home = _make_room(order, run.target, list(needed), needs)
        if home is None:
            order.append(home := _Run(run.target))
        home.nodes += run.nodes
        needs[home].update((other, None) for other in needed if other is not home)
        owner.update(dict.fromkeys(run.nodes, home))
    return order


def _make_room(
    order: list[_Run], target: str | None, needed: list[_Run], needs: dict[_Run, dict[_Run, None]]
) -> _Run | None:
    """Move the `needed` runs before the last run of `target` and return that, if it can be done."""
    at = next((i for i in reversed(range(len(order))) if order[i].target == target), None)
    if at is None:
        return None
    home, later = order[at], order[at + 1 :]
    is_later = set(later).__contains__
    ahead = set(post_order(filter(is_later, needed), lambda r: list(filter(is_later, needs[r]))))
    if any(home in needs[run] for run in ahead):
        return None
    order[at:] = [*(r for r in later if r in ahead), home, *(r for r in later if r not in ahead)]
    return home
