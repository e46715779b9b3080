"""The kernels of a region, as the schedules add them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from byoc.generated import Argument, KernelCall, NamedConstant
from byoc.lowering.emit.emitter import Emitter
from byoc.lowering.emit.storage import BufferLayout, Storage
from core_ir.graph import Origin
from core_ir.loops.analysis import sizes_in
from core_ir.loops.ir import Kernel


@dataclass(frozen=True, eq=False)
class BoundKernel:
    """A kernel and what it is called on. Its first argument is the one that it writes."""

    kernel: Kernel
    arguments: tuple[Argument, ...]
    origins: tuple[Origin, ...]
    is_copy: bool = False
    """Whether it only copies the bytes of a parameter to a result."""

    def call(self, symbol: str) -> KernelCall:
        kernel = self.kernel
        return KernelCall(
            symbol,
            self.arguments,
            dims=tuple(size.dim for size in kernel.sizes),
            origins=self.origins,
            in_place=tuple(
                (0, n) for n, b in enumerate(kernel.buffers) if n and b in kernel.overlapping
            ),
            copies=(0, 1) if self.is_copy else None,
        )


class KernelList:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.steps: list[BoundKernel] = []
        self.origins: tuple[Origin, ...] = ()

    @contextmanager
    def kernel(self, output: BufferLayout, *, writes_once: bool = False) -> Iterator[Emitter]:
        """If it writes each element of the output exactly once, it may be able to work in place."""
        e = Emitter(self.storage)
        written = e.buffer(output)
        yield e
        spent = [e.buffers[argument] for argument in _overwritable(e, output) if writes_once]
        overlapping = frozenset([written, *spent] if spent else [])
        kernel = Kernel(tuple(e.buffers.values()), sizes_in(e.body), e.body, overlapping)
        self.steps.append(BoundKernel(kernel, tuple(e.buffers), self.origins))


def _overwritable(e: Emitter, output: BufferLayout) -> set[Argument]:
    """The inputs of which each element is read only for the result that would replace it."""
    size = (output.type.nbytes, output.type.dtype.itemsize)
    return {
        read.argument
        for read, _ in e.accesses
        if (read.type.nbytes, read.type.dtype.itemsize) == size
        and read.argument not in e.read_elsewhere
        and not isinstance(read.argument, NamedConstant)
    }
