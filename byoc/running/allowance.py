"""What a backend's `quantised_tolerance` allows in each result of a model.

The tolerance is for each op. To learn what it adds up to, the model is evaluated with the result of
every quantised op moved by that many steps: all up, all down, and a few times each element its own
way. For a model of one op, the allowance is just the tolerance.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from byoc.running.workload import sizes_of
from core_ir.errors import ByocError
from core_ir.evaluate import Evaluator
from core_ir.graph import IRModule, Node
from core_ir.ops.quantisation import limits
from core_ir.ops.quantised import ROUNDING_OPS
from core_ir.types import Array

UNBIASED = (0.5,) * 4
ANY_BIAS = (1, 0, *UNBIASED)
"""For each evaluation, how likely an element is to move up and not down."""


def less_allowance(
    module: IRModule,
    feeds: Mapping[str, Array],
    got: Sequence[Array],
    expected: Sequence[Array],
    steps: int,
    evaluator: type[Evaluator] = Evaluator,
    chances_of_up: Sequence[float] = ANY_BIAS,
) -> list[Array]:
    """Move each result towards the expected one, as far as `steps` in each op can explain."""
    rounds = any(node.op in ROUNDING_OPS for node in module.main.all_nodes)
    if not (steps and rounds) or all(map(np.array_equal, got, expected)):
        return list(got)
    random, arguments = np.random.default_rng(0), [feeds[p.name] for p in module.main.params]

    def run(by: int, chance_of_up: float) -> list[Array]:
        plain = evaluator(module.functions, sizes_of(module, feeds))
        return _Displacing(plain, by, chance_of_up, random).function(module.main, arguments)

    try:
        runs = [run(0, 0), *(run(steps, chance) for chance in chances_of_up)]
    except ByocError:  # such as an index that a step took out of range: nothing is excused
        return list(got)
    return [_drawn_in(*arrays) for arrays in zip(got, expected, *runs, strict=True)]


def _drawn_in(got: Array, expected: Array, exact: Array, *displaced: Array) -> Array:
    if (
        got.dtype != expected.dtype
        or len({x.shape for x in (got, expected, exact, *displaced)}) > 1
    ):
        return got
    with np.errstate(all="ignore"):
        distances = np.abs(np.array(displaced, np.float64) - exact)
    if not (allowance := distances[np.isfinite(distances)].max(initial=0)):
        return got
    wide = got.astype(np.float64)
    return np.asarray(np.clip(expected, wide - allowance, wide + allowance), got.dtype)


class _Displacing(Evaluator):
    """Runs each op on another evaluator, and moves the result of a quantised one."""

    def __init__(
        self, plain: Evaluator, steps: int, chance_of_up: float, random: np.random.Generator
    ) -> None:
        super().__init__(plain.callees, plain.sizes)
        self._plain, self._steps, self._chance, self._random = plain, steps, chance_of_up, random

    def node(self, node: Node, arrays: Sequence[Array | None]) -> list[Array]:
        results = super().node(node, arrays) if node.bodies else self._plain.node(node, arrays)
        if node.op not in ROUNDING_OPS:
            return results
        (levels,) = results
        is_up = self._random.random(levels.shape) < self._chance
        moved = levels.astype(np.int64) + np.where(is_up, self._steps, -self._steps)
        return [np.asarray(moved.clip(*limits(node.output.dtype)), levels.dtype)]
