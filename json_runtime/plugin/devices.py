"""The devices of a loaded model: their memory, and the order of their hooks."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

from core_ir.errors import ArtifactError, ByocError, OptionError, PluginError, RunError
from core_ir.types import Array, DType, TensorType
from json_runtime.device import Device, DeviceTensor, Memory, Rows, SharedDevice, viewed
from json_runtime.format.artifact import Artifact
from json_runtime.format.program import Constant, Open, Program, Scratch
from json_runtime.format.records import described
from json_runtime.plugin.discovery import DEVICES
from json_runtime.plugin.errors import blaming
from json_runtime.plugin.options import fill
from json_runtime.system.allocation import ALIGNMENT, MAX_ALIGNMENT, address_of
from json_runtime.system.process import after_fork, holding_interrupts, take_interrupt

T = TypeVar("T")

_REGIONS_SHOWN = 4


class LoadedDevice:
    """A started device. It is named in every failure, and tracks what has to be undone."""

    def __init__(self, name: str, device: Device) -> None:
        self.name, self.device = name, device
        self.is_shared = isinstance(device, SharedDevice)
        self._is_active = self._is_open = False
        self._is_busy = self._is_lost = False
        self._in_flight: dict[str, Open] = {}
        """The regions that were opened since the device was last known to be idle."""
        self._allocated: dict[int, None] = {}
        self._spare: defaultdict[int, list[int]] = defaultdict(list)
        self._constants: dict[tuple[int, int], DeviceTensor] = {}
        after_fork(self, LoadedDevice._note_fork)

    def _note_fork(self) -> None:
        """In a forked child, give the device up if a run has it: that goes on in the parent."""
        if self._is_busy:
            self._is_lost, self._is_active, self._is_open = True, False, False

    def call(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self.device, method)(*arguments)
        except Exception as error:
            reason = error if isinstance(error, ByocError) else repr(error)
            raise RunError(f"the device {self.name!r} failed to {method}: {reason}") from error

    def activate(self) -> None:
        if self._is_lost:
            raise RunError(
                f"the device {self.name!r} was in use when this process was forked:"
                " load the model again"
            )
        self._is_busy = True
        self.call("activate")
        self._is_active = True

    def open(self, start: Open) -> None:
        take_interrupt()
        self.call("open")
        self._is_open = True
        self._in_flight[start.region] = start

    def synchronise(self) -> None:
        self._wait("synchronise")
        if not self._is_open:  # an open region may ask for more
            self._in_flight.clear()

    def _wait(self, method: str, *arguments: object) -> None:
        """Make a call at which earlier work may turn out to have failed, and say whose that was."""
        try:
            self.call(method, *arguments)
        except RunError as error:
            starts, self._in_flight = [s for s in self._in_flight.values() if s.region], {}
            if not starts:
                raise
            shown = [f"{s.region} ({described(s.origins, 'no node')})" for s in starts]
            if len(shown) > _REGIONS_SHOWN:
                shown[_REGIONS_SHOWN:] = [f"and {len(shown) - _REGIONS_SHOWN} more"]
            raise RunError(f"{error}. In flight: {'; '.join(shown)}") from error.__cause__

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self.call("close")

    def deactivate(self) -> None:
        try:
            if self._is_active:
                self._is_active = False
                self._wait("deactivate")
        finally:
            self._is_busy = False

    def allocate(self, nbytes: int) -> DeviceTensor:
        """Allocate bytes that last until `free` or `release`."""
        address = self.call("allocate", nbytes) if nbytes else 0
        if nbytes:
            self._allocated[address] = None
        return DeviceTensor(address, DType.UINT8.numpy, (nbytes,), nbytes)

    def free(self, memory: DeviceTensor) -> None:
        if memory.nbytes:
            self.synchronise()
            del self._allocated[memory.address]
            self.call("free", memory.address)

    def borrow(self, nbytes: int) -> DeviceTensor:
        """Take bytes from a pool, to which they return once the last view of them has died."""
        capacity = nbytes and 1 << (nbytes - 1).bit_length()
        spare = self._spare[capacity]
        address = spare.pop() if spare else self.allocate(capacity).address
        return DeviceTensor(address, DType.UINT8.numpy, (nbytes,), nbytes, _Loan(spare, address))

    def constant(self, array: Array) -> DeviceTensor:
        """Get a constant, uploading it once. Names that share bytes on the host share them here."""
        key = address_of(array), array.nbytes
        if key not in self._constants:
            self._constants[key] = self.allocate(array.nbytes)
            self.upload(self._constants[key], array)
        return viewed(self._constants[key], TensorType.of(array))

    def upload(self, target: DeviceTensor, source: Memory) -> None:
        """Copy from the host, or from a tensor that is here already."""
        if isinstance(source, DeviceTensor):
            self.copy(target.address, source.address, Rows(source.nbytes))
        elif source.nbytes:
            self.call("upload", target.address, source)

    def download(self, target: Memory, source: DeviceTensor) -> None:
        """Copy to the host and wait, or to a caller's tensor here. A run's end waits for that."""
        if isinstance(target, DeviceTensor):
            self.upload(target, source)
        elif target.nbytes:
            self._wait("download", target, source.address)
            self.synchronise()

    def copy(self, target: int, source: int, rows: Rows) -> None:
        if rows.nbytes and rows.number:
            self.call("copy", target, source, rows)

    def release(self) -> None:
        if self._is_lost:
            return
        with ExitStack() as steps:  # in reverse, and each of them whatever the others do
            steps.callback(self.call, "release")
            for address in self._allocated:
                steps.callback(self.call, "free", address)
            self.synchronise()


class _Loan:
    def __init__(self, spare: list[int], address: int) -> None:
        self._spare, self._address = spare, address

    def __del__(self) -> None:
        self._spare.append(self._address)


def alignment_of(name: str) -> int:
    """The least alignment of a tensor on a device, for a build to plan with. A load checks it."""
    return _stated_alignment(name, _class_to_build_for(name))


def can_copy(name: str) -> bool:
    """Whether a build may plan copies within a device."""
    return issubclass(_class_to_build_for(name), SharedDevice)


def _class_to_build_for(name: str) -> type[Device]:
    """A device's class. A build need not have its driver, and then plans for the defaults."""
    try:
        return DEVICES.find(name, None)
    except PluginError:
        return Device


def _stated_alignment(name: str, device: type[Device]) -> int:
    alignment = device.alignment
    if type(alignment) is not int or alignment <= 0 or MAX_ALIGNMENT % alignment:
        raise PluginError(
            f"the alignment of the device {name!r} must be a power of two of at most"
            f" {MAX_ALIGNMENT}, not {alignment!r}"
        )
    return alignment


def _check_alignment(program: Program, name: str, device: type[Device]) -> None:
    """Refuse a program that was planned for less alignment than its device states."""
    needed = _stated_alignment(name, device)
    planned = [b.alignment for b in program.buffers if isinstance(b, Scratch) and b.device == name]
    if needed > ALIGNMENT and min(planned, default=needed) < needed:
        raise ArtifactError(
            f"the device {name!r} aligns tensors to {needed} bytes, and the model was built for"
            f" {min(planned)}: build it again, where this version of the device can be imported"
        )


def configured_devices(artifact: Artifact, options: object) -> dict[str, tuple[type[Device], Any]]:
    """Find the class of each of the program's devices, and fill in its options from the user's."""
    names = artifact.program.devices
    if not isinstance(options, Mapping):
        raise OptionError(f"devices must map the names of devices to options, not be {options!r}")
    if unknown := [name for name in options if name not in names]:
        used = ", ".join(map(repr, names)) or "none"
        raise OptionError(f"the model has no device {unknown[0]!r}: it uses {used}")
    devices = {}
    for name in names:
        with DEVICES.loading(name, artifact):
            device_type = DEVICES.find(name, artifact.packages.get(name))
            _check_alignment(artifact.program, name, device_type)
            typed = fill(device_type.Options, options.get(name, {}), f"the device {name!r}")
        devices[name] = device_type, typed
    return devices


def start_devices(
    artifact: Artifact, options: object, constants: Mapping[str, Array], cleanup: ExitStack
) -> dict[str, LoadedDevice]:
    """Start the program's devices and upload constants. Unwinding `cleanup` releases them."""
    devices = {}
    for name, (device_type, typed) in configured_devices(artifact, options).items():
        with DEVICES.loading(name, artifact), blaming(name, "starting", "device"):
            devices[name] = LoadedDevice(name, device_type(typed))
        cleanup.callback(devices[name].release)
    for buffer in artifact.program.buffers:
        if isinstance(buffer, Constant) and buffer.device in devices:
            devices[buffer.device].constant(constants[buffer.name])
    return devices


def run_activated(devices: Mapping[str, LoadedDevice], job: Callable[[], T]) -> T:
    """Run `job` with the devices activated. Then deactivate all, and raise the first error."""
    with holding_interrupts():
        try:
            for device in devices.values():
                device.activate()
            result = job()
        except BaseException:
            _switch_off(devices)
            raise
        errors = _switch_off(devices)
    if errors:
        raise errors[0]
    return result


def _switch_off(devices: Mapping[str, LoadedDevice]) -> list[BaseException]:
    last_first = list(devices.values())[::-1]
    errors = []
    for hook in [d.close for d in last_first] + [d.deactivate for d in last_first]:
        try:
            hook()
        except BaseException as error:
            errors.append(error)
    return errors
