"""Group normalisation as PyTorch writes it: on a reshape of [n, c, h, w] to [n, groups, the rest].

After a convolution the channels lie last, so that merged axis has no one stride. This rewrite keeps
its parts apart: the reductions and the elementwise work that follows are redone on
[n, groups, c / groups, h, w], and the reshape comes after them.
"""

from byoc.lowering.analysis.tensor_graph import inlined, is_pointwise, reduced_axes
from core_ir.compute import Computed, Reduce, Reshaped, Tensor, compute, reduce_axes, reshape
from core_ir.dim import Dim, product, proves_at_most
from core_ir.expr import Expr
from core_ir.shapes import flatten
from core_ir.types import Shape

_MERGED = 2


class GroupedRows:
    """The rewrite, for the results of one region's ops in order."""

    def __init__(self) -> None:
        self._rewritten: dict[Tensor, Tensor] = {}
        self._parts: dict[Tensor, Shape] = {}
        """The reshaped tensors so far, each with what the merged axis is made of."""

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor not in self._rewritten:
            result = self._rewritten[tensor] = self._rewrite(tensor)
            self._rewritten[result] = result
        return self._rewritten[tensor]

    def _rewrite(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Computed) or tensor.rank != _MERGED + 1:
            return tensor
        is_reduction = reduced_axes(tensor) == (_MERGED,)
        if not (is_reduction or is_pointwise(tensor)):
            return tensor
        sources = {source: self(source) for source in tensor.sources}
        if is_reduction and (parts := _merged_parts(first := sources[tensor.sources[0]])):
            self._parts[first] = parts
        deciding = [
            s for s in sources.values() if s in self._parts or s.shape[-1:] not in ((), (1,))
        ]
        match list({self._parts.get(source) for source in deciding}):
            case [tuple() as parts]:
                result = reshape(_apart(tensor, sources, parts), tensor.shape)
                self._parts[result] = parts
                return result
        return tensor


def _merged_parts(tensor: Tensor) -> Shape:
    """What a reshape to groups has merged: the channels of a group, and the axes after them."""
    batch, groups, length = tensor.shape
    if not isinstance(tensor, Reshaped) or tensor.source.shape[:1] != (batch,):
        return ()
    shape = tensor.source.shape
    # A convolution's channels may still be two axes, of its own groups and of their filters.
    for end in range(_MERGED, len(shape)):
        if (channels := product(shape[1:end])) == groups != 1:
            break
        if proves_at_most(1, groups) and proves_at_most(groups + 1, channels):
            parts = (channels // groups, *shape[end:])
            return parts if product(parts) == length else ()
    return ()


def _apart(tensor: Computed, sources: dict[Tensor, Tensor], parts: Shape) -> Tensor:
    """A reduction or an elementwise tensor on new sources, with `parts` for its last axis."""

    def unmerged(shape: Shape) -> Shape:
        return shape and (*shape[:-1], *(parts if shape[-1] != 1 else [1] * len(parts)))

    operands = {
        old: reshape(new.source if isinstance(new, Reshaped) else new, unmerged(new.shape))
        for old, new in sources.items()
    }
    if isinstance(tensor.body, Reduce):
        (operand,) = operands.values()
        return reduce_axes(tensor.body.combiner, operand, range(_MERGED, operand.rank))

    def element(*index: Dim) -> Expr:
        merged = (*index[:_MERGED], flatten(index[_MERGED:], parts))
        return inlined(tensor, merged, lambda read: operands[read.tensor].broadcast_at(index))

    return compute(unmerged(tensor.shape), element)
