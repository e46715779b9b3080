"""Excess precision for float16: a region computes in float32, and rounds only its results.

A converted model relies on this, since onnxruntime's CPU provider does it. The sum of squares in a
normalisation passes 65504 long before the normalised values do.
"""

from dataclasses import replace

from core_ir.builder import Builder
from core_ir.graph import Function, IRModule, Node, Value
from core_ir.op import all_ops
from core_ir.ops.layout import REARRANGEMENTS
from core_ir.rewrite import inline_fused, map_functions, rewired, without_dead_nodes
from core_ir.types import DType

_HALF, _SINGLE = DType.FLOAT16, DType.FLOAT32
READ_ROUNDED = ("BitCast", "IsInf")
"""They ask about the float16 itself: a guard against overflow must see what would overflow."""


def widen_float16(module: IRModule) -> IRModule:
    """Keep the float16 intermediates of every function in float32. No signature changes."""
    return map_functions(module, _widened)


def has_float16(module: IRModule) -> bool:
    values = (v for node in module.main.all_nodes for v in (*node.operands, *node.outputs))
    return any(value.dtype == _HALF for value in values)


def _widened(function: Function) -> Function:
    # Where only Casts touch float16, a trip there and back is meant to round.
    values = [v for node in function.nodes if node.op != "Cast" for v in node.operands]
    if all(value.dtype != _HALF for value in (*function.params, *values)):
        return function
    widener = _Widener(function := inline_fused(function))
    for node in function.nodes:
        widener.add(node)
    return without_dead_nodes(replace(function, nodes=tuple(widener.builder.nodes)))


class _Widener:
    """Rewrites nodes in order. Every value stays defined, so any node may still read the old."""

    def __init__(self, function: Function) -> None:
        self.builder = Builder()
        self._results = set(function.results)
        self._unrounded: dict[Value, Value] = {}
        self._converted: dict[Value, Value] = {}

    def add(self, node: Node) -> None:
        if not self._gains(node):
            self.builder.nodes.append(node)
            return
        self.builder.origins = node.origins
        inputs = [value and self._wide(value) for value in node.inputs]
        attrs = {**node.attrs, "to": _SINGLE} if node.attrs.get("to") == _HALF else node.attrs
        wide = self.builder.node(node.op, inputs, attrs)
        pairs = list(zip(wide.outputs, node.outputs, strict=True))
        same = {new: old for new, old in pairs if new.type == old.type}
        self.builder.nodes[-1] = rewired(wide, same)
        for new, old in pairs:
            if new not in same:
                self._unrounded[old] = new
                rounding = Node("Cast", (new,), (old,), {"to": _HALF}, node.origins)
                self.builder.nodes.append(rounding)

    def _gains(self, node: Node) -> bool:
        """Whether a node is more precise in float32. Moving or selecting elements loses nothing."""
        if node.op not in all_ops() or node.op in READ_ROUNDED:
            return False
        if node.op in REARRANGEMENTS:
            is_returned = self._results.issuperset(node.outputs)
            return not is_returned and any(value in self._unrounded for value in node.operands)
        values = (*node.operands, *node.outputs) if node.op == "Cast" else node.operands
        return any(value.dtype == _HALF for value in values)

    def _wide(self, value: Value) -> Value:
        if value.dtype != _HALF or value in self._unrounded:
            return self._unrounded.get(value, value)
        if value not in self._converted:
            self._converted[value] = self.builder.add("Cast", value, to=_SINGLE)
        return self._converted[value]
