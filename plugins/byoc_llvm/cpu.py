"""All that depends on the CPU: the levels that code can be built for, and the one that is here."""

import ctypes
import platform
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from core_ir.errors import UnsupportedError

_KIB = 1024
_AT_HWCAP = 16
_HWCAP_BITS = {"dotprod": 20}
"""Where Linux reports an AArch64 feature. LLVM's own list of the host's lacks these."""


@dataclass(frozen=True)
class Level:
    """An instruction set. Code built for it runs on every CPU that has its features."""

    architecture: str
    llvm_cpu: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    typical_cache_bytes: int
    has_float16: bool = True
    dot_intrinsic: str | None = None
    """What sums the products of four bytes in one instruction, for vectors of `{bits}`."""

    @property
    def triple(self) -> str:
        return f"{self.architecture}-unknown-linux-gnu"

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.architecture, *self.features)

    @property
    def has_narrowing_stores(self) -> bool:
        return "avx512f" in self.features

    @property
    def spin_hint(self) -> str:
        """The intrinsic that a thread idles on while it waits for another."""
        is_x86 = self.architecture == "x86_64"
        return "@llvm.x86.sse2.pause()" if is_x86 else "@llvm.aarch64.isb(i32 15)"


_AVX2 = ("avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")

_V3 = Level("x86_64", "x86-64-v3", _AVX2, 32, 16, 512 * _KIB)
_V4 = Level("x86_64", "x86-64-v4", _AVX512, 64, 32, 1024 * _KIB)
_NEON = Level("aarch64", "generic", (), 16, 32, 1024 * _KIB)
_VNNI = "llvm.x86.avx512.vpdpbusd.{bits}"


def _with_dot(level: Level, feature: str, intrinsic: str) -> Level:
    return replace(level, features=(*level.features, feature), dot_intrinsic=intrinsic)


_V4_VNNI = _with_dot(_V4, "avx512vnni", _VNNI)
BFLOAT16 = "avx512bf16"
"""The level, and the feature, that multiplies bfloat16."""

LEVELS = {
    "avx512vnni": _V4_VNNI,
    BFLOAT16: replace(_V4_VNNI, features=(*_V4_VNNI.features, BFLOAT16)),
    "avx512": _V4,
    "avx2vnni": _with_dot(_V3, "avxvnni", _VNNI),
    "avx2": _V3,
    "sse2": Level("x86_64", "x86-64", (), 16, 16, 256 * _KIB, has_float16=False),
    "neondot": _with_dot(_NEON, "dotprod", "llvm.aarch64.neon.sdot.v4i32.v16i8"),
    "neon": _NEON,
}
"""The best of each architecture comes first. Only `precision=bf16` has a use for the second."""


@dataclass(frozen=True)
class Cpu:
    """What to build for."""

    level: Level
    tuning: str
    """The processor whose timings LLVM schedules instructions by."""
    cache_bytes: int


def find_cpu(name: str, needs_bfloat16: bool = False) -> Cpu:
    """The CPU to build for: this one for "native", and else a typical one of the named level."""
    if name != "native":
        return Cpu(LEVELS[name], "generic", LEVELS[name].typical_cache_bytes)
    import llvmlite.binding as llvm

    level = LEVELS[BFLOAT16] if needs_bfloat16 else native_level()
    return Cpu(level, llvm.get_host_cpu_name(), _private_cache_bytes() or level.typical_cache_bytes)


def native_level() -> Level:
    for level in LEVELS.values():
        if native_features().issuperset(level.needs):
            return level
    raise UnsupportedError(f"the llvm backend has no code for {platform.machine()} processors")


@cache
def native_features() -> frozenset[str]:
    """This CPU's architecture, and its features as LLVM names them."""
    import llvmlite.binding as llvm

    if (architecture := platform.machine()) == "aarch64":
        features = {name: _hwcap() >> bit & 1 for name, bit in _HWCAP_BITS.items()}
    else:
        features = llvm.get_host_cpu_features()
    return frozenset([architecture, *(name for name, is_present in features.items() if is_present)])


def _hwcap() -> int:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return int(getauxval(_AT_HWCAP))


def _private_cache_bytes() -> int | None:
    """The size of the level-2 cache, where the kernel tells it."""
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(size.strip().removesuffix("K")) * _KIB
    except (OSError, ValueError):
        return None
