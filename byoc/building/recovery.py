"""Finding the nodes that a backend's `codegen` fails on, by halving."""

import logging
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from byoc.backend import Backend
from byoc.building.generation import CodegenError, checked_codegen
from byoc.placement.outline import outline
from byoc.placement.place import leaves
from byoc.placement.targets import Exclusions, TargetSet
from byoc.report import Failure
from byoc.support.progress import trying
from core_ir.errors import PluginError
from core_ir.graph import MAIN, Function, IRModule, Node
from json_runtime.plugin.errors import blaming, summary

log = logging.getLogger(__name__)

_MOST_TRIALS = 256
"""After these, a run of nodes that fails is blamed whole."""


@dataclass(frozen=True)
class Culprit:
    target: str
    node: Node
    error: PluginError


def find_culprits(failed: CodegenError, target_set: TargetSet) -> list[Culprit]:
    """The nodes that another target should be given. If none can be, it raises the error."""
    asked = [candidate.name for tier in target_set.tiers for candidate in tier]
    if set(asked[asked.index(failed.target) :]) == {failed.target}:
        raise failed
    log.info("%s\nHalving its nodes, to find those that it fails on", failed)
    with trying():
        culprits = list(
            _Halving(target_set.backends[failed.target], failed.module).culprits(failed)
        )
    for culprit in culprits:
        if pins := target_set.pins_on(culprit.node):
            message = f"cannot pin {pins[0][0]!r} to {culprit.target!r}: {culprit.error}"
            raise PluginError(message) from culprit.error.__cause__
    if exclusions_of(culprits).keys() <= target_set.exclusions.keys():
        raise failed
    return culprits


def exclusions_of(culprits: Sequence[Culprit]) -> Exclusions:
    return {
        (culprit.target, leaf.origins): f"its codegen failed: {_headline(culprit.error)}"
        for culprit in culprits
        for leaf in leaves(culprit.node)
    }


def failures_of(culprits: Sequence[Culprit]) -> list[Failure]:
    """One for each line of a backend that raised, however many nodes led it there."""
    groups: dict[object, list[Culprit]] = {}
    for culprit in culprits:
        frames = traceback.walk_tb(_cause(culprit.error).__traceback__)
        last = [(frame.f_code, line) for frame, line in frames][-1:]
        groups.setdefault((culprit.target, *last), []).append(culprit)
    failures = []
    for first, *others in groups.values():
        origins = dict.fromkeys(o for culprit in (first, *others) for o in culprit.node.origins)
        trace = "".join(traceback.format_exception(cause := _cause(first.error)))
        log.info("%s", trace.rstrip())
        nodes, ops = [o.node for o in origins], [o.op for o in origins]
        failures.append(Failure(first.target, nodes, ops, summary(cause), trace))
    return failures


def _cause(error: PluginError) -> BaseException:
    return error.__cause__ or error


def _headline(error: PluginError) -> str:
    return summary(_cause(error)).partition("\n")[0].rstrip(":")


class _Halving:
    """Any run of a region's consecutive nodes is a region too, so each can be tried alone."""

    def __init__(self, backend: Backend, module: IRModule) -> None:
        self._backend = backend
        self._homes = {node: region for region in module.regions for node in region.nodes}
        self._trials = 0

    def culprits(self, error: PluginError) -> Iterator[Culprit]:
        return self._among(list(self._homes), error)

    def _among(self, nodes: list[Node], error: PluginError) -> Iterator[Culprit]:
        """The nodes are known to fail, with this error."""
        if len(nodes) == 1 or self._trials >= _MOST_TRIALS:
            yield from (Culprit(self._backend.name, node, error) for node in nodes)
            return
        halves = nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]
        failing = [(half, found) for half in halves if (found := self._error_on(half))]
        for half, found in failing:
            yield from self._among(half, found)
        if not failing:
            yield self._last_straw(nodes, error)

    def _last_straw(self, nodes: list[Node], error: PluginError) -> Culprit:
        """Where nodes fail only together, blame the one with which the failure starts."""
        good, bad = len(nodes) // 2, len(nodes)
        while bad - good > 1:
            if found := self._error_on(nodes[: (middle := (good + bad) // 2)]):
                bad, error = middle, found
            else:
                good = middle
        return Culprit(self._backend.name, nodes[bad - 1], error)

    def _error_on(self, nodes: list[Node]) -> PluginError | None:
        """A backend is never handed a region that it would reject."""
        self._trials += 1
        regions = [_part(home, set(run)) for home, run in groupby(nodes, self._homes.__getitem__)]
        with blaming(self._backend.name, "checking a region"):
            taken = {r.name: r for r in regions if self._backend.check_region(r)}
        try:
            if taken:
                checked_codegen(self._backend, IRModule(taken))
        except CodegenError as error:
            return error
        return None


def _part(region: Function, chosen: set[Node]) -> Function:
    if len(chosen) == len(region.nodes):
        return region
    nodes = tuple(replace(n, target=region.target) if n in chosen else n for n in region.nodes)
    main = Function(MAIN, region.params, nodes, region.results)
    (part,) = outline(IRModule({MAIN: main})).regions
    return part
