"""Each target's kernels, and the library of its own that they call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from byoc.building.build import BuiltArtifact
from byoc.codegen.c.syntax import listed
from byoc.codegen.c.unit import UNPACKED
from core_ir.errors import UnsupportedError
from core_ir.types import HOST
from json_runtime.module import CSource, RuntimeModule


@dataclass(frozen=True)
class TargetSources:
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
        """What the library asked for. Its headers are searched for in their folders."""
        folders = (PurePosixPath(self._folder, header).parent for header in self.code.headers)
        return [*dict.fromkeys(f"-I{folder}" for folder in folders), *self.code.flags]

    def files(self) -> dict[str, bytes]:
        """The library is copied as it is. Each of its C files gets one at the top of the folder
        that includes it, so that all which must be compiled is there."""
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
        """A driver keeps its names: the firmware calls it too, and all models share the one."""
        return () if self._is_driver else self.code.definitions


def sources_of(artifact: BuiltArtifact, model: str) -> list[TargetSources]:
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
