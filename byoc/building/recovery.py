"""Finding the nodes that a backend's `codegen` fails on, by bisection."""

import logging
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from byoc.backend import Backend
from byoc.building.generation import CodegenError, checked_codegen
from byoc.placement.outline import region_of
from byoc.placement.place import leaves
from byoc.placement.targets import Exclusions, TargetSet
from byoc.report import Failure
from byoc.support.bisection import each_culprit
from byoc.support.progress import trying
from core_ir.errors import PluginError
from core_ir.graph import IRModule, Node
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
    """Find the nodes that another target should be given. If none can be, raise the error."""
    asked = [candidate.name for tier in target_set.tiers for candidate in tier]
    if set(asked[asked.index(failed.target) :]) == {failed.target}:
        raise failed
    log.info("%s\nHalving its nodes, to find those that it fails on", failed)
    with trying():
        culprits = _bisect(target_set.backends[failed.target], failed)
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
    """Report one failure for each line of a backend that raised, whichever nodes led there."""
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


def _bisect(backend: Backend, failed: CodegenError) -> list[Culprit]:
    """Find the nodes to blame. Any run of a region's nodes is a region, so it can be tried."""
    home_of = {node: region for region in failed.module.regions for node in region.nodes}
    trials = 0

    def error_on(nodes: list[Node]) -> CodegenError | None:
        nonlocal trials
        trials += 1
        runs = groupby(nodes, home_of.__getitem__)
        regions = [region_of(tuple(run), home, backend.name)[0] for home, run in runs]
        with blaming(backend.name, "checking a region"):  # it is never handed one that it rejects
            taken = {r.name: r for r in regions if backend.check_region(r)}
        try:
            if taken:
                checked_codegen(backend, IRModule(taken))
        except CodegenError as error:
            return error
        return None

    found = each_culprit(list(home_of), failed, error_on, lambda: trials >= _MOST_TRIALS)
    return [Culprit(backend.name, node, error) for node, error in found]
