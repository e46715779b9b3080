"""What a measurement is made on: the processor, and whatever each device turns out to be."""

import platform
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from byoc.running.loading import Devices
from json_runtime.plugin.devices import typed_options
from json_runtime.plugin.discovery import DEVICES
from json_runtime.system.process import usable_cores

_CPU_NAMES = ("model name", "CPU implementer", "CPU part")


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
    started = kind(typed_options(device, kind.Options, options.get(device, {})))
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
