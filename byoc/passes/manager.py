"""Running passes: each is logged, its result verified and, on request, written to a folder."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec

from byoc.support import progress
from core_ir.errors import OptionError
from core_ir.graph import IRModule
from core_ir.text import to_text
from core_ir.verify import verify

P = ParamSpec("P")

log = logging.getLogger(__name__)


class PassManager:
    def __init__(self, dump_ir: Path | None = None) -> None:
        self._folder = dump_ir
        self._steps = 0

    def run(
        self,
        transform: Callable[Concatenate[IRModule, P], IRModule],
        module: IRModule,
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> IRModule:
        return self.step(transform.__name__, lambda: transform(module, *args, **kwargs))

    def step(self, name: str, make: Callable[[], IRModule]) -> IRModule:
        """Run one step that makes a module: log it, verify the result and dump it."""
        with progress.scope("pass", name):
            start = time.perf_counter()
            module = make()
            verify(module)
            nodes = sum(len(function.nodes) for function in module.functions.values())
            log.info("%d nodes, %.0f ms", nodes, (time.perf_counter() - start) * 1e3)
        self.dump(f"{self._steps:02}-{name}.ir", lambda: to_text(module, elide_constants=True))
        self._steps += 1
        return module

    def dump(self, file_name: str, text: Callable[[], str]) -> None:
        if self._folder is None:
            return
        path = self._folder / file_name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text(), encoding="utf-8")
        except OSError as error:
            raise OptionError(f"cannot write {path}: {error.strerror}") from None
