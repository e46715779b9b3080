"""A profile's times, checked against a placement and laid over its ops."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Annotated, TypeAlias

import msgspec

from byoc.building.build import Build
from byoc.frontend.source import Source
from byoc.report import ReportedRegion
from byoc.support import arguments
from byoc.support.wording import and_more
from byoc.tools.explain.graph import OfferedOp
from byoc.tools.profile.attribution import Profile, RegionTime, Seconds, StepTime, main_node
from core_ir.errors import OptionError
from core_ir.graph import IRModule
from json_runtime.system.files import opened, reason_of

ProfileSource: TypeAlias = Profile | str | os.PathLike[str]
"""What `byoc.profile` returned, or a file of what `byoc profile --json` printed."""
_Size: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]


@dataclass(frozen=True)
class SavedProfile:
    """What an explanation takes from a profile's JSON."""

    threads: int
    runs: int
    inputs: dict[str, list[_Size]]
    seconds: Seconds
    regions: list[RegionTime]
    steps: list[StepTime]
    open_sizes: dict[str, _Size] = field(default_factory=dict)
    targets: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, source: ProfileSource) -> SavedProfile:
        if isinstance(source, Profile):
            return msgspec.convert(source.to_dict(), cls)
        try:
            with opened(arguments.path("profile", source)) as file:
                return msgspec.json.decode(file.read(), type=cls)
        except OSError as error:
            raise OptionError(f"cannot read {source}: {reason_of(error)}") from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise OptionError(f"{source} is not from `byoc profile --json`: {error}") from None

    def read(self, model: Source, build: Build) -> tuple[Build, IRModule]:
        """Read a model as it was profiled: at the inputs' shapes, unless its sizes stayed open."""
        names = list((module := build.imported(model)).main.params)
        inputs = [param.name for param in names if param.name not in module.defaults]
        if set(inputs) != set(self.inputs):
            raise OptionError(
                f"the profile is of another model: its inputs are {list(self.inputs)},"
                f" and this one's are {inputs}"
            )
        for param in (param for param in names if param.name in self.inputs):
            shape = self.inputs[param.name]
            fixed = ((a, b) for a, b in zip(param.shape, shape, strict=False) if isinstance(a, int))
            if len(shape) != param.rank or any(a != b for a, b in fixed):
                raise OptionError(
                    f"the profile is of other sizes: its input {param.name!r} has the shape"
                    f" {shape}, and here it is {param.type}"
                )
        build = build if self.open_sizes else build.fitted_to(self.inputs)
        return build, build.read(model)

    def require_same_build(self, build: Build, regions: Sequence[ReportedRegion]) -> None:
        """Raise an error that names the first difference from the build that was profiled."""
        for difference in self._differences(build, regions):
            raise OptionError(f"the profile is of {difference}. Profile with the same flags")

    def _differences(self, build: Build, regions: Sequence[ReportedRegion]) -> Iterator[str]:
        here, there = _targets_by_node(regions), _targets_by_node(self.regions)
        if absent := [node for node in there if node not in here]:
            yield f"another model: it has times for {absent[0]}{and_more(absent)}, which this lacks"
        if moved := [node for node in there if not there[node] <= here[node]]:
            ran, runs = (" and ".join(sorted(each[moved[0]])) for each in (there, here))
            yield (
                f"another placement: {moved[0]} ran on {ran}, and here it is on {runs}"
                + (f" ({len(moved)} nodes differ)" if moved[1:] else "")
            )
        for name, spelling in build.target_set.spellings.items():
            if self.targets.get(name, spelling) != spelling:
                yield f"other targets: it has {self.targets[name]!r}, and this build {spelling!r}"
        symbols = {region.symbol for region in regions}
        for region in (region for region in self.regions if region.symbol not in symbols):
            subject = main_node(region.nodes, region.ops) or region.symbol
            yield f"another build: its region with {subject} has other ops, attributes or sizes"
        timed = {region.symbol for region in self.regions}
        for step in self.steps:
            if step.region not in timed and (step.region or step.kind == "kernel"):
                yield f"no build: its {step.kind} {step.name!r} is in none of its regions"


def _targets_by_node(regions: Sequence[ReportedRegion | RegionTime]) -> dict[str, set[str]]:
    targets: dict[str, set[str]] = defaultdict(set)
    for region in regions:
        for node, op in zip(region.nodes, region.ops, strict=False):
            targets[f"{op} {node!r}"].add(region.target)
    return targets


@dataclass(frozen=True)
class KernelTime:
    """A measured kernel, and the ops that it computes."""

    region: str
    steps: list[int]
    """Their positions, the one with the most arithmetic first."""
    count: int
    seconds: float
    operations: int


@dataclass(frozen=True)
class OpTime:
    seconds: float
    is_estimate: bool
    """Whether it is a share, by arithmetic, of a time that was measured for several ops."""


@dataclass(frozen=True)
class Times:
    """What a profile measured of an explained build."""

    ops: list[OpTime | None]
    """For each of the explanation's steps. None for one that no kernel computed."""
    kernels: list[KernelTime] = field(default_factory=list)
    regions: list[RegionTime] = field(default_factory=list)
    slower_than_host: list[str] = field(default_factory=list)
    """The symbols of the regions that lose to the host, the greatest loss first."""
    overheads: list[StepTime] = field(default_factory=list)
    """The copies and the hooks."""
    run: Mapping[str, object] | None = None
    """The profile's `seconds`, `threads`, `runs` and `inputs`."""

    @classmethod
    def of(cls, profile: SavedProfile, steps: Sequence[OfferedOp]) -> Times:
        kernels = list(_kernels(profile, steps))
        losing = [region for region in profile.regions if region.is_slower_than_host]
        losing.sort(key=lambda region: (region.host_seconds or 0) - region.seconds)
        return cls(
            _shared_out(steps, [(kernel.steps, kernel.seconds) for kernel in kernels]),
            kernels,
            profile.regions,
            [region.symbol for region in losing],
            [step for step in profile.steps if step.kind != "kernel"],
            {name: getattr(profile, name) for name in ("seconds", "threads", "runs", "inputs")},
        )

    @classmethod
    def by_node(cls, seconds: Mapping[str, float], steps: Sequence[OfferedOp]) -> Times:
        """Take times by ONNX node. Nothing says how they were measured, so all are estimates."""
        if not isinstance(seconds, Mapping):
            raise OptionError(f"seconds must map the names of nodes to times, not {seconds!r:.60}")
        for name, time in seconds.items():
            if not isinstance(time, Real) or not math.isfinite(time) or time < 0:
                raise OptionError(f"the time of {name!r} must be a number of seconds, not {time!r}")
        parts: dict[str, list[int]] = defaultdict(list)
        for position, step in enumerate(steps):
            for name in step.nodes:
                parts[name].append(position)
        if seconds and parts.keys().isdisjoint(seconds):
            first = next(iter(seconds))
            raise OptionError(f"the times are of another model: this has no {first!r}")
        shares = _shared_out(steps, [(parts[name], float(time)) for name, time in seconds.items()])
        return cls([share and OpTime(share.seconds, is_estimate=True) for share in shares])


def _kernels(profile: SavedProfile, steps: Sequence[OfferedOp]) -> Iterator[KernelTime]:
    """Find each kernel's ops by their ONNX nodes. One that names none may compute any."""
    of_region: dict[str | None, list[int]] = defaultdict(list)
    of_node: dict[tuple[str | None, str], list[int]] = defaultdict(list)
    for position, step in enumerate(steps):
        of_region[step.region].append(position)
        for name in step.nodes:
            of_node[step.region, name].append(position)
    for kernel in profile.steps:
        if kernel.kind == "kernel" and (region := kernel.region):
            named = {position for name in kernel.nodes for position in of_node[region, name]}
            own = sorted(named or of_region[region], key=lambda i: (-steps[i].operations, i))
            yield KernelTime(region, own, kernel.count, kernel.seconds, kernel.operations)


def _shared_out(
    steps: Sequence[OfferedOp], measured: Sequence[tuple[Sequence[int], float]]
) -> list[OpTime | None]:
    """Share each time among the steps that it was measured for, by their arithmetic."""
    times: list[OpTime | None] = [None] * len(steps)
    for positions, seconds in measured:
        total = sum(steps[i].operations + 1 for i in positions)
        for i in positions:
            before = times[i] or OpTime(0, is_estimate=False)
            share = seconds * (steps[i].operations + 1) / total
            times[i] = OpTime(before.seconds + share, before.is_estimate or len(positions) > 1)
    return times
