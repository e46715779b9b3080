"""Digests of all that a backend can see of a region."""

import hashlib
from collections.abc import Iterator

from core_ir.graph import Constant, Function, Value
from core_ir.structure import structure_digest
from core_ir.types import Array, TensorType
from json_runtime.system.allocation import chunks


def array_digest(array: Array) -> bytes:
    digest = hashlib.sha256(str(TensorType.of(array)).encode())
    for chunk in chunks(array):
        digest.update(chunk)
    return digest.digest()


class RegionDigests:
    """For the regions of one module, whose weights are each read once."""

    def __init__(self) -> None:
        self._weights: dict[str, bytes] = {}

    def of(self, region: Function) -> tuple[str, list[list[str]]]:
        """With the order of each node's attributes, which a backend may write them in."""
        orders = [list(node.attrs) for body in region.with_bodies() for node in body.nodes]
        return structure_digest(region, self._describe), orders

    def _describe(self, value: Value) -> Iterator[object]:
        yield from (value.name, str(value.type), value.device)
        if isinstance(value, Constant):
            if value.name not in self._weights:
                self._weights[value.name] = array_digest(value.data)
            yield self._weights[value.name]
