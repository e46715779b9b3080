"""The exported files that hold each target's kernels, the library that they call, and weights."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from byoc.building.build import BuiltArtifact
from byoc.codegen.c.syntax import INDENT, LINE_LENGTH, element_type, listed, literal
from byoc.codegen.c.unit import UNPACKED
from byoc.export.interface import Interface
from core_ir.errors import UnsupportedError
from core_ir.types import HOST, Array, DType
from json_runtime.format.program import Call, walk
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
        return self.module.device != HOST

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


def declaration(name: str, array: Array) -> str:
    return f"const {element_type(DType.of(array.dtype))} {name}[{max(array.size, 1)}]"


def constants_file(interface: Interface, sources: Sequence[TargetSources]) -> str:
    """The weights, as `const` arrays that stay in flash."""
    aligned = _read_by_libraries(interface, sources)
    definitions = [
        ("BYOC_ALIGNED " if name in aligned else "")
        + f"{declaration(name, array)} = {{\n{_initialiser(array)}\n}};"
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
