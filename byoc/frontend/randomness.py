"""The inputs that the random ops of one model draw from."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from core_ir.builder import Builder
from core_ir.errors import ModelError
from core_ir.graph import MAIN, Constant, IRModule, Value
from core_ir.ops.random import RANDOM
from core_ir.types import DType, Shape, TensorType
from json_runtime.format.randomness import ENTROPY, RANDOM_INPUTS, RUN_NUMBER


class RandomSource:
    def __init__(self) -> None:
        self._inputs = {name: Value(name, TensorType(DType.UINT64, ())) for name in RANDOM_INPUTS}
        self._streams = itertools.count()

    def draw(
        self, builder: Builder, trips: Sequence[Value], shape: Shape, seed: float | None
    ) -> Value:
        """`trips` has the number of the trip of each loop around the node."""
        key = self._inputs[ENTROPY if seed is None else RUN_NUMBER]
        return builder.add(RANDOM, key, *trips, shape=shape, seed=seed, stream=next(self._streams))

    def with_inputs(self, module: IRModule) -> IRModule:
        """The module with a parameter for each input that it reads."""
        main = module.main
        used = [value for value in self._inputs.values() if value in main.readers]
        for value in used:
            if value.name in {*module.constants, *module.baked, *(p.name for p in main.params)}:
                raise ModelError(f"a model with random ops cannot have a value {value.name!r}")
        zeros = {value.name: Constant.of(value.name, np.zeros((), np.uint64)) for value in used}
        main = replace(main, params=(*main.params, *used)) if used else main
        return replace(module, functions={MAIN: main}, defaults={**module.defaults, **zeros})
