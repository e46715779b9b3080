"""Offering a model's nodes in the forms that a backend asks for: rewritten, and channels last.

The model stays as it is while backends are asked. Only the forms that one takes go into it.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from byoc.passes.layout import LayoutConverter, connected, worth_converting
from byoc.placement.rewrites import Rewritten
from core_ir.channels_last import is_channels_last, is_layout_sensitive
from core_ir.graph import IF, WHILE, Function, IRModule, Node
from core_ir.names import UniqueNames
from core_ir.rewrite import constants_replaced, map_functions


@dataclass(frozen=True)
class Form:
    """What a node that is offered stands for."""

    function: Function
    """The graph around it, in which patterns are matched."""
    channels_first: Node
    """The node before any change of layout."""
    rewritten: Rewritten | None

    @property
    def sources(self) -> tuple[Node, ...]:
        """The model's own nodes."""
        return self.rewritten.replaced if self.rewritten else (self.channels_first,)


class Adaptation:
    """The rewrites and the changes of layout that backends take, in a function and its bodies."""

    def __init__(self, main: Function) -> None:
        bodies = [b for node in main.all_nodes if node.op in (IF, WHILE) for b in node.bodies]
        self.functions = (main, *bodies)
        self.constant_names = UniqueNames([*main.constants, *(p.name for p in main.params)])
        self._converter = LayoutConverter(self.constant_names)
        self._rewritten: dict[Node, Rewritten] = {}
        self._converted: set[Node] = set()

    def offer(
        self,
        free: Container[Node],
        rewrites: Iterable[Rewritten],
        channels_last: bool,
        withdrawn: Container[Node],
    ) -> dict[Node, Form]:
        """Give the nodes that a backend is offered in place of the free ones.

        The first rewrites that do not overlap are made. Then, for `channels_last`, each
        layout-sensitive node that is not `withdrawn` is converted, with all that can follow it.
        """
        made: dict[Node, Rewritten] = {}
        for each in rewrites:
            if made.keys().isdisjoint(each.replaced):
                made |= dict.fromkeys(each.replaced, each)
        parts = {node: each for each in made.values() for node in each.nodes}
        forms = {}
        for function in self.functions:
            function = _with_rewrites(function, made)
            nodes = dict.fromkeys(node for node in function.nodes if node in free or node in parts)
            chosen: set[Node] = set()
            if channels_last:
                nodes = {node: None for node in nodes if node not in withdrawn}
                seeds = [n for n in function.nodes if n in self._converted or n in nodes]
                chosen = {*connected(function, filter(needs_conversion, seeds), nodes)}
                function = self._converter.function(function, chosen & nodes.keys())
            for node in nodes:
                offered = self._converter.node(node) if node in chosen else node
                forms[offered] = Form(function, node, parts.get(node))
        return forms

    def take(self, node: Node, form: Form) -> None:
        """Record that a backend takes a node that it was offered."""
        if form.rewritten:
            self._rewritten |= dict.fromkeys(form.sources, form.rewritten)
        if node is not form.channels_first:
            self._converted.add(form.channels_first)

    def applied(self, module: IRModule, spare: Collection[Node]) -> IRModule:
        """Put the forms that were taken into the module. Those of the `spare` nodes, which nobody
        takes, are converted too where that saves transposing."""
        baked = {name for each in self._rewritten.values() for name in each.baked}

        def apply(function: Function) -> Function:
            function = _with_rewrites(function, self._rewritten)
            own = [node for node in function.nodes if node in self._converted]
            left = (node for node in function.nodes if node in spare)
            chosen = worth_converting(function, own, left) if self._converted else set()
            for node in chosen:
                baked.update(constants_replaced([node], [self._converter.node(node)]))
            return self._converter.function(function, chosen)

        adapted = map_functions(module, apply)
        return replace(adapted, baked=module.baked | baked)


def needs_conversion(node: Node) -> bool:
    """Whether a channels-last backend can take the node only in another form."""
    return is_layout_sensitive(node) and not is_channels_last(node)


def _with_rewrites(function: Function, made: Mapping[Node, Rewritten]) -> Function:
    def standing_for(node: Node) -> Iterator[Node]:
        if node not in made:
            yield node
        elif node is made[node].replaced[-1]:
            yield from made[node].nodes

    nodes = tuple(new for node in function.nodes for new in standing_for(node))
    return function if nodes == function.nodes else replace(function, nodes=nodes)
