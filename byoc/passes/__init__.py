"""The passes that bring a model to the form in which backends are offered it."""

from collections.abc import Callable

from byoc.passes.canonicalise import (
    expand_powers,
    fold_batch_norm,
    merge_common_subexpressions,
    remove_dead_code,
    remove_identities,
)
from byoc.passes.decoders import recognise_decoders
from byoc.passes.fold import fold_constants
from byoc.passes.idioms import recognise_attention, recognise_gelu, recognise_layer_norm
from byoc.passes.quantised import group_quantised
from byoc.passes.retype import fix_shapes
from core_ir.graph import IRModule

SIMPLIFY: tuple[Callable[[IRModule], IRModule], ...] = (
    remove_dead_code,
    fold_constants,
    remove_identities,
    expand_powers,
    merge_common_subexpressions,
    group_quantised,
    fold_batch_norm,
    recognise_gelu,
    recognise_layer_norm,
    recognise_attention,
    recognise_decoders,
    remove_identities,
)
"""In order. The first five leave the others fewer spellings to know, and the last tidies up."""

__all__ = ["SIMPLIFY", "fix_shapes"]
