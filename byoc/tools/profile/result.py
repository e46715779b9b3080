"""What a profile holds. Each time is in seconds, for one run: the median over all runs."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from byoc.support.arguments import writing
from core_ir.types import Origin, TensorType

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def chief_node(nodes: list[str], ops: list[str]) -> Origin | None:
    """The node that best stands for these: a product if there is one."""
    origins = list(map(Origin, nodes, ops))
    return next((o for o in origins if o.op in _PRODUCTS), origins[-1] if origins else None)


@dataclass(frozen=True)
class StepTime:
    """One call of a kernel, one copy or one hook of the program."""

    kind: Literal["kernel", "copy", "hook"]
    name: str
    """A kernel's symbol, "upload", "download" or "copy", or the name of a hook."""
    device: str
    region: str | None
    """The symbol of the region that it is part of, or that a copy is made for."""
    nodes: list[str]
    ops: list[str]
    """The types of `nodes`, in the same order."""
    count: int
    """How often a run takes it, which a loop decides. The amounts below are for all of those."""
    seconds: float
    operations: int = 0
    bytes: int = 0
    """What a copy moves."""

    @property
    def label(self) -> str:
        chief = chief_node(self.nodes, self.ops)
        return chief.node if chief else self.name

    @property
    def gflops(self) -> float | None:
        return _gflops(self.operations, self.seconds)


@dataclass(frozen=True)
class RegionTime:
    symbol: str
    target: str
    device: str
    nodes: list[str]
    ops: list[str]
    kernel_seconds: float
    copy_seconds: float
    hook_seconds: float
    operations: int
    host_seconds: float | None = None
    """What its nodes take in a build for the host alone. None if it is the host's own region, or
    if the host lacks one of them."""

    @property
    def seconds(self) -> float:
        return self.kernel_seconds + self.copy_seconds + self.hook_seconds

    @property
    def gflops(self) -> float | None:
        return _gflops(self.operations, self.kernel_seconds)


@dataclass(frozen=True)
class Profile:
    executor: str
    threads: int
    runs: int
    inputs: Mapping[str, TensorType]
    seconds: float
    """Of a normal run, in which no step is timed."""
    regions: list[RegionTime]
    """Those that ran, in order."""
    steps: list[StepTime]
    seconds_by_node: Mapping[str, float]
    """The kernels' time by ONNX name. The nodes of one kernel share it by their arithmetic."""
    warnings: list[str]
    trace: Mapping[str, Any] = field(repr=False)
    """The median run, in the Trace Event format."""

    def to_dict(self) -> dict[str, Any]:
        """All but the trace as plain data, ready for `json.dumps`."""
        return {
            "executor": self.executor,
            "threads": self.threads,
            "runs": self.runs,
            "inputs": {name: list(type_.shape) for name, type_ in self.inputs.items()},
            "seconds": self.seconds,
            "regions": [
                asdict(r) | {"seconds": r.seconds, "gflops": r.gflops} for r in self.regions
            ],
            "steps": [asdict(step) | {"gflops": step.gflops} for step in self.steps],
            "seconds_by_node": dict(self.seconds_by_node),
            "warnings": list(self.warnings),
        }

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file that Perfetto opens."""
        with writing(path) as file:
            file.write(json.dumps(self.trace).encode())


def _gflops(operations: int, seconds: float) -> float | None:
    return operations / seconds / 1e9 if operations and seconds else None
