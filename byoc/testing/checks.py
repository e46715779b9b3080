"""The checks of a backend, and of its device, on one case. Each raises its first fault."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from byoc.backend import Rule, tolerance_of
from byoc.building.build import BuiltArtifact
from byoc.driver import partition_and_build
from byoc.running.allowance import less_allowance
from byoc.running.comparison import compare
from byoc.running.inputs import read_arrays, write_arrays
from byoc.target import Target
from byoc.testing.cases import Case, Run, Subject
from byoc.testing.monitor import INJECTED, DeviceMonitor
from core_ir.errors import ByocError
from core_ir.types import Array, DType
from json_runtime import Model, load
from json_runtime.device import DeviceTensor
from json_runtime.plugin.devices import LoadedDevice, run_activated
from json_runtime.plugin.discovery import DEVICES
from json_runtime.plugin.errors import blaming
from json_runtime.plugin.options import fill
from json_runtime.system.allocation import ALIGNMENT, POISON

FAILS_TO_BUILD = "fails to build"

_LEAST_SCALE = 0.25
"""The step of a case's values. A case may have one element, such as Gelu(-5), which a right kernel
computes as a difference of numbers that large. `verify` measures such rounding instead."""
_THREADS = 4
_RUNS_PER_THREAD = 8
_FRESH_PROCESS_SECONDS = 300
_SMALL_BLOCK_BYTES = (1, 192)
_LARGE_BLOCK_BYTES = 4099


@dataclass(eq=False)
class FaultError(Exception):
    what: str
    """What the backend does, to follow its name. Shrinking keeps this the same."""
    details: str
    run: Run | None = None
    got: Sequence[Array] | None = None
    case: Case | None = None
    """The one that `got` is from."""
    twin: Case | None = None
    """The same with other weights, if that took part."""


@dataclass(frozen=True)
class CaseRunner:
    """Builds and runs cases for one target."""

    target: Target
    host: str
    tolerance: float
    executor: str
    device: str
    device_options: Mapping[str, Any]
    steps: int = 0
    """The backend's `quantised_tolerance`."""
    reached: set[Subject] = field(default_factory=set)
    """The subjects whose rule took part of a model that was really built."""

    @property
    def device_flags(self) -> list[str]:
        """Spell `device_options` as flags of `byoc run`."""
        options = ",".join(f"{name}={value}" for name, value in self.device_options.items())
        return ["--device", f"{self.device}:{options}"] if options else []

    def check_outputs(self, case: Case) -> None:
        """Check that results are right, in a second run too, and that inputs stay as they were."""
        with self.loaded(self.build(case)) as model:
            for run in case.runs:
                self.verify(case, run, self.run(model, run))

    def check_two_models(self, case: Case) -> None:
        """Check that two models which differ in their weights alone do not disturb each other."""
        if (twin := case.with_other_weights()) is None:
            return
        what = "gives a wrong result while a model with other weights is loaded"
        with self.loaded(self.build(twin)) as first, self.loaded(self.build(case)) as second:
            for model, mine, other in ((second, case, twin), (first, twin, case)):
                self.verify(mine, mine.runs[0], self.run(model, mine.runs[0]), what, other)

    def check_replaced_constants(self, case: Case) -> None:
        """Check that `load(constants=...)` equals a rebuild, unless it is refused."""
        if (twin := case.with_other_weights()) is None:
            return
        artifact, run = self.build(twin), case.runs[0]
        constants = {name: constant.data for name, constant in case.module.constants.items()}
        if constants.keys() <= artifact.report.constants.keys() - artifact.baked:
            what = "gives a wrong result after load(constants=...) has put in these weights"
            with self.loaded(artifact, constants) as model:
                self.verify(case, run, self.run(model, run), what, twin)

    def check_concurrent_runs(self, case: Case) -> None:
        runs = case.runs * (_THREADS * _RUNS_PER_THREAD // len(case.runs))
        with self.loaded(self.build(case)) as model, ThreadPoolExecutor(_THREADS) as pool:
            results = list(pool.map(lambda run: self.run(model, run), runs))
        for run, got in zip(runs, results, strict=True):
            self.verify(case, run, got, f"gives a wrong result on {_THREADS} threads at once")

    def check_fresh_process(self, case: Case) -> None:
        """Check that the saved artifact needs nothing that only the building process has."""
        run = case.runs[0]
        with tempfile.TemporaryDirectory() as folder:
            (artifact := self.build(case)).save(Path(folder, "model.byoc"))
            write_arrays(Path(folder, "in.npz"), run.feeds)
            paths = [str(Path(folder, name)) for name in ("model.byoc", "in.npz", "out.npz")]
            flags = self.device_flags if self._uses_device(artifact) else []
            _run_command("run", paths[0], "-i", paths[1], "-o", paths[2], *flags)
            got = list(read_arrays(Path(paths[2])).values())
        self.verify(case, run, got, "gives a wrong result in a fresh process")

    def build(self, case: Case) -> BuiltArtifact:
        pin = dict.fromkeys(case.on_host, self.host)
        with as_fault(FAILS_TO_BUILD):
            artifact = partition_and_build(
                case.model,
                [self.target],
                host=self.host,
                fallback=None,
                executor=self.executor,
                pin=pin,
                strict=True,
                cache=False,
            )
        rule, lowered = case.subject.rule, artifact.lowered.get(self.target.name)
        nodes = [node for region in lowered.regions for node in region.nodes] if lowered else []
        if any(not isinstance(rule, Rule) or n.attrs.get("rule") == rule.name for n in nodes):
            self.reached.add(case.subject)
        return artifact

    @contextmanager
    def loaded(
        self,
        artifact: BuiltArtifact,
        constants: Mapping[str, Array] | None = None,
        monitor: DeviceMonitor | None = None,
    ) -> Iterator[Model]:
        """Load an artifact with its device under a monitor, and close it afterwards."""
        has_device = self._uses_device(artifact)
        devices = {self.device: self.device_options} if has_device else {}
        monitoring = (
            (monitor or DeviceMonitor()).over(artifact, self.device)
            if has_device
            else nullcontext()
        )
        with as_fault("fails to load"), monitoring:
            model = load(artifact, constants=constants, devices=devices)
        try:
            yield model
        except BaseException:
            with suppress(ByocError):  # the first fault is the one to show
                model.close()
            raise
        with as_fault("fails to close"):
            model.close()

    def _uses_device(self, artifact: BuiltArtifact) -> bool:
        return self.device in artifact.program.devices

    def run(self, model: Model, run: Run) -> list[Array]:
        feeds = {name: array.copy() for name, array in run.feeds.items()}
        with as_fault("fails to run", run):
            outputs = model.run(feeds)
        for name, before in run.feeds.items():
            if change := compare(feeds[name], before, 0, labels=("before", "after")).details:
                raise FaultError("writes to its input", f"The input {name!r} {change}", run)
        return outputs

    def verify(
        self,
        case: Case,
        run: Run,
        got: list[Array],
        what: str = "gives a wrong result",
        twin: Case | None = None,
    ) -> None:
        nearer = less_allowance(case.module, run.feeds, got, run.expected, self.steps)
        outputs = zip(case.module.main.results, got, nearer, run.expected, strict=True)
        for value, mine, near, right in outputs:
            if self.difference(near, right):
                details = f"The output {value.name!r} {self.difference(mine, right)}"
                if twin and self.agree(got, twin.runs[0].expected):
                    details += "\n\nThat is the result for the other weights: a constant is stale."
                elif run is not case.runs[0] and self.agree(got, case.runs[0].expected):
                    details += "\n\nThat is the result of the run before this one."
                raise FaultError(what, details, run, got, case, twin)

    def agree(self, got: Sequence[Array], expected: Sequence[Array]) -> bool:
        return not any(map(self.difference, got, expected))

    def difference(self, got: Array, expected: Array) -> str:
        """Describe how a result differs from the expected one, if by more than the tolerance."""
        tolerance = self.tolerance if expected.dtype.kind == "f" else 0
        if tolerance and expected.dtype == np.float16:
            tolerance = max(tolerance, tolerance_of(DType.FLOAT16, "fp32"))
        return compare(got, expected, tolerance, least_scale=_LEAST_SCALE).details


Check: TypeAlias = Callable[[CaseRunner, Case], None]


def fault_of(check: Check, runner: CaseRunner, case: Case) -> FaultError | None:
    try:
        check(runner, case)
    except FaultError as fault:
        return fault
    return None


@contextmanager
def as_fault(what: str, run: Run | None = None) -> Iterator[None]:
    """Turn an error raised inside into a fault that says `what` the backend does."""
    try:
        yield
    except ByocError as error:
        raise FaultError(what, f"{type(error).__name__}: {error}", run) from error


def _run_command(*arguments: str) -> None:
    command = [sys.executable, "-m", "byoc.cli", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=_FRESH_PROCESS_SECONDS)
    if done.returncode:
        details = f"`byoc run` ended with status {done.returncode}:\n{done.stderr.strip()}"
        raise FaultError("fails in a fresh process", details)


def check_device_memory(runner: CaseRunner, _: Case) -> None:
    """Check that the device alone stores and returns bytes, used as the executors use it."""
    name = runner.device
    with as_fault("fails"), blaming(name, "starting", "device"):
        kind = DeviceMonitor().wrap(DEVICES.find(name, None))
        options = fill(kind.Options, runner.device_options, f"the device {name!r}")
        device = LoadedDevice(name, kind(options))
        try:
            broken = run_activated({name: device}, lambda: next(_memory_faults(device), None))
        finally:
            device.release()
    if broken:
        raise FaultError(broken, "")


def _memory_faults(device: LoadedDevice) -> Iterator[str]:
    random = np.random.default_rng(0)
    step = max(device.device.alignment, ALIGNMENT)  # a tensor may lie at any multiple of it
    sizes = (*_SMALL_BLOCK_BYTES, 3 * step + _LARGE_BLOCK_BYTES)
    contents = [random.integers(1, POISON, nbytes, np.uint8) for nbytes in sizes]
    blocks = [device.allocate(data.nbytes) for data in contents]
    for block, data in zip(blocks, contents, strict=True):
        device.upload(block, source := data.copy())
        source[:] = POISON
    for block, data in zip(blocks, contents, strict=True):
        if ((got := _download(device, block)) == POISON).all():
            yield "reads the source of an upload after `upload` has returned"
        if not np.array_equal(got, data):
            yield "does not give back the bytes that were uploaded"
    block, data = blocks[-1], contents[-1]
    data[step : 2 * step] = 0
    device.call("upload", block.address + step, np.zeros(step, np.uint8))
    data[2 * step : 3 * step] = POISON
    device.call("poison", block.address + 2 * step, step)
    if not np.array_equal(_download(device, block), data):
        yield "does not upload to, or poison, exactly the bytes at an offset in an allocation"


def _download(device: LoadedDevice, block: DeviceTensor) -> Array:
    device.download(target := np.zeros(block.nbytes, np.uint8), block)
    return target


def check_device_failures(runner: CaseRunner, case: Case) -> None:
    """Check that runs leak nothing, and recovery when the first or last call of a kind fails."""
    artifact, monitor = runner.build(case), DeviceMonitor()
    with runner.loaded(artifact, monitor=monitor) as model:
        steps, held = [list(monitor.steps)], []
        for run in (*case.runs, case.runs[-1]):
            runner.verify(case, run, runner.run(model, run))
            steps.append(list(monitor.steps))
            held.append(sum(monitor.blocks.values()))
    if (growth := held[-1] - held[-2]) > 0:
        raise FaultError("leaks on its device", f"Each run leaves {growth} more bytes allocated.")
    loading, to_first_result, *_ = steps
    for position in _first_and_last_of_each(loading, 0):
        failing = runner.loaded(artifact, monitor=DeviceMonitor(position))
        with _after_failure_of(loading[: position + 1]), _expecting_failure(), failing:
            pass
    for position in _first_and_last_of_each(to_first_result, len(loading)):
        with _after_failure_of(to_first_result[: position + 1]):
            _check_recovery(runner, case, artifact, DeviceMonitor(position))


def _first_and_last_of_each(steps: list[str], start: int) -> list[int]:
    positions = range(start, len(steps))
    lasts, firsts = ({steps[i]: i for i in order} for order in (positions, positions[::-1]))
    return sorted({*firsts.values(), *lasts.values()})


def _check_recovery(
    runner: CaseRunner, case: Case, artifact: BuiltArtifact, monitor: DeviceMonitor
) -> None:
    first, second = case.runs
    with runner.loaded(artifact, monitor=monitor) as model:
        with _expecting_failure():
            runner.run(model, first)
        runner.verify(case, second, runner.run(model, second))


@contextmanager
def _expecting_failure() -> Iterator[None]:
    """Require the injected failure to reach the user, and not one that followed from it."""
    try:
        yield
    except FaultError as fault:
        if INJECTED not in fault.details:
            raise
    else:
        raise FaultError("reports no error", "")


@contextmanager
def _after_failure_of(steps: list[str]) -> Iterator[None]:
    try:
        yield
    except FaultError as fault:
        fault.what += f" after an injected failure of {steps[-1]}"
        fault.details += f"\n\nThe calls up to that failure: {', '.join(steps)}."
        raise
