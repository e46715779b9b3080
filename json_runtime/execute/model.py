"""A loaded model: what `load` returns, and what runs."""

from __future__ import annotations

import operator
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Integral
from typing import Any, Protocol, Self, TypeVar, cast

from core_ir.errors import ArtifactError, OptionError, RunError
from core_ir.types import Array
from json_runtime.device import Memory
from json_runtime.execute.compiled import CompiledExecutor, CompiledProgram
from json_runtime.execute.debug import DebugExecutor, Trace
from json_runtime.execute.inputs import InputBinder, checked_replacements
from json_runtime.execute.interpreter import ProgramInterpreter
from json_runtime.execute.outputs import GivenOutputs, Outputs
from json_runtime.format.artifact import Artifact, read_artifact
from json_runtime.plugin.devices import LoadedDevice, run_activated, start_devices
from json_runtime.plugin.kernels import Kernels
from json_runtime.system.process import new_lock, usable_cores

T = TypeVar("T")


class Executor(Protocol):
    """A workspace and a way to run a Program on it. It serves one run at a time."""

    def run(self, inputs: Sequence[Memory], outputs: Outputs) -> list[Any]: ...


EXECUTORS = ("graph", "vm", "aot", "debug")
DYNAMIC_EXECUTORS = ("vm", "debug")
"""The others take static programs alone."""
MAX_THREADS = 1024
_NEW_ARRAYS = Outputs()


def load(
    source: str | os.PathLike[str] | Artifact,
    *,
    threads: int | None = None,
    constants: Mapping[str, Any] | None = None,
    devices: Mapping[str, Mapping[str, Any]] | None = None,
) -> Model:
    """Load an artifact, ready to run. It holds machine code, so trust it as you would a library.

    `threads` defaults to the cores that this process may use. `constants` replaces weights by name,
    and is refused for one that the build folded or repacked. `devices` has options for each device,
    by name.
    """
    if not isinstance(source, str | os.PathLike | Artifact):
        raise OptionError(f"load takes a path or an artifact, not {type(source).__name__}")
    artifact = source if isinstance(source, Artifact) else read_artifact(source)
    if artifact.executor not in EXECUTORS:
        raise ArtifactError(f"the model needs the executor {artifact.executor!r}: upgrade byoc")
    if artifact.executor not in DYNAMIC_EXECUTORS and not artifact.program.is_static:
        raise ArtifactError(f"the {artifact.executor} executor needs a program that is planned")
    count = usable_cores() if threads is None else checked_threads(threads)
    replacements = {} if constants is None else checked_replacements(artifact, constants)
    return Model(
        artifact, artifact.constants.bind(replacements), count, {} if devices is None else devices
    )


class Model:
    """A model that is ready to run, from any number of threads. `load` makes one.

    `inputs` and `outputs` list its tensors, each with a `name` and a `type`. An input whose
    `default` is not None may be left out.
    """

    def __init__(
        self, artifact: Artifact, constants: dict[str, Array], threads: int, device_options: object
    ) -> None:
        program = artifact.program
        self.inputs, self.outputs, self.threads = program.inputs, program.outputs, threads
        self._executor = artifact.executor
        self._bind_inputs = InputBinder(self.inputs, constants)
        with ExitStack() as cleanup:
            cleanup.callback(constants.clear)  # last of all: runtimes keep bare pointers to them
            devices = start_devices(artifact, device_options, constants, cleanup)
            kernels = Kernels(artifact, constants, devices, threads, cleanup)
            self._executors = _ExecutorPool(_executor_maker(artifact, kernels, constants), devices)
            cleanup.callback(self._executors.close)
            self._finalizer = weakref.finalize(self, cleanup.pop_all().close)

    def run(
        self, feeds: Mapping[str, Any], *, out: Sequence[Array | None] | None = None
    ) -> list[Array]:
        """Compute the outputs, in the graph's order. They are the caller's to keep and change.

        `out` has an array to write each output into, or None for one that is to be new.
        """
        inputs = self._bind_inputs(feeds)
        outputs = (
            _NEW_ARRAYS if out is None else GivenOutputs(out, self.outputs, inputs, self.inputs)
        )
        return self._executors.run(lambda executor: executor.run(inputs, outputs))

    def trace(self, feeds: Mapping[str, Any]) -> Trace:
        """Run, and keep every tensor and the time of every call. It needs the debug executor."""
        if self._executor != "debug":
            raise OptionError(
                f"a model built for the {self._executor} executor cannot be traced:"
                " build it with executor='debug'"
            )
        inputs = self._bind_inputs(feeds)
        return self._executors.run(lambda executor: cast(DebugExecutor, executor).trace(inputs))

    def close(self) -> None:
        """Wait for the runs in progress, then release the runtimes, threads and memory."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _executor_maker(
    artifact: Artifact, kernels: Kernels, constants: Mapping[str, Array]
) -> Callable[[], Executor]:
    """Choose how to run. A model whose kernels are all Python loads no native code, on any CPU."""
    program = artifact.program
    if artifact.executor == "debug":
        return partial(DebugExecutor, program, kernels, constants)
    if artifact.executable is None or (kernels.pool is None and artifact.executor != "aot"):
        return partial(ProgramInterpreter, program, kernels, constants)
    compiled = CompiledProgram(program, artifact.executable, kernels, constants)
    return partial(CompiledExecutor, compiled)


class _Slot:
    """Holds an executor until the model is closed. A run holds `lock` for as long as it lasts."""

    def __init__(self, executor: Executor) -> None:
        self.executor: Executor | None = executor
        self.lock = new_lock()


class _ExecutorPool:
    """A free list of executors, which grows to the largest number of runs at once.

    A device serves one run at a time. So a model that has any has one executor, used in turns.
    """

    def __init__(
        self, make_executor: Callable[[], Executor], devices: Mapping[str, LoadedDevice]
    ) -> None:
        self._devices = devices
        self._make_executor: Callable[[], Executor] | None = make_executor
        self._growing = new_lock()
        self._slots: list[_Slot] = []
        self._free = [self._new_slot()]

    def run(self, job: Callable[[Executor], T]) -> T:
        try:
            slot = self._free.pop()
        except IndexError:
            slot = self._slots[0] if self._devices else self._new_slot()
        try:
            with slot.lock:
                if slot.executor is None:
                    raise RunError("the model is closed")
                if self._devices:
                    return run_activated(self._devices, partial(job, slot.executor))
                return job(slot.executor)
        finally:
            self._free.append(slot)

    def close(self) -> None:
        # Waiting on locks, and not for slots to come back, is what survives a Ctrl-C in `run`.
        with self._growing:
            self._make_executor = None
        for slot in self._slots:
            with slot.lock:
                slot.executor = None

    def _new_slot(self) -> _Slot:
        with self._growing:
            if self._make_executor is None:
                raise RunError("the model is closed")
            self._slots.append(_Slot(self._make_executor()))
            return self._slots[-1]


def checked_threads(threads: Any) -> int:
    is_integer = isinstance(threads, Integral) and not isinstance(threads, bool)
    if not is_integer or not 1 <= threads <= MAX_THREADS:
        raise OptionError(f"threads must be an integer from 1 to {MAX_THREADS}, not {threads!r}")
    return operator.index(threads)
