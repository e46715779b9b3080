"""Building a model for a library, linking it, and writing its folder."""

import os
import re
import shlex
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

from byoc.building.build import BuiltArtifact
from byoc.driver import configure
from byoc.export.files import write_folder
from byoc.export.interface import check_name
from byoc.export.library.description import Description, constants_header, device_entry
from byoc.export.library.forms import NativeModule, native_devices, native_modules, native_pool
from byoc.export.library.linker import Linker
from byoc.frontend.source import Source
from byoc.registry import DISTRIBUTION
from byoc.report import warn_of
from byoc.support import arguments
from byoc.support.templates import render_templates
from byoc.target import Target
from core_ir.errors import OptionError, UnsupportedError
from json_runtime import Artifact
from json_runtime.format.archive import is_artifact
from json_runtime.format.artifact import read_artifact
from json_runtime.native import NativeForm, c_headers

_HERE = Path(__file__).parent
_FUNCTIONS = (
    *("open", "run", "release", "close", "error", "signature"),
    *(f"state_{verb}" for verb in ("new", "copy", "reset", "read", "shape", "free")),
)
_POOL_FUNCTIONS = ("byoc_pool_init", "byoc_pool_stop", "byoc_worker", "byoc_parallel_for")
_SYSTEM_NAMES = re.compile(
    r"c|m|dl|rt|gcc(_s|_eh)?|pthread|sem|shm|mq|iconv|numpy|ctypes|os|pathlib|typing|weakref"
)
"""With one of these, a file or a function of the library would hide one of the system's."""


@dataclass(frozen=True)
class ExportedLibrary:
    metadata: dict[str, Any]
    """Its `name`, `architecture` and `cpu_features`, the `link_flags` that the static library
    needs, and the bytes of each of its `files`."""
    artifact: Artifact = field(repr=False)
    """What it was made of. That of a model has the build's report."""


def export_lib(
    model: Source | Artifact,
    folder: str | os.PathLike[str],
    targets: Iterable[Target | str] = (),
    *,
    name: str = "model",
    devices: Mapping[str, Mapping[str, Any]] | None = None,
    **options: Any,
) -> ExportedLibrary:
    """Write a model or an artifact as `lib<name>.so`, `lib<name>.a`, `<name>.h` and weights.

    `devices` is as for `load`. The other arguments are those of `partition_and_build`, and for a
    model alone. There is no fallback unless one is named.
    """
    check_name(name)
    if _SYSTEM_NAMES.fullmatch(name):
        raise OptionError(f"the name {name!r} would clash with one of the system's libraries")
    destination = arguments.path("folder", folder)
    with tempfile.TemporaryDirectory(prefix="byoc-library-") as scratch:
        linker = Linker(Path(scratch))  # which finds a missing compiler before a long build
        artifact = _artifact_of(model, targets, options)
        if isinstance(artifact, BuiltArtifact) and artifact is not model:
            warn_of(artifact.report.warnings)
        if (executable := artifact.executable) is None:
            raise UnsupportedError(
                "cannot export an artifact that has no compiled Program: build the model again with"
                " this byoc, for the host llvm or c, and for any executor but debug"
            )
        natives = native_modules(artifact, [*artifact.modules, executable.machine])
        drivers = native_devices(artifact, {} if devices is None else devices)
        forms = [*(native.form for native in natives), *drivers.values()]
        features = _cpu_features(forms, linker.architecture)
        description = Description(artifact, executable, natives)
        _add_plugins(linker, natives, drivers)
        pool = native_pool(artifact, linker.architecture)
        linker.add("the thread pool", pool, {name: name for name in _POOL_FUNCTIONS})
        exports = {f"model_{function}": f"{name}_{function}" for function in _FUNCTIONS}
        linker.add("the runtime", _runtime(description, features), exports)
        files = linker.link(name, exports.values()) | _texts(name, description, linker.libraries)
    weights = chain([description.header], description.weights.body())
    write_folder(destination, {**files, f"{name}.weights": weights})
    metadata = {
        "name": name,
        "architecture": linker.architecture,
        "cpu_features": features,
        "link_flags": linker.libraries,
        "files": {
            file: (destination / file).stat().st_size for file in [*files, f"{name}.weights"]
        },
    }
    return ExportedLibrary(metadata, artifact)


def _artifact_of(
    model: Source | Artifact, targets: Iterable[Target | str], options: dict[str, Any]
) -> Artifact:
    if isinstance(model, str | os.PathLike) and is_artifact(Path(model)):
        model = read_artifact(model)
    if not isinstance(model, Artifact):
        build = configure(targets, **{"fallback": None, **options})
        return build.compile(build.read(model))
    if given := ["targets"] * bool(targets) + list(options):
        raise OptionError(f"{given[0]} is for a model: an artifact is built already")
    return model


def _cpu_features(forms: Sequence[NativeForm], architecture: str) -> list[str]:
    """Check that `$CC` can link the forms' objects, and list what else they need of the CPU."""
    needs = [form.cpu_features for form in forms if form.cpu_features]
    if others := [need[0] for need in needs if need[0] != architecture]:
        raise OptionError(
            f"the model's code is for {others[0]}, but the C compiler builds for {architecture}."
            f" Name another compiler, as in CC={others[0]}-linux-gnu-gcc, or build for another CPU"
            " with the host's option, as in llvm:cpu=neon or llvm:cpu=avx2"
        )
    return list(dict.fromkeys(feature for need in needs for feature in need[1:]))


def _add_plugins(
    linker: Linker, natives: Sequence[NativeModule], drivers: Mapping[str, NativeForm]
) -> None:
    for native in {native.entry or id(native): native for native in natives}.values():
        exports = {symbol: symbol for symbol in native.module.symbols}
        if native.form.entry and native.entry:
            exports = {native.form.entry: native.entry}
        linker.add(f"the C of the runtime {native.module.runtime!r}", native.form, exports)
    for position, (device, form) in enumerate(drivers.items()):
        linker.add(
            f"the C of the device {device!r}", form, {f"{form.entry}": device_entry(position)}
        )


def _runtime(description: Description, cpu_features: Sequence[str]) -> NativeForm:
    files = {path.name: path.read_bytes() for path in sorted((_HERE / "runtime").iterdir())}
    files["model.h"] = _texts("model", description, ())["model.h"]
    files["generated.h"] = constants_header().encode()
    files["description.c"] = description.text(cpu_features).encode()
    # As one translation unit it compiles sooner, and to less.
    sources = [name for name in files if name.endswith(".c")]
    files["runtime.c"] = b"".join(
        f'#line 1 "{name}"\n'.encode() + files.pop(name) for name in sources
    )
    return NativeForm(files, flags=["-std=c11", "-D_GNU_SOURCE", "-Os"])


def _texts(name: str, description: Description, libraries: Sequence[str]) -> dict[str, bytes]:
    """The folder's header, example, module for Python, and files for CMake and pkg-config."""
    ports = description.signature.by_role.items()
    lines = [f"{role:6} {port.name!a}: {port.type}" for role, each in ports for port in each]
    types = c_headers()["byoc_tensor.h"], (_HERE / "runtime/byoc_library.h").read_bytes()
    texts = render_templates(
        _HERE / "templates",
        name=name,
        summary="\n".join(" *     " + re.sub(r"(?<=[*/?])(?=[*/?])", " ", line) for line in lines),
        types=b"\n".join(types).decode(),
        libraries=shlex.join(libraries),
        cmake_libraries=";".join(libraries),
        version=version(DISTRIBUTION),
    )
    files = {str(path): text.encode() for path, text in texts.items()}
    return files | {f"{name}.py": (_HERE / "binding.py").read_bytes()}
