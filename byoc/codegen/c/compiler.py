"""Running `$CC`: from C files to a module that holds them and their shared library."""

import hashlib
import logging
import os
import re
import shlex
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import json_runtime
from byoc.cache import DiskCache
from byoc.cache.disk import is_enabled
from byoc.cache.provenance import reads_outside, stamp_of
from byoc.codegen.c.unit import UNPACKED, TranslationUnit
from byoc.support.progress import is_trial
from core_ir.errors import PluginError
from json_runtime.format.records import encode
from json_runtime.module import CSource, RuntimeModule
from json_runtime.plugin.shared_library import BINARY, FLAGS, Flags, bundle, unbundle

log = logging.getLogger(__name__)

INTERFACE = "byoc_native.h"
_KERNELS = "byoc_kernels.c"
_STANDARD = "-std=c99"
_FLAGS = (
    *(_STANDARD, "-O2", "-fPIC", "-shared", "-s", "-pipe"),
    # A call that does not fit its function must not get as far as a crash.
    "-Werror=implicit-function-declaration",
    "-Werror=incompatible-pointer-types",
    "-Werror=int-conversion",
    # The library's calls reach its own functions, whatever else the process has loaded.
    "-Wl,-Bsymbolic,--build-id=none",
)
_is_exporting = ContextVar("is_exporting", default=False)
_MOST_LINES_SHOWN = 40
_BINARIES = DiskCache("c")
_SELF_CONTAINED = re.compile(
    r"-[DUIO].*|-std=.*|-W(?![alp],)[\w=-]*|-[fm][\w-]+|-m(arch|cpu|tune)=(?!native)[\w.+-]+"
    r"|-ffp-contract=\w+|-pthread|-pedantic|-w|-lm|-Wl,--no-undefined"
)
"""Flags that name no file, but for headers. Any other may bring in a library or a profile."""
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
_DYNAMIC_SYMBOLS = 11
_ELF_SECTION = struct.Struct("<4xI16xQQI20x")
"""A section's type, offset and size, and the section of its names."""
_ELF_SYMBOL = struct.Struct("<I2xH16x")
"""Where a symbol's name starts, and the section that defines it, or 0."""


@dataclass(frozen=True, kw_only=True)
class Library:
    """Your C, and how to build with it. The artifact keeps a copy of each file."""

    sources: Sequence[str | os.PathLike[str]] = ()
    """Those that end in `.c` are compiled. List also the files that they include."""
    headers: Sequence[str | os.PathLike[str]] = ()
    """The generated code includes these, and their folders are searched for headers."""
    flags: Sequence[str] = ()
    link_flags: Sequence[str] = ()
    reentrant: bool = False
    """Whether its functions may run on several threads at once. If not, they run under a lock."""
    board_only: bool = False
    """Whether it cannot be compiled for the build machine, so that it can only be exported."""


@contextmanager
def exporting() -> Iterator[None]:
    """Within this, modules are made for their sources alone, and cannot be loaded."""
    token = _is_exporting.set(True)
    try:
        yield
    finally:
        _is_exporting.reset(token)


def missing_compiler() -> str | None:
    """Why `$CC` cannot be run, or None if it can: an answer for `Backend.unavailable`.

    An export may never run it, so there the answer is None.
    """
    return None if _is_exporting.get() else _why_no_compiler()


def _why_no_compiler() -> str | None:
    try:
        program = c_compiler()[0]
    except ValueError as error:
        return f"CC is not a command: {error}"
    return None if shutil.which(program) else f"there is no C compiler {program!r}: set CC to one"


def compile_library(library: Library, runtime: str) -> RuntimeModule:
    """Compile a library to a module with no kernels, which a runtime opens as a `SharedLibrary`."""
    return _compile(library, runtime, {})


def compile_unit(
    unit: TranslationUnit, library: Library, *, is_driver: bool = False
) -> list[RuntimeModule]:
    """Compile a unit's kernels with a library, to one module. With no kernel there is none.

    An export compiles only to find the global names that it must prefix, which a header may
    define too. A driver keeps its own.
    """
    if not unit.symbols:
        return []
    text = unit.text([INTERFACE, *_headers_of(library)])
    runtime = "reentrant_library" if library.reentrant else "shared_library"
    needs_names = not is_driver and bool(_files_of(library))
    try:
        module = _compile(library, runtime, {_KERNELS: text.encode()}, needs_names)
    except PluginError as error:
        if not (_is_exporting.get() and needs_names):
            raise
        advice = "A Library with board_only=True is exported without being compiled."
        raise PluginError(f"{error}\n{advice}") from None
    module = replace(module, symbols=unit.symbols, messages=unit.messages.table)
    c_source = replace(_c_source(unit, library, module), is_driver=is_driver)
    return [replace(module, sources={".c": text}, c_source=c_source)]


def _c_source(unit: TranslationUnit, library: Library, module: RuntimeModule) -> CSource:
    """What exporting a module as C needs: its kernels, its library's files and their symbols."""
    files = unbundle(module.data)
    kernels = {symbol + form for symbol in unit.symbols for form in ("", UNPACKED)}
    defined = set(_defined_symbols(files[BINARY]) if BINARY in files else ())
    files = {name: data for name, data in files.items() if name not in (BINARY, FLAGS, _KERNELS)}
    return CSource(
        unit.text(with_packed=False),
        unit.parameters,
        files if _files_of(library) else {},
        _headers_of(library),
        tuple(sorted(defined - kernels)),
        library.flags,
        library.link_flags,
    )


def _compile(
    library: Library, runtime: str, generated: Mapping[str, bytes], needs_names: bool = False
) -> RuntimeModule:
    originals = {**_files_of(library), INTERFACE: Path(json_runtime.__path__[0], "native.h")}
    files = {name: _read(path) for name, path in originals.items()} | dict(generated)
    sources = [name for name in files if name.endswith(".c")]
    includes = dict.fromkeys(f"-I{Path(header).parent}" for header in _headers_of(library))
    # Headers and libraries from elsewhere may change, so only the compiler's run is cached.
    reads_outside("it runs the C compiler")
    if _is_exporting.get() and not needs_names:
        return RuntimeModule(runtime, bundle(files), symbols={})
    if library.board_only:
        raise PluginError("its Library is board_only: the model can be exported as C, and not run")
    if reason := _why_no_compiler():
        raise PluginError(reason)
    # In an export, the firmware provides what the sources lack.
    link_flags = () if _is_exporting.get() else ("-Wl,--no-undefined", *library.link_flags)
    command = _Command(c_compiler(), [*includes, *library.flags], sources, link_flags)
    binary = _build(command, files, originals)
    flags = Flags((_STANDARD, *command.flags), tuple(library.link_flags))
    data = bundle({BINARY: binary, FLAGS: encode(flags), **files})
    return RuntimeModule(runtime, data, symbols={}, cpu_features=(_architecture_of(binary),))


@dataclass(frozen=True)
class _Command:
    compiler: Sequence[str]
    flags: Sequence[str]
    sources: Sequence[str]
    link_flags: Sequence[str]

    @property
    def words(self) -> list[str]:
        compiling = [*self.compiler, *_FLAGS, *self.flags, *self.sources]
        return [*compiling, "-o", BINARY, *self.link_flags, "-lm"]

    def fingerprint(self, folder: Path) -> list[str] | None:
        """Identify the programs and the preprocessed sources. None if a run may depend on more."""
        programs = [shutil.which(word) for word in self.compiler if not word.startswith("-")]
        flags = [*(w for w in self.compiler if w.startswith("-")), *self.flags, *self.link_flags]
        is_closed = all(_SELF_CONTAINED.fullmatch(flag) and "profile" not in flag for flag in flags)
        if not (is_closed and all(programs)):
            return None
        # With -dD the output has the compiler's version and target too, even behind a wrapper.
        words = [*self.compiler, "-E", "-dD", *_FLAGS, *self.flags, *self.sources]
        done = subprocess.run(words, cwd=folder, capture_output=True)
        if done.returncode != 0 or not done.stdout:
            return None
        return [hashlib.sha256(done.stdout).hexdigest(), *(stamp_of(str(p)) for p in programs)]


def _build(command: _Command, files: Mapping[str, bytes], originals: Mapping[str, Path]) -> bytes:
    """Compile files to a shared library, or take that from the cache.

    The compiler sees relative paths alone, so that equal files give equal bytes anywhere.
    """
    with _scratch_folder(command) as folder:
        for name, contents in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(contents)
        paths = ({} if is_trial() else {name: folder / name for name in files}) | dict(originals)
        run = partial(_run, command.words, folder, paths)
        if is_enabled() and (outside := command.fingerprint(folder)):
            binary, output = _BINARIES.get((command.words, files, outside), tuple[bytes, str], run)
        else:
            binary, output = run()
    if output:
        log.warning("the C compiler says:\n%s", _located(output, originals))
    return binary


@contextmanager
def _scratch_folder(command: _Command) -> Iterator[Path]:
    """A temporary folder to compile in. It is kept if the compiler fails, unless in a trial."""
    folder, is_kept = Path(tempfile.mkdtemp(prefix="byoc-c-")), False
    try:
        yield folder
    except PluginError as error:
        if is_trial():
            raise
        is_kept = True
        again = f"cd {shlex.quote(str(folder))} && {shlex.join(command.words)}"
        raise PluginError(f"{error}\nThe files are kept. To run it again: {again}") from None
    finally:
        if not is_kept:
            shutil.rmtree(folder)


def _run(command: list[str], folder: Path, paths: Mapping[str, Path]) -> tuple[bytes, str]:
    log.debug("%s", shlex.join(command))
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    output = done.stdout + done.stderr
    if done.returncode != 0 or not (folder / BINARY).exists():
        raise PluginError(
            f"the C compiler failed, with status {done.returncode}:\n{_located(output, paths)}"
        )
    return (folder / BINARY).read_bytes(), output


def _located(output: str, paths: Mapping[str, Path]) -> str:
    """The start of a compiler's output, with each file named by a path that can be opened."""
    shown = "\n".join(output.splitlines()[:_MOST_LINES_SHOWN])
    return re.sub(r"(?m)^[^:\n]+(?=:)", lambda name: str(paths.get(name[0], name[0])), shown)


def _files_of(library: Library) -> dict[str, Path]:
    """A library's files, headers first, by their paths from the folder that holds them all."""
    paths = [Path(path).resolve() for path in (*library.headers, *library.sources)]
    root = os.path.commonpath([path.parent for path in paths]) if paths else ""
    return {str(path.relative_to(root)): path for path in paths}


def _headers_of(library: Library) -> list[str]:
    return list(_files_of(library))[: len(library.headers)]


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise PluginError(f"cannot read {path}: {error.strerror}") from None


def c_compiler() -> list[str]:
    """The words of `$CC`, as they can be run from any folder."""
    program, *arguments = shlex.split(os.environ.get("CC", "")) or ["cc"]
    return [str(Path(program).absolute()) if os.sep in program else program, *arguments]


def _architecture_of(binary: bytes) -> str:
    """The architecture that a shared library, in 64-bit little-endian ELF, was built for."""
    machine = int.from_bytes(binary[18:20], "little")
    return _ELF_MACHINES.get(machine, f"ELF machine {machine}")


def _defined_symbols(binary: bytes) -> Iterator[str]:
    """A shared library's global functions and data, less the toolchain's, which start with _."""
    start, count = struct.unpack_from("<Q12xH", binary, 40)
    sections = list(_ELF_SECTION.iter_unpack(binary[start : start + count * _ELF_SECTION.size]))
    for kind, offset, size, link in sections:
        if kind == _DYNAMIC_SYMBOLS:
            names = sections[link][1]
            for at, section in _ELF_SYMBOL.iter_unpack(binary[offset : offset + size]):
                name = binary[names + at : binary.index(0, names + at)].decode()
                if section and name and not name.startswith("_"):
                    yield name
