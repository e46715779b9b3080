"""What placement notes of its decisions, for reports and explanations. None bears on a build."""

from dataclasses import dataclass

from byoc.placement.targets import Reason
from core_ir.graph import Node


@dataclass(frozen=True)
class Declined:
    """A target was asked about a node, and did not take it."""

    node: Node
    target: str
    reason: Reason


@dataclass(frozen=True)
class FellBack:
    """A node went to the fallback, since the host lacks it."""

    node: Node


@dataclass(frozen=True)
class Cut:
    """A region ends although more nodes of its target follow."""

    region: str
    reason: str


Remark = Declined | FellBack | Cut
