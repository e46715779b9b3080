"""The channels-last form of the ops that know where an image's channels are.

With `channels_last=True`, such an op has axis 1 of its images, its filters and its result moved to
the end: NHWC and OHWI. The form is derived here, so each op is still defined once.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from core_ir.compute import transpose
from core_ir.errors import ModelError
from core_ir.graph import Node

CHANNELS_LAST = "channels_last"
"""The attribute. A node has it only if it is true."""

IMAGE_OPERANDS = {
    **dict.fromkeys(["Conv", "ConvInteger", "ConvTranspose", "QConv"], 2),
    **dict.fromkeys(["AveragePool", "LpPool", "MaxPool", "QAveragePool", "QMaxPool"], 1),
    **dict.fromkeys(["GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"], 1),
    **dict.fromkeys(["BatchNormalization", "GroupNormalization", "InstanceNormalization"], 1),
    **dict.fromkeys(["LRN", "DepthToSpace", "SpaceToDepth"], 1),
}
"""For each op that has the form, how many of its first operands have their channels moved."""
LEAST_RANK = 3
"""With no spatial axis, the two layouts are one."""


def to_last(rank: int) -> tuple[int, ...]:
    """The permutation that moves the channels to the end."""
    return (0, *range(2, rank), 1)


def to_first(rank: int) -> tuple[int, ...]:
    """The permutation that moves them back."""
    return (0, rank - 1, *range(1, rank - 1))


def is_layout_sensitive(node: Node) -> bool:
    """Whether the node has two forms. Any other names its axes, or treats all alike."""
    return node.op in IMAGE_OPERANDS and node.operands[0].rank >= LEAST_RANK


def is_channels_last(node: Node) -> bool:
    return node.op in IMAGE_OPERANDS and bool(node.attrs.get(CHANNELS_LAST))


def between_transpositions(
    op: str, permute: Callable[[Any, tuple[int, ...]], Any], apply: Callable[..., Any], *inputs: Any
) -> Any:
    """Compute an op channels last, given how to `apply` it channels first, to tensors or values."""
    count = IMAGE_OPERANDS[op]
    if flat := [x for x in inputs[:count] if x.rank < LEAST_RANK]:
        raise ModelError(f"{flat[0].type} has no spatial axis for its channels to follow")
    result = apply(*(permute(x, to_first(x.rank)) for x in inputs[:count]), *inputs[count:])
    return permute(result, to_last(result.rank))


def in_both_layouts(op: str, definition: Callable[..., Any], is_composite: bool) -> Any:
    """Give an op's definition the attribute `channels_last`."""

    @functools.wraps(definition)
    def define(*inputs: Any, channels_last: bool = False, **attrs: Any) -> Any:
        if not channels_last:
            return definition(*inputs, **attrs)
        apply = functools.partial(definition, *inputs[:is_composite], **attrs)
        permute = transposer(inputs[0]) if is_composite else transpose
        return between_transpositions(op, permute, apply, *inputs[is_composite:])

    flag = inspect.Parameter(CHANNELS_LAST, inspect.Parameter.KEYWORD_ONLY, default=False)
    parameters = [*inspect.signature(definition).parameters.values(), flag]
    define.__dict__["__signature__"] = inspect.Signature(parameters)
    define.__annotations__ = {**definition.__annotations__, CHANNELS_LAST: bool}
    return define


def transposer(builder: Any) -> Callable[[Any, tuple[int, ...]], Any]:
    """Make a function that permutes a value by adding a Transpose to a `Builder`."""
    return lambda x, perm: builder.add("Transpose", x, perm=perm)
