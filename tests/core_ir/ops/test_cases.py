"""Every op's cases, through the evaluator and back to ONNX."""

import onnx
import pytest

from byoc.frontend import import_onnx
from byoc.frontend.export import to_onnx
from core_ir import reference
from core_ir.evaluate import evaluate
from core_ir.op import all_ops
from core_ir.ops.generate import DIMS
from core_ir.ops.quantised import QUANTISED_OPS
from core_ir.spelling import other_spellings
from core_ir.text import parse, to_text
from core_ir.verify import verify
from support.onnx_cases import assert_same
from support.op_cases import CASES

PARTS = ("SelectBoxes", "SortRows")
"""These are reached through the ops that are read as them."""
RANDOM = ("Random", "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike")
RANDOM += ("RandomUniform", "RandomUniformLike")
"""These have no oracle, and their own tests."""
SIZED_BY_DATA = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


def symbolic(size):
    return f"n{size}" if size > 1 else size


def needs_fixed_sizes(case):
    """Their rank, or their scale, would depend on the value of a symbol."""
    is_squeeze_of_all = case.op == "Squeeze" and not case.fixed and not case.attrs
    has_fixed_last_axis = case.op in ("GatherND", "ScatterND", "DFT", "STFT")
    return is_squeeze_of_all or has_fixed_last_axis or "keep_aspect_ratio_policy" in case.attrs


def is_sized_by_data(case):
    return case.op in SIZED_BY_DATA or (case.op in ("OneHot", "TopK") and not case.fixed)


def test_every_op_has_a_case():
    in_onnx = {*all_ops(), *other_spellings()} - {DIMS, *QUANTISED_OPS, *PARTS, *RANDOM}
    in_onnx -= {"CacheUpdate", "DequantizeNBits", "GroupQueryAttention", "MatMulNBits"}
    in_onnx -= {"DequantizeFloat8"}
    assert {case.op for case in CASES} == in_onnx


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_evaluates_as_the_oracle_does(case):
    module = parse(to_text(import_onnx(case.model())))
    verify(module)
    assert_same(evaluate(module, case.feeds), case.expected)


@pytest.mark.parametrize("case", [c for c in CASES if not is_sized_by_data(c)], ids=repr)
def test_is_written_back_with_the_same_meaning(case):
    module = import_onnx(case.model())
    model, _ = to_onnx(module.main, embed_up_to=float("inf"))
    onnx.checker.check_model(model, full_check=True)
    assert_same(case.oracle(model, case.feeds), case.expected)
    assert_same(evaluate(import_onnx(model), case.feeds), case.expected)


@pytest.mark.parametrize("case", [c for c in CASES if not needs_fixed_sizes(c)], ids=repr)
def test_takes_symbolic_sizes(case):
    module = import_onnx(case.model(symbolic))
    verify(module)
    assert_same(evaluate(module, case.feeds), case.expected)


REDUCING = ("MatMul", "Conv", "MaxPool", "AveragePool", "ReduceSum", "ReduceMin", "ArgMax")


@pytest.mark.parametrize("case", [c for c in CASES if c.op in REDUCING], ids=repr)
def test_reduces_the_same_in_chunks(case, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK", 50)
    assert_same(evaluate(import_onnx(case.model()), case.feeds), case.expected)
