"""The base of runtimes for JSON graphs: a vendor writes one method for each kind of kernel."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from core_ir.errors import ByocError, PluginError, RunError
from core_ir.types import Array, TensorType
from json_runtime.format.sizes import SizeResolver, symbols_in
from json_runtime.json_graph import ConstNode, Graph, InputNode, KernelNode, read_region
from json_runtime.module import Kernel, PythonKernel, Runtime, RuntimeModule

_KEPT_KERNELS = 32
"""For a region with symbolic sizes."""


class JsonRuntime(Runtime):
    """Runs the modules that `to_json` makes, one kernel node at a time.

    A node calls the method that has its name, with the node and then its operands. Those of a
    rule's node come by the names of the pattern's captures, and those of a single op by position.
    The method returns its result, or a tuple if there are several, and writes to no operand.
    """

    def prepare(self, node: KernelNode, operand: str | int, constant: Array) -> Any:
        """What a kernel gets in place of a constant operand. Called once for each, at load."""
        return constant

    def kernel(self, node: KernelNode) -> Callable[..., Any]:
        """The function that computes a node. Called once for each, at load."""
        if hasattr(JsonRuntime, node.name) or not callable(getattr(self, node.name, None)):
            raise PluginError(f"{type(self).__name__} has no kernel called {node.name!r}")
        return getattr(self, node.name)  # type: ignore[no-any-return]

    def compile(self, graph: Graph, interpreter: Interpreter) -> Kernel:
        """Make the kernel of a whole region.

        Override it to call the methods once, on tensors of your own, and so record a plan that each
        run replays. The graph is static: a symbolic one is compiled for each set of sizes it meets.
        """
        count = len(graph.inputs)

        def run(buffers: Sequence[Array], dims: Sequence[int]) -> None:
            results = interpreter([_read_only(buffer) for buffer in buffers[:count]])
            for buffer, result in zip(buffers[count:], results, strict=True):
                buffer[...] = result

        return run

    def load(self, module: RuntimeModule, constants: Mapping[str, Array]) -> Mapping[str, Kernel]:
        region = read_region(module.data)
        interpreter = Interpreter(region.graph, constants, self)
        if not region.sizes:
            return {region.symbol: self.compile(region.graph, interpreter)}
        symbols = symbols_in(region.sizes)

        @lru_cache(_KEPT_KERNELS)
        def compiled(dims: tuple[int, ...]) -> PythonKernel:
            graph = region.graph.at(SizeResolver(dict(zip(symbols, dims, strict=True))))
            if not callable(kernel := self.compile(graph, interpreter.on(graph))):
                raise PluginError(
                    f"{type(self).__name__} must compile symbolic graphs to callables"
                )
            return kernel

        return {region.symbol: lambda buffers, dims: compiled(tuple(dims))(buffers, dims)}


class Interpreter:
    """Calls a graph's kernels in order. A tensor is whatever has a `dtype` and a `shape`."""

    def __init__(self, graph: Graph, constants: Mapping[str, Array], runtime: JsonRuntime) -> None:
        self._inputs: list[int] = []
        self._steps: list[_BoundNode] = []
        self._results = graph.results
        known: dict[int, Array] = {}
        count = 0
        for node in graph.nodes:
            match node:
                case InputNode():
                    self._inputs.append(count)
                case ConstNode():
                    known[count] = constants[node.name]
                case KernelNode():
                    self._steps.append(_BoundNode.of(node, count, known, runtime))
            count += len(node.outputs) if isinstance(node, KernelNode) else 1
        last_readers = {number: step for step in self._steps for number in step.reads.values()}
        for number in last_readers.keys() - graph.results:
            last_readers[number].frees.append(number)

    def on(self, graph: Graph) -> Interpreter:
        """Copy the interpreter for its graph at fixed sizes, sharing kernels and constants."""
        twin = copy.copy(self)
        twin._steps = [
            replace(step, node=node, types=[output.type for output in node.outputs])
            for step, node in zip(self._steps, graph.kernels, strict=True)
        ]
        return twin

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip(self._inputs, inputs, strict=True))
        for step in self._steps:
            values.update(enumerate(step.run(values), step.first_output))
            for number in step.frees:
                del values[number]
        return [values[number] for number in self._results]


@dataclass
class _BoundNode:
    node: KernelNode
    function: Callable[..., Any]
    operands: dict[Any, Any]
    """By capture or by position: prepared constants, and None for all the others."""
    reads: dict[str | int, int]
    """The number of the value that each operand is, if it comes at run time."""
    first_output: int
    types: list[TensorType]
    frees: list[int] = field(default_factory=list)

    @classmethod
    def of(
        cls, node: KernelNode, first_output: int, known: Mapping[int, Array], runtime: JsonRuntime
    ) -> _BoundNode:
        keys: Sequence[str | int] = range(len(node.inputs))
        if node.body:
            keys = [capture.name for capture in node.body.inputs]
        present = {k: n for k, n in zip(keys, node.inputs, strict=True) if n is not None}
        prepared = {k: runtime.prepare(node, k, known[n]) for k, n in present.items() if n in known}
        reads = {key: number for key, number in present.items() if number not in known}
        types = [output.type for output in node.outputs]
        operands = dict.fromkeys(keys) | prepared
        step = cls(node, runtime.kernel(node), operands, reads, first_output, types)
        step._check_signature()
        return step

    def run(self, values: Mapping[int, Any]) -> Sequence[Any]:
        operands = self.operands | {key: values[number] for key, number in self.reads.items()}
        try:
            returned = self._apply(self.function, operands)
        except ByocError as error:
            raise RunError(f"{self.node}: {error}") from error
        except Exception as error:
            raise RunError(
                f"{self.node}: the kernel {self.node.name!r} raised {error!r}"
            ) from error
        results = returned if isinstance(returned, tuple | list) else (returned,)
        if len(results) != len(self.types) or not all(map(_fits, results, self.types)):
            raise PluginError(
                f"{self.node}: the kernel {self.node.name!r} must return"
                f" {', '.join(map(str, self.types))}, not {', '.join(map(_type_text, results))}"
            )
        return results

    def _apply(self, function: Callable[..., Any], operands: Mapping[Any, Any]) -> Any:
        if self.node.body:
            return function(self.node, **operands)
        return function(self.node, *operands.values())

    def _check_signature(self) -> None:
        try:
            self._apply(inspect.signature(self.function).bind, self.operands)
        except TypeError as error:
            raise PluginError(
                f"the kernel {self.node.name!r} cannot take a node and the operands"
                f" {list(self.operands)}: {error}"
            ) from None


def _fits(tensor: Any, type_: TensorType) -> bool:
    if not hasattr(tensor, "dtype") or not hasattr(tensor, "shape"):
        return False
    return bool(tensor.dtype == type_.dtype.numpy) and tuple(tensor.shape) == type_.shape


def _type_text(tensor: Any) -> str:
    is_tensor = hasattr(tensor, "dtype") and hasattr(tensor, "shape")
    return f"{tensor.dtype}{list(tensor.shape)}" if is_tensor else type(tensor).__name__


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
