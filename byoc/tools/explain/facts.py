"""All that `byoc explain` has to say of one placement."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from byoc.report import RejectionGroup, ReportedRegion
from byoc.support import arguments
from byoc.tools.explain.graph import OfferedOp, TensorInfo
from byoc.tools.explain.page import write_page
from byoc.tools.explain.reasons import RegionSplit
from byoc.tools.explain.suggestions import Suggestion
from core_ir.errors import OptionError
from json_runtime.plugin.errors import did_you_mean, nearest


@dataclass(frozen=True)
class TargetShare:
    """What one target took. An ONNX node that is split between two counts for both."""

    target: str
    role: str
    """The first that it has of "target", "host" and "fallback"."""
    device: str
    regions: int
    nodes: int
    node_share: float
    operations: int
    operation_share: float


@dataclass(frozen=True)
class WeighedRegion(ReportedRegion):
    operations: int
    bytes_in: int
    """Constants do not count."""
    bytes_out: int


@dataclass(frozen=True)
class Crossing:
    """A tensor on its way from one target or device to another."""

    value: str
    source: str
    target: str
    bytes: int


@dataclass(frozen=True)
class Story:
    """What became of one ONNX node."""

    node: str
    op: str
    steps: dict[int, OfferedOp]
    """By their positions. There are none if no run computes it."""


@dataclass(frozen=True)
class Explanation:
    """Where each node of a model runs, why, and what would change that."""

    model: str
    nodes: int
    """How many of the model's nodes run on a backend."""
    operations: int
    open_sizes: list[str]
    """Each counts as 1 in every figure."""
    targets: list[TargetShare]
    regions: list[WeighedRegion]
    crossings: list[Crossing]
    """Between targets."""
    copies: list[Crossing]
    """Between devices, the model's inputs and outputs included."""
    rejected: list[RejectionGroup]
    near_misses: list[RejectionGroup]
    splits: list[RegionSplit]
    suggestions: list[Suggestion]
    warnings: list[str]
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    steps: list[OfferedOp]
    removed: dict[str, str]
    """The types of the ONNX nodes that were folded, simplified away or never needed, by name."""

    def to_dict(self) -> dict[str, Any]:
        """The explanation as plain data, ready for `json.dumps`."""
        plain: dict[str, Any] = msgspec.to_builtins(self)
        return plain

    def node(self, name: str) -> Story:
        """The story of the ONNX node with this name."""
        arguments.of_type("a node", name, str, "given by its name")
        steps = {i: step for i, step in enumerate(self.steps) if name in step.nodes}
        for step in steps.values():
            return Story(name, step.ops[step.nodes.index(name)], steps)
        if name in self.removed:
            return Story(name, self.removed[name], {})
        raise OptionError(f"the model has no node {name!r}{self._hint(name)}")

    def save_html(
        self, path: str | os.PathLike[str], seconds: Mapping[str, float] | None = None
    ) -> None:
        """Write one page that needs no network. `seconds` has a profile's times by ONNX node."""
        write_page(path, self.to_dict(), self.steps, seconds)

    def _hint(self, name: str) -> str:
        names = list(dict.fromkeys(node for step in self.steps for node in step.nodes))
        makers = [s for s in self.steps if any(tensor.name == name for tensor in s.outputs)]
        close = [node for step in makers for node in step.nodes[-1:]]
        close = close or [node for node in names if name in node][:3]
        close = close or nearest(name, names, count=3)
        return f". {did_you_mean(close)}" if close else ""
