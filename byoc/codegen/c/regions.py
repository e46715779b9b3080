"""Regions as C: calls of a vendor's functions, or loops for every op that has a definition."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from byoc.codegen.c.body import FunctionBody, index_dtype_of
from byoc.codegen.c.compiler import Library, compile_unit
from byoc.codegen.c.cortex_m import CPUS
from byoc.codegen.c.syntax import is_identifier, listed, literal, pointer_type
from byoc.codegen.c.unit import Signature, TranslationUnit
from byoc.generated import (
    Argument,
    Generated,
    KernelCall,
    NamedConstant,
    Param,
    Result,
    Temporary,
    derived_name,
)
from byoc.lowering.cpu.machine import Machine
from byoc.lowering.cpu.module import lower_module
from core_ir.dim import Dim, Symbolic, symbols
from core_ir.errors import PluginError
from core_ir.graph import FUSED, Constant, Function, IRModule, Node, Value
from core_ir.loops.analysis import parallel_loop, without_dead_code, written_in
from core_ir.loops.ir import Kernel
from core_ir.types import Array, DType, TensorType
from json_runtime.module import RuntimeModule


@dataclass(frozen=True, eq=False)
class Scratch:
    """Memory from the workspace, as a `void *`. The calls that are given one object share it."""

    nbytes: Dim
    alignment: int = 64


class DeviceHandle:
    """The handle of the device that the region runs on, as a `void *`."""


class Derived:
    """An array that was made at build time from these constants. It becomes a named constant."""

    def __init__(self, data: Array, *sources: Constant) -> None:
        self.data, self.sources = np.asarray(data, order="C"), sources
        self.type = TensorType.of(self.data)
        self.name = derived_name(sources[0].name if sources else "table", self.data)


_Memory: TypeAlias = Value | Derived | Scratch
_Operand: TypeAlias = _Memory | DeviceHandle | Dim | float | np.generic | None


class Call:
    """A call of a C function. With `error`, a result other than 0 ends the run with that text."""

    def __init__(self, function: str, *operands: _Operand, error: str | None = None) -> None:
        if not is_identifier(function):
            raise PluginError(f"{function!r} is not the name of a C function")
        self.function, self.operands, self.error = function, operands, error


Handler: TypeAlias = Callable[..., Call | Sequence[Call]]


def to_c_calls(module: IRModule, library: Library, **handlers: Handler) -> Generated:
    """Do a whole `codegen`, in which each node becomes the C calls that its handler returns.

    A handler is named after a rule, and called as `handler(node, **captures)`. Or it is named after
    an op that `Rule.each_op` claims, and called as `handler(node, *inputs)`.
    """
    writer = _CallWriter(handlers)
    calls = {region.name: writer.region(region) for region in module.regions}
    modules = compile_unit(writer.unit, library)
    return Generated(modules, writer.constants, calls, frozenset(writer.baked))


class _CallWriter:
    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        self.unit = TranslationUnit()
        self.constants: dict[str, Array] = {}
        self.baked: set[str] = set()
        self._handlers = handlers
        self._places: dict[_Memory, Argument] = {}

    def region(self, region: Function) -> list[KernelCall]:
        self._places = {param: Param(n) for n, param in enumerate(region.params)}
        self._places |= {result: Result(n) for n, result in enumerate(region.results)}
        steps = []
        for node in region.nodes:
            calls = self._calls(node)
            passed = {x for call in calls for x in call.operands if isinstance(x, Value)}
            _check_tensors(node, passed)
            # What is not passed may have gone into the call in another way, as a number.
            self.baked |= {x.name for x in set(node.operands) - passed if isinstance(x, Constant)}
            steps += [self._step(f"{region.target}", node, call) for call in calls]
        return steps

    def _calls(self, node: Node) -> Sequence[Call]:
        """Ask a node's handler for its calls."""
        name = node.attrs["rule"] if node.op == FUSED else node.op
        if name not in self._handlers:
            raise PluginError(f"to_c_calls has no handler called {name!r}, for {node}")
        calls: Any
        if node.op == FUSED:
            captures = (param.name for param in node.bodies[0].params)
            calls = self._handlers[name](node, **dict(zip(captures, node.inputs, strict=True)))
        else:
            calls = self._handlers[name](node, *node.inputs)
        calls = calls if isinstance(calls, list | tuple) else [calls]
        if not all(isinstance(call, Call) for call in calls):
            raise PluginError(f"the handler {name!r} must return a Call, or a list of them")
        return list(calls)

    def _step(self, prefix: str, node: Node, call: Call) -> KernelCall:
        """Wrap one C call in a kernel, and return the call of that kernel."""
        memories = list(dict.fromkeys(x for x in call.operands if isinstance(x, _Memory)))
        names = {memory: f"b{n}" for n, memory in enumerate(memories)}
        sizes = symbols(*(x for x in call.operands if isinstance(x, Symbolic)))
        takes_handle = any(isinstance(x, DeviceHandle) for x in call.operands)
        signature = Signature(
            {names[m]: _pointer_to(m, node) for m in memories}, sizes, takes_handle
        )
        body = self.unit.body(signature)
        texts = [names[x] if isinstance(x, _Memory) else _number(x, body) for x in call.operands]
        if call.error is None:
            body.lines.add(listed(call.function, texts, ";"))
        else:
            with body.nested(listed(f"if ({call.function}", texts, " != 0)")):
                body.fail(call.error)
        symbol = self.unit.add(f"{prefix}_{call.function}", signature, body)
        dims = tuple(size.dim for size in sizes)
        return KernelCall(symbol, tuple(map(self._place, memories)), dims, node.origins)

    def _place(self, memory: _Memory) -> Argument:
        """The argument for some memory: a constant, a region's buffer or a temporary."""
        if isinstance(memory, Derived):
            self.baked.update(source.name for source in memory.sources)
        if isinstance(memory, Constant | Derived):
            self.constants[memory.name] = memory.data
            return NamedConstant(memory.name)
        if isinstance(memory, Scratch):
            return self._places.setdefault(memory, Temporary(memory.nbytes, memory.alignment))
        return self._places.setdefault(memory, Temporary(memory.type.nbytes))


def _check_tensors(node: Node, passed: set[Value]) -> None:
    """Check that a node's calls take only its own tensors, and its output among them."""
    if strangers := sorted(x.name for x in passed - {*node.operands, *node.outputs}):
        raise PluginError(f"the calls for {node} take {strangers[0]!r}, which is not the node's")
    if node.outputs[0] not in passed and node.outputs[0].type.size != 0:
        raise PluginError(f"no call for {node} takes the node's output")


def _pointer_to(memory: _Memory, node: Node) -> str:
    if isinstance(memory, Scratch):
        return "void *"
    return pointer_type(memory.type.dtype, is_written=memory in node.outputs)


def _number(operand: object, body: FunctionBody) -> str:
    """The C for an operand that is not memory."""
    match operand:
        case None:
            return "NULL"
        case DeviceHandle():
            return "device"
        case np.generic():
            return literal(operand.item(), DType.of(operand.dtype))
        case bool():
            return literal(operand, DType.BOOL)
        case float():
            return literal(operand, DType.FLOAT64)
        case int() | Symbolic():
            return body.index(operand)
    raise PluginError(f"a Call cannot pass {operand!r:.60} to C; an array goes in a Derived")


def to_c_loops(
    module: IRModule, *flags: str, saves_memory: bool = False, cpu: str = "any"
) -> Generated:
    """Do a whole `codegen`: fuse, schedule, render as C, and compile with these flags."""
    if cpu not in CPUS:
        raise PluginError(f"cpu must be one of {', '.join(CPUS)}, not {cpu!r}")
    machine = Machine(
        vector_bytes=0,
        registers=16,
        cache_bytes=256 * 1024,
        saves_memory=saves_memory,
        instruction_sets=CPUS[cpu],
    )
    lowered, unit = lower_module(module, machine), TranslationUnit()
    prefix = f"{module.regions[0].target}"
    symbols = lowered.symbols(lambda kernel: add_kernel(unit, prefix, kernel))
    return lowered.generated(compile_unit(unit, Library(flags=flags, reentrant=True)), symbols)


def compile_kernel(kernel: Kernel, *flags: str) -> RuntimeModule:
    """Render one scalar kernel as C, and compile it to a module."""
    unit = TranslationUnit()
    add_kernel(unit, "kernel", kernel)
    (module,) = compile_unit(unit, Library(flags=flags, reentrant=True))
    return module


def add_kernel(unit: TranslationUnit, prefix: str, kernel: Kernel) -> str:
    """Render a scalar kernel, and return its symbol."""
    kernel = replace(kernel, body=without_dead_code(kernel.body))
    written = set(written_in(kernel.body))
    pointers = {b.name: pointer_type(b.dtype, is_written=b in written) for b in kernel.buffers}
    signature = Signature(pointers, kernel.sizes, overlapping={b.name for b in kernel.overlapping})
    body = unit.body(signature)
    body.index_dtype = index_dtype_of(kernel)
    if loop := parallel_loop(kernel):
        body.loop(loop, "begin", "end")
        return unit.add(prefix, signature, body, tasks=loop.extent)
    body.block(kernel.body)
    return unit.add(prefix, signature, body)
