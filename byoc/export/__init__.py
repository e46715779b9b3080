"""A model for a machine without Python: as a native library, or as C99 that needs no heap."""

from byoc.export.folder import Exported, export_c
from byoc.export.library import ExportedLibrary, export_lib

__all__ = ["Exported", "ExportedLibrary", "export_c", "export_lib"]
