"""The grammar of the loop IR. Arithmetic is that of `core_ir.expr`, and offsets are `Dim`s.

An expression is evaluated by the statement that holds it. To share a result between statements,
`Define` a variable, which is visible until its block ends.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from core_ir.dim import Dim, Symbol
from core_ir.expr import Expr
from core_ir.types import DType

__all__ = [
    "Allocate",
    "Assign",
    "Barrier",
    "Block",
    "Buffer",
    "Combine",
    "CopyBytes",
    "Define",
    "DefineBuffer",
    "DefineIndex",
    "Exchange",
    "Fail",
    "For",
    "Grid",
    "If",
    "Invoke",
    "Kernel",
    "Launch",
    "Load",
    "Prefetch",
    "Share",
    "Shuffle",
    "Statement",
    "Store",
    "Variable",
    "Vector",
    "While",
]


@dataclass(frozen=True)
class Buffer:
    """Flat memory, addressed in elements."""

    name: str
    dtype: DType


@dataclass(frozen=True, eq=False)
class Variable(Expr):
    name: str
    is_mutable: bool = False


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """Consecutive elements. Where `mask` is false, memory is not touched and the value is 0."""

    buffer: Buffer
    offset: Dim
    mask: Expr | None = None

    @property
    def operands(self) -> tuple[Expr, ...]:
        return () if self.mask is None else (self.mask,)


@dataclass(frozen=True, eq=False)
class Vector(Expr):
    """A vector of scalars: one for each lane, or one for all."""

    elements: tuple[Expr, ...]

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.elements


@dataclass(frozen=True, eq=False)
class Shuffle(Expr):
    """The lanes at `picks` of some vectors of one type, numbered through from the first."""

    vectors: tuple[Expr, ...]
    picks: tuple[int, ...]

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.vectors


@dataclass(frozen=True, eq=False)
class Exchange(Expr):
    """A warp shuffle: `value` in the thread whose index is this one's xor `distance`."""

    value: Expr
    distance: int

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)


Address: TypeAlias = tuple[Buffer, Dim]


@dataclass(frozen=True, eq=False)
class Invoke(Expr):
    """Call the native function at the address `function` on pointers, and give its int32 status."""

    function: Expr
    addresses: tuple[Address, ...]

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.function,)


@dataclass(frozen=True)
class Define:
    variable: Variable
    value: Expr


@dataclass(frozen=True)
class DefineIndex:
    """Give an int64 a name that offsets can use. It must lie below the symbol's extent."""

    index: Symbol
    value: Expr


@dataclass(frozen=True)
class DefineBuffer:
    """Name the memory at an address, which is an int64, as a buffer."""

    buffer: Buffer
    address: Expr


@dataclass(frozen=True)
class Assign:
    variable: Variable
    value: Expr


@dataclass(frozen=True)
class Allocate:
    """A small buffer of the running thread's own, until the block ends."""

    buffer: Buffer
    size: int


@dataclass(frozen=True)
class Store:
    """Write consecutive elements, but for the lanes where `mask` is false."""

    buffer: Buffer
    offset: Dim
    value: Expr
    mask: Expr | None = None


@dataclass(frozen=True)
class CopyBytes:
    """Copy between memories that do not overlap."""

    target: Address
    source: Address
    nbytes: Dim


@dataclass(frozen=True)
class Prefetch:
    """A hint that an element will be read soon. It may lie outside the buffer."""

    buffer: Buffer
    offset: Dim


@dataclass(frozen=True)
class For:
    """Run `body` for each `index` below its extent: if `is_parallel`, in any order or at once."""

    index: Symbol
    body: Block
    is_parallel: bool = False

    @property
    def extent(self) -> Dim:
        assert self.index.extent is not None
        return self.index.extent


@dataclass(frozen=True)
class If:
    condition: Expr
    body: Block


@dataclass(frozen=True)
class While:
    """Run `body` for as long as a mutable bool is true."""

    condition: Variable
    body: Block


@dataclass(frozen=True)
class Fail:
    """End the kernel with an error.

    In a `Grid`, the thread leaves only its innermost parallel loop, if it is in one, because the
    rest of its team will wait for it.
    """

    message: str


@dataclass(frozen=True)
class Combine:
    """A reduction across threads: each gets the total of all their values of `variable`.

    It follows a parallel loop that accumulates in that, starting from the identity.
    """

    variable: Variable
    combiner: str


@dataclass(frozen=True)
class Grid:
    """Device code: `body` runs for each `thread` of each `block`, up to their extents."""

    block: Symbol
    thread: Symbol
    team: int
    """How many consecutive threads share an iteration of the loop that this was made from."""
    body: Block
    shared_bytes: int = 0

    @property
    def blocks(self) -> Dim:
        assert self.block.extent is not None
        return self.block.extent

    @property
    def threads(self) -> int:
        assert isinstance(self.thread.extent, int)
        return self.thread.extent


@dataclass(frozen=True)
class Share:
    """A buffer that the threads of a block have in common, `offset` bytes into its memory."""

    buffer: Buffer
    size: int
    offset: int | None = None


@dataclass(frozen=True)
class Barrier:
    """Wait for every thread of the block, and see what they have written."""


@dataclass(frozen=True)
class Launch:
    """Start a kernel of the device module, on the buffers and sizes of the one that is running."""

    kernel: str
    blocks: Dim
    threads: int
    shared_bytes: int


_Definition: TypeAlias = Define | DefineIndex | DefineBuffer | Allocate
_Plain: TypeAlias = _Definition | Assign | Store | CopyBytes | Prefetch | For | If | While | Fail
Statement: TypeAlias = _Plain | Combine | Grid | Share | Barrier | Launch
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True)
class Kernel:
    """A function of buffers and of the model's symbolic sizes. All its names are generated."""

    buffers: tuple[Buffer, ...]
    sizes: tuple[Symbol, ...]
    body: Block
    overlapping: frozenset[Buffer] = frozenset()
    """The buffers that may be the same memory. Any other that is written overlaps none."""
    is_raw: bool = False
    """Whether its three buffers are the binary interface's own `buffers`, `dims` and `context`."""
