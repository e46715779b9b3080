"""The graph executor: a static program, bound before it runs."""

from collections.abc import Mapping, Sequence
from typing import cast

from core_ir.types import HOST, Array
from json_runtime.execute.steps import StepMaker
from json_runtime.format.program import Input, Output, Program, Straight
from json_runtime.format.sizes import SizeResolver
from json_runtime.memory.planner import stored_layout
from json_runtime.memory.workspace import Workspace
from json_runtime.plugin.kernels import Kernels


class GraphExecutor:
    def __init__(self, program: Program, kernels: Kernels, constants: Mapping[str, Array]) -> None:
        self._workspace = Workspace(program, kernels.devices, constants)
        self._workspace.reserve(placement := stored_layout(program))
        self._positions = program.positions(Input) + program.positions(Output)
        self._allocators = [self._workspace.allocator(HOST, o.type) for o in program.outputs]
        maker = StepMaker(program, kernels, self._workspace, placement, SizeResolver({}))
        self._steps = list(maker.steps(cast(Sequence[Straight], program.instructions)))

    def run(self, inputs: list[Array]) -> list[Array]:
        outputs = cast(list[Array], [allocate() for allocate in self._allocators])
        registers = dict(zip(self._positions, inputs + outputs))  # noqa: B905 - strict is slower
        for step in self._steps:
            step(registers)
        return outputs
