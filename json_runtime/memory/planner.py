"""The memory planner: offsets in one arena for blocks whose lifetimes are known.

Blocks are placed one by one, each at the lowest offset that is free for all its life, in order of
bytes times lifetime. Those that end above the lower bound gain priority, and another round starts.

Blocks of open sizes are planned so at a few trial sizes, and only the order in which they lie on
top of each other is kept. Their offsets are then sums and maxima of their sizes.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import TypeAlias, TypeVar

from core_ir.errors import RunError
from json_runtime.format.program import (
    Body,
    Control,
    Input,
    Output,
    Program,
    Register,
    Scratch,
    Straight,
    buffers_of,
)
from json_runtime.format.sizes import SizeResolver, symbols_in
from json_runtime.system.allocation import align_up

T = TypeVar("T", bound=Hashable)

_PROMOTION = 1.3
_MAX_ROUNDS = 64
_MAX_PLACEMENTS = 60_000
"""Over all rounds but the first, so that a huge program costs little more than one round."""
_TRIAL_SIZES = (128, 8, 2048)
"""What every symbol is in each trial."""
_TRIAL_ROUNDS = 8
_GOOD_ENOUGH = 1.05
"""An order that is this near to the lower bound in every trial ends the search."""

Stacking: TypeAlias = Sequence[tuple[int, Sequence[int]]]
"""Blocks by their indices, lowest first, each with those that it rests on."""


@dataclass(frozen=True)
class Block:
    """Memory that is in use from step `first` to step `last`, both included."""

    nbytes: int
    alignment: int
    first: int
    last: int

    @property
    def padded_bytes(self) -> int:
        return align_up(self.nbytes, self.alignment)


@dataclass(frozen=True)
class MemoryPlan:
    offsets: tuple[int, ...]
    nbytes: int


def lifetimes(steps: Iterable[Iterable[T]]) -> dict[T, tuple[int, int]]:
    """Liveness analysis: for each thing that the steps use, the first and the last that does."""
    spans: dict[T, tuple[int, int]] = {}
    for step, things in enumerate(steps):
        for thing in things:
            spans[thing] = (spans[thing][0] if thing in spans else step, step)
    return spans


def register_lives(
    program: Program, body: Body, parts: Sequence[Sequence[Straight] | Control]
) -> list[tuple[list[int], list[int]]]:
    """Liveness of the inputs, outputs and registers of a body that is divided into `parts`.

    For each part, and then for the results: those that it is the first to name, and the last.
    """

    def named(positions: Iterable[int]) -> list[int]:
        roots = map(program.root, positions)
        return [i for i in roots if isinstance(program.buffers[i], Input | Output | Register)]

    groups = ([part] if isinstance(part, Control) else part for part in parts)
    steps = [body.params, *((i for each in g for i in buffers_of(each)) for g in groups)]
    lives: list[tuple[list[int], list[int]]] = [([], []) for _ in range(len(steps) + 1)]
    for position, (first, last) in lifetimes(map(named, [*steps, body.results])).items():
        lives[first][0].append(position)
        lives[last or 1][1].append(position)
    return lives[1:]


def peak_bytes(blocks: Sequence[Block]) -> int:
    """The largest sum of bytes alive at once, which no plan can beat."""
    changes = [0] * (_step_count(blocks) + 1)
    for block in blocks:
        changes[block.first] += block.padded_bytes
        changes[block.last + 1] -= block.padded_bytes
    return max(accumulate(changes))


def plan_memory(blocks: Sequence[Block], rounds: int = _MAX_ROUNDS) -> MemoryPlan:
    """Place blocks so that no two that are alive at the same step overlap."""
    bound = peak_bytes(blocks)
    priorities = [float(block.padded_bytes * (block.last - block.first + 1)) for block in blocks]
    best = plan = _place(blocks, priorities)
    for _ in range(min(rounds, _MAX_PLACEMENTS // max(len(blocks), 1))):
        if best.nbytes <= bound:
            break
        for i, block in enumerate(blocks):
            if plan.offsets[i] + block.padded_bytes > bound:
                priorities[i] *= _PROMOTION
        plan = _place(blocks, priorities)
        best = min(best, plan, key=lambda candidate: candidate.nbytes)
    return best


def stacking_of(blocks: Sequence[Block], plan: MemoryPlan) -> Stacking:
    """Find how a plan lays blocks on top of each other."""
    tops, stacking = [-1] * _step_count(blocks), []
    for i in sorted(range(len(blocks)), key=plan.offsets.__getitem__):
        life = slice(blocks[i].first, blocks[i].last + 1)
        stacking.append((i, sorted(set(tops[life]) - {-1})))
        tops[life] = [i] * (life.stop - life.start)
    return stacking


def restack(blocks: Sequence[Block], stacking: Stacking) -> MemoryPlan:
    """Place blocks on top of each other as they lie in a plan for other sizes."""
    offsets, ends = [0] * len(blocks), [0] * len(blocks)
    for i, below in stacking:
        offsets[i] = align_up(max((ends[j] for j in below), default=0), blocks[i].alignment)
        ends[i] = offsets[i] + blocks[i].padded_bytes
    return MemoryPlan(tuple(offsets), max(ends, default=0))


def best_stacking(trials: Sequence[Sequence[Block]]) -> Stacking:
    """Find the order that wastes least in its worst trial. Each has the same blocks, resized."""
    bounds = list(map(peak_bytes, trials))
    candidates = []
    for blocks in trials:
        stacking = stacking_of(blocks, plan_memory(blocks, _TRIAL_ROUNDS))
        waste = max(restack(t, stacking).nbytes / b for t, b in zip(trials, bounds, strict=True))
        candidates.append((waste, stacking))
        if waste <= _GOOD_ENOUGH:
            break
    return min(candidates, key=lambda candidate: candidate[0])[1]


@dataclass(frozen=True)
class ArenaLayout:
    offsets: Mapping[int, int]
    """By the buffer's position."""
    arenas: Mapping[str, int]
    """The bytes that each device needs."""


class ArenaPlanner:
    """Plans the scratch buffers of one basic block. Each is live for as long as any view of it."""

    def __init__(self, program: Program, basic_block: Sequence[Straight]) -> None:
        self.scratch: dict[str, dict[int, Scratch]] = {}
        """By device and position. A block's index is its buffer's place here."""
        self._spans = lifetimes(map(program.root, buffers_of(each)) for each in basic_block)
        for position in self._spans:
            if isinstance(buffer := program.buffers[position], Scratch):
                self.scratch.setdefault(buffer.device, {})[position] = buffer
        self._stackings: dict[str, Stacking | None] = {}

    def blocks(self, device: str, sizes: SizeResolver) -> list[Block]:
        return self._blocks(device, sizes.nbytes)

    def stacking(self, device: str) -> Stacking | None:
        """The one order for a device's buffers at any sizes, or None if no size is open."""
        if device not in self._stackings:
            symbols = symbols_in(size for b in self.scratch[device].values() for size in b.shape)
            trials = [
                self._blocks(device, partial(_trial_bytes, SizeResolver(dict.fromkeys(symbols, n))))
                for n in (_TRIAL_SIZES if symbols else ())
            ]
            self._stackings[device] = best_stacking(trials) if trials else None
        return self._stackings[device]

    def place(self, sizes: SizeResolver) -> ArenaLayout:
        offsets: dict[int, int] = {}
        arenas = {}
        for device, positions in self.scratch.items():
            plan = self.plan(device, sizes)
            offsets.update(zip(positions, plan.offsets, strict=True))
            arenas[device] = plan.nbytes
        return ArenaLayout(offsets, arenas)

    def plan(self, device: str, sizes: SizeResolver) -> MemoryPlan:
        blocks, stacking = self.blocks(device, sizes), self.stacking(device)
        return plan_memory(blocks) if stacking is None else restack(blocks, stacking)

    def _blocks(self, device: str, nbytes: Callable[[Scratch], int]) -> list[Block]:
        return [
            Block(nbytes(buffer), buffer.alignment, *self._spans[position])
            for position, buffer in self.scratch.get(device, {}).items()
        ]


def _trial_bytes(sizes: SizeResolver, buffer: Scratch) -> int:
    """A buffer's bytes at trial sizes. One that those do not suit still needs a place."""
    with suppress(RunError):
        return max(sizes.nbytes(buffer), 1)
    return 1


def stored_layout(program: Program) -> ArenaLayout:
    """The offsets and arenas that link stored in a static program."""
    offsets = {i: b.offset for i, b in enumerate(program.buffers) if isinstance(b, Scratch)}
    return ArenaLayout(offsets, program.arenas)


def _step_count(blocks: Sequence[Block]) -> int:
    return max((block.last + 1 for block in blocks), default=0)


def _place(blocks: Sequence[Block], priorities: Sequence[float]) -> MemoryPlan:
    occupancy = _Occupancy(_step_count(blocks))
    offsets, nbytes = [0] * len(blocks), 0
    for i in sorted(range(len(blocks)), key=lambda i: (-priorities[i], blocks[i].first)):
        if size := blocks[i].padded_bytes:
            offsets[i] = occupancy.lowest_free(blocks[i])
            occupancy.take(blocks[i], offsets[i])
            nbytes = max(nbytes, offsets[i] + size)
    return MemoryPlan(tuple(offsets), nbytes)


class _Occupancy:
    """Which addresses are taken when, as a segment tree over the steps.

    Two lifetimes overlap if one starts within the other. So each node of the tree knows the
    addresses of the blocks that start in its span, and of those that live through all of it. A
    set of addresses is a sorted list, start, end, start, end, in which neighbours are merged.
    """

    def __init__(self, steps: int) -> None:
        self._leaves = 1 << steps.bit_length()
        self._starting: defaultdict[int, list[int]] = defaultdict(list)
        self._spanning: defaultdict[int, list[int]] = defaultdict(list)

    def lowest_free(self, block: Block) -> int:
        sets = [self._starting.get(node) for node in self._nodes_covering(block)]
        sets += [self._spanning.get(node) for node in self._nodes_above(block.first)]
        offset, size = 0, block.padded_bytes
        for start, end in sorted(r for s in sets if s for r in zip(s[::2], s[1::2], strict=True)):
            if offset + size <= start:
                break
            offset = max(offset, align_up(end, block.alignment))
        return offset

    def take(self, block: Block, offset: int) -> None:
        end = offset + block.padded_bytes
        for node in self._nodes_above(block.first):
            _add_range(self._starting[node], offset, end)
        for node in self._nodes_covering(block):
            _add_range(self._spanning[node], offset, end)

    def _nodes_above(self, step: int) -> Iterator[int]:
        leaf = self._leaves + step
        return (leaf >> level for level in range(leaf.bit_length()))

    def _nodes_covering(self, block: Block) -> Iterator[int]:
        """The fewest nodes whose spans make up the block's lifetime."""
        low, high = self._leaves + block.first, self._leaves + block.last + 1
        while low < high:
            if low % 2:
                yield low
            if high % 2:
                yield high - 1
            low, high = (low + 1) // 2, high // 2


def _add_range(edges: list[int], start: int, end: int) -> None:
    left, right = bisect_left(edges, start), bisect_right(edges, end)
    # At an odd position, the new edge lies inside a range that is already there.
    edges[left:right] = [start, end][left % 2 : 2 - right % 2]
