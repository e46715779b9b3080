"""Parts of a region as models of their own, which are fed the reference's values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from byoc.placement.outline import model_of
from core_ir.dim import Symbol, evaluate
from core_ir.graph import FUSED, Constant, Function, IRModule, Node, Value
from core_ir.rewrite import parts_of
from core_ir.types import Array


@dataclass(frozen=True)
class Piece:
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    """The region's values that the module's results stand for."""
    module: IRModule
    feeds: dict[str, Array]


class Cutter:
    """For one call of a region."""

    def __init__(
        self, region: Function, arguments: Sequence[Array], sizes: Mapping[Symbol, int]
    ) -> None:
        self.parts = {n: parts_of(n) if n.op == FUSED else [n] for n in region.nodes}
        """For each node that the backend was handed, those that its rule matched."""
        self.flat = replace(region, nodes=tuple(chain(*self.parts.values())))
        self.known: dict[Value, Array] = dict(zip(region.params, arguments, strict=True))
        """The reference's values. A piece that starts within the region needs them filled in."""
        self._sizes = sizes

    def piece(
        self,
        nodes: Sequence[Node],
        is_cut: Callable[[Value], bool] = lambda _: False,
        shows_all: bool = False,
    ) -> Piece:
        """A value that is cut is a result, and its readers get the reference's in its place."""
        flat, members = self.flat, set(nodes)
        fed = {
            value: Value(value.name, value.type)
            for value in chain(*(node.operands for node in nodes))
            if not isinstance(value, Constant)
            and (flat.producers.get(value) not in members or is_cut(value))
        }
        outputs = tuple(
            value
            for value in chain(*(node.outputs for node in nodes))
            if value in flat.results
            or any(
                shows_all or value in fed or r not in members for r in flat.readers.get(value, ())
            )
        )
        severed = [replace(n, inputs=tuple(v and fed.get(v, v) for v in n.inputs)) for n in nodes]
        module = model_of(severed, Function(flat.name, (), tuple(severed), outputs))
        arrays = [self.known[value] for value in fed]
        arrays += map(self._carrier_of_sizes, module.main.params[len(fed) :])
        feeds = {param.name: x for param, x in zip(module.main.params, arrays, strict=True)}
        return Piece(tuple(nodes), outputs, module, feeds)

    def _carrier_of_sizes(self, param: Value) -> Array:
        return np.zeros([evaluate(dim, self._sizes) for dim in param.shape], param.dtype.numpy)
