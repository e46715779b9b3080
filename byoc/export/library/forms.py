"""Asking an artifact's runtimes and devices for their native forms, and refusing one without."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from core_ir.errors import PluginError, UnsupportedError
from json_runtime import Artifact, HostRuntime, RuntimeModule
from json_runtime.format.program import Call, walk
from json_runtime.format.records import described
from json_runtime.native import NativeForm
from json_runtime.plugin.devices import configured_devices
from json_runtime.plugin.discovery import RUNTIMES
from json_runtime.plugin.errors import blaming


@dataclass(frozen=True)
class NativeModule:
    module: RuntimeModule
    form: NativeForm
    is_reentrant: bool
    entry: str | None
    """The name of the form's entry in the library. Two vendors may have chosen the same one."""


def native_modules(artifact: Artifact, modules: Sequence[RuntimeModule]) -> list[NativeModule]:
    natives, loaders = [], []
    runtimes = dict.fromkeys(module.runtime for module in modules)
    classes = {name: RUNTIMES.find(name, artifact.packages.get(name)) for name in runtimes}
    for module in modules:
        runtime = classes[module.runtime]
        with blaming(module.runtime, "making its native form", "runtime"):
            form = runtime.native_form(module)
        if form is None:
            raise _needs_python(artifact, module)
        _check(form, f"the runtime {module.runtime!r}", needs_entry=bool(module.constants))
        if form.entry and form not in loaders:
            loaders.append(form)
        entry = form.entry and f"byoc_runtime_{loaders.index(form)}"
        natives.append(NativeModule(module, form, runtime.reentrant, entry))
    return natives


def native_devices(artifact: Artifact, options: Mapping[str, Any]) -> dict[str, NativeForm]:
    forms = {}
    for name, (device, typed) in configured_devices(artifact, options).items():
        with blaming(name, "making its native form", "device"):
            form = device.native_form(typed)
        if form is None:
            raise UnsupportedError(
                f"cannot export the device {name!r}: its driver runs only in Python. Build without"
                " the targets that use it, or give its class a native_form (see docs/libraries.md)"
            )
        forms[name] = _check(form, f"the device {name!r}", needs_entry=True)
    return forms


def native_pool(artifact: Artifact, architecture: str) -> NativeForm:
    name = artifact.host_runtime
    host = RUNTIMES.find(name, artifact.packages.get(name))
    with blaming(name, "making its native thread pool", "runtime"):
        form = host.native_pool(architecture) if issubclass(host, HostRuntime) else None
    if form is None:
        raise UnsupportedError(
            f"the host's runtime {name!r} has no native thread pool for {architecture}:"
            " build with another host"
        )
    return _check(form, f"the runtime {name!r}", needs_entry=False)


def _check(form: NativeForm, owner: str, *, needs_entry: bool) -> NativeForm:
    if not isinstance(form, NativeForm):
        raise PluginError(f"the native form of {owner} must be a NativeForm, not {form!r:.60}")
    if needs_entry and not form.entry:
        raise PluginError(f"the native form of {owner} must name its entry")
    return form


def _needs_python(artifact: Artifact, module: RuntimeModule) -> UnsupportedError:
    calls = (each for each in walk(artifact.program.instructions) if isinstance(each, Call))
    origins = [origin for call in calls if call.symbol in module.symbols for origin in call.origins]
    region = next(iter(module.symbols), "with no kernels")
    return UnsupportedError(
        f"cannot export the region {region} ({described(origins, 'no node')}): its runtime"
        f" {module.runtime!r} runs only in Python. Build without the target that took it, pin its"
        " nodes to another, or give that runtime a native_form (see docs/libraries.md)"
    )
