"""`byoc.profile`: build a model and time it, beside a build for the host alone."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from byoc.building.build import BuiltArtifact
from byoc.driver import configure
from byoc.frontend.source import Source
from byoc.placement.targets import TargetSet
from byoc.report import warn_of
from byoc.running.inputs import Devices, Inputs, LoadOptions
from byoc.running.state import split_state
from byoc.running.workload import Workload
from byoc.support import arguments, progress
from byoc.support.timing import time_call
from byoc.support.wording import and_more
from byoc.target import Target
from byoc.tools.profile.attribution import Profile, RegionTime, TimeAttribution, main_node, trace_of
from core_ir.cost import at_sizes, operation_count
from json_runtime import Model
from json_runtime.execute.timeline import timed

__all__ = ["Profile", "profile"]


_WARM_UP_RUNS = 2


def profile(
    model: Source,
    targets: Iterable[Target | str] = (),
    *,
    inputs: Inputs | None = None,
    runs: int = 20,
    threads: int | None = None,
    devices: Devices | None = None,
    simulate: bool = False,
    keep_open: bool = False,
    **options: Any,
) -> Profile:
    """Build a model as `partition_and_build` does, and time each of its kernels, copies and hooks.

    Args:
        runs: Each time is the median of this many, after a warm-up.
        inputs, threads, devices, simulate, keep_open: As in `verify`.
        options: The others of `partition_and_build`.
    """
    arguments.integer("runs", runs, least=1)
    build, load_options = configure(targets, **options), LoadOptions.of(threads, devices, simulate)
    work = Workload.of(model, build, inputs, keep_open)
    artifact = build.compile(module := work.simplified(build))
    with load_options.load(artifact) as loaded:
        seconds = [_time_run(loaded, work) for _ in range(_WARM_UP_RUNS + runs)][_WARM_UP_RUNS:]
    measure = partial(_time_steps, work, runs, loaded.threads, load_options)
    plain = replace(build.greedy_with(build.target_set), executor="auto")
    times = measure(artifact)
    weights, regions = _operations_by_node(work), list(times.regions())
    host = build.target_set.host.name
    if any(region.target != host for region in regions):
        alone = plain.greedy_with(_host_first(build.target_set)).compile(module)
        elsewhere = {n for r in alone.report.regions if r.target != host for n in r.nodes}
        on_host = measure(alone).seconds_by_node(weights)
        regions = [
            region
            if region.target == host or elsewhere.intersection(region.nodes)
            else replace(region, host_seconds=sum(on_host.get(node, 0) for node in region.nodes))
            for region in regions
        ]
    warnings = [
        *artifact.report.warnings,
        *(_slower_than_host(region) for region in regions if region.is_slower_than_host),
    ]
    warn_of(warnings)
    return Profile(
        executor=artifact.executor,
        threads=loaded.threads,
        runs=runs,
        inputs=work.input_types,
        open_sizes={size.name: value for size, value in work.sizes.items()},
        targets={region.target: build.target_set.spellings[region.target] for region in regions},
        seconds=median(seconds),
        regions=regions,
        steps=list(times.steps.values()),
        seconds_by_node=times.seconds_by_node(weights),
        warnings=warnings,
        trace=trace_of(times, artifact.report.regions),
    )


def _time_run(model: Model, work: Workload) -> float:
    """Time one run. Each starts from the same state, which is not made in that time."""
    feeds, state = split_state(model, work.feeds)
    return time_call(partial(model.run, feeds, state=state))[1]


def _time_steps(
    work: Workload, runs: int, threads: int, load_options: LoadOptions, artifact: BuiltArtifact
) -> TimeAttribution:
    devices = load_options.narrowed_to(artifact).device_options(artifact)
    with timed(artifact, threads, devices) as run:
        spans = [run(work.feeds) for _ in progress.track(range(_WARM_UP_RUNS + runs), "Timing")]
    return TimeAttribution(artifact, spans[_WARM_UP_RUNS:])


def _host_first(target_set: TargetSet) -> TargetSet:
    """Give the host the top priority. The targets stay, for the ops that it lacks."""
    host = replace(target_set.host, target=Target(target_set.host.name))
    others = (target for target in target_set.targets if target.name != host.name)
    return replace(target_set, targets=(host, *others), pins={})


def _operations_by_node(work: Workload) -> Mapping[str, int]:
    counts: Counter[str] = Counter()
    for node in work.module.main.all_nodes:
        names = [o.node for o in node.origins] or [value.name for value in node.outputs[:1]]
        counts.update(dict.fromkeys(names, at_sizes(operation_count(node), work.sizes)))
    return counts


def _slower_than_host(region: RegionTime) -> str:
    on_host = region.host_seconds or 0
    nodes = f"{main_node(region.nodes, region.ops) or region.symbol}{and_more(region.nodes)}"
    around = region.copy_seconds + region.hook_seconds
    overhead = f", {around * 1e3:.3f} ms of it in copies and hooks" if around else ""
    return (
        f"{nodes} would take {on_host * 1e3:.3f} ms on the host, but the region {region.symbol}"
        f" takes {region.seconds * 1e3:.3f} ms{overhead}"
    )
