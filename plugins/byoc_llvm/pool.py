"""The native thread pool in `pool.ll`, which is compiled once for each process."""

from functools import cache
from importlib.resources import files

from byoc_llvm.compiler import JitLibrary, compile_object
from byoc_llvm.cpu import Level, native_level

_SYMBOLS = ("pool_init", "pool_stop", "run_calls", "parallel_for", "worker")


def pool_object(level: Level) -> bytes:
    text = files(__package__).joinpath("pool.ll").read_text()
    return compile_object(text.replace("SPIN_HINT", level.spin_hint), level, optimise=False)


@cache
def pool_library() -> JitLibrary:
    return JitLibrary().link(pool_object(native_level()), [f"byoc_{name}" for name in _SYMBOLS])
