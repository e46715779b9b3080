"""The ops, each defined once. Importing this package registers them all."""

from importlib import import_module

from core_ir.ops import _computed, _recurrent  # noqa: F401 - they only declare readers

_FAMILIES = (
    "elementwise activation reduction linear overlap pool sampling normalization attention layout"
    " slicing indexing search spectra resize generate random quantisation narrow quantised"
)
FAMILIES = tuple(import_module(f"{__name__}.{name}") for name in _FAMILIES.split())
"""The modules that define ops, in the manual's order."""

import_module(f"{__name__}._qdq")  # it spells the ops of the last family
