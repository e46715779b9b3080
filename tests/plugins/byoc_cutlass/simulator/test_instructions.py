"""What NVRTC makes of ordinary CUDA, against NumPy."""

import math

import numpy as np
import pytest

from support.launching import launch, needs_simulator

pytestmark = needs_simulator

C_TYPES = {"f4": "float", "f8": "double", "i1": "signed char", "i2": "short", "i4": "int"}
C_TYPES |= {"i8": "long long", "u1": "unsigned char", "u2": "unsigned short", "u4": "unsigned"}
C_TYPES |= {"u8": "unsigned long long"}


def evaluated(expressions, a, b, result=None):
    """A row for each expression of the elements `a` and `b`, which are of the type `T`."""
    results = np.zeros((len(expressions), len(a)), result or a.dtype)
    stores = "".join(f"out[{row * len(a)} + i] = {e};\n" for row, e in enumerate(expressions))
    source = f"""
    using T = {C_TYPES[a.dtype.str[1:]]};
    extern "C" __global__ void each(T *as, T *bs, {C_TYPES[results.dtype.str[1:]]} *out) {{
      int i = threadIdx.x;
      T a = as[i], b = bs[i];
      {stores}
    }}"""
    return launch(source, "each", a, b, results, threads=len(a))[2]


NAMESAKES = ["exp", "log", "sin", "cos", "tan", "tanh", "sinh", "sqrt", "log1p", "expm1"]
NAMESAKES += ["floor", "ceil", "rint", "trunc", "fabs", "atan", "asin", "acosh"]
FUNCTIONS = {name: getattr(np, name) for name in NAMESAKES} | {"erf": np.vectorize(math.erf)}
PAIRS = {"pow": np.power, "fmod": np.fmod, "fmin": np.fmin, "fmax": np.fmax}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_functions_of_cuda_s_library(dtype):
    random = np.random.default_rng(0)
    edges = [0, 0.5, -2.5, 1e-40, 3e5, -7e18, np.inf, -np.inf, np.nan]
    a = np.r_[random.normal(0, 3, 91), edges].astype(dtype)
    b = np.r_[np.nan, random.normal(0, 2, 99).round(1)].astype(dtype)
    calls = [f"{name}(a)" for name in FUNCTIONS] + [f"{name}(a, b)" for name in PAIRS]
    wide, limits = (a.astype(np.float64), b.astype(np.float64)), np.finfo(dtype)
    with np.errstate(all="ignore"):
        exact = [f(wide[0]) for f in FUNCTIONS.values()] + [f(*wide) for f in PAIRS.values()]
        exact = np.array(exact, dtype)
    for call, row, expected in zip(calls, evaluated(calls, a, b), exact, strict=True):
        np.testing.assert_allclose(row, expected, 4 * limits.eps, limits.tiny, err_msg=call)


def test_comparisons_with_nan():
    a, b = (each.ravel() for each in np.meshgrid(*[np.float32([-1, 0, 2, np.nan])] * 2))
    tests = {"a < b": a < b, "a >= b": a >= b, "a != b": a != b, "a == b": a == b}
    tests |= {"!(a <= b)": ~(a <= b), "a < b || a > b": (a < b) | (a > b)}
    np.testing.assert_array_equal(evaluated(tests, a, b, "u1"), list(tests.values()))


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u4", "i8", "u8"])
def test_integer_arithmetic(dtype):
    limits, random = np.iinfo(dtype), np.random.default_rng(1)
    a, b = random.integers(limits.min + 1, limits.max, (2, 50), dtype)
    b = b >> random.integers(0, limits.bits - 1, 50).astype(dtype) | 1
    expected = {
        "a * b - a": a * b - a,
        "a / b": (a - np.fmod(a, b)) // b,
        "a % b": np.fmod(a, b),
        "a / 7": (a - np.fmod(a, 7)) // 7,
        "a >> (b & 7)": a >> (b & 7),
        "~a << 3 ^ b": ~a << 3 ^ b,
        "a >> 2 & 15": a >> 2 & 15,
        "a < b ? a : b": np.minimum(a, b),
        "a > b": a > b,
    }
    np.testing.assert_array_equal(evaluated(expected, a, b), np.array([*expected.values()], dtype))
    np.testing.assert_array_equal(evaluated(["a"], a, b, "f4")[0], a.astype("f4"))


@pytest.mark.parametrize("dtype", ["i4", "u4"])
def test_dot_products_of_bytes(dtype):
    a, b = np.random.default_rng(2).integers(0, 2**32, (2, 20), "u4").view(dtype)

    def parts(x, size):
        return x.view(f"{dtype[0]}{size}").reshape(len(x), -1).astype(dtype)

    products = {
        "__dp4a(a, b, a)": parts(a, 1) * parts(b, 1),
        "__dp2a_lo(a, b, a)": parts(a, 2) * parts(b, 1)[:, :2],
        "__dp2a_hi(a, b, a)": parts(a, 2) * parts(b, 1)[:, 2:],
    }
    expected = [a + terms.sum(1, dtype) for terms in products.values()]
    np.testing.assert_array_equal(evaluated(products, a, b), expected)


def test_conversions_round_as_told_and_saturate():
    a = np.float32([-2.5, 3.5, 3e9, -3e9, np.nan])
    rows = evaluated([f"__float2int_r{mode}(a)" for mode in "nzdu"], a, a, "i4")
    assert rows[:, :2].tolist() == [[-2, 4], [-2, 3], [-3, 3], [-2, 4]]
    assert rows[:, 2:].tolist() == [[2**31 - 1, -(2**31), 0]] * 4


def test_every_float16_and_the_ties_between_them():
    source = r"""
    extern "C" __global__ void halves(unsigned short *h, float *widened, float *x) {
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      asm("cvt.f32.f16 %0, %1;" : "=f"(widened[i]) : "h"(h[i]));
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h[i]) : "f"(x[i]));
    }"""
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        ties = (exact + np.roll(exact, 1)) / 2
        ties[:2] = 65519, 65520
        expected = ties.astype(np.float16)
    narrowed, widened, _ = launch(source, "halves", halves, ties, ties, blocks=256, threads=256)
    np.testing.assert_array_equal(widened, exact)
    np.testing.assert_array_equal(narrowed, expected)


def test_bfloat16_takes_a_tie_to_even_and_keeps_a_nan():
    source = r"""
    extern "C" __global__ void narrowed(float *x) {
      unsigned short bits;
      asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x[threadIdx.x]));
      x[threadIdx.x] = __uint_as_float(bits << 16);
    }"""
    x = np.array([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20, 3.4e38, np.nan], np.float32)
    (y,) = launch(source, "narrowed", x, threads=5)
    np.testing.assert_array_equal(y, [1, 1 + 2**-6, -1 - 2**-7, np.inf, np.nan])


@pytest.mark.parametrize(("mode", "steps"), [("rna", [0, 1, 1, 2]), ("rn", [0, 0, 1, 2])])
def test_tf32_takes_a_tie_away_from_zero_or_to_even(mode, steps):
    source = f"""
    extern "C" __global__ void rounded(unsigned *x) {{
      float value = __uint_as_float(x[threadIdx.x]);
      asm("cvt.{mode}.tf32.f32 %0, %1;" : "=r"(x[threadIdx.x]) : "f"(value));
    }}"""
    x = -1 - np.float32([0.25, 0.5, 0.75, 1.5]) / 1024
    (rounded,) = launch(source, "rounded", x, threads=4, arch="sm_90")
    np.testing.assert_array_equal(rounded, -1 - np.float32(steps) / 1024)


def test_shuffles_and_threads_that_meet_again_for_them():
    a = np.arange(64, dtype=np.int32) * 3
    i = np.arange(64)
    expected = {
        "__shfl_xor_sync(~0u, a, 5)": a[i ^ 5],
        "__shfl_down_sync(~0u, a, 3, 8)": a[np.where(i % 8 < 5, i + 3, i)],
        "__shfl_up_sync(~0u, a, 2, 16)": a[np.where(i % 16 >= 2, i - 2, i)],
        "__shfl_sync(~0u, a, 9, 4)": a[i // 4 * 4 + 1],
        "i % 32 < 16 ? __shfl_xor_sync(0xffff, a, 1) : -1": np.where(i % 32 < 16, a[i ^ 1], -1),
        "__shfl_xor_sync(~0u, [&] { while (a % 7) a += bs[a % 2]; return a; }(), 1)": (
            -(-a[i ^ 1] // 7) * 7
        ),
    }
    np.testing.assert_array_equal(evaluated(expected, a, np.ones_like(a)), [*expected.values()])
