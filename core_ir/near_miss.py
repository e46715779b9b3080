"""How near a pattern came to matching, and what stopped it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import TypeAlias

from core_ir.graph import Constant, Function, Node, Value
from core_ir.pattern import (
    Either,
    Match,
    Omitted,
    OpPattern,
    Pattern,
    TypeConstraint,
    ValuePattern,
    extend,
    matches,
    operand_orders,
)

_Plain: TypeAlias = ValuePattern | OpPattern | Omitted

_MOST_LISTED = 4
_KINDS = {True: "a constant", False: "a value that is no constant", None: "a value"}


@dataclass(frozen=True)
class NearMiss:
    """A partial match: the nodes that fitted, and what was found in place of what was wanted."""

    matched: tuple[Node, ...]
    at: Node
    """Where it stopped: at a node that does not fit, or at a matched one whose operand does not."""
    found: str
    wanted: tuple[str, ...] = ()
    """Any of these would have done. With none, `found` is a clause that tells the whole fault."""

    def __str__(self) -> str:
        matched = f"matched {listed([node.op for node in self.matched], 'and')}"
        if not self.wanted:
            return f"{matched}, but {self.found}"
        fault = f"found {self.found} where it wants {listed(self.wanted, 'or')}"
        return f"{matched}, then {fault}" if self.matched else fault


def listed(words: Sequence[str], conjunction: str) -> str:
    """Join words as in "a, b and c". A long list is cut short."""
    if len(words) > _MOST_LISTED + 1:
        words = [*words[:_MOST_LISTED], f"{len(words) - _MOST_LISTED} more"]
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if words[1:] else "".join(words)


def near_misses(pattern: Pattern, function: Function, roots: Iterable[Node]) -> list[NearMiss]:
    """The ways in which a pattern, or a part of it, just fails to end at one of `roots`."""
    tops = _alternatives(pattern)
    parts = {id(part): part for part in _op_patterns(pattern)}.values()
    merged: dict[object, NearMiss] = {}
    for root in roots:
        for part in parts if root.outputs else ():
            for miss in _misses(part, any(part is top for top in tops), function, root):
                key = miss.matched, miss.at, miss.found
                wanted = (*merged.get(key, miss).wanted, *miss.wanted)
                merged[key] = replace(miss, wanted=tuple(dict.fromkeys(wanted)))
    return list(merged.values())


def _misses(part: OpPattern, is_top: bool, function: Function, root: Node) -> Iterator[NearMiss]:
    """The near misses of one part of a pattern, which is the whole if `is_top`, at `root`."""
    whole = _longest(Match(), part, root.outputs[0], function)
    if whole is None:
        yield from _stops_at(Match(), part, root, function)
    elif not matches(part, function, root):
        yield from _escapes(whole, function)
    elif not is_top and root.outputs[0] not in function.readers:
        yield NearMiss(whole.nodes, root, "nothing follows, and the pattern goes on")


def _escapes(match: Match, function: Function) -> Iterator[NearMiss]:
    """A near miss for each inner result of a match that is also used outside it."""
    for node in match.nodes[:-1]:
        for inner in node.outputs:
            others = [r.op for r in function.readers.get(inner, ()) if r not in match.nodes]
            if others or inner in function.results:
                use = f"also read by {others[0]}" if others else "also an output"
                yield NearMiss(match.nodes, match.root, f"the result of {node.op} is {use}")


def _stops_at(
    match: Match, pattern: OpPattern, node: Node, function: Function
) -> Iterator[NearMiss]:
    """Why `pattern` does not stand for `node`. Nothing, if the two have nothing in common."""
    for inputs in operand_orders(node):
        grown = match
        failed: list[tuple[Pattern, Value | None]] = []
        for operand, found in zip_longest(pattern.operands, inputs):
            if longest := _longest(grown, operand or Omitted(), found, function):
                grown = longest
            else:
                failed.append((operand or Omitted(), found))
        if node.op != pattern.op:
            if grown.nodes != match.nodes:
                yield NearMiss(grown.nodes, node, node.op, (pattern.op,))
        elif not pattern.admits(node):
            yield NearMiss(grown.nodes, node, *_unlike(pattern, node))
        elif failed:
            for alternative in _alternatives(failed[0][0]):
                for miss in _operand_stops(grown, alternative, failed[0][1], node, function):
                    yield replace(miss, matched=tuple(dict.fromkeys((*miss.matched, node))))


def _operand_stops(
    match: Match, pattern: _Plain, found: Value | None, reader: Node, function: Function
) -> Iterator[NearMiss]:
    """Why `pattern` does not stand for `found`, an operand of `reader`."""
    producer = function.producers.get(found) if found else None
    if isinstance(pattern, OpPattern) and producer and producer.op == pattern.op:
        yield from _stops_at(match, pattern, producer, function)
        return
    seen = _kind(found, function)
    if isinstance(pattern, Omitted):
        seen, wanted = "a further operand", "none"
    elif isinstance(pattern, OpPattern):
        seen, wanted = producer.op if producer else seen, pattern.op
    elif found and not pattern.type.admits(found):
        seen, wanted = str(found.type), f"{_types(pattern.type)} as {pattern.name!r}"
    elif found and pattern.admits(found):
        seen, wanted = "another value", f"{pattern.name!r} again"
    else:
        wanted = f"{_KINDS[pattern.is_constant]} as {pattern.name!r}"
    yield NearMiss(match.nodes, reader, seen, (wanted,))


def _kind(found: Value | None, function: Function) -> str:
    if found is None:
        return "no operand"
    if isinstance(found, Constant):
        return "a constant"
    return "a computed value" if found in function.producers else "an input"


def _unlike(pattern: OpPattern, node: Node) -> tuple[str, tuple[str]]:
    """The first thing in which a node of the pattern's op differs from it."""
    for name, wanted in pattern.attrs.items():
        if (name, wanted) not in node.attrs.items():
            has = f"{name}={node.attrs[name]}" if name in node.attrs else f"no attribute {name}"
            return f"{node.op} with {has}", (f"{name}={wanted}",)
    return f"{node.op} of {node.outputs[0].type}", (_types(pattern.type),)


def _types(constraint: TypeConstraint) -> str:
    ranks = listed(list(map(str, constraint.ranks)), "or")
    return " of ".join(filter(None, [listed(constraint.dtypes, "or"), ranks and f"rank {ranks}"]))


def _longest(
    match: Match, pattern: Pattern, found: Value | None, function: Function
) -> Match | None:
    return max(extend(match, pattern, found, function), key=lambda m: len(m.nodes), default=None)


def _alternatives(pattern: Pattern) -> list[_Plain]:
    """The patterns that this one is a choice of, with every `Either` flattened."""
    if isinstance(pattern, Either):
        return [each for inner in pattern.alternatives for each in _alternatives(inner)]
    return [pattern]


def _op_patterns(pattern: Pattern) -> Iterator[OpPattern]:
    for each in _alternatives(pattern):
        if isinstance(each, OpPattern):
            yield each
            for operand in each.operands:
                yield from _op_patterns(operand)
