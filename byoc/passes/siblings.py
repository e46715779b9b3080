"""Horizontal fusion: quantised products of the same rows become one, as for Q, K and V.

For a token each is over in microseconds, so starting its threads and its stream of weights counts.
Products of floats are left apart: they take longer, and joining would copy far larger weights.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from byoc.generated import derived_name
from core_ir.builder import Builder
from core_ir.dim import Dim
from core_ir.graph import Constant, Function, IRModule, Node
from core_ir.rewrite import map_functions, origins_of


def merge_sibling_products(module: IRModule) -> IRModule:
    """Replace the MatMulNBits that share their rows and their format by slices of a wider one."""
    functions = [each for function in module.functions.values() for each in function.with_bodies()]
    reads = Counter(v.name for f in functions for node in f.nodes for v in node.operands)
    reads.update(v.name for f in functions for v in f.results)
    return map_functions(module, partial(_merged, reads))


def _merged(reads: Counter[str], function: Function) -> Function:
    families: defaultdict[object, list[Node]] = defaultdict(list)
    for node in (node for node in function.nodes if node.op == "MatMulNBits"):
        x, *weights = node.operands
        # A weight with another reader would be stored twice, and `load` could replace only one.
        if all(isinstance(each, Constant) and reads[each.name] == 1 for each in weights):
            form = [(each.dtype, each.shape[1:]) for each in weights]
            families[x, *form, *sorted(node.attrs.items())].append(node)
    # A slice of the wider result is no region's result in place, and would have to be copied.
    groups = ([n for n in each if n.output not in function.returned] for each in families.values())
    replacements: dict[Node, Sequence[Node]] = {}
    for siblings in (group for group in groups if len(group) > 1):
        replacements |= dict.fromkeys(siblings, ()) | {siblings[0]: _joined(siblings)}
    nodes = (new for node in function.nodes for new in replacements.get(node, [node]))
    return replace(function, nodes=tuple(nodes))


def _joined(siblings: Sequence[Node]) -> list[Node]:
    first, builder = siblings[0], Builder(origins_of(siblings))
    parts = zip(*(node.operands[1:] for node in siblings), strict=True)
    wide = builder.add(first.op, first.operands[0], *map(_stacked, parts), **first.attrs)
    nodes, builder.origins = list(builder.nodes), ()  # a slice's reader does none of their work
    start: Dim = 0
    for node in siblings:
        end = start + node.output.shape[-1]
        builder.add("Slice", wide, axes=(wide.rank - 1,), starts=(start,), ends=(end,), steps=(1,))
        nodes.append(replace(builder.nodes[-1], outputs=node.outputs))
        start = end
    return nodes


def _stacked(constants: Sequence[Constant]) -> Constant:
    data = np.concatenate([constant.data for constant in constants])
    return Constant.of(derived_name("+".join(constant.name for constant in constants), data), data)
