"""Operator fusion: which tensors are written to memory, and which are computed in another's kernel.

Views cost nothing: every reader indexes through them. An accumulation takes the elementwise work
that follows it as its epilogue. All else joins the kernel of its readers where that repeats no
work, so a softmax or a normalisation becomes one kernel that makes a few passes over each row.
"""

import heapq
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from byoc.lowering.analysis.tensor_graph import (
    Accumulation,
    Contraction,
    as_accumulation,
    is_pointwise,
    is_pointwise_read,
    is_view,
    permutation,
    readers_of,
    reduced_axes,
    reduces,
)
from core_ir.compute import (
    Computed,
    Joined,
    Placeholder,
    Procedure,
    Reshaped,
    Tensor,
    Weights,
    stages,
)
from core_ir.dim import proves_at_most
from core_ir.shapes import reshape_groups
from core_ir.types import Shape

MAX_MEMBERS = 48
"""Bounds a kernel's size."""
MAX_DEPTH = 24
"""Bounds the chains of members and views in a kernel, which are emitted by recursion."""


@dataclass(frozen=True)
class Rows:
    """An iteration space, of which some axes are reduced."""

    shape: Shape
    axes: tuple[int, ...]


@dataclass(eq=False)
class FusionGroup:
    """The tensors of one kernel, in order. Only the last, its root, is written to memory."""

    members: list[Tensor]
    accumulation: Accumulation | None = None
    rows: Rows | None = None
    aligned: set[Tensor] = field(default_factory=set)
    """The members that are needed only at the index that the loops are at."""
    wanted_order: tuple[int, ...] | None = None
    """The order in memory that would make the transposition which reads the root a no-op."""
    before: tuple["FusionGroup", ...] = ()
    """The groups that run in the same kernel, a strip of rows at a time."""

    @property
    def root(self) -> Tensor:
        return self.members[-1]

    @property
    def contraction(self) -> Contraction | None:
        return first if isinstance(first := self.members[0], Contraction) else None

    @property
    def reads_often(self) -> bool:
        """Whether its kernel reads an element many times, so that every source must be stored."""
        return bool(self.accumulation or self.contraction)


@dataclass(frozen=True)
class _Use:
    """One read of a tensor: by whom, whether at the loops' own index, and whether from memory."""

    reader: Tensor
    is_aligned: bool
    must_be_stored: bool
    is_padded: bool = False


def fuse(outputs: Sequence[Tensor], *, saves_memory: bool = False) -> list[FusionGroup]:
    """Group all that `outputs` need into kernels, in an order in which they can run.

    If it `saves_memory`, weights are dequantised at each read, however often that repeats.
    """
    order = [tensor for tensor in stages(outputs) if not isinstance(tensor, Placeholder)]
    kept = set(outputs)
    group_of = _epilogues(order, kept)
    rows = _row_spaces(order)
    decoded = _decoded_weights(order) if saves_memory else set()
    uses: dict[Tensor, list[_Use]] = {}
    depths: dict[Tensor, int] = {}
    for tensor in reversed(order):
        own_uses, depth = uses.get(tensor, []), depths.get(tensor, 0)
        is_free = tensor not in kept and tensor not in group_of and depth < MAX_DEPTH
        if is_free and is_view(tensor):
            (source,) = tensor.sources
            made = [(source, replace(use, is_aligned=False)) for use in own_uses]
        elif is_free and tensor in decoded and not any(use.is_padded for use in own_uses):
            for group in dict.fromkeys(group_of[use.reader] for use in own_uses):
                group.members.insert(0, tensor)
            made = [(s, replace(use, is_aligned=False)) for s in tensor.sources for use in own_uses]
        else:
            if is_free and _fuse_into_readers(tensor, own_uses, group_of, rows.get(tensor)):
                group_of[tensor] = group_of[own_uses[0].reader]
                group_of[tensor].members.insert(0, tensor)
            elif tensor not in group_of:
                own_rows = rows.get(tensor) if reduced_axes(tensor) else None
                group_of[tensor] = FusionGroup([tensor], rows=own_rows, aligned={tensor})
            depth = 0 if group_of[tensor].root is tensor else depth
            made = _uses_by(tensor, group_of[tensor])
        for source, use in made:
            uses.setdefault(source, []).append(use)
            depths[source] = max(depths.get(source, 0), depth + 1)
    return [
        group_of[tensor]
        for tensor in order
        if tensor in group_of and group_of[tensor].root is tensor
    ]


def _decoded_weights(order: Sequence[Tensor]) -> set[Tensor]:
    """The float tensors of which each element is worked out from a few of the weights'."""
    found: set[Tensor] = set()
    for tensor in order:
        is_cheap = is_view(tensor) or (
            isinstance(tensor, Computed)
            and tensor.dtype.is_float
            and not reduces(tensor)
            and all(read.outside is None for read in tensor.reads)
        )
        is_constant = all(s in found or isinstance(s, Weights) for s in tensor.sources)
        if is_cheap and is_constant and tensor.sources:
            found.add(tensor)
    return found


def _epilogues(order: Sequence[Tensor], kept: Collection[Tensor]) -> dict[Tensor, FusionGroup]:
    """Give each accumulation the longest run of elementwise readers that has a single result."""
    readers, positions = readers_of(order), {tensor: n for n, tensor in enumerate(order)}
    group_of: dict[Tensor, FusionGroup] = {}
    for tensor in order:
        if not ((accumulation := as_accumulation(tensor)) or isinstance(tensor, Contraction)):
            continue
        members, closed_length = [tensor], 1
        pending: list[int] = []
        while members[-1] not in kept and len(members) < MAX_DEPTH:
            for position in {positions[r] for r in readers[members[-1]]}.difference(pending):
                heapq.heappush(pending, position)
            candidate = order[heapq.heappop(pending)]
            if candidate in group_of or not _continues_epilogue(candidate, members):
                break
            members.append(candidate)
            if not pending and isinstance(candidate, Computed):
                closed_length = len(members)
        group = FusionGroup(members[:closed_length], accumulation)
        if group.root not in kept and len(readers[group.root]) == 1:
            group.wanted_order = permutation(readers[group.root][0])
        group_of.update(dict.fromkeys(group.members, group))
    return group_of


def _continues_epilogue(tensor: Tensor, members: Collection[Tensor]) -> bool:
    """Whether `tensor` can be computed in registers, from the members of an epilogue so far."""
    if isinstance(tensor, Reshaped):
        # Splitting the last axis would break up the vectors of a matrix product.
        _, last = reshape_groups(tensor.source.shape, tensor.shape)[-1]
        return sum(dim != 1 for dim in tensor.shape[last]) <= 1
    inside = [source for source in tensor.sources if source in members]
    return is_pointwise(tensor) and all(source.shape == tensor.shape for source in inside)


def _row_spaces(order: Sequence[Tensor]) -> dict[Tensor, Rows]:
    """For each tensor that holds one value for each row of a reduction, the space of those rows."""
    rows: dict[Tensor, Rows] = {}
    for tensor in order:
        if axes := reduced_axes(tensor):
            rows[tensor] = Rows(tensor.sources[0].shape, axes)
        elif is_pointwise(tensor):
            for source in tensor.sources:
                if source in rows and source.shape == tensor.shape:
                    rows.setdefault(tensor, rows[source])
    return rows


def _fuse_into_readers(
    tensor: Tensor, uses: Sequence[_Use], group_of: dict[Tensor, FusionGroup], rows: Rows | None
) -> bool:
    """Decide whether `tensor` is computed by its readers' kernel, and if so prepare that group."""
    group = group_of[uses[0].reader]
    if not isinstance(tensor, Computed) or len(group.members) >= MAX_MEMBERS:
        return False
    if any(use.must_be_stored or group_of[use.reader] is not group for use in uses):
        return False
    is_aligned = all(use.is_aligned for use in uses)
    if is_aligned and rows and group.rows in (None, rows):
        if group.root.shape not in (rows.shape, tensor.shape):
            return False
        group.rows = rows
        group.aligned.add(tensor)
        return True
    if reduces(tensor):
        return False
    space = group.rows.shape if group.rows else group.root.shape
    if is_aligned and tensor.shape == space:
        group.aligned.add(tensor)
        return True
    reader = uses[0].reader
    visited = reader.sources[0] if reduced_axes(reader) else reader
    is_read_once = isinstance(reader, Joined) or proves_at_most(visited.type.size, tensor.type.size)
    return len(uses) == 1 and is_read_once


def _uses_by(tensor: Tensor, group: FusionGroup) -> list[tuple[Tensor, _Use]]:
    """The sources that a member of `group` reads, each with how it is read."""
    if not isinstance(tensor, Computed):
        parts = tensor.parts if isinstance(tensor, Joined) else tensor.sources
        repeats_reads = group.reads_often or isinstance(tensor, Procedure)
        return [(part, _Use(tensor, False, repeats_reads)) for part in parts]
    is_reduction = bool(reduced_axes(tensor))
    repeats_reads = group.reads_often or (reduces(tensor) and not is_reduction)
    return [
        (
            read.tensor,
            _Use(
                tensor,
                tensor in group.aligned and (is_reduction or is_pointwise_read(tensor, read)),
                repeats_reads or read.outside is not None,
                read.outside is not None,
            ),
        )
        for read in tensor.reads
    ]
