"""A profile, and how timed steps are attributed to its regions and nodes.

Each time is in seconds, for one run: the median over all runs.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import asdict, dataclass, field
from itertools import groupby
from statistics import median
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from byoc.building.build import BuiltArtifact
from byoc.report import ReportedRegion
from byoc.support.arguments import writing
from byoc.support.wording import tally
from core_ir.cost import at_sizes, operation_count
from core_ir.graph import Node
from core_ir.rewrite import inline_fused
from core_ir.types import HOST, Origin, TensorType
from json_runtime.execute.timeline import DeviceHook, TimedStep
from json_runtime.format.program import Call, Close, Copy, Instruction, Open, Update, walk
from json_runtime.format.sizes import SizeResolver

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
StepKey: TypeAlias = int | DeviceHook
_PROCESS = 1
_NOISE_FACTOR, _NOISE_SECONDS = 1.1, 5e-6
"""A region must lose by this much before it counts as slower."""
# The bounds are checked when a profile is read back.
Seconds: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]


def main_node(nodes: list[str], ops: list[str]) -> Origin | None:
    """Pick the node that best stands for these: a product if there is one."""
    origins = list(map(Origin, nodes, ops))
    return next((o for o in origins if o.op in _PRODUCTS), origins[-1] if origins else None)


@dataclass(frozen=True)
class StepTime:
    """One call of a kernel, one copy or one hook of the program."""

    kind: Literal["kernel", "copy", "hook"]
    name: str
    """A kernel's symbol, "upload", "download" or "copy", or the name of a hook."""
    device: str
    region: str | None
    """The symbol of the region that it is part of, or that a copy is made for."""
    nodes: list[str]
    ops: list[str]
    """The types of `nodes`, in the same order."""
    count: Count
    """How often a run takes it, which a loop decides. The amounts below are for all of those."""
    seconds: Seconds
    operations: Count = 0
    bytes: Count = 0
    """What a copy moves."""

    @property
    def label(self) -> str:
        chief = main_node(self.nodes, self.ops)
        return chief.node if chief else self.name

    @property
    def gflops(self) -> float | None:
        return _gflops(self.operations, self.seconds)


@dataclass(frozen=True)
class RegionTime:
    symbol: str
    target: str
    device: str
    nodes: list[str]
    ops: list[str]
    kernel_seconds: Seconds
    copy_seconds: Seconds
    hook_seconds: Seconds
    operations: Count
    host_seconds: Seconds | None = None
    """What its nodes take in a build for the host alone. None if it is the host's own region, or
    if the host lacks one of them."""

    @property
    def seconds(self) -> float:
        return self.kernel_seconds + self.copy_seconds + self.hook_seconds

    @property
    def gflops(self) -> float | None:
        return _gflops(self.operations, self.kernel_seconds)

    @property
    def is_slower_than_host(self) -> bool:
        on_host = self.host_seconds
        return on_host is not None and self.seconds > on_host * _NOISE_FACTOR + _NOISE_SECONDS


@dataclass(frozen=True)
class Profile:
    executor: str
    threads: int
    runs: int
    inputs: Mapping[str, TensorType]
    open_sizes: Mapping[str, int] = field(default_factory=dict, kw_only=True)
    """What the inputs made of the sizes that the build left open."""
    targets: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """How each backend that ran was asked for, by its name."""
    seconds: float
    """Of a normal run, in which no step is timed."""
    regions: list[RegionTime]
    """Those that ran, in order."""
    steps: list[StepTime]
    seconds_by_node: Mapping[str, float]
    """The kernels' time by ONNX name. The nodes of one kernel share it by their arithmetic."""
    warnings: list[str]
    trace: Mapping[str, Any] = field(repr=False)
    """The median run, in the Trace Event format."""

    def to_dict(self) -> dict[str, Any]:
        """Return all but the trace as plain data, ready for `json.dumps`."""
        regions = [asdict(r) | {"seconds": r.seconds, "gflops": r.gflops} for r in self.regions]
        return {name: copy(value) for name, value in vars(self).items() if name != "trace"} | {
            "inputs": {name: list(type_.shape) for name, type_ in self.inputs.items()},
            "regions": regions,
            "steps": [asdict(step) | {"gflops": step.gflops} for step in self.steps],
        }

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file that Perfetto opens."""
        with writing(path) as file:
            file.write(json.dumps(self.trace).encode())


def _gflops(operations: int, seconds: float) -> float | None:
    return operations / seconds / 1e9 if operations and seconds else None


class TimeAttribution:
    """Attributes the times of some runs, and their arithmetic, to steps, regions and nodes."""

    def __init__(self, artifact: BuiltArtifact, runs: Sequence[Sequence[TimedStep]]) -> None:
        self._artifact = artifact
        self._instructions = list(walk(artifact.program.instructions))
        self.owners: Mapping[StepKey, int] = dict(_regions_by_instruction(artifact).items())
        self.typical_run = sorted(runs, key=_duration)[len(runs) // 2]
        self._spans: dict[StepKey, list[TimedStep]] = defaultdict(list)
        for span in self.typical_run:
            self._spans[span.step].append(span)
        totals = list(map(_seconds_by_step, runs))
        self._seconds = {key: median(run.get(key, 0) for run in totals) for key in self._spans}
        self._by_region: dict[int, list[StepKey]] = defaultdict(list)
        for key in filter(self.owners.__contains__, self._spans):
            self._by_region[self.owners[key]].append(key)
        self._operations: dict[int, float] = defaultdict(float)
        for region in self._by_region:
            self._credit_operations(region)
        self.steps = {key: self._step_time(key) for key in self._spans}

    def regions(self) -> Iterator[RegionTime]:
        for position, keys in sorted(self._by_region.items()):
            region, steps = self._artifact.report.regions[position], [self.steps[k] for k in keys]
            kernels, copies, hooks = (
                sum(step.seconds for step in steps if step.kind == kind)
                for kind in ("kernel", "copy", "hook")
            )
            where = region.symbol, region.target, region.device, region.nodes, region.ops
            yield RegionTime(*where, kernels, copies, hooks, sum(s.operations for s in steps))

    def seconds_by_node(self, weights: Mapping[str, int]) -> dict[str, float]:
        """Share each kernel's time among its nodes by these weights, or else equally."""
        seconds: dict[str, float] = defaultdict(float)
        for step in self.steps.values():
            total = sum(weights.get(node, 0) for node in step.nodes)
            for node in step.nodes:
                share = weights.get(node, 0) / total if total else 1 / len(step.nodes)
                seconds[node] += step.seconds * share
        return dict(seconds)

    def _credit_operations(self, position: int) -> None:
        """Share each node's arithmetic among the kernels that it became, by their time."""
        region = self._artifact.report.regions[position]
        function = self._artifact.lowered[region.target].functions[region.symbol]
        covered = {
            key: {origin.node for origin in call.origins}
            for key in self._by_region[position]
            if isinstance(key, int) and isinstance(call := self._instructions[key], Call)
        }
        for node in inline_fused(function).nodes if covered else ():
            keys = _kernels_of(node, covered)
            count, seconds = operation_count(node), sum(self._seconds[key] for key in keys)
            operations = sum(at_sizes(count, span.sizes) for span in self._spans[keys[0]])
            for key in keys:
                self._operations[key] += operations * self._seconds[key] / (seconds or 1)

    def _step_time(self, key: StepKey) -> StepTime:
        spans, buffers = self._spans[key], self._artifact.program.buffers
        amounts = len(spans), self._seconds[key]
        if isinstance(key, DeviceHook):
            return StepTime("hook", key.hook, key.device, None, [], [], *amounts)
        region = self._artifact.report.regions[self.owners[key]] if key in self.owners else None
        symbol, instruction = region.symbol if region else None, self._instructions[key]
        if isinstance(instruction, Open | Close):
            hook = "open" if isinstance(instruction, Open) else "close"
            return StepTime("hook", hook, instruction.device, symbol, [], [], *amounts)
        if isinstance(instruction, Copy):
            source, target = (buffers[position] for position in instruction.buffers)
            ways = {source.device: "download", target.device: "upload", HOST: "copy"}
            device = target.device if source.device == HOST else source.device
            moved = sum(SizeResolver(span.sizes).nbytes(source) for span in spans)
            return StepTime("copy", ways[device], device, symbol, [], [], *amounts, bytes=moved)
        if isinstance(instruction, Update):
            state, rows = (buffers[position] for position in instruction.buffers[:2])
            moved = sum(SizeResolver(span.sizes).nbytes(rows) for span in spans)
            nodes, ops = [o.node for o in instruction.origins], [o.op for o in instruction.origins]
            return StepTime("copy", "update", state.device, None, nodes, ops, *amounts, bytes=moved)
        assert region is not None
        assert isinstance(instruction, Call)
        nodes, ops = [o.node for o in instruction.origins], [o.op for o in instruction.origins]
        names = instruction.symbol, region.device, symbol, nodes, ops
        return StepTime("kernel", *names, *amounts, round(self._operations[key]))


def _kernels_of(node: Node, covered: Mapping[int, set[str]]) -> list[int]:
    """List the calls that compute a node: all of them, if the backend's calls do not say."""
    names = {origin.node for origin in node.origins}
    whole = [key for key, nodes in covered.items() if names <= nodes]
    return whole or [key for key, nodes in covered.items() if names & nodes] or list(covered)


def _seconds_by_step(run: Sequence[TimedStep]) -> Mapping[StepKey, float]:
    seconds: dict[StepKey, float] = defaultdict(float)
    for span in run:
        seconds[span.step] += span.end - span.start
    return seconds


def _duration(run: Sequence[TimedStep]) -> float:
    return run[-1].end - run[0].start if run else 0


def _regions_by_instruction(artifact: BuiltArtifact) -> dict[int, int]:
    """Map positions in `walk` to positions in the report's regions. Link does not record that."""
    instructions = list(walk(artifact.program.instructions))
    asked = _calls_asked_for(artifact)
    of_calls = {}
    for position, call in enumerate(instructions):
        if isinstance(call, Call):
            # Link keeps the order of calls, and drops only those that a view replaces.
            known_as = call.symbol, [origin.node for origin in call.origins]
            of_calls[position] = next(region for region, each in asked if each == known_as)
    served = {i: _call_served(artifact, instructions, i) for i in range(len(instructions))}
    return {position: of_calls[call] for position, call in served.items() if call is not None}


def _calls_asked_for(artifact: BuiltArtifact) -> Iterator[tuple[int, tuple[str, list[str]]]]:
    for position, region in enumerate(artifact.report.regions):
        if (calls := artifact.generated[region.target].calls.get(region.symbol)) is None:
            yield position, (region.symbol, region.nodes)
        for call in calls or ():
            yield position, (call.symbol, [origin.node for origin in call.origins])


def _call_served(
    artifact: BuiltArtifact, instructions: Sequence[Instruction], position: int
) -> int | None:
    """Find the call that an instruction serves: an upload's reader, a download's writer."""
    program, instruction = artifact.program, instructions[position]
    later, earlier = range(position + 1, len(instructions)), range(position - 1, -1, -1)
    if isinstance(instruction, Open | Close):
        neighbour = position + 1 if isinstance(instruction, Open) else position - 1
        return neighbour if isinstance(instructions[neighbour], Call) else None
    if not isinstance(instruction, Copy):
        return position if isinstance(instruction, Call) else None
    source, target = instruction.buffers
    on_device, search = (
        (target, later) if program.buffers[source].device == HOST else (source, earlier)
    )
    if (device := program.buffers[on_device].device) == HOST:
        return None
    nearest = None  # for a tensor that goes through control flow, and so changes its buffer
    for i in search:
        if isinstance(call := instructions[i], Call):
            if program.root(on_device) in map(program.root, call.buffers):
                return i
            if nearest is None and any(program.buffers[b].device == device for b in call.buffers):
                nearest = i
    return nearest


def trace_of(times: TimeAttribution, regions: Sequence[ReportedRegion]) -> dict[str, Any]:
    """Write the median run as trace events: a track for each device, steps within regions."""
    devices = list(dict.fromkeys([HOST, *(step.device for step in times.steps.values())]))
    tracks = {device: number for number, device in enumerate(devices, 1)}
    events = [_metadata_event("process_name", tracks[HOST], "byoc")]
    events += [_metadata_event("thread_name", track, device) for device, track in tracks.items()]
    events += _slices(times, regions, tracks)
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _metadata_event(kind: str, track: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": _PROCESS, "tid": track, "args": {"name": name}}


def _slices(
    times: TimeAttribution, regions: Sequence[ReportedRegion], tracks: dict[str, int]
) -> Iterator[dict[str, Any]]:
    run = times.typical_run

    def around(spans: Sequence[TimedStep], kind: str, name: str, device: str) -> dict[str, Any]:
        # In eighths of a microsecond, which add up exactly: a slice must end within its parent.
        start, end = (round((t - run[0].start) * 8e6) / 8 for t in (spans[0].start, spans[-1].end))
        where = {"pid": _PROCESS, "tid": tracks[device], "ts": start, "dur": end - start}
        return {"ph": "X", "cat": kind, "name": name, **where}

    for owner, group in groupby(run, lambda span: times.owners.get(span.step)):
        spans = list(group)
        if owner is not None:
            region = regions[owner]
            facts = {"target": region.target, "ops": tally(region.ops)}
            yield around(spans, "region", region.symbol, region.device) | {"args": facts}
        for span in spans:
            step = times.steps[span.step]
            name = f"{tally(step.ops)}: {step.label}" if step.nodes else step.name
            known = {"symbol": step.name, "nodes": step.nodes, "GFLOP/s": step.gflops}
            known = {"bytes": step.bytes // step.count} if step.kind == "copy" else known
            args = {key: fact for key, fact in known.items() if fact and step.kind != "hook"}
            yield around([span], step.kind, name, step.device) | {"args": args}
