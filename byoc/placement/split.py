"""Splitting a region where its backend says, and where `check_region` rejects it whole.

Any run of a region's consecutive nodes is a region too, so a split is a list of cuts in its order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

from byoc.backend import Backend
from byoc.placement.match import refusal_in
from byoc.placement.outline import region_of
from byoc.placement.remarks import Cut
from byoc.placement.targets import Reason
from core_ir.errors import PluginError
from core_ir.graph import CALL, FUSED, MAIN, Function, IRModule, Node
from core_ir.rewrite import map_functions, parts_of
from json_runtime.plugin.errors import blaming

_REFUSED = Reason("refused", "check_region said no")
_ALL_TRIED = 8
"""Every length of a piece up to this is tried. Longer ones grow by half each time."""


@dataclass(frozen=True)
class Split:
    """What becomes of one region."""

    pieces: Mapping[range, str]
    """The positions of each accepted piece's nodes, and why the piece ends where it does."""
    rejected: Mapping[Node, Reason]
    """The nodes that are in no piece."""


def find_split(backend: Backend, region: Function) -> Split | None:
    """Divide a region among pieces that the backend accepts. None if it accepts it as it is."""
    whole = range(len(region.nodes))

    @cache
    def refusal(span: range) -> Reason | None:
        piece = region if span == whole else _piece(region, span)[0]
        with blaming(backend.name, f"checking the region {piece.name}"):
            return refusal_in(backend.check_region(piece), _REFUSED)

    cuts = _given_cuts(backend, region)
    if not cuts and refusal(whole) is None:
        return None
    pieces: dict[range, str] = {}
    rejected: dict[Node, Reason] = {}
    for given in (range(*ends) for ends in pairwise([0, *cuts, whole.stop])):
        found = accepted_runs(given, lambda span: refusal(span) is None)
        for piece in found:
            if piece.stop == given.stop:
                pieces[piece] = "split_region cuts here"
            else:
                reason = refusal(range(piece.start, piece.stop + 1)) or refusal(given)
                pieces[piece] = f"check_region rejects a larger one: {reason}"
        for position in sorted(set(given).difference(*found)):
            # A node among accepted pieces is at fault itself. Otherwise the whole run is.
            reason = refusal(range(position, position + 1) if found else given)
            rejected[region.nodes[position]] = reason or _REFUSED
    return Split(pieces, rejected)


def _given_cuts(backend: Backend, region: Function) -> list[int]:
    """The positions of the nodes at which the backend itself wants a new region to start."""
    with blaming(backend.name, f"splitting the region {region.name}"):
        starts = list(backend.split_region(region))
        positions = {node: i for i, node in enumerate(region.nodes)}
        for node in starts:
            if not isinstance(node, Node) or node not in positions:
                raise PluginError(f"split_region must give nodes of the region, not {node!s:.60}")
    return sorted({positions[node] for node in starts} - {0})


def accepted_runs(span: range, accepts: Callable[[range], bool]) -> list[range]:
    """Cover as much of `span` as can be with few accepted runs, each the longest from its start.

    The runs that are tried have O(n log n) positions in all, even if none is accepted: how far a
    start looks for a first accepted run follows the marks of a ruler, so few look far.
    """
    if accepts(span):
        return [span]
    runs: list[range] = []
    start = span.start
    while start < span.stop:
        offset = start - span.start
        reach = _ALL_TRIED * (offset & -offset or len(span))
        if runs and runs[-1].stop == start:
            reach = max(reach, 2 * len(runs[-1]))
        if run := _longest_run(range(start, span.stop), reach, accepts):
            runs.append(run)
        start = run.stop if run else start + 1
    if runs and runs[-1].stop < span.stop:  # what is left may be too small by itself
        both = range(runs[-1].start, span.stop)
        halves = [both[: len(both) // 2], both[len(both) // 2 :]]
        if all(map(accepts, halves)):
            runs[-1:] = halves
    return runs


def _longest_run(rest: range, reach: int, accepts: Callable[[range], bool]) -> range:
    """Find a long accepted start of `rest`: gallop to a length that is too much, then bisect.
    It is empty if no length up to `reach` is accepted."""
    good, bad = 0, len(rest) + 1
    for length in _growing_lengths(len(rest)):
        if not good and length > reach:
            break
        if accepts(rest[:length]):
            good = length
        elif good and length >= _ALL_TRIED:
            bad = length
            break
    while good >= _ALL_TRIED and bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if accepts(rest[:middle]) else (good, middle)
    return rest[:good]


def _growing_lengths(most: int) -> Iterator[int]:
    length = 1
    while length < most:
        yield length
        length += 1 if length < _ALL_TRIED else length // 2
    yield most


def split_regions(
    module: IRModule, splits: Mapping[str, Split], on_cuts: Callable[[Sequence[Cut]], None]
) -> IRModule:
    """Replace these regions, and the calls of them, by their pieces. No node may be rejected."""
    regions: dict[str, Function] = {}
    bodies: dict[str, Function] = {}
    for region in module.regions:
        if region.name not in splits:
            regions[region.name] = region
            continue
        reasons = splits[region.name].pieces
        pieces, calls = zip(*(_piece(region, span) for span in reasons), strict=True)
        regions |= {piece.name: piece for piece in pieces}
        bodies[region.name] = replace(region, nodes=calls)
        on_cuts([Cut(p.name, why) for p, why in zip(pieces[:-1], reasons.values(), strict=False)])

    def calls_for(node: Node) -> list[Node]:
        if node.op != CALL or (body := bodies.get(node.attrs["callee"])) is None:
            return [node]
        return parts_of(replace(node, op=FUSED, bodies=(body,)))

    def with_pieces(function: Function) -> Function:
        return replace(function, nodes=tuple(c for node in function.nodes for c in calls_for(node)))

    main = map_functions(replace(module, functions={MAIN: module.main}), with_pieces).main
    return replace(module, functions={MAIN: main, **regions})


def _piece(region: Function, span: range) -> tuple[Function, Node]:
    return region_of(region.nodes[span.start : span.stop], region, str(region.target))
