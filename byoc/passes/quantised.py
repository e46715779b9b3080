"""Making one op of all that lies between DequantizeLinear and QuantizeLinear.

A group reads through its DequantizeLinear nodes without claiming them, so a shared one is in effect
copied for each reader, and goes with the last.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from byoc.passes.canonicalise import scalar_of
from byoc.passes.fold import fold_constants
from core_ir.dim import Dim, product, proves_at_most
from core_ir.evaluate import evaluate_op
from core_ir.graph import Attrs, Constant, Function, IRModule, Node, Value
from core_ir.ops._requantisation import ACTIVATIONS, LARGEST_STEP
from core_ir.ops.quantisation import BYTES, ONNX, limits
from core_ir.ops.quantised import INDIVISIBLE_OPS, LONGEST_MEAN, QUANTISED_OPS, ROUNDING_OPS
from core_ir.pattern import (
    Match,
    Pattern,
    const,
    either,
    is_self_contained,
    maybe,
    op,
    optional,
    value,
)
from core_ir.rewrite import Rewrite, Site, map_functions, on, rewired, rewrite, without_dead_nodes
from core_ir.types import Array, DType

REARRANGEMENTS = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_SUM_LIMIT = 2**31 - 1


def group_quantised(
    module: IRModule,
    wanted_apart: Callable[[IRModule, IRModule], Container[Value]] = lambda apart, grouped: (),
) -> IRModule:
    """Fuse each DequantizeLinear, op, QuantizeLinear pattern (QDQ) into one integer op.

    `wanted_apart` is shown the module with only the indivisible groups, and with all. It gives the
    results of the nodes that must stay as they are in the first.
    """
    functions = (body for f in module.functions.values() for body in f.with_bodies())
    if not any(node.op == "DequantizeLinear" for f in functions for node in f.nodes):
        return module
    module = fold_constants(rewrite(module, _rearrange_integers, _cancel))
    apart = fold_constants(rewrite(module, _product, _fusing(lambda op, _: op in INDIVISIBLE_OPS)))
    module = rewrite(apart, _fusing(lambda _op, _result: True))
    if kept := wanted_apart(apart, module):
        module = rewrite(apart, _fusing(lambda _, result: result not in kept))
    return fold_constants(map_functions(module, partial(_with_own_dequantisations, kept)))


def set_rounding(module: IRModule, rounding: str) -> IRModule:
    """Give every op that rounds to a quantised type a `rounding` other than ONNX's."""
    assert rounding != ONNX

    def rounded(node: Node) -> Node:
        attrs = {**node.attrs, "rounding": rounding}
        return replace(node, attrs=attrs) if node.op in ROUNDING_OPS else node

    def visit(function: Function) -> Function:
        return replace(function, nodes=tuple(map(rounded, function.nodes)))

    return map_functions(module, visit)


@dataclass(frozen=True)
class _Quantised:
    """The integer side of a QuantizeLinear or a DequantizeLinear, with scales and zero points."""

    node: Node
    integers: Value
    scale: Array
    zero: Array

    @classmethod
    def of(cls, node: Node | None) -> _Quantised | None:
        """Read a node's parameters, if its scales are known float32s above 0, and not by blocks."""
        if node is None or node.attrs["block_size"]:
            return None
        x, *parameters = node.operands
        arrays = [p.data.ravel() for p in parameters if isinstance(p, Constant)]
        if len(arrays) < len(parameters) or arrays[0].dtype != np.float32:
            return None
        scale, integers = arrays[0], node.output if node.op == "QuantizeLinear" else x
        zero = arrays[1] if arrays[1:] else np.zeros(scale.shape, integers.dtype.numpy)
        is_usable = zero.size == scale.size > 0 and np.all((scale > 0) & np.isfinite(scale))
        return cls(node, integers, scale, zero) if is_usable else None

    @classmethod
    def behind(cls, site: Site, real: Value) -> _Quantised | None:
        return cls.of(site.producer(real, "DequantizeLinear"))

    def attrs(self, name: str) -> dict[str, Any]:
        return {f"{name}_scale": self.scale.item(), f"{name}_zero": self.zero.item()}

    def is_uniform_but_along(self, axis: int | None) -> bool:
        return self.scale.size == 1 or self.node.attrs["axis"] == axis


def _rearrange_integers(site: Site) -> Value | None:
    """Move a reshape or a transposition in front of its DequantizeLinear."""
    root = site.root
    x = _Quantised.behind(site, root.operands[0]) if root.op in REARRANGEMENTS else None
    if x is None or (x.scale.size > 1 and root.op != "Transpose"):
        return None
    site.replaced, site.origins = (x.node, root), root.origins
    moved = site.add(root.op, x.integers, **root.attrs)
    axis = root.attrs["perm"].index(x.node.attrs["axis"]) if x.scale.size > 1 else 0
    site.origins = x.node.origins
    return site.add("DequantizeLinear", moved, *x.node.operands[1:], axis=axis)


def _cancel(site: Site) -> Value | None:
    """Drop a DequantizeLinear and a QuantizeLinear that undo each other."""
    if site.root.op != "QuantizeLinear":
        return None
    x, y = _Quantised.behind(site, site.root.operands[0]), _Quantised.of(site.root)
    if not (x and y and _are_activations(x, y) and x.attrs("q") == y.attrs("q")):
        return None
    site.replaced = (x.node, y.node)
    return x.integers


def _quantising(real: Pattern) -> Pattern:
    bounds = optional(const("low")), optional(const("high"))
    clipped = either(op("Relu", real, name="relu"), op("Clip", real, *bounds), real)
    return op("QuantizeLinear", clipped, const("y_scale"), optional(const("y_zero")))


def _are_activations(*sides: _Quantised) -> bool:
    """Whether all are bytes of one type, each with a single scale."""
    dtype = sides[0].integers.dtype
    return dtype in BYTES and all(s.scale.size == 1 and s.integers.dtype == dtype for s in sides)


def _result_attrs(match: Match, *inputs: _Quantised) -> dict[str, Any] | None:
    """The scale, zero point and bounds of a group's result, if it and the inputs make a group."""
    y = _Quantised.of(match.root)
    if y is None or not _are_activations(y, *inputs):
        return None
    low = 0.0 if "relu" in match else scalar_of(match["low"]) if "low" in match else -np.inf
    high = scalar_of(match["high"]) if "high" in match else np.inf
    if low is None or high is None or not low <= high:
        return None
    # Quantising keeps the order of numbers, so bounds can be applied after it.
    reals = np.array([low, high], np.float32)
    (bounds,) = evaluate_op(y.node.op, [reals, y.scale, y.zero], y.node.attrs)
    return y.attrs("y") | dict(zip(("low", "high"), bounds.tolist(), strict=True))


def _fusing(admits: Callable[[str, Value], bool]) -> Rewrite:
    """The rule for those groups without weights that `admits`, given their op and their result."""
    return on(_quantising(value("real")))(partial(_unweighted, admits))


def _unweighted(admits: Callable[[str, Value], bool], site: Site, match: Match) -> Value | None:
    """Fuse an op all of whose operands are dequantised activations, or fuse no op at all."""
    real, graph = match["real"], site.graph
    if (core := graph.producers.get(real)) is None:
        return None
    is_direct = core.op == "DequantizeLinear"
    if not is_direct and (len(graph.readers[real]) > 1 or real in graph.results):
        return None
    if (form := ("QIdentity", {}) if is_direct else _quantised_form(core, real)) is None:
        return None
    (name, own), reals = form, (real,) if is_direct else core.operands
    if not admits(name, match.root.output):
        return None
    inputs = [x for operand in reals if (x := _Quantised.behind(site, operand))]
    if len(inputs) < len(reals) or (attrs := _result_attrs(match, *inputs)) is None:
        return None
    if name == "QConcat":
        attrs["x_scales"] = tuple(x.scale.item() for x in inputs)
        attrs["x_zeros"] = tuple(x.zero.item() for x in inputs)
    for side, x in zip(ACTIVATIONS[name], inputs, strict=False):
        attrs |= x.attrs(side)
    site.replaced = tuple(dict.fromkeys((*(x.node for x in inputs), core, *match.nodes)))
    return site.add(name, *(x.integers for x in inputs), **attrs, **own)


def _quantised_form(core: Node, result: Value) -> tuple[str, Attrs] | None:
    """The quantised op for one result of a float op without weights, and its own attributes."""
    name, attrs = f"Q{core.op.removeprefix('Global')}", core.attrs
    if core.op == "Split":
        position = core.outputs.index(result)
        start, end = (sum(attrs["split"][:count]) for count in (position, position + 1))
        cut = {"axes": attrs["axis"], "starts": start, "ends": end, "steps": 1}
        return "QSlice", {key: (entry,) for key, entry in cut.items()}
    if name not in QUANTISED_OPS or core.op in ("Conv", "MatMul") or core.outputs[1:]:
        return None
    shape = core.operands[0].shape
    if core.op.startswith("Global"):
        kernel = shape[2:]
        ones, none = (1,) * len(kernel), (0, 0) * len(kernel)
        attrs = {"kernel_shape": kernel, "strides": ones, "dilations": ones, "pads": none}
        return (name, attrs) if kernel and _fits_a_sum(kernel) else None
    if core.op == "ReduceMean" and not _fits_a_sum([shape[axis] for axis in attrs["axes"]]):
        return None
    return name, attrs


def _fits_a_sum(extents: Sequence[Dim]) -> bool:
    return isinstance(count := product(extents), int) and 0 < count <= LONGEST_MEAN


def _with_own_dequantisations(kept: Container[Value], function: Function) -> Function:
    """Copy a shared DequantizeLinear for each op that stands between it and a QuantizeLinear.

    A match must hold every reader of its inner values, so a backend's pattern needs its own.
    """

    def is_quantised(real: Value) -> bool:
        match function.readers.get(real, ()):
            case [reader] if reader.op in ("Relu", "Clip"):
                return all(
                    r.op == "QuantizeLinear" for r in function.readers.get(reader.output, ())
                )
            case [reader]:
                return bool(reader.op == "QuantizeLinear")
        return False

    nodes = []
    for node in function.nodes:
        reals = dict.fromkeys(x for x in node.operands if not isinstance(x, Constant))
        sources = [s for x in reals if (s := function.producers.get(x))]
        is_unit = [s.op for s in sources] == ["DequantizeLinear"] * len(reals)
        is_unit = is_unit and any(is_quantised(v) and v not in kept for v in node.outputs)
        shared = [s for s in sources if is_unit and not is_self_contained([s, node], function)]
        copies = {source.output: replace(source.output) for source in shared}
        nodes += [rewired(each, copies) for each in (*shared, node)]
    return without_dead_nodes(replace(function, nodes=tuple(nodes)))


_FACTORS = value("x"), value("w")
_PRODUCT = either(
    op("Conv", *_FACTORS, optional(value("bias")), name="core"),
    op("Gemm", *_FACTORS, optional(value("bias")), name="core", alpha=1, beta=1, transA=False),
    op("MatMul", *_FACTORS, name="core"),
)


@on(_quantising(maybe("Add", _PRODUCT, value("addend"))))
def _product(site: Site, match: Match) -> Value | None:
    """Fuse a quantised Conv, Gemm or MatMul, with its bias, if its sums fit an int32."""
    core = match.named_nodes["core"]
    x, w = _Quantised.behind(site, match["x"]), _Quantised.behind(site, match["w"])
    if not (x and w) or w.integers.dtype not in BYTES or min(match["x"].rank, match["w"].rank) < 2:
        return None
    weights, is_transposed = w.integers, core.attrs.get("transB", False)
    axis = 0 if core.op == "Conv" or is_transposed else weights.rank - 1
    depth = product(weights.shape[1:]) if axis == 0 else weights.shape[-2]
    room = _SUM_LIMIT - depth * LARGEST_STEP * _largest_step(w)
    attrs = _result_attrs(match, x)
    if attrs is None or not w.is_uniform_but_along(axis) or not proves_at_most(0, room):
        return None
    attrs |= x.attrs("x")
    site.replaced = (w.node, x.node, *match.nodes)
    bias = None
    if "bias" in match or "addend" in match:
        real = _by_channel(match, core)
        if (bias := real and _bias(site, real, x.scale * w.scale, room)) is None:
            return None
    # Fresh constants, so that `load` refuses to replace the ones that the bias was measured by.
    w_scale = site.constant(f"{weights.name}.scale", w.scale)
    w_zero = site.constant(f"{weights.name}.zero", w.zero) if w.zero.any() else None
    if core.op == "Conv":
        return site.add("QConv", x.integers, weights, w_scale, bias, w_zero, **attrs, **core.attrs)
    weights = site.add("Transpose", weights, perm=(1, 0)) if is_transposed else weights
    return site.add("QMatMul", x.integers, weights, w_scale, bias, w_zero, **attrs)


def _largest_step(w: _Quantised) -> int:
    least, greatest = limits(w.integers.dtype)
    return max(int(w.zero.max()) - least, greatest - int(w.zero.min()))


def _by_channel(match: Match, core: Node) -> Value | None:
    """What is added to the product, if that is one tensor with an element for each channel."""
    if "bias" in match and "addend" in match:
        return None
    y, added = core.output, match.get("bias") or match["addend"]
    later_axes = y.rank - 2 if core.op == "Conv" else 0
    channels = y.shape[-1 - later_axes]
    shape = (channels, *[1] * (later_axes if "addend" in match else 0))
    return added if added.shape[-len(shape) :] == shape and added.type.size == channels else None


def _bias(site: Site, real: Value, unit: Array, room: Dim) -> Constant | None:
    """Make the bias: int32 if it counts in the sum's `unit` and has `room`, else float32."""
    if isinstance(real, Constant):
        return _flat(site, real)
    bias = _Quantised.behind(site, real)
    if bias is None or not isinstance(integers := bias.integers, Constant):
        return None
    site.replaced = (bias.node, *site.replaced)
    steps = integers.data.ravel().astype(np.int64) - bias.zero
    is_in_units = np.allclose(bias.scale, unit, rtol=1e-6, atol=0) and not bias.zero.any()
    fits = proves_at_most(int(np.abs(steps).max(initial=0)), room)
    if integers.dtype == DType.INT32 and is_in_units and fits:
        return _flat(site, integers)
    return site.constant(f"{integers.name}.real", (steps * bias.scale).astype(np.float32))


def _flat(site: Site, constant: Constant) -> Constant:
    is_flat = constant.rank == 1
    return constant if is_flat else site.constant(f"{constant.name}.flat", constant.data.ravel())
