"""Broadcasting between sizes that only a run can tell.

In the IR only a literal 1 broadcasts, which keeps kernels simple. `Expand` alone broadcasts any
size, so one is put around each operand whose extent may turn out to be 1.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from itertools import permutations

from byoc.frontend.inputs import holds_at
from core_ir.dim import Dim, Symbol, bounds, maximum, minimum, symbols
from core_ir.graph import Value
from core_ir.ops.layout import expanded_shape
from core_ir.shapes import Assumption
from core_ir.spelling import Use
from core_ir.types import Shape

_ELEMENTWISE = (
    "Add Sub Mul Div Mod Pow Max Min Sum Mean Where And Or Xor BitwiseAnd BitwiseOr BitwiseXor"
    " BitShift Equal Less LessOrEqual Greater GreaterOrEqual"
)
_LAST_AXIS = {**dict.fromkeys(_ELEMENTWISE.split(), -1), "MatMul": -3}
"""The ops that broadcast, each with the last axis that does."""

Dominance = tuple[Symbol, Symbol]
"""Two sizes of which only the second may broadcast to the other."""


class Broadcaster:
    """Decides which sizes broadcast, in one reading of a model.

    `names` has the file's name for each open size of the inputs. Sizes that share a name, and a
    size and a formula of it, are taken to be equal.
    """

    def __init__(self, names: Mapping[Symbol, str], dominant: Collection[Dominance] = ()) -> None:
        self._names = {size: frozenset([name]) for size, name in names.items()}
        """The names that each size depends on. One that depends on data is absent."""
        self._members: dict[Dim, tuple[Symbol, ...]] = {size.dim: (size,) for size in names}
        """The inputs' sizes and what they broadcast to, each with the sizes that went into it."""
        self._dominant = dominant

    def note_formula(self, size: Symbol, formula: Dim) -> None:
        """Treat a bound size as the formula that it stands for."""
        if self.follows_from_inputs(formula):
            self._names[size] = self._names_in(formula)

    def follows_from_inputs(self, dim: Dim) -> bool:
        return all(size in self._names for size in symbols(dim))

    def operands(self, use: Use, operands: Sequence[Value | None]) -> Sequence[Value | None]:
        """The operands of a node, each expanded if it may have to broadcast at run time."""
        if use.op not in _LAST_AXIS or all(value.type.is_static for value in use.inputs):
            return operands
        targets = {
            axis: self._targets([x.shape[axis] for x in use.inputs if x.rank >= -axis])
            for axis in range(-max(x.rank for x in use.inputs), _LAST_AXIS[use.op] + 1)
        }

        def expanded(x: Value) -> Value:
            shape = tuple(targets.get(i, {}).get(d, d) for i, d in enumerate(x.shape, -x.rank))
            return x if shape == x.shape else use.builder.add("Expand", x, shape=shape)

        return list(map(expanded, use.inputs))

    def expand(self, use: Use, x: Value, shape: Shape) -> Value:
        """Read an Expand, which keeps an extent of `x` where the size that it asks for is 1."""
        result, checked = {}, {}
        for axis in range(-min(x.rank, len(shape)), 0):
            own, wanted = x.shape[axis], shape[axis]
            is_formula = not isinstance(own, int) and own not in self._members
            target = self._targets([own, wanted]).get(wanted)
            if target is None or (is_formula and wanted in self._members):
                continue
            checked[axis] = wanted + (own - 1) * maximum(minimum(wanted, 2 - wanted), 0)
            is_simple = isinstance(own, int) or wanted in self._members
            result[axis] = target if is_simple else checked[axis]

        def expanded(x: Value, changes: Mapping[int, Dim]) -> Value:
            wanted = tuple(changes.get(i, dim) for i, dim in enumerate(shape, -len(shape)))
            return use.builder.add("Expand", x, shape=expanded_shape(x, wanted))

        # By way of ONNX's own formula, so that the run checks the size that was asked for.
        return expanded(expanded(x, checked) if checked else x, result)

    def dominances(self, assumed: Sequence[Assumption]) -> set[Dominance]:
        """Find the sizes that cannot be the 1 of a broadcast, since a later op would fail.
        Attention's scores then need no Expand to meet their mask."""
        met = {pair for members in self._members.values() for pair in permutations(members, 2)}
        return {
            (a, b)
            for left, relation, right in assumed
            for a, b in permutations(symbols(left, right), 2)
            if relation == "==" and (a, b) in met
            if holds_at(left, right, {b: 1}) and not holds_at(left, right, {a: 1})
        }

    def _targets(self, extents: Sequence[Dim]) -> dict[Dim, Dim]:
        """Of the extents that meet on one axis, those that may broadcast, each with its target."""
        met = [dim for dim in dict.fromkeys(extents) if dim != 1]
        if len(met) < 2:
            return {}
        unsure = list(filter(self._is_unsure, met))
        open_ = [dim for dim in met if dim in self._members]
        if firm := [dim for dim in met if dim not in unsure and dim not in open_]:
            target = firm[0]
            unsure += [d for d in open_ if self._names_in(d).isdisjoint(self._names_in(target))]
        elif open_:
            target = self._joined(size for dim in open_ for size in self._members[dim])
            unsure += [dim for dim in open_ if self._names_in(dim) != self._names_in(target)]
        else:
            target = reduce(maximum, unsure)
        return dict.fromkeys(unsure, target)

    def _is_unsure(self, dim: Dim) -> bool:
        """Whether an extent is 1 at most, like that of `x[-1:]`, or depends on data."""
        return bool(symbols(dim)) and (bounds(dim)[1] <= 1 or not self.follows_from_inputs(dim))

    def _joined(self, sizes: Iterable[Symbol]) -> Dim:
        """The size that these broadcast to: the largest, or 0 if any is."""
        distinct = {self._names[size]: size for size in reversed(list(sizes))}.values()
        free = [b for b in distinct if not any((a, b) in self._dominant for a in distinct)]
        members = tuple(sorted(free or distinct, key=lambda size: size.name))
        dims: list[Dim] = [size.dim for size in members]
        least, most = reduce(minimum, dims), reduce(maximum, dims)
        joined = minimum(least * most, most) if members[1:] else most
        self._members[joined] = members
        return joined

    def _names_in(self, dim: Dim) -> frozenset[str]:
        return frozenset().union(*(self._names[size] for size in symbols(dim)))
