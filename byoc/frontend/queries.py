"""What reading a model asks of the build's backends."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from onnx import ModelProto, TypeProto

from core_ir.graph import Origin
from core_ir.types import Array

ResultTypes: TypeAlias = Callable[
    [ModelProto, Mapping[str, Array] | None], Mapping[str, TypeProto] | None
]


def never(*_: object) -> bool:
    return False


@dataclass(frozen=True)
class BackendQueries:
    is_kept_whole: Callable[[str, Origin], bool] = never
    """Whether a node that could be inlined stays opaque, given its op, such as "acme::Block"."""
    keeps_declared_sizes: Callable[[Origin], bool] = never
    """Whether an opaque node has the sizes that the file declares, though a run might not."""
    result_types: ResultTypes | None = None
    """`Backend.result_types` of the backends that run ONNX itself, if the build has any."""


NO_BACKENDS = BackendQueries()
