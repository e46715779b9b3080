"""How much arithmetic a node asks for, read off its op's definition.

An operation is one primitive function of one element, or one step of a reduction, so a
multiply-add is two. It is what the definition spells out, whatever a kernel then saves or spends.
Moving, choosing and converting elements is free, and so is the arithmetic on an index.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache

from core_ir.builder import Builder
from core_ir.compute import Checked, Computed, Placeholder, Read, Reduce, stages
from core_ir.dim import Dim, Symbol, substitute, symbols
from core_ir.dim import evaluate as evaluate_dim
from core_ir.expr import PRIMITIVES, Apply, Expr
from core_ir.fixed_point import FIXED_POINT
from core_ir.graph import CALL, EXECUTOR_OPS, FUSED, Node, Value
from core_ir.op import find_op
from core_ir.shapes import size_of
from core_ir.traversal import post_order
from core_ir.types import TensorType


def operation_count(node: Node) -> Dim:
    """The operations of one run of `node`, on integers as well as floats.

    An opaque op and loops written by hand count 0, for nothing says what they do. So do control
    flow and calls: count the nodes of their bodies, or of the function called.
    """
    if node.op == FUSED:
        return sum(operation_count(inner) for inner in node.bodies[0].nodes)
    if node.foreign or node.op in (CALL, *EXECUTOR_OPS):
        return 0
    types = tuple(value.type if value else None for value in node.inputs)
    return _count(node.op, types, tuple(node.attrs.items()))


def at_sizes(amount: Dim, sizes: Mapping[Symbol, int] | None = None) -> int:
    """A count of operations or bytes as a number. A size that is not given is taken as 1."""
    known = substitute(amount, sizes or {})
    return max(evaluate_dim(known, dict.fromkeys(symbols(known), 1)), 0)


@lru_cache(maxsize=4096)
def _count(
    name: str, types: Sequence[TensorType | None], attrs: tuple[tuple[str, object], ...]
) -> Dim:
    op = find_op(name)
    if op.is_composite:
        parts = Builder()
        parts.expand(op, [Value("operand", t) if t else None for t in types], dict(attrs))
        return sum(operation_count(part) for part in parts.nodes)
    results = op.tensors([Placeholder(t) if t else None for t in types], dict(attrs))
    return sum(
        stage.type.size * _per_element(stage.body)
        for stage in stages(results)
        if isinstance(stage, Computed)
    )


def _per_element(body: Expr) -> Dim:
    """The operations that one element of a tensor takes."""
    total: Dim = 0
    for expr in post_order([body], _evaluated_once_with):
        if isinstance(expr, Reduce):
            steps = size_of(expr.axes)
            total += steps * (_per_element(expr.body) + 1)
        elif isinstance(expr, Apply) and expr.function in (*PRIMITIVES, *FIXED_POINT):
            total += 2 if expr.function == "fma" else 1
    return total


def _evaluated_once_with(expr: Expr) -> Sequence[Expr]:
    """The operands that count towards an expression's cost: no index, check or reduced body."""
    if isinstance(expr, Checked):
        return (expr.value,)
    return () if isinstance(expr, Read | Reduce) else expr.operands
