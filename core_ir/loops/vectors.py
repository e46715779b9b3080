"""Scalarisation, for a device whose threads compute on scalars but can load and store vectors.

    v = x[4*i] (4 lanes)             w = x[4*i] (4 lanes)
    y[4*i] = v + 1           →       w0 = w.0 + 1, and so on to w3
                                     y[4*i] = (w0, w1, w2, w3)

Such an access must be whole and aligned to its size. Where that cannot be proved, the kernel tests
it, and goes lane by lane if it fails.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import and_

from core_ir.dim import Dim
from core_ir.expr import Apply, Expr, as_expr
from core_ir.loops import ir
from core_ir.loops.builder import shuffle, vector
from core_ir.types import DType

Lanes = Sequence[Expr]


def split_vectors(kernel: ir.Kernel, vector_bytes: int) -> ir.Kernel:
    """Compute each lane apart. Accesses of at most `vector_bytes` stay whole where they can."""
    return replace(kernel, body=_Splitter(vector_bytes).block(kernel.body))


class _Splitter:
    def __init__(self, vector_bytes: int) -> None:
        self._vector_bytes, self._numbers = vector_bytes, itertools.count()
        self._variables: dict[Expr, Sequence[ir.Variable]] = {}
        self._block: list[ir.Statement] = []
        self._done: dict[Expr, Lanes] = {}
        """The parts of the statement that is being split."""

    def block(self, block: ir.Block) -> ir.Block:
        outer, self._block = self._block, []
        for statement in block:
            self._done = {}
            self._statement(statement)
        inner, self._block = self._block, outer
        return tuple(inner)

    def _statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Define(variable, value) if variable.lanes > 1:
                lanes = [self._define(each, variable.is_mutable) for each in self._lanes(value)]
                self._variables[variable] = lanes
            case ir.Assign(variable, value) if variable.lanes > 1:
                values = list(map(self._define, self._lanes(value)))
                self._block += _assignments(self._variables[variable], values)
            case ir.Store(value=Expr(lanes=count)) if count > 1:
                self._store(statement, count)
            case _:
                fields = vars(statement).items()
                parts: dict[str, object] = {
                    name: self._lanes(field)[0] for name, field in fields if isinstance(field, Expr)
                }
                if isinstance(statement, ir.For | ir.If | ir.While):
                    parts["body"] = self.block(statement.body)
                self._block.append(replace(statement, **parts))  # type: ignore[arg-type]

    def _lanes(self, expr: Expr, count: int = 0) -> Lanes:
        """The scalars of an expression. A scalar stands for each of `count`."""
        if expr not in self._done:
            self._done[expr] = self._split(expr)
        return [*self._done[expr]] * max(count // expr.lanes, 1)

    def _split(self, expr: Expr) -> Lanes:
        match expr:
            case ir.Variable():
                return self._variables.get(expr, [expr])
            case ir.Vector(elements=elements):
                each = expr.lanes // len(elements)
                return [lane for element in elements for lane in self._lanes(element, each)]
            case ir.Shuffle(vectors=vectors, picks=picks):
                lanes = [lane for each in vectors for lane in self._lanes(each)]
                return [lanes[pick] for pick in picks]
            case ir.Load():
                return self._load(expr)
            case Apply():
                arguments = zip(*(self._lanes(a, expr.lanes) for a in expr.arguments), strict=True)
                return [replace(expr, arguments=each, lanes=1) for each in arguments]
        return [expr]

    def _load(self, load: ir.Load) -> Lanes:
        masks = self._masks(load.mask, load.lanes)
        single = [
            replace(load, offset=load.offset + n, mask=m, lanes=1) for n, m in enumerate(masks)
        ]
        tests = self._tests(load.buffer, load.offset, masks)
        if tests is None:
            return single
        whole = self._variable(load, is_mutable=False)
        loading = ir.Define(whole, replace(load, mask=None))
        lanes = [shuffle((whole,), (n,)) for n in range(load.lanes)]
        if not tests:
            self._block.append(loading)
            return lanes
        results = [self._define(as_expr(0, load.dtype), is_mutable=True) for _ in lanes]
        self._branch(tests, [loading, *_assignments(results, lanes)], _assignments(results, single))
        return results

    def _store(self, store: ir.Store, count: int) -> None:
        values = list(map(self._define, self._lanes(store.value)))
        masks = self._masks(store.mask, count)
        single = [
            ir.Store(store.buffer, store.offset + n, values[n], mask)
            for n, mask in enumerate(masks)
        ]
        whole = self._variable(store.value, is_mutable=False)
        at_once = ir.Define(whole, vector(*values)), ir.Store(store.buffer, store.offset, whole)
        if tests := self._tests(store.buffer, store.offset, masks):
            self._branch(tests, at_once, single)
        else:
            self._block += single if tests is None else at_once

    def _masks(self, mask: Expr | None, count: int) -> Sequence[Expr | None]:
        return [None] * count if mask is None else self._lanes(mask, count)

    def _tests(
        self, buffer: ir.Buffer, offset: Dim, masks: Sequence[Expr | None]
    ) -> list[Expr] | None:
        """What must hold for an access to be made at once, or None if it never can be."""
        count, rest = len(masks), offset % len(masks)
        fits = 1 < count <= self._vector_bytes // buffer.dtype.itemsize
        if not fits or buffer.dtype == DType.BOOL or (isinstance(rest, int) and rest):
            return None
        tests = [mask for mask in dict.fromkeys(masks) if mask is not None]
        return tests if rest == 0 else [as_expr(rest).eq(0), *tests]

    def _branch(
        self, tests: Lanes, then: Sequence[ir.Statement], otherwise: Sequence[ir.Statement]
    ) -> None:
        holds = self._define(reduce(and_, tests))
        self._block += (ir.If(holds, tuple(then)), ir.If(~holds, tuple(otherwise)))

    def _define(self, value: Expr, is_mutable: bool = False) -> ir.Variable:
        if isinstance(value, ir.Variable) and not (value.is_mutable or is_mutable):
            return value
        self._block.append(ir.Define(variable := self._variable(value, is_mutable), value))
        return variable

    def _variable(self, like: Expr, is_mutable: bool) -> ir.Variable:
        return ir.Variable(like.dtype, f"w{next(self._numbers)}", is_mutable, lanes=like.lanes)


def _assignments(variables: Sequence[ir.Variable], values: Lanes) -> list[ir.Assign]:
    return [ir.Assign(*pair) for pair in zip(variables, values, strict=True)]
