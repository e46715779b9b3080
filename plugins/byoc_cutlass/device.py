"""The `cuda` device. All of it runs alike on a GPU's driver and on the simulator's."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from byoc_cutlass.driver import Driver, GpuDriver, Graph, KernelLaunch
from core_ir.errors import RunError
from core_ir.types import Array
from json_runtime import Device
from json_runtime.provisional import POISON, address_of, align_up

STATUS_BYTES = 4
LONGEST_SEQUENCE = 16
"""The GPU works on one sequence while Python gathers the next."""

_STAGING_BYTES = 8 << 20
_KEPT_SEQUENCES = 2048


class CudaDevice(Device):
    """An NVIDIA GPU, or its simulator.

    A region's launches are gathered. A sequence that comes again is replayed as a CUDA graph.
    """

    @dataclass(frozen=True)
    class Options:
        simulate: bool = False
        ordinal: int = 0
        graphs: bool = True

    options: Options

    def __init__(self, options: Any = None) -> None:
        super().__init__(options)
        self.driver = _driver(self.options)
        self.hardware = self.driver.name
        self._gathered: list[KernelLaunch] | None = None
        self._graphs: dict[tuple[KernelLaunch, ...], Graph | None] = {}
        self._statuses: list[tuple[ctypes.c_int32, Sequence[str]]] = []
        self._staged = 0
        self._acquired = ExitStack()
        self._acquired.callback(self.driver.release)
        with self._acquired:  # unwound only if this fails
            self._staging = self._pinned(_STAGING_BYTES)
            self._acquired = self._acquired.pop_all()

    def allocate(self, nbytes: int) -> int:
        return self.driver.allocate(nbytes)

    def free(self, address: int) -> None:
        self.driver.free(address)

    def upload(self, address: int, source: Array) -> None:
        """Copy to the device through pinned memory, which is asynchronous, and frees `source`."""
        self._flush()
        for start in range(0, source.nbytes, _STAGING_BYTES):
            nbytes = min(source.nbytes - start, _STAGING_BYTES)
            if self._staged + nbytes > _STAGING_BYTES:
                self.synchronise()
            stage = self._staging + self._staged
            ctypes.memmove(stage, address_of(source) + start, nbytes)
            self._staged = align_up(self._staged + nbytes, 256)
            self.driver.copy_to_device(address + start, stage, nbytes)

    def download(self, target: Array, address: int) -> None:
        self._flush()
        self.driver.copy_to_host(address_of(target), address, target.nbytes)

    def poison(self, address: int, nbytes: int) -> None:
        self._flush()
        self.driver.fill(address, POISON, nbytes)

    def launch(self, launch: KernelLaunch) -> None:
        """Launch a kernel: with the rest of its sequence if a region is open, and else at once."""
        if self._gathered is None:
            self.driver.launch(launch)
        else:
            self._gathered.append(launch)
            if len(self._gathered) == LONGEST_SEQUENCE:
                self._flush()

    def new_status(self, messages: Sequence[str]) -> int:
        """The address of an int in which a kernel can leave the number of one of these messages.

        It is in the host's memory, so a run in which nothing fails pays no copy for it.
        """
        status = ctypes.c_int32.from_address(self._pinned(STATUS_BYTES))
        status.value = 0
        self._statuses.append((status, messages))
        return ctypes.addressof(status)

    def synchronise(self) -> None:
        try:
            self._flush()
            self.driver.synchronise()
            self._staged = 0
        finally:
            self._raise_failed_check()  # which is the likely cause of any fault that followed it

    def activate(self) -> None:
        self._gathered = None  # a run that was interrupted may have left some

    def open(self) -> None:
        self._gathered = []

    def close(self) -> None:
        try:
            self._flush()
        finally:
            self._gathered = None

    def deactivate(self) -> None:
        self.synchronise()

    def release(self) -> None:
        self._statuses.clear()
        with self._acquired:
            while self._graphs:
                self._forget_oldest()

    def _pinned(self, nbytes: int) -> int:
        address = self.driver.allocate_pinned(nbytes)
        self._acquired.callback(self.driver.free_pinned, address)
        return address

    def _raise_failed_check(self) -> None:
        failures = []
        for status, messages in self._statuses:
            if number := status.value:
                status.value = 0
                is_known = 0 < number <= len(messages)
                failures.append(messages[number - 1] if is_known else f"status {number}")
        if failures:
            raise RunError(failures[0])

    def _flush(self) -> None:
        """Send the gathered launches to the driver, as a graph if there is one for them."""
        if not self._gathered:
            return
        launches, self._gathered = tuple(self._gathered), []
        if (graph := self._graph_of(launches)) is not None:
            self.driver.launch_graph(graph)
            return
        for launch in launches:
            self.driver.launch(launch)

    def _graph_of(self, launches: tuple[KernelLaunch, ...]) -> Graph | None:
        """The CUDA graph of a sequence, or None the first time: its sizes may never come again."""
        if len(launches) == 1 or not self.options.graphs:
            return None
        graph = None
        if launches in self._graphs:
            graph = self._graphs.pop(launches)
            graph = self.driver.make_graph(launches) if graph is None else graph
        elif len(self._graphs) == _KEPT_SEQUENCES:
            self._forget_oldest()
        self._graphs[launches] = graph
        return graph

    def _forget_oldest(self) -> None:
        if (graph := self._graphs.pop(next(iter(self._graphs)))) is not None:
            self.driver.destroy_graph(graph)


def _driver(options: CudaDevice.Options) -> Driver:
    if not options.simulate:
        return GpuDriver(options.ordinal)
    from byoc_cutlass.simulator import SimulatedDriver

    return SimulatedDriver()
