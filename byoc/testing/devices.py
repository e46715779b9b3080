"""What is asked of a backend's device. All other checks run under a `Watch` too."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from byoc.building.build import BuiltArtifact
from byoc.testing.cases import Case
from byoc.testing.checks import CaseRunner, FaultError, as_fault
from byoc.testing.watch import INJECTED, Watch
from core_ir.types import Array
from json_runtime.device import DeviceTensor
from json_runtime.plugin.blame import blaming
from json_runtime.plugin.devices import LoadedDevice, run_activated, typed_options
from json_runtime.plugin.discovery import DEVICES
from json_runtime.system.allocation import POISON

_BLOCK_BYTES = (1, 192, 4099)
_OFFSET = 64


def keeps_bytes(bench: CaseRunner) -> None:
    """The device by itself, used as the executors use it."""
    name = bench.device
    with as_fault("fails"), blaming("device", name, "start"):
        kind = Watch().watched(DEVICES.find(name, None))
        device = LoadedDevice(name, kind(typed_options(name, kind.Options, bench.device_options)))
        try:
            broken = run_activated({name: device}, lambda: next(_broken_promises(device), None))
        finally:
            device.release()
    if broken:
        raise FaultError(broken, "")


def _broken_promises(device: LoadedDevice) -> Iterator[str]:
    random = np.random.default_rng(0)
    contents = [random.integers(1, POISON, nbytes, np.uint8) for nbytes in _BLOCK_BYTES]
    blocks = [device.allocate(data.nbytes) for data in contents]
    for block, data in zip(blocks, contents, strict=True):
        device.upload(block, source := data.copy())
        source[:] = POISON
    for block, data in zip(blocks, contents, strict=True):
        if ((got := _read(device, block)) == POISON).all():
            yield "reads the source of an upload after `upload` has returned"
        if not np.array_equal(got, data):
            yield "does not give back the bytes that were uploaded"
    block, data = blocks[-1], contents[-1]
    data[_OFFSET : 2 * _OFFSET] = 0
    device.call("upload", block.address + _OFFSET, np.zeros(_OFFSET, np.uint8))
    data[2 * _OFFSET : 3 * _OFFSET] = POISON
    device.call("poison", block.address + 2 * _OFFSET, _OFFSET)
    if not np.array_equal(_read(device, block), data):
        yield "does not upload to, or poison, exactly the bytes at an offset in an allocation"


def _read(device: LoadedDevice, block: DeviceTensor) -> Array:
    device.download(target := np.zeros(block.nbytes, np.uint8), block)
    return target


def endures(bench: CaseRunner, case: Case) -> None:
    """Runs leave nothing behind. Then the first and the last call of each kind fail, in turn."""
    artifact, watch = bench.build(case), Watch()
    with bench.loaded(artifact, watch=watch) as model:
        steps, held = [list(watch.steps)], []
        for run in (*case.runs, case.runs[-1]):
            bench.compare(case, run, bench.run(model, run))
            steps.append(list(watch.steps))
            held.append(sum(watch.blocks.values()))
    if (growth := held[-1] - held[-2]) > 0:
        raise FaultError("leaks on its device", f"Each run leaves {growth} more bytes allocated.")
    loading, to_first_result, *_ = steps
    for position in _firsts_and_lasts(loading, 0):
        failing = bench.loaded(artifact, watch=Watch(position))
        with _after_failure_of(loading[: position + 1]), _failing(), failing:
            pass
    for position in _firsts_and_lasts(to_first_result, len(loading)):
        with _after_failure_of(to_first_result[: position + 1]):
            _recovers(bench, case, artifact, Watch(position))


def _firsts_and_lasts(steps: list[str], start: int) -> list[int]:
    positions = range(start, len(steps))
    lasts, firsts = ({steps[i]: i for i in order} for order in (positions, positions[::-1]))
    return sorted({*firsts.values(), *lasts.values()})


def _recovers(bench: CaseRunner, case: Case, artifact: BuiltArtifact, watch: Watch) -> None:
    first, second = case.runs
    with bench.loaded(artifact, watch=watch) as model:
        with _failing():
            bench.run(model, first)
        bench.compare(case, second, bench.run(model, second))


@contextmanager
def _failing() -> Iterator[None]:
    """What the user gets must be the injected failure, and not one that followed from it."""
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
