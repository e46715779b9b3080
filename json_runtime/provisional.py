"""What plugins may use of this package, though it may change in any release.

That is raw memory, the memory planner, sizes, thread pools, shared libraries and shared devices.
"""

from json_runtime.device import Rows, SharedDevice
from json_runtime.format.records import Record, to_size
from json_runtime.format.sizes import SizeResolver, symbols_in
from json_runtime.memory.planner import Block, lifetimes, plan_memory
from json_runtime.plugin.native_runtime import DlTensor
from json_runtime.plugin.shared_library import SharedLibrary
from json_runtime.plugin.workers import WorkerThreads
from json_runtime.system.allocation import ALIGNMENT, POISON, address_of, align_up, allocate
from json_runtime.system.process import after_fork

__all__ = [
    "ALIGNMENT",
    "POISON",
    "Block",
    "DlTensor",
    "Record",
    "Rows",
    "SharedDevice",
    "SharedLibrary",
    "SizeResolver",
    "WorkerThreads",
    "address_of",
    "after_fork",
    "align_up",
    "allocate",
    "lifetimes",
    "plan_memory",
    "symbols_in",
    "to_size",
]
