"""Local simplifications: dead code, common subexpressions, and peephole rewrites."""

from dataclasses import replace

import numpy as np

from core_ir.graph import ON_DEVICE, Constant, Function, IRModule, Node, Value
from core_ir.op import all_ops
from core_ir.pattern import Match, const, either, is_self_contained, op, optional, value
from core_ir.rewrite import (
    Rewrite,
    Site,
    map_functions,
    on,
    origins_of,
    rewired,
    rewrite,
    without_dead_nodes,
)
from core_ir.shapes import reshape_groups
from core_ir.types import Shape


def remove_dead_code(module: IRModule) -> IRModule:
    return map_functions(module, without_dead_nodes)


def merge_common_subexpressions(module: IRModule) -> IRModule:
    """Common subexpression elimination: keep the first of equal nodes, with all their origins."""
    return map_functions(module, _merge_equal_nodes)


def _merge_equal_nodes(function: Function) -> Function:
    groups: dict[object, list[Node]] = {}
    renamed: dict[Value, Value] = {}
    for original in function.nodes:
        node = rewired(original, renamed)
        equals = groups.setdefault((_value_number(node), _wanted_on(original, function)), [])
        equals.append(node)
        renamed.update(zip(node.outputs, equals[0].outputs, strict=True))
    nodes = tuple(
        replace(first, origins=origins_of([first, *others])) if others else first
        for first, *others in groups.values()
    )
    results = tuple(renamed.get(value, value) for value in function.results)
    return replace(function, nodes=nodes, results=results)


def _wanted_on(node: Node, function: Function) -> tuple[str, ...]:
    """The devices that the user wants a node's results on. Nodes that differ in them stay apart."""
    readers = (reader for value in node.outputs for reader in function.readers.get(value, ()))
    return tuple(reader.attrs["device"] for reader in readers if reader.op == ON_DEVICE)


def _value_number(node: Node) -> object:
    """A key that equal nodes share. An opaque node equals no other, since it may be random."""
    if node.op not in all_ops():
        return node
    inputs = tuple(value.name if isinstance(value, Constant) else value for value in node.inputs)
    return node.op, inputs, repr(node.attrs), node.target  # by repr, since 0.0 equals -0.0


_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_NO_OP_IF_SAME_TYPE = (*_RESHAPES, "Identity", "Cast", "Expand", "Tile", "Concat", "Split")
_ACTIVATIONS = ("Relu", "Gelu", "Sigmoid", "Tanh", "Swish")


def remove_identities(module: IRModule) -> IRModule:
    """Remove nodes that change nothing, and shorten chains of reshapes and transposes."""
    return rewrite(
        module,
        _skip_no_op,
        _join_reshapes,
        _join_transposes,
        _transpose_unmerged,
        _activate_before_reshaping,
    )


def join_rearrangements(module: IRModule) -> IRModule:
    """Shorten chains of reshapes and transposes in a module of which some nodes are placed."""

    def unless_placed(rule: Rewrite) -> Rewrite:
        return lambda site: None if site.root.target else rule(site)

    return rewrite(module, *map(unless_placed, (_skip_no_op, _join_reshapes, _join_transposes)))


def _skip_no_op(site: Site) -> Value | None:
    node = site.root
    return node.operands[0] if _is_no_op(node) else None


def _is_no_op(node: Node) -> bool:
    if node.op == "Transpose":
        return list(node.attrs["perm"]) == sorted(node.attrs["perm"])
    if node.op == "Pad":
        return all(pad == 0 for pad in node.attrs["pads"])
    is_forward_slice = node.op == "Slice" and min(node.attrs["steps"], default=1) > 0
    keeps_order = is_forward_slice or node.op in _NO_OP_IF_SAME_TYPE
    return keeps_order and [output.type for output in node.outputs] == [node.operands[0].type]


def _join_reshapes(site: Site) -> Value | None:
    if inner := _take_over(site, _RESHAPES):
        return site.add("Reshape", inner.operands[0], shape=site.root.output.shape)
    return None


def _join_transposes(site: Site) -> Value | None:
    if inner := _take_over(site, ("Transpose",)):
        return transposed(site, inner.operands[0], inner.attrs["perm"], site.root.attrs["perm"])
    return None


def _take_over(site: Site, ops: tuple[str, ...]) -> Node | None:
    """Find the root's producer, if both are among `ops`. It stays for any other readers."""
    inner = site.producer(site.root.operands[0], *ops) if site.root.op in ops else None
    if inner and is_self_contained((inner, site.root), site.graph):
        site.replaced = (inner, site.root)
    return inner


@on(op("Reshape", op("Transpose", op("Reshape", value("x"), name="merged"), name="moved")))
def _transpose_unmerged(site: Site, match: Match) -> Value | None:
    """Turn Reshape, Transpose, Reshape into one Transpose, if they merge and split alike."""
    x, merged = match["x"], match["merged"]
    groups = reshape_groups(x.shape, merged.shape)
    if any(after.stop - after.start != 1 for _, after in groups):
        return None
    runs = [range(x.rank)[before] for before, _ in groups]
    perm = match.named_nodes["moved"].attrs["perm"]
    return transposed(site, x, tuple(axis for position in perm for axis in runs[position]))


_ACTIVATED = (op(name, op("Reshape", value("x")), name="activated") for name in _ACTIVATIONS)


@on(op("Reshape", either(*_ACTIVATED)))
def _activate_before_reshaping(site: Site, match: Match) -> Value | None:
    """Drop the two Reshapes around an activation, which exporters put between two Gemms."""
    activation = match.named_nodes["activated"]
    site.replaced = (activation,)
    return site.add(activation.op, match["x"], **activation.attrs)


def expand_powers(module: IRModule) -> IRModule:
    """Write small whole powers as products, which are quicker and which more backends have."""
    return rewrite(module, _multiply_out)


@on(op("Pow", value("x"), const("exponent")))
def _multiply_out(site: Site, match: Match) -> Value | None:
    x, exponent = match["x"], scalar_of(match["exponent"])
    if exponent == 1:
        return x
    if exponent not in (2, 3, 4):
        return None
    square = site.add("Mul", x, x)
    return square if exponent == 2 else site.add("Mul", square, x if exponent == 3 else square)


_STATISTICS = ("scale", "shift", "mean", "variance")
_CONV = op("Conv", value("x"), const("w"), optional(const("bias")), name="conv")


def fold_batch_norm(module: IRModule) -> IRModule:
    """Fold a batch normalisation into the weights of the convolution before it."""
    return rewrite(module, _fold_batch_norm)


@on(op("BatchNormalization", _CONV, *map(const, _STATISTICS)))
def _fold_batch_norm(site: Site, match: Match) -> Value | None:
    scale, shift, mean, variance = (match.constant(n).data.astype(np.float64) for n in _STATISTICS)
    w = match.constant("w")
    bias = match.constant("bias").data.ravel() if "bias" in match else 0
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + match.root.attrs["epsilon"])
        new_w = (w.data * factor.reshape(-1, *[1] * (w.rank - 1))).astype(w.dtype.numpy)
        new_bias = ((bias - mean) * factor + shift).astype(w.dtype.numpy)
    if not (np.isfinite(new_w).all() and np.isfinite(new_bias).all()):
        return None
    return site.add(
        "Conv",
        match["x"],
        site.constant(f"{w.name}.folded", new_w),
        site.constant(f"{match['shift'].name}.folded", new_bias),
        **match.named_nodes["conv"].attrs,
    )


def scalar_of(value: Value) -> float | None:
    """The element of a constant that has only one, or else None."""
    if isinstance(value, Constant) and value.data.size == 1:
        return float(value.data.item())
    return None


def reshaped(site: Site, value: Value, shape: Shape) -> Value:
    """Reshape `value`, if its shape differs. A constant stays a constant."""
    if value.shape == shape:
        return value
    if isinstance(value, Constant):
        sizes = [dim for dim in shape if isinstance(dim, int)]
        return site.constant(f"{value.name}.reshaped", value.data.reshape(sizes))
    return site.add("Reshape", value, shape=shape)


def transposed(site: Site, value: Value, *perms: tuple[int, ...]) -> Value:
    """Apply each permutation to `value` in turn, by one node or none."""
    axes = unmoved = tuple(range(value.rank))
    for perm in perms:
        axes = tuple(axes[axis] for axis in perm)
    return value if axes == unmoved else site.add("Transpose", value, perm=axes)
