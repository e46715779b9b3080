"""Writing many regions as one ONNX model, since each session would start a thread pool.

The model is a binary tree of Ifs on the input `SELECTOR`, with a region in each leaf. A call feeds
the inputs of its own region alone. All regions share the outputs: a few of each element type.

onnxruntime takes weights only for the main graph, but some kernels pack only those of their own:
MatMulNBits is otherwise 70 times slower. So a leaf copies each weight, by a node that onnxruntime
folds when it opens the model.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace

from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from byoc.provisional import (
    BASE_OPSET,
    COLLECTS,
    MEASURES,
    OWN_DOMAIN,
    hidden_sizes,
    in_opset,
    means_the_same,
    rename_values,
    to_onnx,
)
from byoc_ort.runtime import SELECTOR, Entry
from core_ir.errors import UnsupportedError
from core_ir.graph import Function, Node, Value
from core_ir.types import Array

_BRANCHES_MAY_DIFFER = 11
"""The opset from which those of an If may give different shapes."""
_MOST_COPIES, _SMALL_BYTES = 2, 1 << 16
"""A large table that more regions read, as all layers read that of positions, is not copied."""
_Slot = tuple[int, int]
"""A shared output: its element type, and its number among those of that type."""


@dataclass(frozen=True)
class Part:
    """A model, the weights that it names, and how a call of each of its regions feeds it."""

    model: ModelProto
    weights: dict[str, Array]
    entries: dict[str, Entry]

    @property
    def opset(self) -> int:
        return next(int(opset.version) for opset in self.model.opset_import if not opset.domain)


def parts_of(regions: Sequence[Function]) -> list[Part]:
    """Write regions in as few models as their opsets allow."""
    if not regions:
        return []
    nodes = [node for region in regions for node in region.nodes]
    measured = {key for node in nodes for key in _keys(node, MEASURES)}
    collected = (pair for n in nodes for pair in zip(_keys(n, COLLECTS), n.outputs, strict=False))
    kept = {key: value for key, value in collected if key in measured}
    copying = {region: keys for region in regions if (keys := _copied(region, kept))}
    first, *others = _grouped([_exported(r, kept) for r in regions if r not in copying])
    copies = {region.name: Entry((), (), (), taken=keys) for region, keys in copying.items()}
    return [replace(first, entries=first.entries | copies), *others]


def _grouped(parts: Sequence[Part]) -> list[Part]:
    """Join the models of single regions that can share an opset."""
    if len(parts) == 1:
        return list(parts)
    latest = max(_BRANCHES_MAY_DIFFER, *(part.opset for part in parts))
    # Opsets below our own all come from one file, whose ops are the same in the latest of them.
    older = max([_BRANCHES_MAY_DIFFER, *(part.opset for part in parts if part.opset < BASE_OPSET)])
    groups: dict[int, list[Part]] = {}
    alone = []
    for part in parts:
        opset = latest if means_the_same(part.model, latest) else max(part.opset, older)
        try:
            converted = replace(part, model=in_opset(part.model, opset))
        except UnsupportedError:
            alone.append(part)
        else:
            groups.setdefault(opset, []).append(converted)
    return [*alone, *(_joined(g, opset) if g[1:] else g[0] for opset, g in groups.items())]


def _copied(region: Function, kept: Mapping[str, Value]) -> list[str]:
    """The key of each of a region's results, if it does nothing but collect them."""
    keys = {v: k for n in region.nodes for v, k in zip(n.outputs, _keys(n, COLLECTS), strict=False)}
    is_copy = all(keys.get(value) in kept for value in region.producers)
    return [keys[result] for result in region.results] if is_copy else []


def _keys(node: Node, role: str) -> tuple[str, ...]:
    keys: tuple[str, ...] = (
        node.attrs.get(role, ()) if node.op.startswith(f"{OWN_DOMAIN}::") else ()
    )
    return keys


def _exported(region: Function, kept: Mapping[str, Value]) -> Part:
    """Write one region. The results that have a key in `kept` are computed once: where they are
    measured they become outputs, and where they are collected, inputs."""
    collectors = [n for n in region.nodes if any(key in kept for key in _keys(n, COLLECTS))]
    taken = {v: k for n in collectors for v, k in zip(n.outputs, n.attrs[COLLECTS], strict=True)}
    measured = {
        value: key
        for node in region.nodes
        for value, key in zip(node.outputs[::-1], _keys(node, MEASURES)[::-1], strict=False)
        if key in kept
    }
    nodes = tuple(node for node in region.nodes if node not in collectors)
    function = replace(region, params=(*region.params, *taken), nodes=nodes)
    model, weights = to_onnx(function, embed_up_to=1)
    producers = {name: node for node in model.graph.node for name in node.output}
    for output, result in zip(model.graph.output, region.results, strict=True):
        if result in measured:  # the tensor itself, in place of its shape
            code = helper.np_dtype_to_tensor_dtype(kept[measured[result]].dtype.numpy)
            output.CopyFrom(_tensor(producers[output.name].input[0], code))
    entry = Entry(
        inputs=[value.name for value in model.graph.input],
        outputs=[value.name for value in model.graph.output],
        sizes=[region.sizes.index(size) for size in hidden_sizes(function)],
        taken=list(taken.values()),
        kept=[measured.get(result) for result in region.results],
    )
    return Part(model, weights, {region.name: entry})


def _joined(parts: Sequence[Part], opset: int) -> Part:
    """Join the models of single regions."""
    weights = {name: array for part in parts for name, array in part.weights.items()}
    models = [part.model for part in parts]
    slots = list(dict.fromkeys(slot for model in models for slot in _slots(model.graph)))
    entries: dict[str, Entry] = {}
    inputs = [_tensor(SELECTOR, TensorProto.BOOL)]
    shared: dict[str, TensorProto] = {}

    readers = Counter(name for part in parts for name in part.weights)

    def is_common(name: str) -> bool:
        return readers[name] > _MOST_COPIES and weights[name].nbytes > _SMALL_BYTES

    def leaf(part: Part, path: list[bool]) -> GraphProto:
        ((symbol, entry),), graph = part.entries.items(), part.model.graph
        common = {name for name in part.weights if is_common(name)}
        outer = [copy(tensor) for tensor in graph.initializer if tensor.name in part.weights]
        held = [tensor for tensor in graph.initializer if tensor.name not in part.weights]
        rename_values(graph, lambda old: f"{symbol}/{old}" if old and old not in common else old)
        copies = [
            helper.make_node("Concat", [name], [f"{symbol}/{name}"], axis=0)
            for name in part.weights
            if name not in common
        ]
        own = dict(zip(_slots(graph), graph.output, strict=True))
        fed, filled = [value.name for value in graph.input], list(map(_slot_name, own))
        entries[symbol] = replace(entry, inputs=fed, outputs=filled, path=path)
        inputs.extend(graph.input)
        shared.update((tensor.name, tensor) for tensor in outer)
        spare = {s: _slot_name(s, symbol) for s in slots if s not in own}
        empties = [
            helper.make_node("Constant", [], [name], value=helper.make_tensor(name, code, [0], []))
            for (code, _), name in spare.items()
        ]
        outputs = [own[slot] if slot in own else _tensor(spare[slot], slot[0]) for slot in slots]
        nodes = [*copies, *graph.node, *empties]
        return helper.make_graph(nodes, symbol, [], outputs, held, value_info=graph.value_info)

    def tree(parts: Sequence[Part], path: list[bool]) -> GraphProto:
        if len(parts) == 1:
            return leaf(parts[0], path)
        name, half = SELECTOR + "".join("01"[turn] for turn in path), len(parts) // 2
        outputs = [_tensor(_slot_name(slot, name), slot[0]) for slot in slots]
        depth = helper.make_tensor(f"{name}/depth", TensorProto.INT64, [], [len(path)])
        choice = helper.make_node(
            "If",
            [f"{name}/turn"],
            [output.name for output in outputs],
            then_branch=tree(parts[:half], [*path, True]),
            else_branch=tree(parts[half:], [*path, False]),
        )
        turn = helper.make_node("Gather", [SELECTOR, depth.name], choice.input)
        return helper.make_graph([turn, choice], name, [], outputs, [depth])

    whole = tree(parts, [])
    whole.input.extend(inputs)
    whole.initializer.extend(shared.values())
    opsets = {o.domain: o.version for model in models for o in model.opset_import} | {"": opset}
    functions = {(f.domain, f.name, f.overload): f for model in models for f in model.functions}
    model = helper.make_model(
        whole,
        ir_version=models[0].ir_version,
        opset_imports=[helper.make_opsetid(*item) for item in opsets.items()],
        functions=list(functions.values()),
    )
    return Part(model, weights, entries)


def _slots(graph: GraphProto) -> list[_Slot]:
    codes = [output.type.tensor_type.elem_type for output in graph.output]
    return [(code, codes[:i].count(code)) for i, code in enumerate(codes)]


def _slot_name(slot: _Slot, owner: str = SELECTOR) -> str:
    return f"{owner}/result.{slot[0]}.{slot[1]}"


def _tensor(name: str, code: int) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, code, None)
