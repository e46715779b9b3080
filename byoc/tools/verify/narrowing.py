"""Checking one call of a region, and bisecting a fault in it down to the fewest nodes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np

from byoc.building.build import Build
from byoc.placement.outline import model_of
from byoc.tools.verify.reference import compared, expected_of, judged
from byoc.tools.verify.result import Verdict, worst
from byoc.tools.verify.runner import Outcome, Runner
from core_ir.dim import Symbol, evaluate
from core_ir.errors import UnsupportedError
from core_ir.graph import FUSED, Constant, Function, IRModule, Node, Value
from core_ir.rewrite import parts_of
from core_ir.types import Array

T = TypeVar("T")
_MOST_TRIED_SINGLY = 12


@dataclass(frozen=True)
class Piece:
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    """The region's values that the module's results stand for."""
    module: IRModule
    feeds: dict[str, Array]


class Cutter:
    """For one call of a region."""

    def __init__(
        self, region: Function, arguments: Sequence[Array], sizes: Mapping[Symbol, int]
    ) -> None:
        self.parts = {n: parts_of(n) if n.op == FUSED else [n] for n in region.nodes}
        """For each node that the backend was handed, those that its rule matched."""
        self.flat = replace(region, nodes=tuple(chain(*self.parts.values())))
        self.known: dict[Value, Array] = dict(zip(region.params, arguments, strict=True))
        """The reference's values. A piece that starts within the region needs them filled in."""
        self._sizes = sizes

    def piece(
        self,
        nodes: Sequence[Node],
        is_cut: Callable[[Value], bool] = lambda _: False,
        shows_all: bool = False,
    ) -> Piece:
        """A value that is cut is a result, and its readers get the reference's in its place."""
        flat, members = self.flat, set(nodes)
        fed = {
            value: Value(value.name, value.type)
            for value in chain(*(node.operands for node in nodes))
            if not isinstance(value, Constant)
            and (flat.producers.get(value) not in members or is_cut(value))
        }
        outputs = tuple(
            value
            for value in chain(*(node.outputs for node in nodes))
            if value in flat.results
            or any(
                shows_all or value in fed or r not in members for r in flat.readers.get(value, ())
            )
        )
        severed = [replace(n, inputs=tuple(v and fed.get(v, v) for v in n.inputs)) for n in nodes]
        module = model_of(severed, Function(flat.name, (), tuple(severed), outputs))
        arrays = [self.known[value] for value in fed]
        arrays += map(self._carrier_of_sizes, module.main.params[len(fed) :])
        feeds = {param.name: x for param, x in zip(module.main.params, arrays, strict=True)}
        return Piece(tuple(nodes), outputs, module, feeds)

    def _carrier_of_sizes(self, param: Value) -> Array:
        return np.zeros([evaluate(dim, self._sizes) for dim in param.shape], param.dtype.numpy)


class Fault(NamedTuple):
    piece: Piece
    verdict: Verdict


@dataclass(frozen=True)
class BackendUnderTest:
    """One backend, and the means to try a model on it."""

    name: str
    build: Build
    runner: Runner

    @classmethod
    def of(cls, name: str, build: Build, runner: Runner) -> "BackendUnderTest":
        target_set = build.target_set
        first = next(each for tier in target_set.tiers for each in tier if each.name == name)
        targets = () if name == target_set.host.name else (first,)
        return cls(name, build.greedy_with(replace(target_set, targets=targets, pins={})), runner)

    @property
    def precision(self) -> str:
        return self.build.target_set.backends[self.name].precision

    def run(self, module: IRModule, feeds: dict[str, Array]) -> Outcome | None:
        """None if the backend takes none of it."""
        try:
            partitioned = self.build.partition(module)
        except UnsupportedError:
            return None
        is_taken = any(region.target == self.name for region in partitioned.module.regions)
        return self.runner.run(partitioned, feeds) if is_taken else None


class RegionBisector:
    def __init__(self, suspect: BackendUnderTest, cutter: Cutter, reference: str) -> None:
        self.suspect, self.cutter = suspect, cutter
        self.whole = cutter.piece(cutter.flat.nodes)
        arrays, self.reference = expected_of(self.whole.module, self.whole.feeds, reference)
        cutter.known |= zip(self.whole.outputs, arrays, strict=True)
        self._suspects: list[list[Node]] = list(cutter.parts.values())
        self._is_cut: Callable[[Value], bool] = lambda _: False
        self._knows_all = len(cutter.flat.nodes) == 1

    def check(self) -> Verdict | None:
        """None if the backend does not take the region by itself."""
        got = self.suspect.run(self.whole.module, self.whole.feeds)
        if got is None or isinstance(got, Verdict):
            return got
        pairs = zip(got, self.expected(self.whole), strict=True)
        if (plain := worst([compared(*pair, self.suspect.precision) for pair in pairs])).passes:
            return plain
        self.suspect.runner.start_afresh()
        # The fewer roundings there are in a row, the smaller a fault that shows.
        if self._suspects[1:] and self._finds_single_node():
            return plain
        verdict = self.verdict(self.whole, got)
        if verdict.passes and self._suspects[1:] and self._finds_between_integers():
            return plain
        return verdict

    def narrowed(self, verdict: Verdict) -> Fault:
        """After `check` has given this verdict, which does not pass."""
        self._learn_all_values()
        found = [Fault(self.whole, verdict)]

        def fails(nodes: Sequence[Node]) -> bool:
            piece = self.cutter.piece(nodes, self._is_cut)
            if (verdict := self._tried(piece)) is None or verdict.passes:
                return False
            found.append(Fault(piece, verdict))
            return True

        groups = _smallest(self._suspects, lambda groups: fails([*chain(*groups)]))
        if len(nodes := [*chain(*groups)]) < len(found[-1].piece.nodes):
            fails(nodes)
        _smallest(nodes, fails)
        return found[-1]

    def expected(self, piece: Piece) -> list[Array]:
        return [self.cutter.known[value] for value in piece.outputs]

    def verdict(self, piece: Piece, got: Outcome) -> Verdict:
        return got if isinstance(got, Verdict) else worst(self._verdicts(piece, got))

    def _verdicts(self, piece: Piece, got: list[Array]) -> list[Verdict]:
        return judged(piece.module, piece.feeds, got, self.expected(piece), self.suspect.precision)

    def _tried(self, piece: Piece) -> Verdict | None:
        got = self.suspect.run(piece.module, piece.feeds)
        verdict = None if got is None else self.verdict(piece, got)
        if verdict and not verdict.passes:
            self.suspect.runner.start_afresh()
        return verdict

    def _finds_single_node(self) -> bool:
        """One build tries them all, since each is cut off from the others."""
        self._learn_all_values()
        groups = {v: parts for node, parts in self.cutter.parts.items() for v in node.outputs}
        piece = self.cutter.piece(self.whole.nodes, groups.__contains__)
        if not isinstance(got := self.suspect.run(piece.module, piece.feeds), list):
            return False
        for value, verdict in zip(piece.outputs, self._verdicts(piece, got), strict=True):
            if not verdict.passes:
                alone = self._tried(self.cutter.piece(groups[value]))
                if alone and not alone.passes:
                    self._suspects = [groups[value]]
                    return True
        return False

    def _finds_between_integers(self) -> bool:
        """One level that rounds the other way disturbs all that follows, and could hide a fault in
        how nodes are fused. So each integer is put right before it is read."""
        cut = {v for node in self.cutter.parts for v in node.outputs if not v.dtype.is_float}
        if cut.isdisjoint(self.cutter.flat.readers):
            return False
        verdict = self._tried(self.cutter.piece(self.whole.nodes, cut.__contains__))
        if verdict is None or verdict.passes:
            return False
        self._is_cut = cut.__contains__
        return True

    def _learn_all_values(self) -> None:
        if not self._knows_all:
            shown = self.cutter.piece(self.whole.nodes, shows_all=True)
            arrays, _ = expected_of(shown.module, shown.feeds, self.reference)
            self.cutter.known |= zip(shown.outputs, arrays, strict=True)
            self._knows_all = True


def _smallest(items: list[T], fails: Callable[[list[T]], bool]) -> list[T]:
    """Of items that fail together: the shortest start, its shortest end, and then one by one."""
    for is_start in (True, False):
        too_few = 0
        while len(items) - too_few > 1:
            count = (too_few + len(items)) // 2
            if fails(fewer := items[:count] if is_start else items[-count:]):
                items = fewer
            else:
                too_few = count
    for item in items[1:-1] if len(items) <= _MOST_TRIED_SINGLY else ():
        if fails(fewer := [other for other in items if other is not item]):
            items = fewer
    return items
