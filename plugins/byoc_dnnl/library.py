"""oneDNN's C API, version 3, through ctypes, and which of its algorithms each op is."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from ctypes import c_float
from enum import IntEnum
from functools import cache
from importlib import metadata
from typing import NamedTuple, TypeAlias

from core_ir.errors import PluginError

Handle: TypeAlias = ctypes.c_void_p

CPU = 1
IN_ORDER = 1
FLOAT32 = 3
ANY_FORMAT = 1
INFERENCE = 0x60
USER_SCRATCHPAD = 1
USE_SCALE, USE_SHIFT = 2, 4
MAX_RANK = 12

_PACKAGE = "onednn-cpu-gomp"
_FILE = "libdnnl.so.3"
_QUERY_ARGUMENT = 0xFF
_OMP_PAUSE_HARD = 2


class Arg(IntEnum):
    """The role of a tensor in a primitive."""

    SRC = 0x01
    SRC_1 = 0x02
    DST = 0x11
    WEIGHTS = 0x21
    BIAS = 0x29
    SCALE = 0x33
    SHIFT = 0x34
    SCRATCHPAD = 0x50


class Algorithm(IntEnum):
    CONVOLUTION_DIRECT = 0x1
    RELU = 0x20
    TANH = 0x21
    ELU = 0x22
    ABS = 0x24
    SQRT = 0x25
    LINEAR = 0x26
    HARD_SIGMOID = 0x28
    LOGISTIC = 0x29
    GELU_TANH = 0x2B
    SWISH = 0x2C
    CLIP = 0x2E
    GELU_ERF = 0x31
    HARD_SWISH = 0x34
    POOL_MAX = 0x1FF
    POOL_MEAN_WITH_PADS = 0x2FF
    POOL_MEAN = 0x3FF
    ADD = 0x1FFF0
    MUL = 0x1FFF1
    DIV = 0x1FFF4
    SUB = 0x1FFF5
    SOFTMAX = 0x30000
    LOG_SOFTMAX = 0x30001


class ExecArg(ctypes.Structure):
    _fields_ = (("arg", ctypes.c_int), ("memory", ctypes.c_void_p))


def dims(values: Iterable[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * MAX_RANK)(*values)


def why_missing() -> str | None:
    if _path() is not None:
        return None
    if platform.machine() != "x86_64":
        return f"oneDNN is published for x86-64 alone, and this is {platform.machine()}"
    return f"oneDNN is not installed: install byoc-compiler with the extra [dnnl] ({_PACKAGE})"


class Engine:
    """An engine and a stream. Every object made through it lives until `close`."""

    def __init__(self) -> None:
        self._library = _library()
        self._cleanup = ExitStack()
        self.handle = self.make("engine", "engine_create", CPU, ctypes.c_size_t(0))
        self.stream = self.make("stream", "stream_create", self.handle, IN_ORDER)

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"dnnl_{function}")(*arguments):
            reason = self._library.dnnl_status2str(status).decode()
            raise PluginError(f"oneDNN's {function} failed: {reason}")

    def make(self, kind: str, constructor: str, *arguments: object) -> Handle:
        """Create an object of some kind, which `close` destroys."""
        handle = Handle()
        self.call(constructor, ctypes.byref(handle), *arguments)
        self._cleanup.callback(self.call, f"{kind}_destroy", handle)
        return handle

    def layout_of(self, descriptor: Handle, arg: Arg) -> Handle:
        """The layout that a primitive has chosen for one of its tensors."""
        return Handle(self._library.dnnl_primitive_desc_query_md(descriptor, _QUERY_ARGUMENT, arg))

    def nbytes(self, layout: Handle) -> int:
        return int(self._library.dnnl_memory_desc_get_size(layout))

    def same_layout(self, a: Handle, b: Handle) -> bool:
        return bool(self._library.dnnl_memory_desc_equal(a, b))

    @contextmanager
    def using_threads(self, count: int) -> Iterator[None]:
        """Set OpenMP's thread count for the block only, since other libraries read it too.

        oneDNN shares its work out among the threads that it asks for, and leaves the share of a
        missing one undone. So it must ask for no more than OpenMP is sure to start.
        """
        omp = self._library
        before, was_dynamic = omp.omp_get_max_threads(), omp.omp_get_dynamic()
        can_start = omp.omp_get_active_level() < omp.omp_get_max_active_levels()
        omp.omp_set_num_threads(min(count, omp.omp_get_thread_limit()) if can_start else 1)
        omp.omp_set_dynamic(0)
        try:
            yield
        finally:
            omp.omp_set_num_threads(before)
            omp.omp_set_dynamic(was_dynamic)

    def close(self) -> None:
        self._cleanup.close()


def _path() -> str | None:
    try:
        files = metadata.files(_PACKAGE) or ()
    except metadata.PackageNotFoundError:
        return None
    return next((str(file.locate()) for file in files if file.name == _FILE), None)


@cache
def _library() -> ctypes.CDLL:
    if problem := why_missing():
        raise PluginError(problem)
    # By default OpenMP's workers spin for milliseconds, on cores that the next backend needs.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    try:
        library = ctypes.CDLL(_path())
    except OSError as error:
        raise PluginError(
            f"cannot load oneDNN, which needs the system's libgomp: {error}"
        ) from None
    library.dnnl_status2str.restype = ctypes.c_char_p
    library.dnnl_primitive_desc_query_md.restype = ctypes.c_void_p
    library.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
    # The child of a fork would wait forever for workers that it does not have.
    os.register_at_fork(before=lambda: library.omp_pause_resource_all(_OMP_PAUSE_HARD))
    return library


class Eltwise(NamedTuple):
    algorithm: Algorithm
    alpha: float = 0.0
    beta: float = 0.0

    @property
    def parameters(self) -> tuple[c_float, c_float]:
        return c_float(self.alpha), c_float(self.beta)


_GELUS = {"none": Algorithm.GELU_ERF, "tanh": Algorithm.GELU_TANH}

ACTIVATIONS: Mapping[str, Callable[..., Eltwise]] = {
    "Abs": lambda: Eltwise(Algorithm.ABS),
    "Elu": lambda alpha: Eltwise(Algorithm.ELU, alpha),
    "Gelu": lambda approximate: Eltwise(_GELUS[approximate]),
    "HardSigmoid": lambda alpha, beta: Eltwise(Algorithm.HARD_SIGMOID, alpha, beta),
    "HardSwish": lambda: Eltwise(Algorithm.HARD_SWISH, 1 / 6, 0.5),
    "LeakyRelu": lambda alpha: Eltwise(Algorithm.RELU, alpha),
    "Neg": lambda: Eltwise(Algorithm.LINEAR, -1.0),
    "Relu": lambda: Eltwise(Algorithm.RELU),
    "Sigmoid": lambda: Eltwise(Algorithm.LOGISTIC),
    "Sqrt": lambda: Eltwise(Algorithm.SQRT),
    "Swish": lambda alpha: Eltwise(Algorithm.SWISH, alpha),
    "Tanh": lambda: Eltwise(Algorithm.TANH),
}
"""Each takes the attributes of its op. Clip is apart, since its bounds are operands."""

BINARY = {"Add": Algorithm.ADD, "Sub": Algorithm.SUB, "Mul": Algorithm.MUL, "Div": Algorithm.DIV}
POOLS = {
    "MaxPool": Algorithm.POOL_MAX,
    "GlobalMaxPool": Algorithm.POOL_MAX,
    "AveragePool": Algorithm.POOL_MEAN,
    "GlobalAveragePool": Algorithm.POOL_MEAN,
}
SOFTMAX = {"Softmax": Algorithm.SOFTMAX, "LogSoftmax": Algorithm.LOG_SOFTMAX}
