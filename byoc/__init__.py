"""A bring-your-own-codegen compiler for ONNX models.

Names are imported on first use, so that `byoc.load` brings in neither onnx nor the compiler.
"""

import importlib
from typing import TYPE_CHECKING

from core_ir.errors import (
    ArtifactError,
    ByocError,
    InputError,
    ModelError,
    OptionError,
    PluginError,
    RunError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from byoc.backend import API_VERSION, Backend, CustomOp, Reject, Rewrite, Rule
    from byoc.building.build import BuiltArtifact
    from byoc.driver import partition_and_build
    from byoc.export import export_c, export_lib
    from byoc.registry import hookimpl, register, unregister
    from byoc.report import ByocWarning
    from byoc.search.settings import Search
    from byoc.session import InferenceSession
    from byoc.target import Target
    from byoc.tools.explain import explain
    from byoc.tools.profile import profile
    from byoc.tools.verify import verify
    from json_runtime import load

__all__ = [
    "API_VERSION",
    "ArtifactError",
    "Backend",
    "BuiltArtifact",
    "ByocError",
    "ByocWarning",
    "CustomOp",
    "InferenceSession",
    "InputError",
    "ModelError",
    "OptionError",
    "PluginError",
    "Reject",
    "Rewrite",
    "Rule",
    "RunError",
    "Search",
    "Target",
    "UnsupportedError",
    "explain",
    "export_c",
    "export_lib",
    "hookimpl",
    "load",
    "partition_and_build",
    "profile",
    "register",
    "unregister",
    "verify",
]

_HOMES = {
    "byoc.backend": ("API_VERSION", "Backend", "CustomOp", "Reject", "Rewrite", "Rule"),
    "byoc.building.build": ("BuiltArtifact",),
    "byoc.driver": ("partition_and_build",),
    "byoc.explanation": ("explain",),
    "byoc.export": ("export_c", "export_lib"),
    "byoc.profiling": ("profile",),
    "byoc.registry": ("hookimpl", "register", "unregister"),
    "byoc.report": ("ByocWarning",),
    "byoc.search.settings": ("Search",),
    "byoc.session": ("InferenceSession",),
    "byoc.target": ("Target",),
    "byoc.verification": ("verify",),
    "json_runtime": ("load",),
}

if not TYPE_CHECKING:  # or a type checker would let any misspelt name through

    def __getattr__(name):
        if name == "onnx_backend":
            return importlib.import_module("byoc.onnx_backend")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(home), name)
        raise AttributeError(f"module 'byoc' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
