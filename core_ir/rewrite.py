"""Replacing nodes by others: the rewrite driver, inlining and the expansion of composite ops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from core_ir.builder import Builder
from core_ir.graph import FUSED, MAIN, Constant, Function, IRModule, Node, Origin, Value
from core_ir.names import UniqueNames
from core_ir.op import all_ops, find_op
from core_ir.pattern import Match, Pattern, matches
from core_ir.types import Array

__all__ = ["Site", "expand_composites", "inline_fused", "on", "parts_of", "rewrite"]


class Site(Builder):
    """A node that a rule may replace, and the builder of its replacement."""

    def __init__(self, graph: Function, root: Node, constant_names: UniqueNames) -> None:
        super().__init__()
        self.graph = graph
        self.root = root
        self.replaced: Sequence[Node] = (root,)
        """The nodes whose work the replacement does. A rule sets it if they are more."""
        self.inspected: set[str] = set()
        """The constants that the replacement still reads, and whose values it relies on."""
        self._constant_names = constant_names

    def _stands_for_onnx(self) -> bool:
        return bool(self.root.origins)

    def producer(self, value: Value, *ops: str) -> Node | None:
        """The node that defines `value`, if it is one of these ops."""
        node = self.graph.producers.get(value)
        return node if node and node.op in ops else None

    def constant(self, name: str, data: Array) -> Constant:
        """A new constant. Its name gets a suffix if the module has it already."""
        return Constant.of(self._constant_names.fresh(name), data)


Replacement: TypeAlias = Value | Sequence[Value] | None
Rewrite: TypeAlias = Callable[[Site], Replacement]
"""Returns what stands for the results of `site.root`, or None to leave it as it is."""


def on(pattern: Pattern) -> Callable[[Callable[[Site, Match], Replacement]], Rewrite]:
    """Make a rule of `f(site, match)`. It is offered matches, longest first, until it takes one."""

    def decorate(build: Callable[[Site, Match], Replacement]) -> Rewrite:
        def rule(site: Site) -> Replacement:
            for match in matches(pattern, site.graph, site.root):
                site.nodes, site.replaced = [], match.nodes
                if (results := build(site, match)) is not None:
                    return results
            return None

        return rule

    return decorate


def rewrite(module: IRModule, *rules: Rewrite) -> IRModule:
    """Apply rules, the first that fits at each node, until none does.

    New nodes without origins take those of the nodes that they replace. Constants that a
    replacement no longer reads become `baked`, and nodes that it leaves unused go. A replacement
    that would change a type is not made, so a rule need not think of every way to broadcast.
    """
    driver = _Driver(module, rules)
    rewritten = map_functions(module, driver.run)
    return replace(rewritten, baked=module.baked | driver.baked)


class _Driver:
    """Applies rules to a module's functions until none fits, and notes the constants they bake."""

    def __init__(self, module: IRModule, rules: Sequence[Rewrite]) -> None:
        self.rules = rules
        self.constant_names = UniqueNames([*module.constants, *module.defaults, *module.baked])
        self.baked: set[str] = set()

    def run(self, function: Function) -> Function:
        while (swept := self._sweep(function)) is not None:
            function = without_dead_nodes(swept)
        return function

    def _sweep(self, function: Function) -> Function | None:
        """Try the rules once at each node. Returns the new function, or None if none applied.

        Rules see the function as it was. All its values stay defined until the sweep is over, so
        matches may overlap: the one that ends later leaves the other's replacement dead.
        """
        nodes: list[Node] = []
        renamed: dict[Value, Value] = {}
        is_changed = False
        for node in function.nodes:
            replacement = self._replace(function, node, renamed)
            is_changed |= replacement is not None
            nodes += [rewired(n, renamed) for n in ([node] if replacement is None else replacement)]
        results = tuple(renamed.get(value, value) for value in function.results)
        return replace(function, nodes=tuple(nodes), results=results) if is_changed else None

    def _replace(
        self, function: Function, node: Node, renamed: dict[Value, Value]
    ) -> list[Node] | None:
        """The nodes that the first fitting rule puts in place of `node`, or None if none fits."""
        for rule in self.rules:
            site = Site(function, node, self.constant_names)
            if (replacement := rule(site)) is None:
                continue
            results = [replacement] if isinstance(replacement, Value) else replacement
            if [value.type for value in results] != [value.type for value in node.outputs]:
                continue
            fresh = {value for new in site.nodes for value in new.outputs}
            for old, new in zip(node.outputs, results, strict=True):
                if new in fresh and new not in renamed:
                    renamed[new] = old
                else:
                    renamed[old] = renamed.get(new, new)
            self.baked.update(
                constants_replaced(site.replaced, site.nodes, results), site.inspected
            )
            origins = origins_of(site.replaced)
            return [
                replace(n, origins=n.origins or origins, target=node.target) for n in site.nodes
            ]
        return None


def origins_of(nodes: Iterable[Node]) -> tuple[Origin, ...]:
    """The ONNX nodes that these nodes came from, each once."""
    return tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))


def constants_replaced(
    old: Iterable[Node], new: Iterable[Node], results: Iterable[Value] = ()
) -> list[str]:
    """Name the constants that some nodes read, and that their replacement reads less often."""
    return list(_constant_reads(old) - _constant_reads(new) - Counter(_constant_names(results)))


def _constant_reads(nodes: Iterable[Node]) -> Counter[str]:
    return Counter(name for node in nodes for name in _constant_names(node.operands))


def _constant_names(values: Iterable[Value]) -> list[str]:
    return [value.name for value in values if isinstance(value, Constant)]


def map_functions(module: IRModule, transform: Callable[[Function], Function]) -> IRModule:
    """Transform every function and body, inner ones first.

    What a backend's rule matched is left as it is, and the model's outputs keep their names.
    """

    def visit(function: Function) -> Function:
        nodes = tuple(
            replace(n, bodies=tuple(map(visit, n.bodies))) if n.bodies and n.op != FUSED else n
            for n in function.nodes
        )
        return transform(function if nodes == function.nodes else replace(function, nodes=nodes))

    return with_functions(module, {name: visit(f) for name, f in module.functions.items()})


def with_functions(module: IRModule, functions: Mapping[str, Function]) -> IRModule:
    """The module with other functions. The model's outputs keep their names."""
    output_names = module.output_names
    if MAIN in functions and not output_names:
        before, after = (tuple(v.name for v in f.results) for f in (module.main, functions[MAIN]))
        output_names = () if before == after else before
    return replace(module, functions=functions, output_names=output_names)


def rewired(node: Node, renamed: Mapping[Value, Value]) -> Node:
    """The node, reading and defining other values."""
    inputs = tuple(value and renamed.get(value, value) for value in node.inputs)
    outputs = tuple(renamed.get(value, value) for value in node.outputs)
    is_same = (inputs, outputs) == (node.inputs, node.outputs)
    return node if is_same else replace(node, inputs=inputs, outputs=outputs)


def without_dead_nodes(function: Function) -> Function:
    """Dead code elimination: the function without the nodes that no result depends on."""
    needed = {function.producers.get(value) for value in function.results}
    alive = []
    for node in reversed(function.nodes):
        if node in needed:
            needed.update(function.sources(node))
            alive.append(node)
    is_same = len(alive) == len(function.nodes)
    return function if is_same else replace(function, nodes=tuple(reversed(alive)))


def is_composite(node: Node) -> bool:
    return node.op in all_ops() and find_op(node.op).is_composite


def parts_of(node: Node) -> list[Node]:
    """Expand a fused or composite node by one level.

    Its parts read its inputs, define its outputs and have its target. They may be composite too.
    """
    builder = Builder(node.origins)
    if node.op == FUSED:
        results = _copy_body(node, builder)
    else:
        results = builder.expand(find_op(node.op), node.inputs, node.attrs)
    return [replace(part, target=node.target) for part in defining(builder, results, node.outputs)]


def defining(builder: Builder, results: Sequence[Value], outputs: Sequence[Value]) -> list[Node]:
    """A builder's nodes, made to define `outputs` in place of their `results`."""
    fresh = {value for part in builder.nodes for value in part.outputs}
    renamed: dict[Value, Value] = {}
    for result, output in zip(results, outputs, strict=True):
        can_rename = result in fresh and result not in renamed
        renamed[result if can_rename else builder.add("Identity", result)] = output
    return [rewired(part, renamed) for part in builder.nodes]


def _copy_body(node: Node, builder: Builder) -> tuple[Value, ...]:
    (body,) = node.bodies
    copies = dict(zip(body.params, node.operands, strict=True))
    copies |= {value: replace(value) for value in body.producers}
    builder.nodes += [rewired(inner, copies) for inner in body.nodes]
    return tuple(copies.get(value, value) for value in body.results)


def inline_fused(function: Function) -> Function:
    """Put the body of each fused node in its place."""
    return _split(function, lambda node: node.op == FUSED)


def expand_composites(
    function: Function, is_chosen: Callable[[Node], bool] = lambda node: True
) -> Function:
    """Put the parts of each chosen composite op in its place, and likewise for those parts."""
    return _split(function, lambda node: is_composite(node) and is_chosen(node))


def _split(function: Function, is_chosen: Callable[[Node], bool]) -> Function:
    """Replace each chosen node by its parts, and likewise those parts."""
    nodes = []
    pending = list(reversed(function.nodes))
    while pending:
        node = pending.pop()
        if is_chosen(node):
            pending += reversed(parts_of(node))
        else:
            nodes.append(node)
    return replace(function, nodes=tuple(nodes))
