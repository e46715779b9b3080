"""Broadcasting along axes whose extent may well turn out to be 1.

In the IR only a literal 1 broadcasts. That keeps kernels simple, and suits the sizes of a model's
inputs, which nearly always equal what they meet. Other sizes get an `Expand`, which broadcasts any.
"""

from collections.abc import Collection, Sequence
from functools import reduce

from core_ir.dim import Dim, Symbol, bounds, maximum, symbols
from core_ir.graph import Value
from core_ir.spelling import Use

_BROADCASTING = frozenset(
    "Add Sub Mul Div Mod Pow Max Min Sum Mean Where And Or Xor BitwiseAnd BitwiseOr BitwiseXor"  # noqa: SIM905
    " BitShift Equal Less LessOrEqual Greater GreaterOrEqual".split()
)


def expand_operands(
    use: Use, operands: Sequence[Value | None], input_sizes: Collection[Symbol]
) -> Sequence[Value | None]:
    """The operands, with an `Expand` around each that may need one."""
    if use.op not in _BROADCASTING or all(value.type.is_static for value in use.inputs):
        return operands

    def may_be_one(dim: Dim) -> bool:
        """As the extent of `x[-1:]` may, or one that depends on data."""
        sizes = symbols(dim)
        return bool(sizes) and (bounds(dim)[1] <= 1 or any(s not in input_sizes for s in sizes))

    def widened(dim: Dim, from_back: int) -> Dim:
        met = [v.shape[from_back] for v in use.inputs if v.rank >= -from_back]
        firm = [other for other in met if other != 1 and not may_be_one(other)]
        return firm[0] if firm else reduce(maximum, filter(may_be_one, met), dim)

    def expanded(x: Value) -> Value:
        shape = tuple(widened(d, i) if may_be_one(d) else d for i, d in enumerate(x.shape, -x.rank))
        return x if shape == x.shape else use.builder.add("Expand", x, shape=shape)

    return list(map(expanded, use.inputs))
