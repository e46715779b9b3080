"""The exported C files: each target's kernels and library, the weights, and `<name>.c`."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from byoc.building.build import BuiltArtifact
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
from byoc.export.run import RunWriter, device_handle, device_memory, driver_call, layer_macro
from core_ir.errors import UnsupportedError
from core_ir.types import HOST, Array, DType
from json_runtime.module import CSource, RuntimeModule
from json_runtime.system.allocation import ALIGNMENT

LIBRARIES = "libraries"
"""The folder of the plugins' own files."""
_ALIGNED = f"""\
/* A plugin's functions may rely on this. Define it for a compiler that spells it otherwise. */
#ifndef BYOC_ALIGNED
#define BYOC_ALIGNED __attribute__((aligned({ALIGNMENT})))
#endif"""
_PLACED = """\
/* Define {0} as a string, to name the linker's section for the weights. */
#ifdef {0}
#define PLACED __attribute__((section({0})))
#else
#define PLACED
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
        return f"{LIBRARIES}/{self.label}"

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
        + f"PLACED {_declaration(name, array)} = {{\n{_initialiser(array)}\n}};"
        for name, array in interface.arrays.items()
    ]
    includes = "#include <math.h>\n#include <stdint.h>"
    placed = _PLACED.format(interface.macro("weights_section"))
    return "\n\n".join([includes, placed, *([_ALIGNED] if aligned else []), *definitions])


def _read_by_libraries(interface: Interface, sources: Sequence[TargetSources]) -> set[str]:
    """The arrays that a vendor's functions read, and that must therefore be aligned."""
    program = interface.program
    symbols = {symbol for s in sources if s.code.headers for symbol in s.module.symbols}
    calls = (call for call in interface.layers if call.symbol in symbols)
    roots = {program.root(position) for call in calls for position in call.buffers}
    return {name for position, name in interface.constants.items() if position in roots}


def _initialiser(array: Array) -> str:
    dtype = DType.UINT8 if array.dtype == bool else DType.of(array.dtype)
    texts = [f"{literal(x, dtype)}," for x in array.astype(dtype.numpy).ravel().tolist()] or ["0"]
    count = (LINE_LENGTH - len(INDENT)) // (max(map(len, texts)) + 1)
    rows = (" ".join(texts[start : start + count]) for start in range(0, len(texts), count))
    return textwrap.indent("\n".join(rows), INDENT)


def entry_file(interface: Interface, sources: Sequence[TargetSources]) -> str:
    owners = {symbol: source for source in sources for symbol in source.module.symbols}
    prototypes: dict[str, None] = {}

    def kernel(symbol: str, arguments: list[str]) -> str:
        owner = owners[symbol]
        prototypes[owner.prototype(symbol)] = None
        if HANDLE in owner.code.parameters[symbol]:
            device = owner.module.device
            arguments.append("NULL" if device == HOST else device_handle(device))
        return listed(owner.function(symbol), arguments)

    run, arrays = RunWriter(interface, kernel).lines, interface.arrays.items()
    parts = [
        "#include <stddef.h>\n#include <string.h>",
        f'#include "{interface.name}.h"',
        "\n".join(f"extern {_declaration(name, array)};" for name, array in arrays),
        "\n".join(prototypes),
        layer_macro(interface),
        *([_load(interface), _unload(interface)] if interface.devices else []),
        function(interface.run_signature, str(run), "return (int)status;"),
        _packed(interface) if interface.is_packed else "",
    ]
    return "\n\n".join(filter(None, parts))


def _load(interface: Interface) -> str:
    """The C function that allocates the devices' memory and uploads their constants."""
    lines = Lines()
    for device in interface.devices:
        with lines.block(f"for (int i = 0; i < {len(interface.allocations(device))}; i++)"):
            lines.add(f"{device_memory(device, 'i')} = NULL;")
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
                yield driver_call(
                    device, "allocate", f"&{device_memory(device, slot)}", str(nbytes)
                )
            if nbytes and isinstance(memory, int):
                array = interface.constants[memory]
                yield driver_call(device, "upload", device_memory(device, slot), array, str(nbytes))


def _unload(interface: Interface) -> str:
    """The C function that waits for the devices and frees their memory."""
    lines = Lines()
    keep_first = "if (status == 0) status = latest;"
    for device in reversed(interface.devices):
        lines.add(f"latest = {driver_call(device, 'synchronise')};\n{keep_first}")
        slot, count = device_memory(device, "i"), len(interface.allocations(device))
        with lines.block(f"for (int i = {count - 1}; i >= 0; i--)"):
            lines.add(
                f"if ({slot} == NULL) continue;\nlatest = {driver_call(device, 'free', slot)};"
            )
            lines.add(f"{keep_first}\n{slot} = NULL;")
    signature = interface.devices_signature("unload")
    return function(signature, "int32_t status = 0, latest;", str(lines), "return (int)status;")


def _packed(interface: Interface) -> str:
    """The C function that runs the model with the ABI of a kernel."""
    count = len(interface.ports) + bool(interface.states) + 1 + bool(interface.devices)
    call = listed(f"return {interface.name}_run", [f"buffers[{n}]" for n in range(count)], ";")
    return function(interface.packed_signature, call)
