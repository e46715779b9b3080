"""The tasks of a search's worker: timing a trial's entries by turns, and naming the hardware."""

from __future__ import annotations

import math
import platform
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from time import perf_counter

import numpy as np

from byoc.building.build import Build
from byoc.building.generation import CodegenError
from byoc.placement.outline import model_of
from byoc.placement.partition import Partitioned, with_origins
from byoc.placement.targets import Assignment, TargetSet
from byoc.running.loading import Devices
from byoc.search.trial import Cost, Dropped, Entry, Outcome, Setup, Trial
from byoc.support import progress
from core_ir.dim import evaluate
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


def run_trial(
    setup: Setup, trial: Trial, wanted: Collection[int], announce: Callable[[int], None]
) -> dict[int, Outcome]:
    """Time the entries at these positions. `announce` hears of each before any of its code runs."""
    outcomes: dict[int, Outcome] = {}
    racers: dict[int, CandidateTimer] = {}

    @contextmanager
    def turn_of(position: int) -> Iterator[None]:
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
        with turn_of(position):
            racers[position] = CandidateTimer(setup)
            racers[position].prepare(trial, trial.entries[position])
    allowance = _WHOLE_SECONDS if trial.is_whole else _PIECE_SECONDS
    for done in range(_MOST_ROUNDS):
        running = {at: racer for at, racer in racers.items() if at not in outcomes}
        best = min((racer.seconds for racer in running.values()), default=0.0)
        running = {
            at: racer
            for at, racer in running.items()
            if racer.spent < allowance or racer.seconds <= _HOPELESS * best
        }
        if done >= _FEWEST_ROUNDS and sum(r.spent - allowance for r in running.values()) >= 0:
            break
        for position, racer in running.items():
            with turn_of(position):
                racer.take_turn(trial.cold_bytes, allowance)
    for position, racer in racers.items():
        with turn_of(position):
            racer.close()
    return {at: r.cost for at, r in racers.items()} | outcomes


class DroppedError(Exception):
    def __init__(self, dropped: Dropped) -> None:
        self.dropped = dropped


class CandidateTimer:
    """It runs one model or, if some regions can only be estimated, one for each of the others."""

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
        build = self._build(trial.module, entry.targets)
        try:
            partitioned = build.partition(trial.module)
        except (OptionError, UnsupportedError):  # the host lacks an op, or a pin needs a neighbour
            raise DroppedError(Dropped("declined")) from None
        regions = partitioned.module.regions
        used = dict.fromkeys(str(region.target) for region in regions)
        if entry.needs and entry.needs not in used:
            raise DroppedError(Dropped("declined"))
        if absent := {name: why for name in used if (why := self._why_absent(build, name))}:
            self._estimate_in_part(partitioned, build, absent, "; ".join(absent.values()))
            return
        artifact = build.finish(partitioned)
        try:
            model = self._load(artifact)
        except ByocError as error:  # hardware that shares the host's memory has no device to ask
            on_host = (
                r for r in regions if build.target_set.backends[str(r.target)].device == HOST
            )
            if not (able := {str(r.target) for r in on_host if _estimate(build, r) is not None}):
                raise
            self._estimate_in_part(partitioned, build, able, str(error))
        else:
            self._warm_up(model, trial.module, trial.feeds)

    def take_turn(self, cold_bytes: int, allowance: float) -> None:
        """Two runs: the first may be slowed by the threads that a rival left spinning."""
        for _ in range(2):
            began = perf_counter()
            waited = _seconds_waited()
            self._cool(cold_bytes)
            start = perf_counter()
            for model, feeds in self._runs:
                model.run(feeds)
            end = perf_counter()
            if end - start < self._fastest:
                self._fastest, self._waited = end - start, _seconds_waited() - waited
            self.spent += end - began
            if end - start > allowance:
                break

    def close(self) -> None:
        self._cleanup.close()

    def _cool(self, cold_bytes: int) -> None:
        """In a real run, the weights come from memory, and the inputs were written just now."""
        if cold_bytes:
            _ballast(cold_bytes)[::_CACHE_LINE].max()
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
        return self._cleanup.enter_context(self._setup.loading.narrowed_to(artifact).load(artifact))

    def _warm_up(self, model: Model, module: IRModule, given: Mapping[str, Array] | None) -> None:
        try:
            model.run(feeds := _made_up(module, self._setup, 1) if given is None else given)
        except RunError:
            if given is not None:
                raise
            model.run(feeds := _made_up(module, self._setup, 0))
        self._runs.append((model, feeds))

    def _why_absent(self, build: Build, target: str) -> str | None:
        if (name := build.target_set.backends[target].device) == HOST:
            return None
        try:
            hardware_of(name, self._setup.loading.devices)
        except Exception as error:
            return f"the device {name!r} does not start ({error})"
        return None

    def _estimate_in_part(
        self, partitioned: Partitioned, build: Build, absent: Collection[str], why: str
    ) -> None:
        if any(node.op in (IF, WHILE) or node.sizes for node in partitioned.module.main.nodes):
            reason = f"{why}, and estimates need fixed sizes and no control flow"
            raise DroppedError(Dropped("absent", reason))
        self._estimate = 0.0
        for region in sorted(partitioned.module.regions, key=lambda r: r.target not in absent):
            if region.target not in absent:
                module = with_origins(model_of(region.nodes, region))
                targets = {origin.node: str(region.target) for origin in module.main.origins}
                self._warm_up(
                    self._load(self._build(module, targets).compile(module)), module, None
                )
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


def _made_up(module: IRModule, setup: Setup, integer: int) -> dict[str, Array]:
    """Floats suit roots and logarithms. Of integers, 1 suits divisors, and 0 every index."""
    random = np.random.default_rng(0)
    feeds = {}
    for param in module.main.params:
        if param.name not in module.defaults:
            shape = [evaluate(dim, setup.sizes) for dim in param.shape]
            values = random.uniform(0.1, 1, shape) if param.dtype.is_float else integer
            feeds[param.name] = np.full(shape, values, param.dtype.numpy)
    return feeds


@cache
def _ballast(nbytes: int) -> Array:
    return np.ones(nbytes, np.uint8)


def _seconds_waited() -> float:
    """For how long this thread has been ready to run with no core, where Linux keeps count."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return 0.0


def machine() -> tuple[str, int]:
    """This machine's processor, and how many of its cores a model may use."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith(_CPU_NAMES))
    return " ".join([platform.machine(), *dict.fromkeys(names)]), usable_cores()


def hardware_of(device: str, options: Devices) -> str:
    """It starts the device, and raises whatever that does."""
    kind = DEVICES.find(device, None)
    started = kind(fill(kind.Options, options.get(device, {}), f"the device {device!r}"))
    started.release()
    return str(started.hardware)


def survey(
    devices: Sequence[str],
    options: Devices,
    wanted: Collection[int],
    announce: Callable[[int], None],
) -> dict[int, str | None]:
    """A task for a worker: the hardware of each device, or None if it does not start."""
    found: dict[int, str | None] = {}
    for position in wanted:
        announce(position)
        try:
            found[position] = hardware_of(devices[position], options)
        except Exception:
            found[position] = None
    return found
