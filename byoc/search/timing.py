"""A trial, which is a model with placements to compare, and how a worker times it."""

import math
import platform
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from byoc.building.build import Build
from byoc.building.generation import CodegenError
from byoc.placement.outline import model_of
from byoc.placement.partition import Partitioned, with_origins
from byoc.placement.targets import Assignment, Exclusions, TargetSet
from byoc.running.inputs import Devices, LoadOptions
from byoc.support import progress
from byoc.support.timing import time_call
from byoc.target import Target
from core_ir.dim import Symbol, evaluate
from core_ir.errors import ByocError, OptionError, PluginError, RunError, UnsupportedError
from core_ir.graph import IF, WHILE, Function, IRModule
from core_ir.types import HOST, Array
from json_runtime import Artifact, Model
from json_runtime.plugin.discovery import DEVICES
from json_runtime.plugin.errors import blaming
from json_runtime.plugin.options import fill
from json_runtime.system.process import usable_cores

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 25
_PIECE_SECONDS, _WHOLE_SECONDS = 0.08, 2.0
"""For each entry. After the fewest rounds, more are run until this time is used."""
_HOPELESS = 4
"""An entry this many times slower than the best is not run again once it has had its time."""
_CACHE_LINE = 64
_MOST_WAITING = 0.2
"""A run that spent more of its time waiting for a core was disturbed."""
_CPU_NAMES = ("model name", "CPU implementer", "CPU part")


@dataclass(frozen=True)
class Setup:
    """What all the trials of one search share."""

    targets: tuple[Target, ...]
    host: Target
    fallback: Target | None
    pins: Mapping[str, str]
    exclusions: Exclusions
    executor: str
    load_options: LoadOptions
    sizes: Mapping[Symbol, int]
    """The values at which symbolic sizes are timed."""
    cache: bool


@dataclass(frozen=True)
class Entry:
    """One placement to time in a trial."""

    targets: Mapping[str, str]
    """By the name of the ONNX node."""
    needs: str | None = None
    """A target that must take something, or the entry is not worth timing."""


@dataclass(frozen=True)
class Trial:
    """A model and placements of it, timed by turns so that a disturbance hits them alike."""

    module: IRModule
    entries: tuple[Entry, ...]
    is_whole: bool = False
    feeds: Mapping[str, Array] | None = None
    cold_bytes: int = 0
    """Read before each run, in place of the weights that the rest of the model would read."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    is_estimate: bool = False
    is_disturbed: bool = False
    """Even its quickest run had to wait for a core."""


@dataclass(frozen=True)
class Dropped:
    """Why an entry has no time."""

    kind: Literal["declined", "absent", "uncompiled", "failed"]
    """The target took nothing, its hardware is not there, its codegen raised, or something else
    went wrong."""
    reason: str = ""


Outcome: TypeAlias = Cost | Dropped


def run_trial(
    setup: Setup, trial: Trial, wanted: Collection[int], announce: Callable[[int], None]
) -> dict[int, Outcome]:
    """Time the entries at these positions. `announce` hears of each before any of its code runs."""
    outcomes: dict[int, Outcome] = {}
    timers: dict[int, CandidateTimer] = {}

    @contextmanager
    def attributed_to(position: int) -> Iterator[None]:
        announce(position)
        try:
            with progress.listening(lambda *_: announce(position)):
                yield
        except DroppedError as error:
            outcomes[position] = error.dropped
        except CodegenError as error:
            outcomes[position] = Dropped("uncompiled", str(error))
        except Exception as error:
            reason = str(error) if isinstance(error, ByocError) else repr(error)
            outcomes[position] = Dropped("failed", reason)

    for position in wanted:
        with attributed_to(position):
            timers[position] = CandidateTimer(setup)
            timers[position].prepare(trial, trial.entries[position])
    allowance = _WHOLE_SECONDS if trial.is_whole else _PIECE_SECONDS
    for done in range(_MOST_ROUNDS):
        running = {at: timer for at, timer in timers.items() if at not in outcomes}
        best = min((timer.seconds for timer in running.values()), default=0.0)
        running = {
            at: timer
            for at, timer in running.items()
            if timer.spent < allowance or timer.seconds <= _HOPELESS * best
        }
        if done >= _FEWEST_ROUNDS and sum(t.spent - allowance for t in running.values()) >= 0:
            break
        for position, timer in running.items():
            with attributed_to(position):
                timer.take_turn(trial.cold_bytes, allowance)
    for position, timer in timers.items():
        with attributed_to(position):
            timer.close()
    return {at: timer.cost for at, timer in timers.items()} | outcomes


class DroppedError(Exception):
    def __init__(self, dropped: Dropped) -> None:
        self.dropped = dropped


class CandidateTimer:
    """Builds and times one entry: as one model or, if some regions are estimated, the others."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._runs: list[tuple[Model, Mapping[str, Array]]] = []
        self._cleanup = ExitStack()
        self._fastest, self._waited = math.inf, 0.0
        self._estimate: float | None = None
        self.spent = 0.0

    @property
    def seconds(self) -> float:
        return self._fastest + (self._estimate or 0.0)

    @property
    def cost(self) -> Cost:
        is_disturbed = self._waited > _MOST_WAITING * self._fastest > 0
        return Cost(self.seconds, self._estimate is not None, is_disturbed)

    def prepare(self, trial: Trial, entry: Entry) -> None:
        """Build, load and warm up an entry, or raise why it is dropped."""
        build = self._build(trial.module, entry.targets)
        try:
            partitioned = build.partition(trial.module)
        except (OptionError, UnsupportedError):  # the host lacks an op, or a pin needs a neighbour
            raise DroppedError(Dropped("declined")) from None
        regions = partitioned.module.regions
        used = dict.fromkeys(str(region.target) for region in regions)
        if entry.needs and entry.needs not in used:
            raise DroppedError(Dropped("declined"))
        if absent := {name: why for name in used if (why := self._why_no_device(build, name))}:
            self._estimate_in_part(partitioned, build, absent, "; ".join(absent.values()))
            return
        artifact = build.finish(partitioned)
        try:
            model = self._load(artifact)
        except ByocError as error:  # hardware that shares the host's memory has no device to ask
            backends = build.target_set.backends
            on_host = (r for r in regions if backends[str(r.target)].device == HOST)
            if not (able := {str(r.target) for r in on_host if _estimate(build, r) is not None}):
                raise
            self._estimate_in_part(partitioned, build, able, str(error))
        else:
            self._warm_up(model, trial.module, trial.feeds)

    def take_turn(self, cold_bytes: int, allowance: float) -> None:
        """Time two runs: the first may be slowed by the threads that a rival left spinning."""
        for _ in range(2):
            waited = _seconds_waited()
            _, flushing = time_call(lambda: self._flush_caches(cold_bytes))
            _, seconds = time_call(lambda: [model.run(feeds) for model, feeds in self._runs])
            if seconds < self._fastest:
                self._fastest, self._waited = seconds, _seconds_waited() - waited
            self.spent += flushing + seconds
            if seconds > allowance:
                break

    def close(self) -> None:
        self._cleanup.close()

    def _flush_caches(self, cold_bytes: int) -> None:
        """Evict the weights and touch the inputs, as the rest of a real model would have."""
        if cold_bytes:
            _eviction_buffer(cold_bytes)[::_CACHE_LINE].max()
            for _, feeds in self._runs:
                for array in feeds.values():
                    np.count_nonzero(array.reshape(-1).view(np.uint8))

    def _build(self, module: IRModule, targets: Mapping[str, str]) -> Build:
        setup = self._setup
        present = {origin.node for node in module.main.all_nodes for origin in node.origins}
        pins = {name: target for name, target in setup.pins.items() if name in present}
        target_set = TargetSet.of(setup.targets, setup.host, setup.fallback, pins)
        target_set = replace(target_set, exclusions=setup.exclusions, assigned=Assignment(targets))
        return Build(target_set, executor=setup.executor, strict=True, cache=setup.cache)

    def _load(self, artifact: Artifact) -> Model:
        options = self._setup.load_options.narrowed_to(artifact)
        return self._cleanup.enter_context(options.load(artifact))

    def _warm_up(self, model: Model, module: IRModule, given: Mapping[str, Array] | None) -> None:
        try:
            model.run(feeds := _dummy_inputs(module, self._setup, 1) if given is None else given)
        except RunError:
            if given is not None:
                raise
            model.run(feeds := _dummy_inputs(module, self._setup, 0))
        self._runs.append((model, feeds))

    def _why_no_device(self, build: Build, target: str) -> str | None:
        if (name := build.target_set.backends[target].device) == HOST:
            return None
        try:
            hardware_of(name, self._setup.load_options.devices)
        except Exception as error:
            return f"the device {name!r} does not start ({error})"
        return None

    def _estimate_in_part(
        self, partitioned: Partitioned, build: Build, absent: Collection[str], why: str
    ) -> None:
        """Estimate the regions of the `absent` targets, and load each of the others alone."""
        if any(node.op in (IF, WHILE) or node.sizes for node in partitioned.module.main.nodes):
            reason = f"{why}, and estimates need fixed sizes and no control flow"
            raise DroppedError(Dropped("absent", reason))
        self._estimate = 0.0
        for region in sorted(partitioned.module.regions, key=lambda r: r.target not in absent):
            if region.target not in absent:
                module = with_origins(model_of(region.nodes, region))
                targets = {origin.node: str(region.target) for origin in module.main.origins}
                artifact = self._build(module, targets).compile(module)
                self._warm_up(self._load(artifact), module, None)
            elif (seconds := _estimate(build, region)) is not None:
                self._estimate += seconds
            else:
                reason = f"{why}, and {region.target!r} gives no estimate"
                raise DroppedError(Dropped("absent", reason))


def _estimate(build: Build, region: Function) -> float | None:
    with blaming(str(region.target), f"estimating the region {region.name}"):
        seconds = build.target_set.backends[str(region.target)].estimate(region)
        if seconds is not None and not 0 <= seconds < math.inf:
            raise PluginError(f"an estimate is a number of seconds or None, not {seconds!r}")
    return None if seconds is None else float(seconds)


def _dummy_inputs(module: IRModule, setup: Setup, integer: int) -> dict[str, Array]:
    """Make inputs. Floats suit roots and logarithms; of integers, 1 suits divisors, 0 indices."""
    random = np.random.default_rng(0)
    feeds = {}
    for param in module.main.params:
        if param.name not in module.defaults:
            shape = [evaluate(dim, setup.sizes) for dim in param.shape]
            values = random.uniform(0.1, 1, shape) if param.dtype.is_float else integer
            feeds[param.name] = np.full(shape, values, param.dtype.numpy)
    return feeds


@cache
def _eviction_buffer(nbytes: int) -> Array:
    return np.ones(nbytes, np.uint8)


def _seconds_waited() -> float:
    """Read how long this thread has been ready to run with no core, where Linux keeps count."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return 0.0


def machine() -> tuple[str, int]:
    """Give this machine's processor, and how many of its cores a model may use."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith(_CPU_NAMES))
    return " ".join([platform.machine(), *dict.fromkeys(names)]), usable_cores()


def hardware_of(device: str, options: Devices) -> str:
    """Start a device, and return the name of its hardware. It raises what the device does."""
    kind = DEVICES.find(device, None)
    started = kind(fill(kind.Options, options.get(device, {}), f"the device {device!r}"))
    started.release()
    return str(started.hardware)


def identify_devices(
    devices: Sequence[str],
    options: Devices,
    wanted: Collection[int],
    announce: Callable[[int], None],
) -> dict[int, str | None]:
    """Name the hardware of each device, or None if it does not start. A task for a worker."""
    found: dict[int, str | None] = {}
    for position in wanted:
        announce(position)
        try:
            found[position] = hardware_of(devices[position], options)
        except Exception:
            found[position] = None
    return found
