"""What plugins may use of this package, though it may change in any release.

That is building, evaluating and rewiring graphs, and writing and analysing the loop IR.
"""

from core_ir.builder import Builder
from core_ir.evaluate import evaluate_op
from core_ir.expr import Apply, Expr, IndexValue, Literal, Scalar, as_expr
from core_ir.loops.analysis import (
    Messages,
    dims_in,
    is_unsigned_division,
    parallel_loop,
    statements,
    statements_run,
    written_in,
)
from core_ir.loops.builder import BFLOAT16_DOT, BYTE_DOTS, SMALL_BYTE_DOT, LoopBuilder
from core_ir.loops.elementary import expanded, needs_libm
from core_ir.rewrite import origins_of, rewired, without_dead_nodes
from core_ir.traversal import post_order

__all__ = [
    "BFLOAT16_DOT",
    "BYTE_DOTS",
    "SMALL_BYTE_DOT",
    "Apply",
    "Builder",
    "Expr",
    "IndexValue",
    "Literal",
    "LoopBuilder",
    "Messages",
    "Scalar",
    "as_expr",
    "dims_in",
    "evaluate_op",
    "expanded",
    "is_unsigned_division",
    "needs_libm",
    "origins_of",
    "parallel_loop",
    "post_order",
    "rewired",
    "statements",
    "statements_run",
    "without_dead_nodes",
    "written_in",
]
