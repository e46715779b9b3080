"""A loaded model: what `load` returns, and what runs."""

from __future__ import annotations

import operator
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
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
from json_runtime.execute.resident import Residence
from json_runtime.execute.state import State, StateLayout, StateTensor, Transition
from json_runtime.format.artifact import Artifact, read_artifact
from json_runtime.plugin.devices import LoadedDevice, run_activated, start_devices
from json_runtime.plugin.kernels import Kernels
from json_runtime.system.process import new_lock, usable_cores

T = TypeVar("T")


class Executor(Protocol):
    """A workspace and a way to run a Program on it. It serves one run at a time."""

    def run(
        self, inputs: Sequence[Memory], outputs: Outputs, states: Sequence[StateTensor] = ()
    ) -> list[Any]:
        """Give the memory of each output, or only the shape of one that is made in place."""

    def checkpoint(self) -> None:
        """Let what runs have overwritten of their state stand."""

    def roll_back(self) -> None:
        """Put back what the run since the checkpoint has overwritten of its state."""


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
    `default` is not None may be left out. `states` lists the inputs that are state, which are in
    neither.
    """

    def __init__(
        self, artifact: Artifact, constants: dict[str, Array], threads: int, device_options: object
    ) -> None:
        program = artifact.program
        self.inputs, self.outputs = program.fed_inputs, program.returned_outputs
        self.metadata = artifact.metadata
        self.threads, self._executor = threads, artifact.executor
        self._bind_inputs = InputBinder(self.inputs, constants)
        with ExitStack() as cleanup:
            cleanup.callback(constants.clear)  # last of all: runtimes keep bare pointers to them
            devices = start_devices(artifact, device_options, constants, cleanup)
            kernels = Kernels(artifact, constants, devices, threads, cleanup)
            self._executors = _ExecutorPool(_executor_maker(artifact, kernels, constants), devices)
            cleanup.callback(self._executors.close)
            self._devices = devices
            turn, is_debug = self._executors.turn, artifact.executor == "debug"
            shared = [device for device in devices.values() if device.is_shared]
            self._residence = Residence(program, shared, turn, is_debug) if shared else None
            self._layout = StateLayout(program, devices, turn)
            self.states = self._layout.specs
            self._finalizer = weakref.finalize(self, cleanup.pop_all().close)

    def new_state(self, arrays: Mapping[str, Any] | None = None) -> State:
        """Make a state of copies of these arrays. Any left out start empty, or as zeros."""
        return State(self._layout, {} if arrays is None else arrays)

    def run(
        self,
        feeds: Mapping[str, Any],
        *,
        state: State | None = None,
        out: Sequence[Array | None] | None = None,
    ) -> list[Array]:
        """Compute the outputs, in the graph's order. They are the caller's to keep and change.

        `state` is advanced by a run that succeeds. `out` has an array to write each output into, or
        None for one that is to be new.
        """
        if self._residence:
            return self._residence.run(partial(self._compute, state), feeds, out)
        return self._compute(state, feeds, out)

    def _compute(self, state: State | None, feeds: Mapping[str, Any], out: object) -> list[Array]:
        inputs = self._bind_inputs(feeds)
        outputs = _NEW_ARRAYS if out is None else GivenOutputs(out, self.outputs, feeds)
        if state is None and not self.states:
            return self._executors.run(self._run, inputs, outputs)
        with (transition := Transition(self._layout, state, outputs)).lock:
            return self._executors.run(self._advance, inputs, transition)

    def trace(self, feeds: Mapping[str, Any], *, state: State | None = None) -> Trace:
        """Run, and keep every tensor and the time of every call. It needs the debug executor."""
        if self._executor != "debug":
            raise OptionError(
                f"a model built for the {self._executor} executor cannot be traced:"
                " build it with executor='debug'"
            )
        inputs, trace = self._bind_inputs(feeds), Trace([], {}, [])
        state = self.new_state() if state is None and not self.states else state

        def traced(executor: Executor) -> None:
            with cast(DebugExecutor, executor).tracing(trace):
                trace.outputs.extend(self._advance(executor, inputs, transition))

        with (transition := Transition(self._layout, state, _NEW_ARRAYS)).lock:
            self._executors.run(traced)
        return trace

    def _run(self, executor: Executor, *arguments: Any) -> list[Any]:
        if self._devices:
            return run_activated(self._devices, partial(executor.run, *arguments))
        return executor.run(*arguments)

    def _advance(
        self, executor: Executor, given: Sequence[Array], transition: Transition
    ) -> list[Array]:
        """Run with a state. Whatever fails, a device's last hook too, leaves that as it was."""
        inputs = transition.begin(given)
        executor.checkpoint()
        try:
            return transition.commit(self._run(executor, inputs, transition, transition.tensors))
        except BaseException:
            if not transition.is_committed:
                executor.roll_back()
            raise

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

    def run(self, job: Callable[..., T], *arguments: object) -> T:
        """Call `job(executor, *arguments)`, with an executor that nothing else uses meanwhile."""
        try:
            slot = self._free.pop()
        except IndexError:
            slot = self._slots[0] if self._devices else self._new_slot()
        try:
            with slot.lock:
                if slot.executor is None:
                    raise RunError("the model is closed")
                return job(slot.executor, *arguments)
        finally:
            self._free.append(slot)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Take a turn with the devices, between runs."""
        with self._slots[0].lock:
            if self._slots[0].executor is None:
                raise RunError("the model is closed")
            yield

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
