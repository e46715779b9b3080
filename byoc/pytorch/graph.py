"""Running a functional graph of PyTorch's ops on a build, in which its weights are constants."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from byoc.driver import partition_and_build
from byoc.frontend.pytorch import export_to_onnx
from byoc.pytorch.fingerprints import fingerprint
from core_ir.types import Array
from json_runtime import Model, load
from json_runtime.format.program import ENTROPY

_MOST_REBUILDS = 2
"""A weight that changes more often than this becomes an input."""


class CompiledGraph:
    """A graph that is built at its first call, and again when its weights change.

    Dynamo gives one graph to every module of a class, so each set of weights has builds of its own.
    """

    _boxed_call = True  # AOTAutograd then passes the arguments as one list

    def __init__(
        self, graph: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        self._graph, self._options = graph, options
        self._examples = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        facts = torch._guards.TracingContext.get().fw_metadata
        self._weights = [
            i for i in facts.static_input_indices if not facts.input_info[i].mutates_data
        ]
        (output,) = graph.graph.find_nodes(op="output")
        self._results = [_Result.of(result) for result in output.args[0]]
        self._builds: dict[tuple[int, ...], _Builds] = {}
        """By the identities of the weights."""
        self._lock = threading.Lock()

    def __call__(self, arguments: list[Any]) -> list[Any]:
        with self._lock:
            build = self._build_for(arguments)
        feeds = {name: _array(arguments[i]) for name, i in build.inputs.items()}
        if build.is_random:  # from PyTorch's generator, so that `torch.manual_seed` counts
            feeds[ENTROPY] = np.array(
                torch.empty((), dtype=torch.int64).random_().item(), np.uint64
            )
        arrays = iter(build.model.run(feeds))
        return [result.value(arrays) for result in self._results]

    def _build_for(self, arguments: Sequence[Any]) -> _Build:
        key = tuple(id(arguments[i]) for i in self._weights)
        if key not in self._builds:
            watchers = [
                weakref.ref(arguments[i], lambda _: self._builds.pop(key, None))
                for i in self._weights
            ]
            self._builds[key] = _Builds(
                watchers, {i: fingerprint(arguments[i]) for i in self._weights}
            )
        builds = self._builds[key]
        builds.drop_if_stale(arguments)
        for build in builds.by_sizes:
            if all(_size(arguments[i], axis) == size for i, axis, size in build.fixed):
                return build
        builds.by_sizes.append(self._built(arguments, builds.constants))
        return builds.by_sizes[-1]

    def _built(self, arguments: Sequence[Any], constants: Mapping[int, object]) -> _Build:
        # A new thread is free of the caller's modes, under which the exporter cannot trace.
        with ThreadPoolExecutor(1) as fresh:
            program, fed = fresh.submit(self._exported, arguments, constants).result()
        artifact = partition_and_build(program, **self._options)
        nodes = program.exported_program.graph.find_nodes(op="placeholder")
        traced = [node.meta["val"] for node in nodes[len(nodes) - len(fed) :]]
        fixed = [
            (i, axis, size)
            for i, value in zip(fed.values(), traced, strict=True)
            for axis, size in _sizes(value)
            if not _is_open(size)
        ]
        model = load(artifact, threads=torch.get_num_threads())
        used = {port.name for port in model.inputs}
        inputs = {name: i for name, i in fed.items() if name in used}
        return _Build(model, inputs, fixed, is_random=ENTROPY in used)

    def _exported(
        self, arguments: Sequence[Any], constants: Mapping[int, object]
    ) -> tuple[Any, dict[str, int]]:
        """Export the graph to ONNX. Also give the position of each input among the arguments."""
        module = _Exportable(self._graph, self._examples, arguments, constants)
        fed = {f"input_{i}": i for i in module.fed}
        samples = tuple(tree_map_only(torch.Tensor, _copy, arguments[i]) for i in module.fed)
        open_sizes = (tuple(_open_sizes(self._examples[i]) for i in module.fed),) if fed else None
        return export_to_onnx(module, samples, dynamic_shapes=open_sizes, input_names=[*fed]), fed


@dataclass(frozen=True)
class _Build:
    model: Model
    inputs: Mapping[str, int]
    """The position among the graph's arguments of each of the model's inputs."""
    fixed: Sequence[tuple[int, int | None, int]]
    """The sizes that it needs, by argument and axis: the exporter may fix more than Dynamo."""
    is_random: bool


@dataclass
class _Builds:
    """The builds for one set of weights."""

    watchers: Sequence[weakref.ref[torch.Tensor]]
    """They drop this when a weight dies."""
    constants: dict[int, tuple[int, int]]
    """The fingerprints of the arguments that are built in, by position."""
    by_sizes: list[_Build] = field(default_factory=list)
    rebuilds: int = 0

    def drop_if_stale(self, arguments: Sequence[Any]) -> None:
        now = {i: fingerprint(arguments[i]) for i in self.constants}
        if now != self.constants:
            self.rebuilds += 1
            if self.rebuilds > _MOST_REBUILDS:
                now = {i: each for i, each in now.items() if each == self.constants[i]}
            self.constants, self.by_sizes = now, []


class _Exportable(torch.nn.Module):  # type: ignore[misc]
    """A graph as a module: it holds the constants, and reads open sizes from its inputs."""

    def __init__(
        self,
        graph: torch.fx.GraphModule,
        examples: Sequence[Any],
        arguments: Sequence[Any],
        constants: Mapping[int, object],
    ) -> None:
        super().__init__()
        self.graph, self.count = graph, len(arguments)
        for i in constants:
            self.register_buffer(f"weight_{i}", _copy(arguments[i]))
        tensors = [i for i, x in enumerate(examples) if isinstance(x, torch.Tensor)]
        homes = {
            str(size): (i, axis)
            for i in tensors
            if i not in constants
            for axis, size in _sizes(examples[i])
        }
        self.derived = {
            i: homes[str(x)] for i, x in enumerate(examples) if _is_open(x) and str(x) in homes
        }
        self.fed = [i for i in range(self.count) if i not in constants and i not in self.derived]
        self.eval()

    def forward(self, *inputs: Any) -> list[Any]:
        given = dict(zip(self.fed, inputs, strict=True))
        given |= {i: given[home].shape[axis] for i, (home, axis) in self.derived.items()}
        results = self.graph(
            *(given[i] if i in given else getattr(self, f"weight_{i}") for i in range(self.count))
        )
        (output,) = self.graph.graph.find_nodes(op="output")
        pairs = zip(results, output.args[0], strict=True)
        return [_tensor(value) for value, node in pairs if isinstance(node, torch.fx.Node)]


@dataclass(frozen=True)
class _Result:
    """How one of a graph's results is made from the model's next output."""

    literal: Any = None
    is_computed: bool = False
    order: tuple[int, ...] | None = None
    """A tensor's axes as they lie in memory, which later views rely on. None for a number."""
    is_complex: bool = False

    @classmethod
    def of(cls, result: Any) -> _Result:
        if not isinstance(result, torch.fx.Node):
            return cls(literal=result)
        if not isinstance(value := result.meta["val"], torch.Tensor):
            return cls(is_computed=True)
        return cls(is_computed=True, order=value.dim_order(), is_complex=value.is_complex())

    def value(self, arrays: Iterator[Array]) -> Any:
        if not self.is_computed:
            return self.literal
        if self.order is None:
            return next(arrays).item()
        tensor = torch.from_numpy(next(arrays))
        if self.is_complex:
            tensor = torch.view_as_complex(tensor)
        if self.order == tuple(range(tensor.ndim)):
            return tensor
        return torch.empty_permuted(tensor.shape, self.order, dtype=tensor.dtype).copy_(tensor)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor for the exporter, which would share it with NumPy."""
    return tensor.detach().clone()


def _tensor(value: Any) -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else torch.tensor(value)


def _array(value: Any) -> Any:
    """Share an argument with NumPy. The exporter takes complex numbers as pairs on a last axis."""
    if not isinstance(value, torch.Tensor):
        return np.array(value)
    tensor = value.detach()
    return np.from_dlpack(
        torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    )


def _is_open(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _sizes(value: Any) -> list[tuple[int | None, Any]]:
    """List a tensor's sizes by axis. An integer is its own size, on the axis None."""
    return list(enumerate(value.shape)) if isinstance(value, torch.Tensor) else [(None, value)]


def _size(value: Any, axis: int | None) -> Any:
    return value if axis is None else value.shape[axis]


def _open_sizes(example: Any) -> Any:
    """Say which sizes of an argument are open, as `torch.export` takes it."""
    auto = {axis: torch.export.Dim.AUTO for axis, size in _sizes(example) if _is_open(size)}
    return auto if isinstance(example, torch.Tensor) else auto.get(None)
