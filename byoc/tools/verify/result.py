"""What `verify` found."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from byoc.support.wording import tally
from core_ir.types import Origin, TensorType
from json_runtime.format.records import described

Status: TypeAlias = Literal["right", "rounding", "wrong", "error", "crash", "hang"]
"""The first two pass. "rounding" is beyond the tolerance, but no further than rounding can go."""

_DEEDS = {
    "wrong": "gives a wrong result for",
    "error": "fails on",
    "crash": "crashes the process on",
    "hang": "hangs on",
}


@dataclass(frozen=True)
class Verdict:
    status: Status
    error: float | None = None
    """The largest of any element, relative to its size plus that of a typical one."""
    tolerance: float | None = None
    details: str = ""

    @property
    def passes(self) -> bool:
        return self.status in ("right", "rounding")


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda v: (not v.passes, v.status != "right", v.error or 0))


@dataclass(frozen=True)
class RegionCheck:
    """A region that was run by itself, on the reference's inputs."""

    symbol: str
    target: str
    nodes: list[str]
    ops: list[str]
    reference: str
    """What it was compared with: the evaluator stands in where onnxruntime lacks an op."""
    verdict: Verdict


@dataclass(frozen=True)
class Finding:
    """A fault, narrowed down as far as it would go."""

    status: Status
    target: str | None
    """None if no single backend is to blame."""
    details: str
    region: str | None = None
    rule: str | None = None
    """The backend's rule that matched the nodes, if they are a composite."""
    nodes: list[str] = field(default_factory=list)
    ops: list[str] = field(default_factory=list)
    offered_as: list[str] = field(default_factory=list)
    """The ops that the backend was handed: many of the file's nodes may be one Gelu."""
    reproducer: Path | None = None
    """The pytest file, which lies beside its model and inputs."""
    reproduces: bool = False
    """Whether that model, read back and built afresh, was seen to fail."""

    def __str__(self) -> str:
        if self.target is None:
            return self.details
        nodes = described(list(map(Origin, self.nodes, self.ops)), str(self.region))
        rule = f", in its rule {self.rule!r}" if self.rule else ""
        if sorted(self.offered_as) != sorted(self.ops):
            nodes += f" (offered as {tally(self.offered_as)})"
        return f"The backend {self.target!r} {_DEEDS[self.status]} {nodes}{rule}.\n{self.details}"


@dataclass(frozen=True)
class Verification:
    reference: str
    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, Verdict]
    """Of the whole model, by name."""
    regions: list[RegionCheck]
    findings: list[Finding]
    warnings: list[str]

    @property
    def passed(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        """So that `assert byoc.verify(...)` means what it says."""
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        """As plain data, ready for `json.dumps`."""
        regions = [asdict(region) for region in self.regions]
        return {
            "passed": self.passed,
            "reference": self.reference,
            "inputs": {name: list(type_.shape) for name, type_ in self.inputs.items()},
            "outputs": [{"name": name, **asdict(v)} for name, v in self.outputs.items()],
            "regions": [region | region.pop("verdict") for region in regions],
            "findings": [
                asdict(f) | {"reproducer": f.reproducer and str(f.reproducer)}
                for f in self.findings
            ],
            "warnings": list(self.warnings),
        }
