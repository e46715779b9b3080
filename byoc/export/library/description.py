"""Describing a model to the library's runtime, as the C data that `runtime/internal.h` declares.

Whatever grows with the model goes in the weights file, and the C says where.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from byoc.export.library.forms import NativeModule
from byoc.export.library.weights import Span, WeightsFile
from core_ir.types import HOST, MAX_RANK
from json_runtime import Artifact
from json_runtime.execute.model import MAX_THREADS
from json_runtime.format.executable import CALLEE_SLOTS, Executable, Failure, Service, Slot
from json_runtime.format.program import (
    ENTROPY,
    RANDOM_INPUTS,
    RUN_NUMBER,
    Call,
    Constant,
    Input,
    Output,
    Program,
    walk,
)
from json_runtime.format.records import described
from json_runtime.native import CONTEXT_VERSION
from json_runtime.plugin.native_runtime import dlpack_dtype
from json_runtime.plugin.workers import STATE_BYTES, STATE_BYTES_PER_THREAD
from json_runtime.system.allocation import ALIGNMENT

_NONE = -1
_INPUT_ERROR, _RUN_ERROR = 1, 2
_SLOT_MARK = "\x01"


def constants_header() -> str:
    """`generated.h`: the numbers that the runtime shares with Python."""
    numbers = {
        "ALIGNMENT": ALIGNMENT,
        "CALLEE_SLOTS": CALLEE_SLOTS,
        "CONTEXT_VERSION": CONTEXT_VERSION,
        "MAX_RANK": MAX_RANK,
        "MAX_THREADS": MAX_THREADS,
        "POOL_BYTES": STATE_BYTES,
        "POOL_BYTES_PER_THREAD": STATE_BYTES_PER_THREAD,
        "SLOT_MARK": ord(_SLOT_MARK),
        **{f"SLOT_{slot.name}": slot.value for slot in Slot},
    }
    services = {f"SERVICE_{service.name}": service.value for service in Service}
    return "".join(
        f"enum {tag}{{{', '.join(f'{name} = {value}' for name, value in members.items())}}};\n"
        for tag, members in (("", numbers), ("Service ", services))
    )


def device_entry(position: int) -> str:
    """The name in the library of the entry of one of `Program.devices`."""
    return f"byoc_device_{position}"


@dataclass(frozen=True)
class Signature:
    """The tensors that a caller sees, by their indices in the Program's inputs and outputs."""

    inputs: Mapping[int, Input]
    outputs: Mapping[int, Output]
    states: Mapping[int, Input]

    @classmethod
    def of(cls, program: Program) -> "Signature":
        inputs, outputs = dict(enumerate(program.inputs)), dict(enumerate(program.outputs))
        states = {state.input: inputs.pop(state.input) for state in program.states}
        for state in program.states:
            del outputs[state.output]
        return cls(
            {i: x for i, x in inputs.items() if x.name not in RANDOM_INPUTS}, outputs, states
        )

    @property
    def by_role(self) -> dict[str, Sequence[Input | Output]]:
        return {
            "input": list(self.inputs.values()),
            "output": list(self.outputs.values()),
            "state": list(self.states.values()),
        }


class Description:
    """Lays out a model's weights file, and writes the C that describes the model."""

    def __init__(
        self, artifact: Artifact, executable: Executable, natives: Sequence[NativeModule]
    ) -> None:
        self._program, self._store = artifact.program, artifact.constants
        self._executable, self._layout, self._natives = executable, executable.layout, natives
        self._devices = (HOST, *self._program.devices)
        self._owners = {symbol: native for native in natives for symbol in native.module.symbols}
        self.signature = Signature.of(self._program)
        self.weights = WeightsFile()
        self._blobs = [self.weights.add(blob) for blob in self._store.blobs]
        self._fields = self._ports() | self._code() | self._tables() | self._messages()
        self.weights.add(" ".join(self._owners).encode())  # so that no other library takes the file
        self.header = self.weights.header()

    def text(self, cpu_features: Sequence[str]) -> str:
        features = _array("const char *const", [*cpu_features, None])
        fields = {"header": tuple(self.header), "cpu_features": features, **self._fields}
        declarations = {
            "byoc_kernel": [symbol for symbol, owner in self._owners.items() if not owner.entry],
            "byoc_runtime_entry": dict.fromkeys(each.entry for each in self._natives if each.entry),
            "byoc_device_entry": map(device_entry, range(len(self._program.devices))),
        }
        lines = [f"{type_} {name};" for type_, names in declarations.items() for name in names]
        definition = f"const Description description = {_initialiser(fields)};"
        return "\n".join(['#include "internal.h"', *lines, definition, ""])

    def _ports(self) -> dict[str, Any]:
        layout, signature, states = self._layout, self.signature, self._program.states
        by_role = signature.by_role.values()
        listings = (_array("const byoc_port", map(_public_port, ports)) for ports in by_role)
        inputs = [self._port(x, layout.inputs[i]) for i, x in signature.inputs.items()]
        outputs = [self._port(y, layout.outputs[i]) for i, y in signature.outputs.items()]
        roles = {output: position for position, output in enumerate(signature.outputs)}
        roles |= {state.output: ~position for position, state in enumerate(states)}
        slots = {x.name: slot for x, slot in zip(self._program.inputs, layout.inputs, strict=True)}
        return {
            "signature": (*map(len, by_role), *listings),
            "inputs": _array("const Port", inputs),
            "outputs": _array("const Port", outputs),
            "states": _array("const StatePort", map(self._state_port, range(len(states)))),
            "output_roles": _array("const int32_t", (roles[output] for output in sorted(roles))),
            "entropy_slot": slots.get(ENTROPY, _NONE),
            "run_number_slot": slots.get(RUN_NUMBER, _NONE),
        }

    def _port(self, tensor: Input | Output, slot: int) -> dict[str, Any]:
        default = tensor.default if isinstance(tensor, Input) else None
        return {
            "label": f"the {type(tensor).__name__.lower()} {tensor.name!r}",
            "slot": slot,
            "fallback": self._constants(filter(None, [default])),
            "device": self._devices.index(self._program.only_copied(tensor)),
        }

    def _state_port(self, position: int) -> dict[str, Any]:
        layout, state = self._layout, self._program.states[position]
        tensor = self._program.inputs[state.input]
        like = {axis: layout.inputs[source] + 1 + its_axis for axis, source, its_axis in state.like}
        return {
            "label": f"the state {tensor.name!r}",
            "input_slot": layout.inputs[state.input],
            "output_slot": layout.outputs[state.output],
            "room_slot": layout.rooms.get(position, _NONE),
            "device": self._devices.index(tensor.device),
            "axis": _NONE if state.axis is None else state.axis,
            "is_in_place": state.in_place,
            "initial_shape": _array("const int64_t", state.initial_shape),
            "like": _array("const int32_t", (like.get(n, _NONE) for n in range(len(tensor.shape)))),
        }

    def _code(self) -> dict[str, Any]:
        """The kernels that are linked in, and the modules and devices that opening starts."""
        loaded = [native for native in self._natives if native.entry]
        places = {
            symbol: (number, position)
            for number, native in enumerate(loaded)
            for position, symbol in enumerate(native.module.symbols)
        }
        linked = [symbol for symbol in self._layout.kernels if symbol not in places]
        places |= {symbol: (_NONE, position) for position, symbol in enumerate(linked)}
        callees = [
            (*places[symbol], self._devices.index(owner.module.device), owner.is_reentrant)
            for symbol in self._layout.kernels
            for owner in [self._owners[symbol]]
        ]
        drivers = [(d, _Code(device_entry(n))) for n, d in enumerate(self._program.devices)]
        return {
            "machine": _Code(*self._executable.machine.symbols),
            "kernels": _array("byoc_kernel *const", map(_Code, linked)),
            "callees": self._table(callees),
            "module_count": len(loaded),
            "modules": _array("const ModuleEntry", map(self._module_entry, loaded)),
            "device_count": len(self._devices),
            "devices": _array("const DeviceEntry", [(HOST, None), *drivers]),
        }

    def _module_entry(self, native: NativeModule) -> dict[str, Any]:
        module = native.module
        return {
            "runtime": module.runtime,
            "entry": _Code(native.entry),
            "data": self.weights.add(module.data),
            "device": self._devices.index(module.device),
            "constant_count": len(module.constants),
            "symbol_count": len(module.symbols),
            "constants": self._constants(module.constants),
            "symbols": _array("const char *const", module.symbols),
            "launcher": _Code(module.launcher) or None,
        }

    def _constants(self, names: Iterable[str]) -> "_Code | None":
        def tensor(name: str) -> dict[str, Any]:
            entry = self._store.entries[name]
            return {
                "device": (_Code("BYOC_CPU"), 0),
                "ndim": len(entry.shape),
                "dtype": dlpack_dtype(entry.dtype),
                "shape": _array("int64_t", entry.shape),
                "byte_offset": self._span(name).offset,
            }

        return _array("const byoc_constant", ((name, tensor(name)) for name in names))

    def _span(self, constant: str) -> Span:
        return self._blobs[self._store.entries[constant].blob]

    def _tables(self) -> dict[str, Any]:
        layout = self._layout
        constants = [
            (self._devices.index(buffer.device), *self._span(buffer.name), slot)
            for position, slot in layout.constants.items()
            if isinstance(buffer := self._program.buffers[position], Constant)
        ]
        cells = [(device, cell) for device, cells in enumerate(layout.cells) for cell in cells]
        return {
            "code": self.weights.add(self._executable.code),
            "frame": self.weights.add(self._executable.frame),
            "constants": self._table(sorted(constants)),
            "cells": self._table(cells),
            "callees_slot": layout.callees,
            "undo_slot": layout.undo,
        }

    def _table(self, rows: Sequence[Sequence[int]]) -> Span:
        return self.weights.add(np.array(rows, "<i8"))

    def _messages(self) -> dict[str, Span]:
        messages: list[str] = []
        firsts: dict[tuple[str, ...], int] = {}
        for table in dict.fromkeys(native.module.messages for native in self._natives):
            firsts[table] = len(messages)
            messages += table

        def sites() -> Iterator[str]:
            for each in walk(self._program.instructions):
                if isinstance(each, Call):
                    table = self._owners[each.symbol].module.messages
                    yield f"{firsts[table]} {len(table)} {described(each.origins, each.symbol)}"
                else:
                    yield ""

        return {
            "failures": self._lines(map(_failure_line, self._layout.failures)),
            "sites": self._lines(sites()),
            "messages": self._lines(messages),
        }

    def _lines(self, lines: Iterable[str]) -> Span:
        return self.weights.add(b"".join(_encoded(line) + b"\0" for line in lines))


def _failure_line(failure: Failure) -> str:
    parts = (
        part.replace(_SLOT_MARK, "") if isinstance(part, str) else f"{_SLOT_MARK}{part}{_SLOT_MARK}"
        for part in failure.parts
    )
    return f"{_INPUT_ERROR if failure.is_refusal else _RUN_ERROR}{''.join(parts)}"


def _public_port(tensor: Input | Output) -> tuple[object, ...]:
    shape = _array(
        "const int64_t", (size if isinstance(size, int) else -1 for size in tensor.shape)
    )
    is_optional = isinstance(tensor, Input) and tensor.default is not None
    dtype = dlpack_dtype(tensor.dtype)
    return tensor.name, str(tensor.type), dtype, len(tensor.shape), shape, is_optional


class _Code(str):
    """C as it stands, where any other string stands for a literal."""


def _array(element: str, items: Iterable[object]) -> _Code | None:
    """A pointer to an array with static storage, or None if it is empty."""
    elements = tuple(items)
    return _Code(f"({element}[]){_initialiser(elements)}") if elements else None


def _initialiser(value: object) -> str:
    match value:
        case None:
            return "NULL"
        case _Code():
            return value
        case str():
            escaped = (chr(b) if bytes([b]).isalnum() else f"\\{b:03o}" for b in _encoded(value))
            return f'"{"".join(escaped)}"'
        case dict():
            members = (f".{name} = {_initialiser(member)}" for name, member in value.items())
            return "{" + ",\n".join(members) + "}"
        case tuple():
            return "{" + ", ".join(map(_initialiser, value)) + "}"
    assert isinstance(value, int), value
    return str(int(value))


def _encoded(text: str) -> bytes:
    return text.replace("\0", r"\x00").encode(errors="backslashreplace")
