import math
import re

import numpy as np
import pytest

import byoc
from support.host import Graph, llvm_text, on_every_level

SPECIAL = [0.0, -0.0, 1e-30, 1e30, -1e30, 0.5, 1, -1, 2, -3, 88.7, 88.8, 89.3]
SPECIAL += [math.inf, -math.inf, math.nan]
FUNCTIONS = "Exp Expm1 Log Log1p Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"


def run_each(ops, *arrays, host="llvm"):
    g = Graph()
    inputs = [g.input(*x.shape, dtype=x.dtype) for x in arrays]
    module = g.module(
        *(g.add(op, *inputs, **({"fmod": True} if op == "Mod" else {})) for op in ops)
    )
    with byoc.load(byoc.partition_and_build(module, host=host)) as model:
        return model.run(dict(zip(g.feeds, arrays, strict=True)))


def run(op, *arrays):
    return run_each([op], *arrays)[0]


def arguments(dtype):
    """Every magnitude, the usual range closely, and what is near 1 or a multiple of pi/2."""
    info, near = np.finfo(dtype), np.geomspace(1e-8, 1, 500)
    sizes = [np.geomspace(float(info.smallest_subnormal), float(info.max) / 2, 4001), 1 + near]
    sizes += [1 - near, np.linspace(0, 2, 5001), np.linspace(0, 90, 5001), np.arange(700, 750)]
    sizes = np.concatenate([*sizes, np.arange(0, 100_000, 13) * np.pi / 2])
    return np.concatenate([sizes, -sizes, SPECIAL]).astype(dtype)


def assert_near(got, exact, rtol, name, atol=0):
    """Compare with a wider result, and the signs of zeros too."""
    expected = exact.astype(got.dtype)
    atol = atol or np.finfo(got.dtype).smallest_subnormal
    np.testing.assert_allclose(got, expected, rtol=rtol, atol=atol, err_msg=name)
    assert (np.signbit(got) == np.signbit(expected))[expected == 0].all(), name


@on_every_level
@np.errstate(all="ignore")
def test_elementary_functions_are_accurate_everywhere(host):
    x, ops = arguments("f4"), FUNCTIONS.split()
    for op, got in zip(ops, run_each(ops, x, host=host), strict=True):
        exact = np.vectorize(math.erf) if op == "Erf" else getattr(np, op.lower())
        assert_near(got, exact(x.astype("f8")), 6e-7, op, atol=2.5e-38 * (op == "Exp"))


@on_every_level
@np.errstate(all="ignore")
def test_those_of_float64_are_too(host):
    x, ops = arguments("f8"), ["Exp", "Sin", "Cos"]
    for op, got in zip(ops, run_each(ops, x, host=host), strict=True):
        exact = getattr(np, op.lower())(x.astype(np.longdouble))
        assert_near(got, exact, 5e-16, op, atol=1e-27 * (op != "Exp"))


@on_every_level
@np.errstate(all="ignore")
def test_powers_and_remainders_follow_c(host):
    values = np.concatenate([arguments("f4")[::199], SPECIAL, np.arange(-9, 10)]).astype("f4")
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))
    powers, remainders = run_each(["Pow", "Mod"], x, y, host=host)
    assert_near(powers, np.pow(x.astype("f8"), y), 1.2e-7, "Pow")
    assert_near(remainders, np.fmod(x, y), 0, "Mod")


def test_powers_that_a_float_holds_are_exact():
    x, y = np.array([[2, 10, 3, -5, 4, 81], [23, 10, 15, 3, -0.5, 0.25]], "f4")
    assert run("Pow", x, y).tolist() == [2**23, 1e10, 3**15, -125, 0.5, 3]


def test_libm_is_not_called_for_functions_that_reach_everywhere():
    g = Graph()
    x = g.input(64)
    artifact = g.check(g.add("Elu", x), g.add("Softplus", x), g.add("Pow", g.add("Abs", x), x))
    assert not re.search(r"call float @\w+f\(", llvm_text(artifact))


@pytest.mark.parametrize("op", ["Tanh", "Erf"])
def test_sigmoids_saturate_exactly(op):
    assert run(op, np.array([-1e4, -10, 10, 1e4], "f4")).tolist() == [-1, -1, 1, 1]


@pytest.mark.parametrize("op", ["Max", "Min"])
def test_nan_passes_through_either_operand(op):
    a, b = np.array([[math.nan, 1], [1, math.nan]], "f4")
    assert np.isnan(run(op, a, b)).all()


def test_integer_division_never_traps():
    lowest = np.iinfo("i4").min
    a, b = np.array([[7, lowest, -7], [0, -1, 2]], "i4")
    assert run("Div", a, b).tolist() == [0, lowest, -3]
