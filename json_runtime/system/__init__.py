"""All that depends on Linux: files, processes, signals and raw memory."""

import sys

from core_ir.errors import UnsupportedError

if sys.platform != "linux":
    raise UnsupportedError(
        f"byoc needs Linux, and this system is {sys.platform}:"
        " run it in a Linux container or, on Windows, under WSL"
    )
