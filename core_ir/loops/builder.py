"""Writing loop IR with `with` blocks."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from core_ir.dim import Dim, Symbol
from core_ir.expr import Apply, Expr, Literal
from core_ir.loops import ir
from core_ir.types import DType

BYTE_DOTS = {DType.UINT8: "dot_u8_i8", DType.INT8: "dot_i8_i8"}
SMALL_BYTE_DOT = "dot_u7_i8"
BFLOAT16_DOT = "dot_bf16"


class LoopBuilder:
    """Collects the statements of a kernel's body, and names its variables and indices."""

    def __init__(self) -> None:
        self._blocks: list[list[ir.Statement]] = [[]]
        self._numbers = itertools.count()
        self._shared: ChainMap[Hashable, Expr] = ChainMap()

    @property
    def body(self) -> ir.Block:
        return tuple(self._blocks[0])

    def emit(self, statement: ir.Statement) -> None:
        self._blocks[-1].append(statement)

    def let(self, value: Expr) -> Expr:
        """Evaluate `value` here, once."""
        is_settled = isinstance(value, ir.Variable) and not value.is_mutable
        return value if is_settled or isinstance(value, Literal) else self._define(value, False)

    def shared(self, key: Hashable, make: Callable[[], Expr]) -> Expr:
        """Evaluate `make()` unless the value for `key` is in scope: a common subexpression."""
        if key not in self._shared:
            value = self.let(make())
            self._shared[key] = value
        return self._shared[key]

    def variable(self, initial: Expr) -> ir.Variable:
        return self._define(initial, True)

    def assign(self, variable: ir.Variable, value: Expr) -> None:
        self.emit(ir.Assign(variable, splat(value, variable.lanes)))

    def index(self, value: Expr, extent: Dim) -> Dim:
        """Make an index, which offsets can use, of an int64 that is known to lie below `extent`."""
        index = self._fresh_index(extent)
        self.emit(ir.DefineIndex(index, value))
        return index.dim

    def buffer_at(self, address: Expr, dtype: DType) -> ir.Buffer:
        """Name the memory at an address, which is an int64."""
        buffer = ir.Buffer(f"m{next(self._numbers)}", dtype)
        self.emit(ir.DefineBuffer(buffer, address))
        return buffer

    def local(self, dtype: DType, size: int) -> ir.Buffer:
        """Make a buffer on the thread's stack, which lasts until this block ends."""
        buffer = ir.Buffer(f"m{next(self._numbers)}", dtype)
        self.emit(ir.Allocate(buffer, size))
        return buffer

    @contextmanager
    def loop(self, extent: Dim, *, is_parallel: bool = False) -> Iterator[Dim]:
        """Open a loop, and yield its index. For one iteration no loop is written."""
        if extent == 1:
            with self.scope():
                yield 0
            return
        index = self._fresh_index(extent)
        with self._block() as body:
            yield index.dim
        self.emit(ir.For(index, tuple(body), is_parallel))

    @contextmanager
    def tasks(self, extent: Dim) -> Iterator[Dim]:
        """Open a parallel loop. It is written even for one iteration, so a device can take it."""
        index = self._fresh_index(extent)
        with self._block() as body:
            yield index.dim
        self.emit(ir.For(index, tuple(body), is_parallel=True))

    @contextmanager
    def when(self, condition: Expr | None) -> Iterator[None]:
        """Run the block if `condition` holds, or if there is none."""
        if condition is None:
            yield
            return
        with self._block() as body:
            yield
        self.emit(ir.If(condition, tuple(body)))

    @contextmanager
    def repeat(self, condition: ir.Variable) -> Iterator[None]:
        """Run the block for as long as `condition` holds."""
        with self._block() as body:
            yield
        self.emit(ir.While(condition, tuple(body)))

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forget afterwards what was `shared` inside."""
        self._shared = self._shared.new_child()
        yield
        self._shared = self._shared.parents

    @contextmanager
    def _block(self) -> Iterator[list[ir.Statement]]:
        self._blocks.append([])
        with self.scope():
            yield self._blocks[-1]
        self._blocks.pop()

    def _define(self, value: Expr, is_mutable: bool) -> ir.Variable:
        variable = ir.Variable(
            value.dtype, f"v{next(self._numbers)}", is_mutable, lanes=value.lanes
        )
        self.emit(ir.Define(variable, value))
        return variable

    def _fresh_index(self, extent: Dim) -> Symbol:
        return Symbol(f"i{next(self._numbers)}", extent)


def vector(*elements: Expr) -> Expr:
    return ir.Vector(elements[0].dtype, elements, lanes=len(elements))


def splat(value: Expr, lanes: int) -> Expr:
    """Broadcast a scalar to a vector. One that has these lanes already stays as it is."""
    return value if value.lanes == lanes else ir.Vector(value.dtype, (value,), lanes=lanes)


def byte_dot(left: DType, a: Expr, b: Expr, total: Expr) -> Expr:
    """Add to each int32 of `total` the dot product of that lane of `a` and of `b`.

    A lane of `b` is four or two int8s. One of `a` is an int32 of as many equal parts, with values
    of type `left`.
    """
    return Apply(DType.INT32, BYTE_DOTS[left], (a, b, total), lanes=total.lanes)


def small_byte_dot(a: Expr, b: Expr, total: Expr) -> Expr:
    """As `byte_dot`, on any CPU with four bytes in each lane. Those of `a` are from 0 to 127."""
    return Apply(DType.INT32, SMALL_BYTE_DOT, (a, b, total), lanes=total.lanes)


def bfloat16_dot(a: Expr, b: Expr, total: Expr) -> Expr:
    """Add to each float32 of `total` the dot product of two bfloat16s in an int32 of each."""
    return Apply(DType.FLOAT32, BFLOAT16_DOT, (a, b, total), lanes=total.lanes)


def shuffle(vectors: tuple[Expr, ...], picks: tuple[int, ...]) -> Expr:
    """Pick lanes of one or two vectors. A single pick gives a scalar."""
    return ir.Shuffle(vectors[0].dtype, vectors, picks, lanes=len(picks))
