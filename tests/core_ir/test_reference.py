import math

import numpy as np
import pytest

from core_ir.compute import Placeholder, checked, compute, pointwise, reduce
from core_ir.errors import RunError
from core_ir.expr import PRIMITIVES, apply
from core_ir.fixed_point import FIXED_POINT
from core_ir.reference import FUNCTIONS, evaluate_tensors
from core_ir.types import TensorType


def run(definition, *arrays):
    operands = [Placeholder(TensorType.of(array)) for array in arrays]
    return evaluate_tensors([definition(*operands)], dict(zip(operands, arrays, strict=True)))[0]


def applied(function, *arrays):
    return run(lambda *xs: pointwise(lambda *es: apply(function, *es), *xs), *arrays)


def test_every_primitive_has_a_meaning():
    assert set(FUNCTIONS) == {*PRIMITIVES, *FIXED_POINT, "select"}


@pytest.mark.parametrize(
    ("function", "a", "b", "wanted"),
    [
        ("add", [127], [1], [-128]),
        ("div", [7, -7, 7, 5, -128], [2, 2, -2, 0, -1], [3, -3, -3, 0, -128]),
        ("rem", [7, -7, 7, 5, -128], [2, 2, -2, 0, -1], [1, -1, 1, 0, 0]),
        ("shl", [1, 1, -1], [7, 8, 100], [-128, 0, 0]),
        ("shr", [-128, -128, 127], [1, 8, 8], [-64, -1, 0]),
    ],
)
def test_integers_never_trap(function, a, b, wanted):
    assert applied(function, np.array(a, np.int8), np.array(b, np.int8)).tolist() == wanted


@pytest.mark.parametrize("function", ["min", "max"])
def test_nan_is_passed_on(function):
    assert np.isnan(applied(function, np.array([np.nan, 1]), np.array([1, np.nan]))).all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_erf_is_right_to_the_last_bits(dtype):
    x = np.concatenate([np.linspace(-7, 7, 5001), np.logspace(-30, 0, 99), [np.inf, np.nan]])
    x = x.astype(dtype)
    wanted = np.array([math.erf(element) for element in x], dtype)
    np.testing.assert_allclose(applied("erf", x), wanted, rtol=2 * np.finfo(dtype).eps)


def test_an_affine_read_is_a_view():
    x = np.arange(12).reshape(3, 4)
    result = run(lambda t: compute((2, 3), lambda i, j: t[2 - j, 2 * i + 1]), x)
    np.testing.assert_array_equal(result, x[::-1, 1::2].T)
    assert np.shares_memory(result, x)


@pytest.mark.parametrize("position", [lambda i: 2 * i - 3, lambda i: i * i - 2, lambda i: i + 9])
def test_outside_stands_wherever_there_is_no_element(position):
    result = run(lambda t: compute([5], lambda i: t.read([position(i)], outside=-1)), np.arange(4))
    assert result.tolist() == [p if 0 <= p < 4 else -1 for p in map(position, range(5))]


def test_a_definition_cannot_read_past_its_operand():
    with pytest.raises(IndexError):
        run(lambda t: compute([5], lambda i: t[i]), np.arange(4))


def test_reductions_nest_and_count_axes_that_their_body_ignores():
    def definition(t):
        return compute(
            [2], lambda i: reduce("add", [5], lambda _: reduce("max", [3], lambda j: t[i, j]))
        )

    assert run(definition, np.arange(6).reshape(2, 3)).tolist() == [10, 25]


def test_a_failed_check_gives_its_message():
    with pytest.raises(RunError, match="too big"):
        run(lambda t: pointwise(lambda e: checked(e, e < 3, "too big"), t), np.arange(4))


def test_the_walk_stops_at_what_is_known():
    unknown = Placeholder(TensorType.of(np.zeros(2)))
    middle = pointwise(abs, unknown)
    (result,) = evaluate_tensors([pointwise(lambda e: -e, middle)], {middle: np.ones(2)})
    assert result.tolist() == [-1, -1]
