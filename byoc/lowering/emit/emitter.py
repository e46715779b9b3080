"""Turns elements of tensors into loop IR.

Schedules decide the loops, and ask here for the element at an index. Vectors need no pass of their
own: an index that holds the lane symbol gives a vector, with a contiguous load where the algebra
shows a stride of one, loads and shuffles where the lanes lie close together, and else lane by lane.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from operator import add, and_, mul

from byoc.generated import Argument
from byoc.lowering.analysis.tensor_graph import symbols_used
from byoc.lowering.emit.storage import BufferLayout, Storage, through_view
from byoc.lowering.emit.totals import Totals
from core_ir.compute import Checked, Computed, Read, Reduce, Tensor, Weights
from core_ir.dim import (
    Atom,
    Dim,
    Symbol,
    bounds,
    minimum,
    product,
    proves_at_most,
    proves_within,
    stride,
    substitute,
    symbols,
    terms,
)
from core_ir.expr import Apply, Expr, IndexValue, Scalar, apply, as_expr, select
from core_ir.loops.builder import LoopBuilder, shuffle, splat, vector
from core_ir.loops.ir import Allocate, Buffer, Fail, Load, Prefetch, Store
from core_ir.types import DType, Shape

Position = Mapping[Symbol, Dim]
"""The values of a definition's axes."""

_NO_LANE = Symbol("no_lane", 1)
_MOST_SHUFFLED = 8
"""Lanes that are spread over more vectors than this are loaded one by one."""


class Emitter(LoopBuilder):
    """Builds the body of one kernel, and notes which memory it reads."""

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self.storage = storage
        self.buffers: dict[Argument, Buffer] = {}
        self._allocated: dict[Argument, Buffer] = {}
        self.accesses: list[tuple[BufferLayout, Dim]] = []
        self.index_values: list[Dim] = []
        """The indices that were computed with, or tested, as opposed to loaded at."""
        self.read_elsewhere: set[Argument] = set()
        """What was read at another offset than the one that the next store wrote to."""
        self._accesses_stored = 0
        self.width = 1
        self._lane = _NO_LANE
        self._active: Dim = 1
        self._given: dict[Tensor, Callable[[], Expr]] = {}

    @contextmanager
    def lanes(self, width: int, active: Dim) -> Iterator[Dim]:
        """Work on vectors, of which the first `active` lanes count. Yields the lane's index."""
        if width == 1:
            yield 0
            return
        self.width, self._active, self._lane = width, active, Symbol("lane", active)
        with self.scope():
            yield self._lane.dim
        self.width, self._active, self._lane = 1, 1, _NO_LANE

    @contextmanager
    def given(self, values: Mapping[Tensor, Callable[[], Expr]]) -> Iterator[None]:
        """Take the elements of these tensors, at whatever index, from the schedule."""
        before, self._given = self._given, {**self._given, **values}
        with self.scope():
            yield
        self._given = before

    def element(self, tensor: Tensor, index: Shape) -> Expr:
        """The element of `tensor` at `index`: loaded if it is in memory, and else computed here."""
        return self.shared((tensor, index), lambda: self._compute_element(tensor, index))

    def read(
        self, tensor: Tensor, index: Shape, outside: Scalar | None, safe: Collection[int] = ()
    ) -> Expr:
        """An element, or `outside` where the index is out of range. `safe` axes need no test."""
        if outside is None:
            return self.element(tensor, index)
        fill = as_expr(outside, tensor.dtype)
        limits = [(i, tensor.shape[axis]) for axis, i in enumerate(index) if axis not in safe]
        if any(proves_at_most(i, -1) or proves_at_most(dim, i) for i, dim in limits):
            return fill
        layout, offset = self.storage.locate(tensor, index)
        if self._varies(*index) and not self._can_mask(offset):
            return self._by_lane(
                lambda at: self.read(tensor, tuple(substitute(i, at) for i in index), outside, safe)
            )
        if (inside := self.within(limits)) is None:
            return self.load(layout, offset)
        inside = self.let(inside)
        value = self.load(layout, offset, inside)
        return value if outside == 0 else select(inside, value, fill)

    def within(self, limits: Sequence[tuple[Dim, Dim]]) -> Expr | None:
        """The test that each index lies in range of its extent, or None where that is certain."""
        tests = [self._integer(i) >= 0 for i, _ in limits if not proves_at_most(0, i)]
        tests += [self._integer(i - n) < 0 for i, n in limits if not proves_at_most(i + 1, n)]
        return reduce(and_, tests) if tests else None

    def load(self, layout: BufferLayout, offset: Dim, mask: Expr | None = None) -> Expr:
        """Load at an offset: a scalar, a contiguous vector or a gather, as its stride decides."""
        self.accesses.append((layout, offset))
        buffer, step = self.buffer(layout), stride(offset, self._lane)
        if step == 0:
            return Load(buffer.dtype, buffer, offset, mask)
        if step != 1 and (distances := self._close_lanes(offset)):
            return self._shuffled_load(buffer, self._in_lane(offset, 0), distances, mask)
        if step != 1:
            return self._by_lane(lambda at: Load(buffer.dtype, buffer, substitute(offset, at)))
        if (live := self.live_lanes()) is not None:
            mask = live if mask is None else live & mask
        return Load(buffer.dtype, buffer, self._in_lane(offset, 0), mask, lanes=self.width)

    def store(self, layout: BufferLayout, index: Shape, value: Expr) -> None:
        """Store the live lanes of a value: as one vector if they are contiguous, or else singly."""
        buffer, offset = self.buffer(layout), layout.offset(index)
        recent, self._accesses_stored = self.accesses[self._accesses_stored :], len(self.accesses)
        self.read_elsewhere.update(read.argument for read, at in recent if at != offset)
        value = splat(value, self.width)
        if self.width == 1 or stride(offset, self._lane) == 1:
            self.emit(Store(buffer, self._in_lane(offset, 0), value, self.live_lanes()))
            return
        value = self.let(value)
        for lane in range(min(self.width, bounds(self._active)[1])):
            with self.when(self.within([(lane, self._active)])):
                self.emit(Store(buffer, self._in_lane(offset, lane), shuffle((value,), (lane,))))

    def prefetch(self, layout: BufferLayout, offset: Dim) -> None:
        """Ask for the cache line of the first lane's element."""
        self.emit(Prefetch(self.buffer(layout), self._in_lane(offset, 0)))

    def buffer(self, layout: BufferLayout) -> Buffer:
        """The kernel's buffer for some memory. Its first use makes it an argument."""
        fresh = Buffer(f"b{len(self.buffers)}", layout.type.dtype)
        return self._allocated.get(layout.argument) or self.buffers.setdefault(
            layout.argument, fresh
        )

    def allocate(self, layout: BufferLayout) -> None:
        """Put a buffer on the stack until this block ends, and not among the kernel's arguments."""
        buffer = Buffer(f"local{len(self._allocated)}", layout.type.dtype)
        self._allocated[layout.argument] = buffer
        self.emit(Allocate(buffer, bounds(layout.type.size)[1]))

    def live_lanes(self) -> Expr | None:
        """The mask of the lanes that count, or None if all do."""
        if self._active == self.width:
            return None
        return self.shared(
            ("live", self.width, self._active),
            lambda: self._lane_numbers(DType.INT32) < as_expr(self._active, DType.INT32),
        )

    def across_lanes(self, combiner: str, vectors: Sequence[Expr]) -> list[Expr]:
        """Reduce each vector horizontally, to a scalar."""
        folded = self.folded_lanes(combiner, vectors)
        if folded[0].lanes == 1:
            return folded
        totals = [self.let(vector) for vector in folded]
        return [shuffle((v,), (n,)) for v in totals for n in range(len(vectors) // len(totals))]

    def folded_lanes(self, combiner: str, vectors: Sequence[Expr]) -> list[Expr]:
        """Reduce each vector to one lane, by halves. Halves of two vectors share a register."""
        each = vectors[0].lanes
        while (half := each // 2) > 0:
            pairs = [tuple(map(self.let, vectors[n : n + 2])) for n in range(0, len(vectors), 2)]
            lanes = range(len(pairs[0]) * vectors[0].lanes)
            halves = [tuple(n for n in lanes if n % each // half == side) for side in (0, 1)]
            vectors = [apply(combiner, *(shuffle(pair, h) for h in halves)) for pair in pairs]
            each = half
        return list(vectors)

    def within_groups(self, combiner: str, value: Expr, size: int) -> Expr:
        """Give each lane the total of its group of `size` neighbours, by a butterfly."""
        while (size := size // 2) > 0:
            value = self.let(value)
            partners = tuple(lane ^ size for lane in range(value.lanes))
            value = apply(combiner, value, shuffle((value,), partners))
        return value

    def _close_lanes(self, offset: Dim) -> list[int]:
        """How far each live lane lies from the first, if all lie within a few vectors."""
        first, distances = self._in_lane(offset, 0), [0]
        for lane in range(1, min(self.width, bounds(self._active)[1])):
            if not isinstance(distance := self._in_lane(offset, lane) - first, int):
                return []
            distances.append(distance)
            if max(distances) - min(distances) >= _MOST_SHUFFLED * self.width:
                return []
        vectors = (max(distances) - min(distances)) // self.width + 1
        return distances if 2 * vectors <= len(distances) else []

    def _can_mask(self, offset: Dim) -> bool:
        """Whether a load at `offset` takes a mask of lanes: it is of vectors, and repeats none."""
        if stride(offset, self._lane) == 1:
            return True
        distances = self._close_lanes(offset)
        return len(set(distances)) == len(distances) > 0

    def _shuffled_load(
        self, buffer: Buffer, first: Dim, distances: list[int], mask: Expr | None
    ) -> Expr:
        """Load the vectors that span the lanes, and pick from them. Nothing beyond is touched."""
        width, low, end = self.width, min(distances), max(distances) + 1
        if not isinstance(self._active, int) and (live := self.live_lanes()) is not None:
            mask = live if mask is None else live & mask
        if mask is None and end - low < width:
            mask = as_expr(True, DType.BOOL)
        value, none = None, splat(as_expr(False, DType.BOOL), width)
        for start in (min(n, max(end - width, low)) for n in range(low, end, width)):
            places, wanted = range(start, start + width), None
            if mask is not None:
                readers = tuple(distances.index(n) if n in distances else width for n in places)
                wanted = shuffle((splat(mask, width), none), readers)
            part = self.let(Load(buffer.dtype, buffer, first + start, wanted, lanes=width))
            picks = [width + n - start if n in places else lane for lane, n in enumerate(distances)]
            picks += picks[-1:] * (width - len(picks))
            value = shuffle((part if value is None else value, part), tuple(picks))
        assert value is not None
        return value

    def _compute_element(self, tensor: Tensor, index: Shape) -> Expr:
        if tensor in self._given:
            return self._given[tensor]()
        if isinstance(tensor, Weights) and tensor.type.size == 1:
            self.storage.baked.add(tensor.constant.name)
            return as_expr(tensor.constant.data.item(), tensor.dtype)
        if layout := self.storage.find(tensor):
            return self.load(layout, layout.offset(index))
        if isinstance(tensor, Computed):
            return self._evaluate(tensor.body, dict(zip(tensor.axes, index, strict=True)), {})
        return self.element(*through_view(tensor, index))

    def _evaluate(self, expr: Expr, at: Position, done: dict[Expr, Expr]) -> Expr:
        if expr not in done:
            done[expr] = self._translate(expr, at, done)
        return done[expr]

    def _translate(self, expr: Expr, at: Position, done: dict[Expr, Expr]) -> Expr:
        """Turn an expression of a definition into loop IR, with its axes at `at`."""
        if self._needs_scalars(expr, at):
            return self._by_lane(
                lambda lane: self._evaluate(
                    expr, {axis: substitute(i, lane) for axis, i in at.items()}, {}
                )
            )
        match expr:
            case Apply():
                arguments = tuple(self._evaluate(a, at, done) for a in expr.arguments)
                lanes = max(argument.lanes for argument in arguments)
                return Apply(expr.dtype, expr.function, arguments, lanes=lanes)
            case IndexValue():
                return self._integer(substitute(expr.dim, at))
            case Read():
                index = [
                    self._evaluate(i, at, done) if isinstance(i, Expr) else substitute(i, at)
                    for i in expr.index
                ]
                return self._indirect_read(expr, index)
            case Checked():
                with self.when(self._in_any_lane(~self._evaluate(expr.condition, at, done))):
                    self.emit(Fail(expr.message))
                return self._evaluate(expr.value, at, done)
            case Reduce():
                return self._serial_reduction(expr, at)
        return expr

    def _indirect_read(self, read: Read, index: Sequence[Dim | Expr]) -> Expr:
        """Read at an index that may have data in it. Vectors of that are gathered lane by lane."""
        if all(not isinstance(i, Expr) or i.lanes == 1 for i in index):
            pairs = zip(index, read.tensor.shape, strict=True)
            named = tuple(self.index(i, n) if isinstance(i, Expr) else i for i, n in pairs)
            return self.read(read.tensor, named, read.outside, _safe_axes(read))
        live = self.live_lanes()
        settled = [
            self.let(splat(i if live is None else select(live, i, 0), self.width))
            if isinstance(i, Expr)
            else i
            for i in index
        ]

        def in_lane(lane: int) -> Expr:
            last = minimum(lane, self._active - 1)
            scalars = [
                shuffle((i,), (lane,)) if isinstance(i, Expr) else self._in_lane(i, last)
                for i in settled
            ]
            return self.let(self._indirect_read(read, scalars))

        values = [in_lane(lane) for lane in range(min(self.width, bounds(self._active)[1]))]
        return vector(*values, *values[-1:] * (self.width - len(values)))

    def _serial_reduction(self, expr: Reduce, at: Position) -> Expr:
        lanes = self.width if self._depends_on_lane(expr, at) else 1
        sizes = [bounds(substitute(axis.extent or 0, at))[1] for axis in expr.axes]
        totals = Totals(self, expr.combiner, expr.dtype, product(sizes), lanes=lanes)
        with ExitStack() as loops:
            inner = dict(at)
            for depth, axis in enumerate(expr.axes):
                extent, each = substitute(axis.extent or 0, inner), product(sizes[depth + 1 :])
                inner[axis] = loops.enter_context(totals.loop(extent, each))
            totals.add(0, self._evaluate(expr.body, inner, {}))
        return totals.finish()[0]

    def _needs_scalars(self, expr: Expr, at: Position) -> bool:
        """Whether to go lane by lane, since a loop's bound varies."""
        axes = expr.axes if isinstance(expr, Reduce) else ()
        return self._varies(*(substitute(axis.extent or 0, at) for axis in axes))

    def _in_any_lane(self, condition: Expr) -> Expr:
        if condition.lanes > 1 and (live := self.live_lanes()) is not None:
            condition &= live
        return self.across_lanes("or", [condition])[0]

    def _depends_on_lane(self, expr: Expr, at: Position) -> bool:
        return self._varies(*(at.get(axis, 0) for axis in symbols_used(expr)))

    def _varies(self, *dims: Dim) -> bool:
        return self._lane in symbols(*dims)

    def _integer(self, dim: Dim) -> Expr:
        """The value of an index as an int64, which is a vector if it depends on the lane."""
        self.index_values.append(dim)
        step = stride(dim, self._lane)
        if step is None:
            return reduce(add, (reduce(mul, map(self._atom, m), as_expr(c)) for m, c in terms(dim)))
        first = as_expr(self._in_lane(dim, 0))
        return first if step == 0 else first + self._lane_numbers(DType.INT64) * step

    def _atom(self, atom: Atom) -> Expr:
        """The value of a factor of an index. Only a division goes lane by lane."""
        if isinstance(atom, Symbol):
            return self._integer(atom.dim)
        left, right = atom.left, atom.right
        if atom.kind != "//":
            return apply(atom.kind, self._integer(left), self._integer(right))
        if not self._varies(left, right):
            return as_expr(left // right)
        return self._by_lane(lambda at: as_expr(substitute(left, at) // substitute(right, at)))

    def _lane_numbers(self, dtype: DType) -> Expr:
        return vector(*(as_expr(lane, dtype) for lane in range(self.width)))

    def _in_lane(self, dim: Dim, lane: Dim) -> Dim:
        return substitute(dim, {self._lane: lane})

    def _by_lane(self, scalar: Callable[[Position], Expr]) -> Expr:
        """Build a vector from a scalar for each lane. Dead lanes repeat the last live one."""
        lanes = [minimum(lane, self._active - 1) for lane in range(self.width)]
        values = {lane: self.let(scalar({self._lane: lane})) for lane in dict.fromkeys(lanes)}
        return vector(*(values[lane] for lane in lanes))


def _safe_axes(read: Read) -> list[int]:
    """The axes along which a padded read is always in range.

    That is easier to prove of a definition's own axes than of the loops that they become.
    """
    limits = zip(read.index, read.tensor.shape, strict=True) if read.outside is not None else ()
    return [n for n, (i, dim) in enumerate(limits) if isinstance(i, Expr) or proves_within(i, dim)]
