"""What a build decided, in the names of the ONNX file."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import msgspec

from byoc.placement.partition import Partitioned
from byoc.placement.place import offered_as
from byoc.placement.plan import SearchSummary
from byoc.placement.remarks import Declined, Remark
from byoc.support.wording import and_more, tally
from core_ir.graph import CALL, DEVICE_COPY, IRModule
from core_ir.types import HOST, TensorType
from json_runtime import Artifact
from json_runtime.format.artifact import MemoryUsage
from json_runtime.format.records import to_size


class ByocWarning(UserWarning):
    """The build succeeded, in a way that the user may not want."""


def warn_of(messages: Iterable[str]) -> None:
    """Issue each message as a `ByocWarning` that points at the caller of the calling function."""
    for message in messages:
        warnings.warn(message, ByocWarning, stacklevel=3)


@dataclass(frozen=True)
class ReportedRegion:
    symbol: str
    target: str
    device: str
    ops: list[str]
    nodes: list[str]
    """The ONNX nodes that went into it. `ops` has their types, in the same order."""


@dataclass(frozen=True)
class ReportedCopy:
    """A copy of a tensor from one device to another, made in each run."""

    value: str
    source: str
    target: str
    bytes: int | str
    """A formula, if it depends on symbolic sizes."""


@dataclass(frozen=True)
class Rejection:
    node: str
    op: str
    target: str
    reason: str


@dataclass(frozen=True)
class Failure:
    """ONNX nodes that a backend claimed and then failed to compile, and that another now has."""

    target: str
    nodes: list[str]
    ops: list[str]
    error: str
    traceback: str

    @property
    def warning(self) -> str:
        first = f"{self.ops[0]} {self.nodes[0]!r}" if self.nodes else "a node that byoc made"
        return (
            f"the backend {self.target!r} failed while generating code, so the next target takes"
            f" {first}{and_more(self.nodes)}: {self.error}\n-v shows the traceback, and with"
            " --strict (strict=True) the build fails instead"
        )


@dataclass(frozen=True)
class Report:
    executor: str
    workspace_bytes: int | None
    """On the host. None if memory is planned as the model runs."""
    constant_bytes: int
    constants: Mapping[str, TensorType]
    regions: list[ReportedRegion]
    """In the order in which they run."""
    copies: list[ReportedCopy]
    functions: Mapping[str, Mapping[str, MemoryUsage]]
    """The memory that `main` and each region need, by device."""
    rejected: list[Rejection]
    failures: list[Failure]
    warnings: list[str]
    search: SearchSummary | None = None
    """How the placement was chosen, if by a search."""

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, ready for `json.dumps`."""
        return {
            "executor": self.executor,
            "workspace_bytes": self.workspace_bytes,
            "constant_bytes": self.constant_bytes,
            "constants": {
                name: {"dtype": str(type_.dtype), "shape": list(type_.shape)}
                for name, type_ in self.constants.items()
            },
            "regions": [asdict(region) for region in self.regions],
            "copies": [asdict(copy) for copy in self.copies],
            "functions": msgspec.to_builtins(self.functions),
            "rejected": [asdict(rejection) for rejection in self.rejected],
            "search": self.search and self.search.to_dict(),
            "failures": [asdict(failure) for failure in self.failures],
            "warnings": list(self.warnings),
        }


def report_of(
    artifact: Artifact, partitioned: Partitioned, failures: list[Failure], messages: list[str]
) -> Report:
    return Report(
        executor=artifact.executor,
        workspace_bytes=artifact.program.arenas.get(HOST),
        constant_bytes=artifact.constants.nbytes,
        constants=artifact.constants.types,
        regions=regions_of(partitioned.module),
        copies=_copies_of(partitioned.module),
        functions=artifact.functions,
        rejected=rejections_of(partitioned.remarks),
        failures=failures,
        warnings=messages,
        search=partitioned.search,
    )


def regions_of(partitioned: IRModule) -> list[ReportedRegion]:
    return [
        ReportedRegion(
            symbol=call.attrs["callee"],
            target=str(call.target),
            device=call.device,
            ops=[origin.op for origin in call.origins],
            nodes=[origin.node for origin in call.origins],
        )
        for call in partitioned.main.all_nodes
        if call.op == CALL
    ]


def _copies_of(partitioned: IRModule) -> list[ReportedCopy]:
    copies = [(n.operands[0], n.output) for n in partitioned.main.all_nodes if n.op == DEVICE_COPY]
    return [ReportedCopy(x.name, x.device, y.device, to_size(x.type.nbytes)) for x, y in copies]


def rejections_of(remarks: Iterable[Remark]) -> list[Rejection]:
    """List a rejection for each ONNX node and each target that declined it or a part of it."""
    found: dict[tuple[str, str], Rejection] = {}
    for remark in remarks:
        if isinstance(remark, Declined):
            for origin in remark.node.origins:
                reason = remark.reason.text + offered_as(remark.node, origin.op)
                rejection = Rejection(origin.node, origin.op, remark.target, reason)
                found.setdefault((origin.node, remark.target), rejection)
    return list(found.values())


@dataclass(frozen=True)
class RejectionGroup:
    """The ONNX nodes that one target declined for the same reason."""

    target: str
    reason: str
    ops: list[str]
    nodes: list[str]

    @property
    def subject(self) -> str:
        """The nodes as a message names them: one by its name, and several by their types."""
        return tally(self.ops) if self.nodes[1:] else f"{self.ops[0]} {self.nodes[0]!r}"


def by_reason(rejected: Iterable[Rejection]) -> list[RejectionGroup]:
    """Group rejections by target and reason, the largest group first."""
    groups: dict[tuple[str, str], RejectionGroup] = {}
    for each in rejected:
        key = each.target, each.reason
        group = groups.setdefault(key, RejectionGroup(*key, [], []))
        group.ops.append(each.op)
        group.nodes.append(each.node)
    return sorted(groups.values(), key=lambda group: -len(group.nodes))
