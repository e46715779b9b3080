"""Planning the scratch buffers of one basic block: at link if it is static, and else as it runs."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from json_runtime.format.program import Program, Scratch, Straight, buffers_of
from json_runtime.format.sizes import SizeResolver
from json_runtime.memory.planner import (
    Block,
    MemoryPlan,
    lifetimes,
    peak_bytes,
    plan_memory,
    restack,
)

_PRECEDENTS = 4


@dataclass(frozen=True)
class ArenaLayout:
    offsets: Mapping[int, int]
    """By the buffer's position."""
    arenas: Mapping[str, int]
    """The bytes that each device needs."""


class ArenaPlanner:
    """For one basic block. A scratch buffer is alive for as long as any view of it is."""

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
        """Follow a precedent if that comes as near to the lower bound as the precedent did."""
        bound = peak_bytes(blocks)
        for precedent, its_bound in self._precedents[device]:
            if (plan := restack(blocks, precedent)).nbytes * its_bound <= precedent.nbytes * bound:
                return plan
        plan = plan_memory(blocks)
        if bound:
            self._precedents[device].appendleft((plan, bound))
        return plan


def stored_layout(program: Program) -> ArenaLayout:
    """That of a static program."""
    offsets = {i: b.offset for i, b in enumerate(program.buffers) if isinstance(b, Scratch)}
    return ArenaLayout(offsets, program.arenas)
