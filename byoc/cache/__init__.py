"""The compile cache, which keeps slow results between builds. A backend may have its own."""

from byoc.cache.disk import DiskCache, cache_folder

Shelf = DiskCache

__all__ = ["DiskCache", "Shelf", "cache_folder"]
