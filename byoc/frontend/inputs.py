"""A model's inputs, and the names of their open sizes.

Exporters give unrelated sizes one name, so a shared name is only a hint. Each axis starts with a
symbol of its own. Those that turn out to be needed equal in every run become one symbol, and the
model is read again, so that its kernels see the equality.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from onnx import TensorShapeProto, ValueInfoProto

from byoc.frontend.protos import dtype_of, error_context
from byoc.passes.retype import Retyper, fix_shapes
from core_ir.builder import infer
from core_ir.dim import Dim, Symbol, as_symbol, evaluate, symbols
from core_ir.errors import ModelError, UnsupportedError
from core_ir.graph import MAIN, Constant, Function, IRModule, Value
from core_ir.names import UniqueNames
from core_ir.op import all_ops
from core_ir.shapes import Assumption
from core_ir.types import TensorType

_ANONYMOUS = ("", "?", "-1", "None")
"""What exporters call a size that they know nothing of."""
_TYPICAL_SIZE = 64


@dataclass(frozen=True)
class Signature:
    params: tuple[Value, ...]
    sizes: Mapping[str, Dim]
    """What each name in the file stands for, by the first axis that bears it."""
    names: Mapping[Symbol, str]
    """The file's name for each open size."""

    def with_equal(self, equal: Mapping[Symbol, Dim]) -> Signature:
        """Replace sizes by the ones that they equal."""
        retyper = Retyper((), equal)
        params = tuple(replace(p, type=retyper.substituted_type(p.type)) for p in self.params)
        names = {size: name for size, name in self.names.items() if size not in equal}
        sizes = {
            name: equal.get(s, d) if (s := as_symbol(d)) else d for name, d in self.sizes.items()
        }
        return Signature(params, sizes, names)


def read_inputs(
    inputs: Sequence[ValueInfoProto],
    defaults: Mapping[str, Constant],
    shapes: Mapping[str, Sequence[int]],
) -> Signature:
    """Make the parameters. A name that `shapes` gives one value has it on the other inputs too."""
    sizes = _SizeNames(inputs)
    declared = []
    for value in inputs:
        known = defaults[value.name].shape if value.name in defaults else shapes.get(value.name)
        with error_context(f"the input {value.name!r}"):
            declared.append(Value(value.name, _declared_type(value, known, sizes)))
    params = fix_shapes(
        IRModule({MAIN: Function(MAIN, tuple(declared), (), ())}), shapes
    ).main.params
    extents: dict[str, list[Dim]] = {}
    for before, after in zip(declared, params, strict=True):
        for dim, extent in zip(before.shape, after.shape, strict=True):
            if size := as_symbol(dim):
                extents.setdefault(sizes.names[size], []).append(extent)
    names = {size: sizes.names[size] for size in symbols(*(d for p in params for d in p.shape))}
    given = {name: {n for n in each if isinstance(n, int)} for name, each in extents.items()}
    hinted = {size: min(given[name]) for size, name in names.items() if len(given[name]) == 1}
    first = {name: each[0] for name, each in extents.items()}
    return Signature(params, first, names).with_equal(hinted)


class _SizeNames:
    """Gives each open axis a symbol. The first to bear a name has it as it is."""

    def __init__(self, inputs: Sequence[ValueInfoProto]) -> None:
        self.names: dict[Symbol, str] = {}
        self._taken = UniqueNames(d.dim_param for v in inputs for d in v.type.tensor_type.shape.dim)

    def dim(self, dim: TensorShapeProto.Dimension, owner: str, axis: int) -> Dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        name = (
            self._taken.fresh(f"{owner}.{axis}") if dim.dim_param in _ANONYMOUS else dim.dim_param
        )
        size = Symbol(
            self._taken.fresh(f"{name} of {owner}") if Symbol(name) in self.names else name
        )
        self.names[size] = name
        return size.dim


def _declared_type(
    value: ValueInfoProto, known_shape: Sequence[Dim] | None, sizes: _SizeNames
) -> TensorType:
    if value.type.WhichOneof("value") not in ("tensor_type", None):
        raise UnsupportedError("it is not a tensor")
    tensor = value.type.tensor_type
    dtype, dims = dtype_of(tensor.elem_type), list(tensor.shape.dim)
    if not tensor.HasField("shape"):
        if known_shape is None:
            raise UnsupportedError("the model does not tell its rank, so its shape must be given")
        dims = [TensorShapeProto.Dimension() for _ in known_shape]
    type_ = TensorType(dtype, tuple(sizes.dim(d, value.name, i) for i, d in enumerate(dims)))
    type_.require_within_limits()
    return type_


def assumptions_of(main: Function) -> list[Assumption]:
    """What every run needs of the sizes: the assumptions outside all branches and loops."""
    defined = (node for node in main.nodes if node.op in all_ops() and node.sizes)
    found = (a for node in defined for a in infer(node.op, node.inputs, node.attrs).assumptions)
    return list(dict.fromkeys(found))


def holds_at(left: Dim, right: Dim, unusual: Mapping[Symbol, int]) -> bool:
    """Whether two sizes are equal where all symbols have one typical value, but for `unusual`."""
    values = dict.fromkeys(symbols(left, right), _TYPICAL_SIZE) | dict(unusual)
    try:
        return evaluate(left, values) == evaluate(right, values)
    except ModelError:  # a division by zero
        return False


def equal_sizes(names: Mapping[Symbol, str], assumed: Sequence[Assumption]) -> dict[Symbol, Dim]:
    """Find the sizes of one name that the ops need equal, and map each to the first of them."""
    classes = {size: {size} for size in names}
    for left, right in _equated(assumed):
        own = [size for size in symbols(left, right) if size in names]
        namesakes = [(a, b) for a, b in combinations(own, 2) if names[a] == names[b]]
        for a, b in namesakes:
            if classes[a] is not classes[b] and all(_depends(left, right, size) for size in (a, b)):
                joined = classes[a] | classes[b]
                classes.update(dict.fromkeys(joined, joined))
    first = {size: next(other for other in names if other in classes[size]) for size in names}
    return {size: other.dim for size, other in first.items() if other != size}


def _equated(assumed: Sequence[Assumption]) -> Iterator[tuple[Dim, Dim]]:
    """The sizes that must be equal, and those that must each equal one third size."""
    partners: dict[Dim, Dim] = {}
    for left, relation, right in assumed:
        if relation == "==":
            yield left, right
        yield partners.setdefault(left, right), right
        yield partners.setdefault(right, left), left


def _depends(left: Dim, right: Dim, size: Symbol) -> bool:
    """Whether an equation holds if the names are right, and fails once `size` is off by one."""
    nearby = (holds_at(left, right, {size: _TYPICAL_SIZE + step}) for step in (-1, 1))
    return holds_at(left, right, {}) and not all(nearby)
