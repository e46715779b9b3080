"""A model as a native library, which needs neither Python nor byoc."""

from byoc.export.library.folder import ExportedLibrary, export_lib

__all__ = ["ExportedLibrary", "export_lib"]
