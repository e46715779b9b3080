"""The first and the last case of each op, exported and run under the sanitizers."""

import pytest

import byoc
from byoc.frontend import import_onnx
from support.onnx_cases import assert_same
from support.op_cases import CASES
from support.sanitized import run_sanitized

ENDS = [case for cases in (CASES[::-1], CASES) for case in {c.op: c for c in cases}.values()]
SIZED_BY_DATA = {"Compress", "NonMaxSuppression", "NonZero", "OneHot", "Unique"}


@pytest.mark.slow
@pytest.mark.parametrize("case", dict.fromkeys(ENDS), ids=repr)
def test_an_op_stays_inside_its_buffers(case, tmp_path):
    if case.op in SIZED_BY_DATA and import_onnx(case.model(), None).main.binders:
        with pytest.raises(byoc.UnsupportedError, match="known only at run time"):
            run_sanitized(case.model(), case.feeds, tmp_path)
    else:
        assert_same(run_sanitized(case.model(), case.feeds, tmp_path), case.expected)
