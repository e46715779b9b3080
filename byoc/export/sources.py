"""The exported C files: each target's kernels and library, the weights, and `<name>.c`."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

from byoc.building.build import BuiltArtifact
from byoc.codegen.c.arithmetic import Arithmetic
from byoc.codegen.c.body import FunctionBody
from byoc.codegen.c.syntax import (
    INDENT,
    LINE_LENGTH,
    Lines,
    element_type,
    function,
    listed,
    literal,
)
from byoc.codegen.c.unit import HANDLE, UNPACKED
from byoc.export.interface import Interface
from byoc.program.aot import STATUS, RunHook, as_whole_run
from core_ir.errors import UnsupportedError
from core_ir.loops import ir
from core_ir.loops.analysis import Messages
from core_ir.types import HOST, Array, DType
from json_runtime.format.aot_interface import Memory, device_of
from json_runtime.format.program import Call, Copy, Open, Output, walk
from json_runtime.module import CSource, RuntimeModule
from json_runtime.system.allocation import ALIGNMENT

_ALIGNED = f"""\
/* A plugin's functions may rely on this. Define it for a compiler that spells it otherwise. */
#ifndef BYOC_ALIGNED
#define BYOC_ALIGNED __attribute__((aligned({ALIGNMENT})))
#endif"""


@dataclass(frozen=True)
class TargetSources:
    """One module's C, under names that start with the model's, so that several models can link."""

    model: str
    target: str
    label: str
    """Tells its files from those of the other modules."""
    module: RuntimeModule
    code: CSource

    def function(self, symbol: str) -> str:
        return f"{self.model}_{symbol}"

    def prototype(self, symbol: str) -> str:
        return listed(f"int32_t {self.function(symbol)}", self.code.parameters[symbol], ";")

    @property
    def flags(self) -> list[str]:
        """The compiler's flags for the library, with the folders of its headers."""
        folders = (PurePosixPath(self._folder, header).parent for header in self.code.headers)
        return [*dict.fromkeys(f"-I{folder}" for folder in folders), *self.code.flags]

    def files(self) -> dict[str, bytes]:
        """The files of the kernels and the library, by their paths.

        The library is copied as it is. Each of its C files gets one at the top of the folder that
        includes it, so that all which must be compiled is there.
        """
        renaming = "".join(f"#define {name} {self.model}_{name}\n" for name in self._renamed)
        includes = "".join(f'#include "{self._folder}/{name}"\n' for name in self.code.headers)
        kernels = re.sub(rf"\b(\w+){UNPACKED}\b", lambda m: self.function(m[1]), self.code.kernels)
        texts = {f"{self.model}_kernels_{self.label}.c": f"{renaming}{includes}{kernels}"}
        stem = f"driver_{self.label}" if self._is_driver else f"{self.model}_library_{self.label}"
        for n, name in enumerate(name for name in self.code.files if name.endswith(".c")):
            texts[f"{stem}_{n}.c"] = f'{renaming}#include "{self._folder}/{name}"\n'
        copies = {f"{self._folder}/{name}": data for name, data in self.code.files.items()}
        return {path: text.encode() for path, text in texts.items()} | copies

    @property
    def _folder(self) -> str:
        return f"libraries/{self.label}"

    @property
    def _is_driver(self) -> bool:
        return self.code.is_driver or self.module.device != HOST

    @property
    def _renamed(self) -> Sequence[str]:
        """The library's symbols that get the model's prefix.

        A driver keeps its names: the firmware calls it too, and all models share the one.
        """
        return () if self._is_driver else self.code.definitions


def sources_of(artifact: BuiltArtifact, model: str) -> list[TargetSources]:
    """The C of each module in an artifact. A module that is not C alone is an error."""
    linked = {symbol: module for module in artifact.modules for symbol in module.symbols}
    sources = []
    for target, generated in artifact.generated.items():
        firsts = dict.fromkeys(symbol for m in generated.modules for symbol in list(m.symbols)[:1])
        for n, module in enumerate(linked[symbol] for symbol in firsts if symbol in linked):
            if module.c_source is None or module.constants:
                raise UnsupportedError(
                    f"the backend {target!r} cannot be exported, since its code is not C source"
                    f" alone: it needs the runtime {module.runtime!r}"
                )
            label = f"{target}_{n}" if n else target
            sources.append(TargetSources(model, target, label, module, module.c_source))
    return sources


def _declaration(name: str, array: Array) -> str:
    return f"const {element_type(DType.of(array.dtype))} {name}[{max(array.size, 1)}]"


def constants_file(interface: Interface, sources: Sequence[TargetSources]) -> str:
    """The weights, as `const` arrays that stay in flash."""
    aligned = _read_by_libraries(interface, sources)
    definitions = [
        ("BYOC_ALIGNED " if name in aligned else "")
        + f"{_declaration(name, array)} = {{\n{_initialiser(array)}\n}};"
        for name, array in interface.arrays.items()
    ]
    includes = "#include <math.h>\n#include <stdint.h>"
    return "\n\n".join([includes, *([_ALIGNED] if aligned else []), *definitions])


def _read_by_libraries(interface: Interface, sources: Sequence[TargetSources]) -> set[str]:
    """The arrays that a vendor's functions read, and that must therefore be aligned."""
    program = interface.program
    symbols = {symbol for s in sources if s.code.headers for symbol in s.module.symbols}
    calls = (c for c in walk(program.instructions) if isinstance(c, Call) and c.symbol in symbols)
    roots = {program.root(position) for call in calls for position in call.buffers}
    return {name for position, name in interface.constants.items() if position in roots}


def _initialiser(array: Array) -> str:
    dtype = DType.UINT8 if array.dtype == bool else DType.of(array.dtype)
    texts = [f"{literal(x, dtype)}," for x in array.astype(dtype.numpy).ravel().tolist()] or ["0"]
    count = (LINE_LENGTH - len(INDENT)) // (max(map(len, texts)) + 1)
    rows = (" ".join(texts[start : start + count]) for start in range(0, len(texts), count))
    return textwrap.indent("\n".join(rows), INDENT)


def entry_file(interface: Interface, sources: Sequence[TargetSources]) -> str:
    arithmetic = Arithmetic()
    body = _DirectCalls(interface, sources, arithmetic)
    arrays = interface.arrays.items()
    parts = [
        "#include <stdbool.h>\n#include <stddef.h>\n#include <string.h>",
        f'#include "{interface.name}.h"',
        "\n".join(f"extern {_declaration(name, array)};" for name, array in arrays),
        "\n".join(body.prototypes),
        *arithmetic.helpers.values(),
        *([_load(interface), _unload(interface)] if interface.devices else []),
        function(interface.run_signature, str(body.lines), f"return (int){STATUS.name};"),
        _packed(interface) if interface.is_packed else "",
    ]
    return "\n\n".join(filter(None, parts))


class _Pointer(NamedTuple):
    name: str
    qualifier: str = ""

    @property
    def bytes(self) -> ir.Buffer:
        return ir.Buffer(f"(({self.qualifier}uint8_t *){self.name})", DType.UINT8)

    def at(self, offset: str) -> str:
        address = self.name if offset == "0" else f"({self.bytes.name} + {offset})"
        return f"({self.qualifier}void *){address}"


def _pointers(interface: Interface) -> dict[Memory, _Pointer]:
    """The C pointers to the workspace, inputs, outputs, constants and devices' slots."""
    pointers: dict[Memory, _Pointer] = {HOST: _Pointer("workspace")}
    for position, name in (interface.ports | interface.constants).items():
        is_written = isinstance(interface.program.buffers[position], Output)
        pointers[position] = _Pointer(name, "" if is_written else "const ")
    for device in interface.devices:
        for slot, memory in enumerate(interface.allocations(device)):
            pointers[memory] = _Pointer(_slot(device, slot))
    return pointers


class _DirectCalls(FunctionBody):
    """Calls kernels and drivers by name, where a host would go through its table."""

    def __init__(
        self, interface: Interface, sources: Sequence[TargetSources], arithmetic: Arithmetic
    ) -> None:
        super().__init__((), arithmetic, Messages())
        self.prototypes: dict[str, None] = {}
        pointers = _pointers(interface)
        memories = {memory: pointer.bytes for memory, pointer in pointers.items()}
        self._pointers = {pointer.bytes: pointer for pointer in pointers.values()}
        self._interface = interface
        self._owners = {symbol: source for source in sources for symbol in source.module.symbols}
        block, self._steps = as_whole_run(interface.program, memories)
        self.block(block)

    def invocation(self, invoke: ir.Invoke) -> str:
        step = self._steps[invoke.row]
        pointers = [self._pointers[b].at(self.index(offset)) for b, offset in invoke.addresses]
        if isinstance(step, Call):
            return self._kernel(step.symbol, [*pointers, *map(str, invoke.sizes)])
        if isinstance(step, Copy):
            return self._transfer(step, *pointers)
        if isinstance(step, RunHook):
            return _driver(step.device, step.hook)
        return _driver(step.device, "open" if isinstance(step, Open) else "close")

    def _kernel(self, symbol: str, arguments: list[str]) -> str:
        owner = self._owners[symbol]
        self.prototypes[owner.prototype(symbol)] = None
        if HANDLE in owner.code.parameters[symbol]:
            device = owner.module.device
            arguments.append("NULL" if device == HOST else _handle(device))
        return listed(owner.function(symbol), arguments)

    def _transfer(self, copy: Copy, source: str, target: str) -> str:
        """The driver's call for a copy to or from a device. A download waits for its result."""
        program, nbytes = self._interface.program, str(self._interface.nbytes(copy.buffers[0]))
        device = device_of(program, copy)
        if program.buffers[copy.buffers[0]].device == HOST:
            return _driver(device, "upload", target, source, nbytes)
        self.lines.add(f"{STATUS.name} = {_driver(device, 'download', target, source, nbytes)};")
        return f"{STATUS.name} != 0 ? {STATUS.name} : {_driver(device, 'synchronise')}"


def _load(interface: Interface) -> str:
    """The C function that allocates the devices' memory and uploads their constants."""
    lines = Lines()
    for device in interface.devices:
        with lines.block(f"for (int i = 0; i < {len(interface.allocations(device))}; i++)"):
            lines.add(f"{_slot(device, 'i')} = NULL;")
    for call in _loading(interface):
        lines.add(f"if (status == 0) status = {call};")
    undo = f"if (status != 0) (void){interface.name}_unload(devices);"
    signature = interface.devices_signature("load")
    return function(signature, "int32_t status = 0;", str(lines), undo, "return (int)status;")


def _loading(interface: Interface) -> Iterator[str]:
    """The calls of the drivers that `_load` makes, in order."""
    for device in interface.devices:
        for slot, (memory, nbytes) in enumerate(interface.allocations(device).items()):
            if nbytes:
                yield _driver(device, "allocate", f"&{_slot(device, slot)}", str(nbytes))
            if nbytes and isinstance(memory, int):
                array = interface.constants[memory]
                yield _driver(device, "upload", _slot(device, slot), array, str(nbytes))


def _unload(interface: Interface) -> str:
    """The C function that waits for the devices and frees their memory."""
    lines = Lines()
    keep_first = "if (status == 0) status = latest;"
    for device in reversed(interface.devices):
        lines.add(f"latest = {_driver(device, 'synchronise')};\n{keep_first}")
        slot, count = _slot(device, "i"), len(interface.allocations(device))
        with lines.block(f"for (int i = {count - 1}; i >= 0; i--)"):
            lines.add(f"if ({slot} == NULL) continue;\nlatest = {_driver(device, 'free', slot)};")
            lines.add(f"{keep_first}\n{slot} = NULL;")
    signature = interface.devices_signature("unload")
    return function(signature, "int32_t status = 0, latest;", str(lines), "return (int)status;")


def _packed(interface: Interface) -> str:
    """The C function that runs the model with the ABI of a kernel."""
    count = len(interface.ports) + 1 + bool(interface.devices)
    call = listed(f"return {interface.name}_run", [f"buffers[{n}]" for n in range(count)], ";")
    return function(interface.packed_signature, call)


def _driver(device: str, member: str, *arguments: str) -> str:
    """The C for a call of one member of a device's driver."""
    return listed(f"devices->{device}.driver.{member}", [_handle(device), *arguments])


def _handle(device: str) -> str:
    return f"devices->{device}.driver.handle"


def _slot(device: str, slot: int | str) -> str:
    return f"devices->{device}.memory[{slot}]"
