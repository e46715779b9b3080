"""What is slow to make again, kept between builds. A backend may have a cache of its own."""

from byoc.cache.disk import DiskCache, cache_folder

Shelf = DiskCache

__all__ = ["DiskCache", "Shelf", "cache_folder"]
