"""Choosing cases. Drawing a graph costs far less than compiling it, so many are drawn, and of
those that the backend claims, the few that differ most are kept."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random

from byoc.backend import EachOp, Rewrite, Rule
from byoc.placement.match import RuleMatcher
from byoc.placement.targets import TargetSet
from byoc.testing.cases import INVALID, SIZED_OPS, Case, Subject, make_case, sized_case
from byoc.testing.graphs import draw_graph, pattern_of
from byoc.testing.recipe import DTYPE, EITHER, REPEATED, SHAPE, SIZE, VALUE_RANGES, Choices, Recipe
from core_ir.errors import PluginError
from core_ir.graph import Function
from core_ir.op import all_ops

_CLAIMED_PER_CASE = 16
_DRAWN_PER_CASE = {Rule: 80, Rewrite: 80, EachOp: 20}

Feature = tuple[str, int]


@dataclass(frozen=True)
class Selection:
    cases: list[Case]
    reasons: Counter[str]
    """Why the backend left the graphs that it left."""


def subjects_of(target_set: TargetSet, sizes: Sequence[int]) -> list[Subject]:
    (candidate,) = target_set.targets
    subjects = []
    for rule in (*candidate.rules, *candidate.rewrites):
        if not isinstance(rule, EachOp):
            subjects.append(Subject(rule.name, rule, rule.pattern, sizes))
        else:
            own = (custom.name for custom in candidate.backend.custom_ops)
            ops = filter(candidate.target.allows, (*all_ops(), *own))
            subjects += [Subject(op, rule, pattern_of(op), sizes) for op in ops]
    return subjects


def select(subject: Subject, target_set: TargetSet, count: int, seed: int) -> Selection:
    """Draw many graphs, and make cases of the `count` claimed ones that differ most."""
    if subject.is_op and subject.name in SIZED_OPS:
        return _select_sized(subject, target_set)
    claimed: list[tuple[Choices, set[Feature]]] = []
    reasons: Counter[str] = Counter()
    attempts = count * _DRAWN_PER_CASE[type(subject.rule)]
    for recipe, function in _distinct_graphs(subject, attempts, seed):
        match _nodes_claimed(function, subject, target_set):
            case int(taken):
                claimed.append((recipe.choices, _features(recipe, function, taken)))
            case str(reason):
                reasons[reason] += 1
        if len(claimed) == count * _CLAIMED_PER_CASE:
            break
    return Selection(_most_different(subject, claimed, count), reasons)


def _select_sized(subject: Subject, target_set: TargetSet) -> Selection:
    """Select the one case of an op of `SIZED_OPS`, if the backend claims that op in it."""
    case = sized_case(subject)
    nodes = tuple(node for node in case.module.main.nodes if node.op == subject.name)
    claim = _nodes_claimed(replace(case.module.main, nodes=nodes), subject, target_set)
    if isinstance(claim, str):
        return Selection([], Counter([claim]))
    return Selection([case], Counter())


def _distinct_graphs(
    subject: Subject, attempts: int, seed: int
) -> Iterator[tuple[Recipe, Function]]:
    random = Random(f"{subject.name} {seed}")
    seen = set()
    for _ in range(attempts):
        recipe = Recipe(subject.sizes, random=random)
        try:
            function = draw_graph(subject.pattern, recipe, VALUE_RANGES[0]).function
        except INVALID:
            continue
        if (key := frozenset(recipe.choices.items())) not in seen:
            seen.add(key)
            yield recipe, function


def _nodes_claimed(function: Function, subject: Subject, target_set: TargetSet) -> int | str:
    """Count the nodes that the subject's rule takes or, if it takes none, say why."""
    try:
        matcher = RuleMatcher(function, target_set.targets, target_set)
    except PluginError:  # a check that raises is a fault, which the build will meet and shrink
        return len(function.nodes)
    claims = matcher.claims.values()
    if taken := sum(subject.rule is c.rule or subject.rule is c.rewrite for c in claims):
        return taken
    reasons = (why.text for by_target in matcher.declined.values() for why in by_target.values())
    return next(reasons, "another rule took it first")


def _features(recipe: Recipe, function: Function, taken: int) -> set[Feature]:
    """Give what a case would exercise. An empty tensor, an input that is two operands and a
    match of only some nodes may each hide all else."""
    values = (*function.readers, *function.results)
    if any(value.type.size == 0 for value in values):
        return {("empty", 1 + (function.results[0].type.size == 0))}
    if repeats := {(n, i) for n, i in recipe.choices.items() if i and n.startswith(REPEATED)}:
        return repeats
    if taken < len(function.nodes):
        return {("partial", taken)}
    features = {(SIZE if name.startswith(SIZE) else name, i) for name, i in recipe.choices.items()}
    match function.results[0].shape:
        case (*_, rows, columns) if rows == columns != 1:  # here a column can pass for a row
            features |= {(f"square {name}", i) for name, i in features if name.startswith(SHAPE)}
    return features


def _most_different(
    subject: Subject, claimed: list[tuple[Choices, set[Feature]]], count: int
) -> list[Case]:
    cases: list[Case] = []
    uses: Counter[Feature] = Counter()

    def novelty(position: int) -> float:
        return sum(_weight(feature) / 4 ** uses[feature] for feature in claimed[position][1])

    while claimed and len(cases) < count:
        choices, features = claimed.pop(max(range(len(claimed)), key=novelty))
        if case := make_case(subject, choices):
            cases.append(case)
            uses.update(features)
    return cases


def _weight(feature: Feature) -> float:
    """Weigh a feature: the pattern's alternatives and the usual element type come first."""
    name, index = feature
    if name.startswith(EITHER) or (name.startswith(DTYPE) and index == 0):
        return 8
    return 2 if index else 1
