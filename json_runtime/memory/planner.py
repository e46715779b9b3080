"""The memory planner: offsets in one arena for blocks whose lifetimes are known.

Blocks are placed one by one, each at the lowest offset that is free for all its life, in order of
bytes times lifetime. Those that end above the lower bound gain priority, and another round starts.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar

from json_runtime.format.program import Program, Scratch, Straight, buffers_of
from json_runtime.format.sizes import SizeResolver
from json_runtime.system.allocation import align_up

T = TypeVar("T", bound=Hashable)

_PROMOTION = 1.3
_MAX_ROUNDS = 64
_MAX_PLACEMENTS = 60_000
"""Over all rounds but the first, so that a huge program costs little more than one round."""
_PRECEDENTS = 4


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


def peak_bytes(blocks: Sequence[Block]) -> int:
    """The largest sum of bytes alive at once, which no plan can beat."""
    changes = [0] * (_step_count(blocks) + 1)
    for block in blocks:
        changes[block.first] += block.padded_bytes
        changes[block.last + 1] -= block.padded_bytes
    return max(accumulate(changes))


def plan_memory(blocks: Sequence[Block]) -> MemoryPlan:
    """Place blocks so that no two that are alive at the same step overlap."""
    bound = peak_bytes(blocks)
    priorities = [float(block.padded_bytes * (block.last - block.first + 1)) for block in blocks]
    best = plan = _place(blocks, priorities)
    for _ in range(min(_MAX_ROUNDS, _MAX_PLACEMENTS // max(len(blocks), 1))):
        if best.nbytes <= bound:
            break
        for i, block in enumerate(blocks):
            if plan.offsets[i] + block.padded_bytes > bound:
                priorities[i] *= _PROMOTION
        plan = _place(blocks, priorities)
        best = min(best, plan, key=lambda candidate: candidate.nbytes)
    return best


def restack(blocks: Sequence[Block], like: MemoryPlan) -> MemoryPlan:
    """Place blocks on top of each other as they lie in a plan for other sizes, in far less time."""
    heights, offsets = [0] * _step_count(blocks), [0] * len(blocks)
    for i in sorted(range(len(blocks)), key=like.offsets.__getitem__):
        block = blocks[i]
        life = slice(block.first, block.last + 1)
        offsets[i] = align_up(max(heights[life]), block.alignment)
        heights[life] = [offsets[i] + block.padded_bytes] * (life.stop - life.start)
    return MemoryPlan(tuple(offsets), max(heights, default=0))


@dataclass(frozen=True)
class ArenaLayout:
    offsets: Mapping[int, int]
    """By the buffer's position."""
    arenas: Mapping[str, int]
    """The bytes that each device needs."""


class ArenaPlanner:
    """Plans the scratch buffers of one basic block. Each is live for as long as any view of it."""

    def __init__(self, program: Program, basic_block: Sequence[Straight]) -> None:
        self._scratch: dict[str, dict[int, tuple[Scratch, tuple[int, int]]]] = {}
        spans = lifetimes(map(program.root, buffers_of(instruction)) for instruction in basic_block)
        for position, span in spans.items():
            if isinstance(buffer := program.buffers[position], Scratch):
                self._scratch.setdefault(buffer.device, {})[position] = buffer, span
        self._precedents: dict[str, deque[tuple[MemoryPlan, int]]] = defaultdict(
            lambda: deque(maxlen=_PRECEDENTS)
        )
        """The latest plans that were searched for, each with its lower bound."""

    def blocks(self, device: str, sizes: SizeResolver) -> list[Block]:
        return [
            Block(sizes.nbytes(buffer), buffer.alignment, *span)
            for buffer, span in self._scratch.get(device, {}).values()
        ]

    def place(self, sizes: SizeResolver) -> ArenaLayout:
        offsets: dict[int, int] = {}
        arenas = {}
        for device, positions in self._scratch.items():
            plan = self._plan(device, self.blocks(device, sizes))
            offsets.update(zip(positions, plan.offsets, strict=True))
            arenas[device] = plan.nbytes
        return ArenaLayout(offsets, arenas)

    def _plan(self, device: str, blocks: Sequence[Block]) -> MemoryPlan:
        """Reuse an earlier plan's order if it comes as near to the lower bound, or else search."""
        bound = peak_bytes(blocks)
        for precedent, its_bound in self._precedents[device]:
            if (plan := restack(blocks, precedent)).nbytes * its_bound <= precedent.nbytes * bound:
                return plan
        plan = plan_memory(blocks)
        if bound:
            self._precedents[device].appendleft((plan, bound))
        return plan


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
