"""Opening a session for each module, at load."""

from collections.abc import Mapping

from byoc_ort.session import Session, SessionSpec
from core_ir.types import Array
from json_runtime import Runtime, RuntimeModule
from json_runtime.module import Kernel


class OrtRuntime(Runtime):
    reentrant = True

    def load(self, module: RuntimeModule, constants: Mapping[str, Array]) -> Mapping[str, Kernel]:
        (symbol,) = module.symbols
        return {symbol: Session(SessionSpec.from_bytes(module.data), constants, self.threads)}
