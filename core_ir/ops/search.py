"""Ops that look through a tensor, in loops of their own."""

from contextlib import ExitStack

import numpy as np

from core_ir.compute import Procedure, Readable, Tensor, Writable
from core_ir.dim import Dim
from core_ir.errors import RunError, UnsupportedError
from core_ir.expr import as_expr
from core_ir.graph import Attrs, Node, Value
from core_ir.loops.builder import LoopBuilder
from core_ir.loops.ir import Fail
from core_ir.op import primitive
from core_ir.ops._common import converted, require, reshaped
from core_ir.shapes import normal_axis
from core_ir.spelling import Results, Use, reads, writes
from core_ir.types import Array, DType, TensorType

_MISCOUNTED = "count is not the number of elements that are not zero"


@primitive("NonZero")
def non_zero(x: Tensor, *, count: Dim) -> Tensor:
    """A column for the index of each element that is not zero, in row-major order. `count` is how
    many there are, which earlier nodes have worked out."""
    require(x.rank > 0, "it needs at least one axis")

    def reference(array: Array) -> Array:
        if np.count_nonzero(array) != count:
            raise RunError(_MISCOUNTED)
        return np.array(np.nonzero(array), np.int64)

    def write(loops: LoopBuilder, output: Writable, operand: Readable) -> None:
        found = loops.variable(as_expr(0))
        with ExitStack() as nest:
            index = tuple(nest.enter_context(loops.loop(extent)) for extent in x.shape)
            nest.enter_context(loops.when(operand.load(index).ne(0)))
            with loops.when(found < count):
                column = loops.index(found, count)
                for axis, i in enumerate(index):
                    output.store((axis, column), as_expr(i))
            loops.assign(found, found + 1)
        with loops.when(found.ne(count)):
            loops.emit(Fail(_MISCOUNTED))

    return Procedure(TensorType(DType.INT64, (x.rank, count)), (x,), reference, write)


@reads("NonZero")
def _read_non_zero(use: Use, x: Value) -> Results:
    if x.rank == 0:
        raise UnsupportedError("ONNX and onnxruntime give a scalar's indices different shapes")
    return indices_of_non_zero(use, x)


def indices_of_non_zero(use: Use, x: Value) -> Value:
    """Add a NonZero, after the nodes that count its columns."""
    b = use.builder
    ones = b.add("Cast", converted(b, x, DType.BOOL), to=DType.INT64)
    (count,) = use.bind(b.add("ReduceSum", ones, axes=tuple(range(x.rank)), keepdims=False))
    return b.add("NonZero", x, count=count)


def true_positions(use: Use, vector: Value) -> Value:
    return use.builder.add("Squeeze", indices_of_non_zero(use, vector), axes=(0,))


@reads("Compress")
def _read_compress(use: Use, x: Value, condition: Value, *, axis: int | None = None) -> Results:
    """NonZero and Gather."""
    require(condition.rank == 1, f"the condition is {condition.type}, not a vector")
    if axis is None:
        x, axis = reshaped(use.builder, x, (x.type.size,)), 0
    picked = true_positions(use, condition)
    return use.builder.add("Gather", x, picked, axis=normal_axis(axis, x.rank))


@writes("NonZero")
def _write_non_zero(node: Node) -> Attrs:
    return {}
