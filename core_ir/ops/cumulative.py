"""Running totals along an axis. `exclusive` leaves each element out of its own total, and
`reverse` starts from the back. Totals of float16 are kept in float32."""

from collections.abc import Sequence

import numpy as np

from core_ir.compute import Procedure, Readable, Tensor, Writable, cast, compute, reshape, widened
from core_ir.dim import Dim, maximum, minimum, product
from core_ir.expr import apply, identity_of
from core_ir.graph import Attrs, Node, Value
from core_ir.loops.builder import LoopBuilder
from core_ir.op import primitive
from core_ir.ops._common import only, require_axes, require_kind
from core_ir.reference import COMBINERS
from core_ir.shapes import normal_axis
from core_ir.spelling import Contents, Results, Use, fixed, reads, writes
from core_ir.types import Array


def _cumulative(name: str, combiner: str, doc: str) -> None:
    """Declare a cumulative op."""

    def definition(
        x: Tensor, *, axis: int, exclusive: bool = False, reverse: bool = False
    ) -> Tensor:
        require_kind("iuf", x)
        require_axes([axis], x.rank)
        shape = (product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :]))
        totals = _totals(reshape(widened(x), shape), combiner, reverse)
        if exclusive:
            totals = _shifted(totals, combiner, 1 if reverse else -1)
        return cast(reshape(totals, x.shape), x.dtype)

    definition.__doc__ = doc
    primitive(name)(definition)


def _shifted(x: Tensor, combiner: str, step: int) -> Tensor:
    nothing = identity_of(combiner, x.dtype)
    return compute(x.shape, lambda i, t, j: x.read((i, t + step, j), nothing))


def _totals(x: Tensor, combiner: str, reverse: bool) -> Tensor:
    """The running totals along the middle one of three axes."""
    outer, length, inner = x.shape

    def reference(array: Array) -> Array:
        combine, step = COMBINERS[combiner], -1 if reverse else 1
        with np.errstate(all="ignore"):
            return np.asarray(combine.accumulate(array[:, ::step], 1, array.dtype)[:, ::step])

    def write(loops: LoopBuilder, output: Writable, terms: Readable) -> None:
        def at(time: Dim) -> tuple[Dim, ...]:
            return i, length - 1 - time if reverse else time, j

        with loops.loop(outer) as i:
            with loops.loop(minimum(length, 1)), loops.loop(inner) as j:
                output.store(at(0), terms.load(at(0)))
            with loops.loop(maximum(length - 1, 0)) as t, loops.loop(inner) as j:
                output.store(at(t + 1), apply(combiner, output.load(at(t)), terms.load(at(t + 1))))

    return Procedure(x.type, (x,), reference, write)


_cumulative("CumSum", "add", "The running sum.")
_cumulative("CumProd", "mul", "The running product.")


@reads("CumSum", "CumProd")
def _read_cumulative(use: Use, x: Value, *, axis: Sequence[Dim], **flags: int) -> Results:
    return use.emit(x, axis=normal_axis(fixed("axis", only(axis, "axis")), x.rank), **flags)


@writes("CumSum", "CumProd")
def _write_cumulative(node: Node) -> Attrs:
    return {**node.attrs, "axis": Contents.scalar(node.attrs["axis"])}
