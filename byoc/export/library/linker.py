"""Linking native forms into a shared and a static library, with `$CC` and its binutils.

Each form's C becomes one object in which only its interface stays global, and so in the end does
the whole. So neither two vendors in one model nor two models in one program share a name.
"""

import logging
import re
import shlex
import subprocess
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from byoc.codegen.c.compiler import c_compiler, missing_compiler
from core_ir.errors import PluginError
from json_runtime.native import NativeForm, c_headers

log = logging.getLogger(__name__)

_SYSTEM_LIBRARIES = ("-pthread", "-lm")
_NEEDS_A_LIBRARY = re.compile(r"-fopenmp.*|-fsanitize=.*")
_MOST_LINES_SHOWN = 40


class Linker:
    """Collects objects in a scratch folder. Tools see relative paths alone, to be reproducible."""

    def __init__(self, folder: Path) -> None:
        if reason := missing_compiler():
            raise PluginError(reason)
        self._folder, self._compiler = folder, c_compiler()
        self._objects: list[str] = []
        self._link_flags: dict[tuple[str, ...], None] = {}
        self._write("include", c_headers())

    @cached_property
    def architecture(self) -> str:
        """What `$CC` builds for."""
        return self._run("name its target", *self._compiler, "-dumpmachine").partition("-")[0]

    @property
    def libraries(self) -> list[str]:
        """The flags that a program needs after the static library."""
        return [*(flag for flags in self._link_flags for flag in flags), *_SYSTEM_LIBRARIES]

    def add(self, what: str, form: NativeForm, exports: Mapping[str, str]) -> None:
        """Add a form. `exports` has the symbols that others use, each with its name from now on."""
        part = f"part{len(self._objects)}"
        self._write(part, form.files)
        implied = filter(_NEEDS_A_LIBRARY.fullmatch, form.flags)
        self._link_flags[*implied, *form.link_flags] = None
        inputs = [name for name in form.files if name.endswith((".c", ".o"))]
        if form.entry is None and all(name.endswith(".o") for name in inputs):
            self._objects += [f"{part}/{name}" for name in inputs]  # a host has hundreds
            return
        flags = ["-O2", "-fPIC", "-pipe", "-I.", *form.flags, "-I../include", "-fno-lto"]
        self._combine(f"compile {what}", [*flags, *inputs], exports, part)
        self._objects.append(f"{part}/whole.o")

    def link(self, name: str, exports: Collection[str]) -> dict[str, bytes]:
        """Link all that was added, and return the two libraries by their files' names."""
        shared, static = f"lib{name}.so", f"lib{name}.a"
        self._combine("join the objects", self._objects, {symbol: symbol for symbol in exports})
        self._run("make an archive", self._archiver, "rcsD", static, "whole.o")
        script = f"{{ global: {'; '.join(exports)}; local: *; }};"
        self._write(".", {"exports.map": script.encode()})
        options = f"-Wl,-soname,{shared},--version-script=exports.map,--no-undefined"
        words = ["-shared", "-s", options, "whole.o", "-o", shared, *self.libraries]
        self._run("link the library", *self._compiler, *words)
        return {file: (self._folder / file).read_bytes() for file in (shared, static)}

    def _combine(
        self, task: str, words: Sequence[str], exports: Mapping[str, str], part: str = "."
    ) -> None:
        """Make `whole.o` by a partial link, and turn all of its other symbols local."""
        self._run(task, *self._compiler, *words, "-r", "-nostdlib", "-o", "whole.o", part=part)
        renames = [f"--redefine-sym={old}={new}" for old, new in exports.items() if old != new]
        kept = [f"--keep-global-symbol={symbol}" for symbol in exports.values()]
        self._run("hide symbols", self._objcopy, *renames, *kept, "whole.o", part=part)

    @cached_property
    def _objcopy(self) -> str:
        return self._run("find objcopy", *self._compiler, "-print-prog-name=objcopy")

    @cached_property
    def _archiver(self) -> str:
        return self._run("find ar", *self._compiler, "-print-prog-name=ar")

    def _write(self, part: str, files: Mapping[str, bytes]) -> None:
        for name, contents in files.items():
            path = self._folder / part / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)

    def _run(self, task: str, *words: str, part: str = ".") -> str:
        log.debug("%s", shlex.join(words))
        try:
            done = subprocess.run(
                words, cwd=self._folder / part, capture_output=True, text=True, errors="replace"
            )
        except OSError as error:
            raise PluginError(f"cannot run {words[0]} to {task}: {error.strerror}") from None
        said = "\n".join(done.stderr.splitlines()[:_MOST_LINES_SHOWN])
        if done.returncode != 0:
            raise PluginError(f"{words[0]} failed to {task}:\n{said}")
        if said:
            log.warning("%s says:\n%s", words[0], said)
        return done.stdout.strip()
