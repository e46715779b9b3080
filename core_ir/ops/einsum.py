"""Einstein's notation for sums of products."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from core_ir.builder import Builder
from core_ir.dim import Dim, product
from core_ir.graph import Value
from core_ir.op import composite
from core_ir.ops._common import (
    converted,
    counting,
    integer,
    require,
    require_kind,
    reshaped,
    wide_type,
)
from core_ir.shapes import broadcast, same

Label = str | int
"""A letter, or for an axis under `...` its place from the back of those."""

_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclass(frozen=True)
class _Term:
    value: Value
    labels: tuple[Label, ...]

    @property
    def sizes(self) -> dict[Label, Dim]:
        return dict(zip(self.labels, self.value.shape, strict=True))


@composite("Einsum")
def einsum(builder: Builder, first: Value, *others: Value, equation: str) -> Value:
    """NumPy's `einsum`. The operands are multiplied from the left, by one MatMul for each pair."""
    require_kind("iuf", first, *others)
    operands = [converted(builder, x, wide_type(x.dtype)) for x in (first, *others)]
    subscripts, output = _parse(equation, [x.rank for x in operands])
    terms = [_diagonal(builder, _Term(*pair)) for pair in zip(operands, subscripts, strict=True)]
    sizes: dict[Label, Dim] = {}
    for term in terms:
        for label, size in term.sizes.items():
            (sizes[label],) = broadcast((sizes.get(label, 1),), (size,))
    result, *pending = (_without_ones(builder, term) for term in terms)
    while pending:
        factor, *pending = pending
        later = {*output, *(label for term in pending for label in term.labels)}
        result = _product(builder, result, factor, later)
    result = _summed(builder, result, output)
    ordered = _arranged(builder, result, [[label] for label in output if label in result.labels])
    shape = tuple(sizes[label] for label in output)
    return converted(builder, reshaped(builder, ordered, shape), first.dtype)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[tuple[Label, ...]], list[Label]]:
    """The labels of each operand, and of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    require(len(texts) == len(ranks), f"the equation {equation!r} is not for {len(ranks)} operands")

    def labels(text: str, unnamed: int) -> tuple[Label, ...]:
        require(bool(_SUBSCRIPTS.fullmatch(text)), f"{text!r} is not a list of subscripts")
        before, dots, after = text.partition("...")
        return (*before, *range(-unnamed if dots else 0, 0), *after)

    inputs = [
        labels(t, rank - len(t.replace(".", ""))) for t, rank in zip(texts, ranks, strict=True)
    ]
    for text, own, rank in zip(texts, inputs, ranks, strict=True):
        require(len(own) == rank, f"the subscripts {text!r} do not fit an operand of rank {rank}")
    every = [label for own in inputs for label in own]
    if not arrow:
        right = "..." + "".join(
            sorted(x for x in every if isinstance(x, str) and every.count(x) < 2)
        )
    output = list(labels(right, len({label for label in every if isinstance(label, int)})))
    is_valid = len(output) == len(set(output) & set(every))
    require(is_valid, f"the result of {equation!r} repeats a letter, or has one of its own")
    return inputs, output


def _diagonal(builder: Builder, term: _Term) -> _Term:
    """Take the diagonal along each label that a term repeats."""
    for label in dict.fromkeys(term.labels):
        while len(axes := [axis for axis, own in enumerate(term.labels) if own == label][:2]) == 2:
            x, rest = term.value, [axis for axis in range(term.value.rank) if axis not in axes]
            size = same(x.shape[axes[0]], x.shape[axes[1]], f"the extents of {label!r}")
            x = builder.add("Transpose", x, perm=(*axes, *rest))
            x = reshaped(builder, x, (size * size, *x.shape[2:]))
            picks = builder.add("Mul", counting(builder, size), integer(builder, size + 1))
            term = _Term(builder.add("Gather", x, picks), (label, *(term.labels[a] for a in rest)))
    return term


def _without_ones(builder: Builder, term: _Term) -> _Term:
    """Drop a term's axes of extent 1, which broadcast as missing ones do."""
    sizes = {label: size for label, size in term.sizes.items() if size != 1}
    return _Term(reshaped(builder, term.value, tuple(sizes.values())), tuple(sizes))


def _summed(builder: Builder, term: _Term, kept: Collection[Label]) -> _Term:
    """Sum a term over all labels but those that are `kept`."""
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in kept)
    if not axes:
        return term
    total = builder.add("ReduceSum", term.value, axes=axes, keepdims=False)
    return _Term(total, tuple(label for label in term.labels if label in kept))


def _product(builder: Builder, a: _Term, b: _Term, kept: Collection[Label]) -> _Term:
    """Contract two terms by one MatMul, over the labels that are not `kept`."""
    a, b = _summed(builder, a, {*kept, *b.labels}), _summed(builder, b, {*kept, *a.labels})
    batch = [[label] for label in a.labels if label in b.labels and label in kept]
    depth = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    left = _arranged(builder, a, [*batch, rows, depth])
    right = _arranged(builder, b, [*batch, depth, columns])
    labels, sizes = (*(label for (label,) in batch), *rows, *columns), b.sizes | a.sizes
    result = builder.add("MatMul" if depth else "Mul", left, right)
    return _Term(reshaped(builder, result, tuple(sizes[label] for label in labels)), labels)


def _arranged(builder: Builder, term: _Term, groups: Sequence[Sequence[Label]]) -> Value:
    """The term with one axis for each group of labels."""
    perm = tuple(term.labels.index(label) for group in groups for label in group)
    x = term.value
    if list(perm) != sorted(perm):
        x = builder.add("Transpose", x, perm=perm)
    return reshaped(builder, x, tuple(product(term.sizes[k] for k in group) for group in groups))
