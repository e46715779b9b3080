"""Regions as calls of a vendor's C functions, which its handlers describe."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from byoc.codegen.c.body import FunctionBody
from byoc.codegen.c.compiler import Library, compile_unit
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
from core_ir.dim import Dim, Symbolic, symbols
from core_ir.errors import PluginError
from core_ir.graph import FUSED, Constant, Function, IRModule, Node, Origin, Value
from core_ir.types import HOST, Array, DType, TensorType

_TYPE_NAME = re.compile(r"[A-Za-z_][\w *]*(\[\])?", re.ASCII)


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


class Struct:
    """A compound literal, which lasts for one call: a struct, a pointer to one, or an array.

    The type is like "acme_shape", "acme_shape *" or "int32_t[]". A member is an operand, or a dict
    or a list of members for a nested struct or array.
    """

    def __init__(self, type_: str, /, *items: object, **fields: object) -> None:
        if not (isinstance(type_, str) and _TYPE_NAME.fullmatch(type_)):
            raise PluginError(f"a Struct's type is like 'T', 'T *' or 'T[]', not {type_!r:.60}")
        if items and fields:
            raise PluginError(f"give the members of {type_!r} by position or by name, not both")
        self.type, self.members = type_, fields or items


_Memory: TypeAlias = Value | Derived | Scratch
_Operand: TypeAlias = _Memory | DeviceHandle | Struct | Dim | float | np.generic | None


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
    return _generate(module, library, lambda region: (_of_node(n, handlers) for n in region.nodes))


def to_c_regions(module: IRModule, library: Library, handler: Handler) -> Generated:
    """Do a whole `codegen`, in which each region becomes the C calls of `handler(region)`."""
    return _generate(module, library, lambda region: [_of_region(region, handler)])


@dataclass(frozen=True)
class _Handled:
    """A node or a region, with the calls that a handler made of it."""

    calls: Sequence[Call]
    name: str
    kind: str
    read: Collection[Value]
    written: Collection[Value]
    required: Sequence[Value]
    origins: tuple[Origin, ...]

    def passed(self) -> set[Value]:
        """The tensors that the calls take, which must be its own and include its results."""
        passed = {x for call in self.calls for x in _leaves(call.operands) if isinstance(x, Value)}
        if strangers := sorted(x.name for x in passed - {*self.read, *self.written}):
            raise PluginError(
                f"the calls for {self.name} take {strangers[0]!r}, which is not the {self.kind}'s"
            )
        if missing := [x.name for x in self.required if x not in passed and x.type.size != 0]:
            raise PluginError(
                f"no call for {self.name} takes the {self.kind}'s output {missing[0]!r}"
            )
        return passed


def _of_node(node: Node, handlers: Mapping[str, Handler]) -> _Handled:
    name = node.attrs["rule"] if node.op == FUSED else node.op
    if name not in handlers:
        raise PluginError(f"to_c_calls has no handler called {name!r}, for {node}")
    if node.op == FUSED:
        captures = (param.name for param in node.bodies[0].params)
        answer = handlers[name](node, **dict(zip(captures, node.inputs, strict=True)))
    else:
        answer = handlers[name](node, *node.inputs)
    calls, outputs = _as_calls(answer, f"the handler {name!r}"), node.outputs
    return _Handled(calls, str(node), "node", node.operands, outputs, outputs[:1], node.origins)


def _of_region(region: Function, handler: Handler) -> _Handled:
    calls = _as_calls(handler(region), "the handler of a region")
    read = [*region.params, *region.constants.values()]
    written = {value for node in region.nodes for value in node.outputs}
    return _Handled(calls, region.name, "region", read, written, region.results, region.origins)


def _as_calls(answer: Any, whose: str) -> list[Call]:
    calls = list(answer) if isinstance(answer, list | tuple) else [answer]
    if not all(isinstance(call, Call) for call in calls):
        raise PluginError(f"{whose} must return a Call, or a list of them")
    return calls


def _generate(
    module: IRModule, library: Library, handle: Callable[[Function], Iterable[_Handled]]
) -> Generated:
    writer = _CallWriter()
    calls = {region.name: writer.region(region, handle(region)) for region in module.regions}
    has_device = any(region.results[0].device != HOST for region in module.regions)
    modules = compile_unit(writer.unit, library, is_driver=has_device or library.board_only)
    return Generated(modules, writer.constants, calls, frozenset(writer.baked))


class _CallWriter:
    def __init__(self) -> None:
        self.unit = TranslationUnit()
        self.constants: dict[str, Array] = {}
        self.baked: set[str] = set()
        self._places: dict[_Memory, Argument] = {}

    def region(self, region: Function, parts: Iterable[_Handled]) -> list[KernelCall]:
        self._places = {param: Param(n) for n, param in enumerate(region.params)}
        self._places |= {result: Result(n) for n, result in enumerate(region.results)}
        steps = []
        for part in parts:
            # What is not passed may have gone into the call in another way, as a number.
            hidden = set(part.read) - part.passed()
            self.baked |= {x.name for x in hidden if isinstance(x, Constant)}
            steps += [self._step(f"{region.target}", part, call) for call in part.calls]
        return steps

    def _step(self, prefix: str, part: _Handled, call: Call) -> KernelCall:
        """Wrap one C call in a kernel, and return the call of that kernel."""
        leaves = list(_leaves(call.operands))
        memories = list(dict.fromkeys(x for x in leaves if isinstance(x, _Memory)))
        names = {memory: f"b{n}" for n, memory in enumerate(memories)}
        pointers = {names[m]: _pointer_to(m, is_written=m in part.written) for m in memories}
        sizes = symbols(*(x for x in leaves if isinstance(x, Symbolic)))
        signature = Signature(pointers, sizes, any(isinstance(x, DeviceHandle) for x in leaves))
        body = self.unit.body(signature)
        texts = [_operand(x, names, body) for x in call.operands]
        if call.error is None:
            body.lines.add(listed(call.function, texts, ";"))
        else:
            with body.nested(listed(f"if ({call.function}", texts, " != 0)")):
                body.fail(call.error)
        symbol = self.unit.add(f"{prefix}_{call.function}", signature, body)
        dims = tuple(size.dim for size in sizes)
        return KernelCall(symbol, tuple(map(self._place, memories)), dims, part.origins)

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


def _leaves(operand: object) -> Iterator[object]:
    """The tensors and numbers in some operands, those in their structs too."""
    match operand:
        case Struct():
            yield from _leaves(operand.members)
        case dict():
            yield from _leaves(list(operand.values()))
        case list() | tuple():
            yield from (leaf for member in operand for leaf in _leaves(member))
        case _:
            yield operand


def _pointer_to(memory: _Memory, *, is_written: bool) -> str:
    if isinstance(memory, Scratch):
        return "void *"
    return pointer_type(memory.type.dtype, is_written=is_written)


def _operand(operand: object, names: Mapping[_Memory, str], body: FunctionBody) -> str:
    """The C for one argument of a call."""
    match operand:
        case Value() | Derived() | Scratch():
            return names[operand]
        case Struct():
            pointee, members = operand.type.rstrip(), _member(operand.members, names, body)
            if pointee.endswith("*"):
                return f"&({pointee[:-1].rstrip()}){members}"
            return f"({pointee}){members}"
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
    raise PluginError(
        f"a Call cannot pass {operand!r:.60} to C; an array goes in a Derived, or in a Struct"
    )


def _member(member: object, names: Mapping[_Memory, str], body: FunctionBody) -> str:
    """The C that initialises a member of a struct, or an element of an array."""
    match member:
        case dict():
            if wrong := [field for field in member if not is_identifier(field)]:
                raise PluginError(f"{wrong[0]!r} is not the name of a field in C")
            texts = [f".{field} = {_member(x, names, body)}" for field, x in member.items()]
        case list() | tuple():
            texts = [_member(x, names, body) for x in member]
        case Value() | Derived():  # C libraries seldom declare a struct's pointers const
            return f"({_pointer_to(member, is_written=True)}){names[member]}"
        case _:
            return _operand(member, names, body)
    return f"{{{', '.join(texts) or '0'}}}"
