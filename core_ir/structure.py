"""A digest of a function's structure: for the names of regions, and for the keys of caches."""

import hashlib
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence

from core_ir.graph import Function, Origin, Value

Describe = Callable[[Value], Iterable[object]]
Rename = Callable[[Origin], object]


def structure_digest(
    function: Function, describe: Describe, rename: Rename = lambda origin: origin
) -> str:
    """It covers the bodies too. The caller says what counts of each value, and of each origin."""
    digest = hashlib.sha256()
    for each in function.with_bodies():
        for fact in _facts(each, describe, rename):
            digest.update(repr(fact).encode())
    return digest.hexdigest()


def _facts(function: Function, describe: Describe, rename: Rename) -> Iterator[object]:
    number = {value: i for i, value in enumerate((*function.params, *function.producers))}

    def spelled(values: Sequence[Value | None]) -> list[object]:
        return [value and (number.get(value), *describe(value)) for value in values]

    yield function.name, spelled(function.params), spelled(function.results)
    for node in function.nodes:
        attrs = _exact(tuple(sorted(node.attrs.items())))
        yield node.op, spelled(node.inputs), spelled(node.outputs), list(attrs)
        yield (
            tuple(map(rename, node.origins)),
            len(node.bodies),
            node.foreign and node.foreign.proto,
        )


def _exact(items: tuple[object, ...]) -> tuple[object, ...]:
    """Every NaN prints alike, so it counts by its bits."""

    def exact(item: object) -> object:
        if isinstance(item, tuple):
            return _exact(item)
        return struct.pack("d", item) if isinstance(item, float) and math.isnan(item) else item

    return tuple(map(exact, items))
