"""ONNX's node tests, under ONNX's own runner. Each passes, or is listed here with its reason."""

import re
import unittest
import warnings
import zlib

import pytest
from onnx.backend.test import BackendTest
from onnx.backend.test.loader import load_model_tests

import byoc
from byoc import onnx_backend
from byoc.frontend.protos import ELEMENT_TYPES

SHARES, IN_EVERY_RUN = 24, 3
"""A test runs a share of the cases, since even listing them takes seconds."""

REFUSED = {
    "adagrad|adam|(nesterov_)?momentum|ai_onnx_ml|flexattention(?!.*expanded)": "the domain",
    "image_decoder|tfidfvectorizer|dequantizepacked": "no definition of this op",
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "its last window",
}
"""By how their names begin. So is every case with an input or output of a type that we lack."""
MISMATCHED = {
    "bernoulli|training_dropout(?!_zero)": "it expects NumPy's random numbers",
    "dft_inverse(_opset19)?$": "it expects float32's rounding errors where the result is 0",
    "logsoftmax_small_log_probability_float(32|64).*expanded(_ver18)?$": "it takes log(1 + tiny)",
    "geglu(_approximate_none|_float16)?(_expanded)?$": "1 + erf(x) cancels where x is far below 0",
}


@pytest.fixture(scope="module")
def cases():
    """Each case with the runner's test of it. The runner's other kinds would download models."""
    with warnings.catch_warnings(action="ignore"):
        tests = BackendTest(onnx_backend).test_cases["OnnxBackendNodeModelTest"]
        return [(case, tests(f"{case.name}_cpu")) for case in load_model_tests(kind="node")]


def listed(case, table):
    return next((why for names, why in table.items() if re.match(f"test_({names})", case.name)), "")


def refusal(case):
    values = (*case.model.graph.input, *case.model.graph.output)
    if any(v.type.tensor_type.elem_type not in ELEMENT_TYPES.values() for v in values):
        return "element type .* is not supported|not a tensor|is a sequence"
    return listed(case, REFUSED)


def check(case, test: unittest.TestCase):
    if message := refusal(case):
        with pytest.raises(byoc.UnsupportedError, match=message):
            test.debug()
    elif listed(case, MISMATCHED):
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            test.debug()
    else:
        test.debug()


@pytest.mark.parametrize(
    "share",
    [pytest.param(n, marks=[pytest.mark.slow] * (n >= IN_EVERY_RUN)) for n in range(SHARES)],
)
def test_a_share_of_the_cases(cases, share, monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda bits: 1)  # other numbers might match by luck
    chosen = [pair for pair in cases if zlib.crc32(pair[0].name.encode()) % SHARES == share]
    assert chosen
    faults = []
    for case, test in chosen:
        try:
            check(case, test)
        except (Exception, pytest.fail.Exception) as error:
            faults.append(f"{case.name}: {type(error).__name__}: {error}")
    assert not faults, "\n".join(faults)


def test_every_listed_name_is_that_of_a_case(cases):
    for names, why in (REFUSED | MISMATCHED).items():
        assert any(listed(case, {names: why}) for case, _ in cases), names
