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
    """A digest of a function and its bodies.

    `describe` says what counts of each value, and `rename` what counts of each origin.
    """
    digest = hashlib.sha256()
    for each in function.with_bodies():
        for fact in _facts(each, describe, rename):
            digest.update(repr(fact).encode())
    return digest.hexdigest()


def _facts(function: Function, describe: Describe, rename: Rename) -> Iterator[object]:
    """All that the digest covers of one function, with values numbered in order."""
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
    """Attributes with each NaN replaced by its bits, since all NaNs print alike."""

    def exact(item: object) -> object:
        if isinstance(item, tuple):
            return _exact(item)
        return struct.pack("d", item) if isinstance(item, float) and math.isnan(item) else item

    return tuple(map(exact, items))
