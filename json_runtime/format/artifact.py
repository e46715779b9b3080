"""A compiled model, in memory and as a file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from msgspec.structs import asdict

from core_ir.errors import ArtifactError, ModelError, OptionError
from core_ir.types import HOST, ModelMetadata
from json_runtime.format.archive import read_archive, write_archive
from json_runtime.format.constants import ConstantStore, StoredConstant
from json_runtime.format.executable import Executable, FrameLayout
from json_runtime.format.program import Constant, Program
from json_runtime.format.records import (
    Natural,
    Record,
    Size,
    decode,
    decode_versioned,
    encode,
    to_size,
)
from json_runtime.format.verify_program import verify_program
from json_runtime.module import RuntimeModule
from json_runtime.system.allocation import chunks

FORMAT_VERSION = 3
_OLDEST_VERSION = 2

_MAIN = "main"
_MANIFEST = "manifest.json"
_PROGRAM = "program.json"
_MACHINE, _CODE, _FRAME = "executable/machine", "executable/code", "executable/frame"
_LAYOUT = "executable/layout.json"
_MODULE = "modules/{}"
_BLOB = "constants/{}"


class MemoryUsage(Record, frozen=True):
    """The memory that one function needs on one device."""

    workspace_bytes: Natural | None
    """None if it is planned at run time. That of a region is part of that of `main`."""
    constant_bytes: Natural
    io_bytes: Size
    """Of its parameters and results."""


@dataclass(frozen=True, eq=False)
class Artifact:
    """A compiled model: all that `load` needs."""

    executor: str
    program: Program = field(repr=False)
    modules: Sequence[RuntimeModule] = field(repr=False)
    constants: ConstantStore = field(repr=False)
    baked: frozenset[str] = field(repr=False)
    """The constants that `load` cannot replace, whether they are stored or not."""
    host_runtime: str
    packages: Mapping[str, str]
    """The package that provided each runtime and device at build time, where one did."""
    functions: Mapping[str, Mapping[str, MemoryUsage]] = field(repr=False)
    """For `main` and each region, by device."""
    versions: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """Of each of `packages`, by its own name."""
    executable: Executable | None = field(default=None, kw_only=True, repr=False)
    """The compiled Program. Without one, it is interpreted."""
    metadata: ModelMetadata = field(default_factory=ModelMetadata, kw_only=True, repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file. If that fails, whatever was at `path` stays as it was."""
        if not isinstance(path, str | os.PathLike):
            raise OptionError(f"save takes a path, not {type(path).__name__}")
        members: dict[str, Iterable[bytes]] = {
            _MANIFEST: [encode(_manifest_of(self))],
            _PROGRAM: [encode(self.program)],
        }
        if compiled := self.executable:
            members |= {_MACHINE: [compiled.machine.data], _CODE: [compiled.code]}
            members |= {_FRAME: [compiled.frame], _LAYOUT: [encode(compiled.layout)]}
        members |= {_MODULE.format(i): [module.data] for i, module in enumerate(self.modules)}
        members |= {_BLOB.format(i): chunks(blob) for i, blob in enumerate(self.constants.blobs)}
        write_archive(Path(path), members)


class _ModuleEntry(Record, frozen=True):
    runtime: str
    symbols: dict[str, Natural]
    constants: tuple[str, ...] = ()
    messages: tuple[str, ...] = ()
    cpu_features: tuple[str, ...] = ()
    device: str = HOST
    launcher: str = ""

    @classmethod
    def of(cls, module: RuntimeModule) -> _ModuleEntry:
        fields = {name: getattr(module, name) for name in cls.__struct_fields__}
        fields["symbols"] = dict(module.symbols)
        return cls(**fields)

    def with_data(self, data: bytes) -> RuntimeModule:
        return RuntimeModule(data=data, **asdict(self))


class _Manifest(Record, frozen=True):
    version: int
    executor: str
    host_runtime: str
    packages: dict[str, str]
    modules: tuple[_ModuleEntry, ...]
    constants: dict[str, StoredConstant]
    baked: tuple[str, ...]
    functions: dict[str, dict[str, MemoryUsage]]
    versions: dict[str, str] = {}  # noqa: RUF012 - msgspec copies it for each record
    machine: _ModuleEntry | None = None
    metadata: ModelMetadata = ModelMetadata()


def read_artifact(path: str | os.PathLike[str]) -> Artifact:
    """Open a saved artifact, whose constants stay mapped from the file, and check it."""
    try:
        artifact = _from_members(read_archive(Path(path)))
        _verify(artifact)
    except (ArtifactError, ModelError) as error:
        raise ArtifactError(f"cannot load {path}: {error}") from None
    return artifact


def _manifest_of(artifact: Artifact) -> _Manifest:
    return _Manifest(
        FORMAT_VERSION,
        artifact.executor,
        artifact.host_runtime,
        dict(artifact.packages),
        tuple(map(_ModuleEntry.of, artifact.modules)),
        dict(artifact.constants.entries),
        tuple(sorted(artifact.baked)),
        {name: dict(usage) for name, usage in artifact.functions.items()},
        dict(artifact.versions),
        _ModuleEntry.of(artifact.executable.machine) if artifact.executable else None,
        artifact.metadata,
    )


def _from_members(members: Mapping[str, memoryview]) -> Artifact:
    def member(name: str) -> memoryview:
        if name not in members:
            raise ArtifactError(f"it has no member {name!r}")
        return members[name]

    def executable(machine: _ModuleEntry) -> Executable:
        data, code, frame = (bytes(member(name)) for name in (_MACHINE, _CODE, _FRAME))
        layout = decode(member(_LAYOUT), FrameLayout, "its compiled program")
        return Executable(machine.with_data(data), code, frame, layout)

    manifest = decode_versioned(
        member(_MANIFEST), _Manifest, FORMAT_VERSION, "its manifest", _OLDEST_VERSION
    )
    blob_count = max((entry.blob + 1 for entry in manifest.constants.values()), default=0)
    blobs = [np.frombuffer(member(_BLOB.format(i)), np.uint8) for i in range(blob_count)]
    return Artifact(
        manifest.executor,
        decode(member(_PROGRAM), Program, "its program"),
        [m.with_data(bytes(member(_MODULE.format(i)))) for i, m in enumerate(manifest.modules)],
        ConstantStore(manifest.constants, blobs),
        frozenset(manifest.baked),
        manifest.host_runtime,
        manifest.packages,
        manifest.functions,
        versions=manifest.versions,
        executable=executable(manifest.machine) if manifest.machine else None,
        metadata=manifest.metadata,
    )


def _verify(artifact: Artifact) -> None:
    store = artifact.constants
    for name, type_ in store.types.items():
        nbytes = store.blobs[store.entries[name].blob].nbytes
        if not type_.is_static or type_.nbytes != nbytes:
            raise ArtifactError(f"the constant {name!r} is {type_}, but has {nbytes} bytes")
    arities: dict[str, int] = {}
    devices = (HOST, *artifact.program.devices)
    for module in artifact.modules:
        if module.device not in devices:
            raise ArtifactError(f"a module runs on {module.device!r}, which holds no buffer")
        if missing := [name for name in module.constants if name not in store.entries]:
            raise ArtifactError(f"a module needs the constant {missing[0]!r}, and there is none")
        if repeated := [symbol for symbol in module.symbols if symbol in arities]:
            raise ArtifactError(f"two modules define the symbol {repeated[0]!r}")
        if module.launcher and module.launcher not in arities:
            raise ArtifactError(f"no earlier module defines the launcher {module.launcher!r}")
        arities |= module.symbols
    verify_program(artifact.program, arities, store.types)
    _verify_totals(artifact)
    if artifact.executable:
        _verify_layout(artifact.executable, artifact.program, arities)


def _verify_layout(executable: Executable, program: Program, arities: Mapping[str, int]) -> None:
    """Check that the compiled program is this one's. Its code is trusted, as machine code is."""
    layout, slots = executable.layout, len(executable.frame) // 8
    ports = zip(
        (*layout.inputs, *layout.outputs), (*program.inputs, *program.outputs), strict=False
    )
    if not (
        len(executable.machine.symbols) == 1
        and arities.keys() >= set(layout.kernels)
        and list(layout.constants) == program.positions(Constant)
        and (len(layout.inputs), len(layout.outputs)) == (len(program.inputs), len(program.outputs))
        and len(layout.cells) == 1 + len(program.devices)
        and all(port + len(spec.shape) < slots for port, spec in ports)
    ):
        raise ArtifactError("its program and its compiled program disagree")


def _verify_totals(artifact: Artifact) -> None:
    """Check the program against the manifest's sums, since machine code cannot be checked."""
    program, stated = artifact.program, artifact.functions.get(_MAIN, {})
    io_bytes = to_size(sum(port.type.nbytes for port in (*program.inputs, *program.outputs)))
    if HOST not in stated or stated[HOST].io_bytes != io_bytes:
        raise ArtifactError("its manifest and its program disagree on the inputs and outputs")
    if any(usage.workspace_bytes != program.arenas.get(name) for name, usage in stated.items()):
        raise ArtifactError("its manifest and its program disagree on the workspace")
