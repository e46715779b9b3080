"""Each primitive against its meaning in NumPy, on the edges of every type."""

import ctypes
import itertools

import numpy as np
import pytest

from byoc.codegen.c.compiler import Library, compile_unit
from byoc.codegen.c.regions import add_kernel
from byoc.codegen.c.unit import TranslationUnit
from core_ir.dim import Symbol, maximum, minimum, symbol
from core_ir.errors import UnsupportedError
from core_ir.expr import PRIMITIVES, apply, as_expr
from core_ir.loops import ir
from core_ir.reference import apply_to_arrays
from core_ir.types import DType
from json_runtime.plugin.shared_library import SharedLibrary
from support.c import STRICT, TRAPPING

BINARY = {"add", "sub", "mul", "div", "rem", "min", "max", "lt", "le", "eq", "ne", "pow"}
BINARY |= {"and", "or", "xor", "shl", "shr"}
EXACT = (BINARY - {"pow"}) | {"neg", "abs", "not", "floor", "ceil", "round", "sqrt", "cast"}


def edges(dtype):
    if dtype == DType.BOOL:
        return np.array([False, True])
    if dtype.is_float:
        limits = np.finfo(dtype.numpy)
        sizes = [0, 0.1, 0.5, 1, 1.5, 2.5, 100.75, limits.max, limits.smallest_subnormal, np.inf]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype.numpy)
    limits = np.iinfo(dtype.numpy)
    values = [limits.min, limits.min + 1, -7, -1, 0, 1, 2, 7, limits.bits - 1, limits.bits]
    return np.array([v for v in (*values, limits.max) if v >= limits.min], dtype.numpy)


def run(body, outputs, inputs=(), sizes=None):
    """Call the unpacked form of a kernel. Each of its buffers is paired with an array."""
    unit, pairs, sizes = TranslationUnit(), [*outputs, *inputs], sizes or {}
    name = add_kernel(unit, "k", ir.Kernel(tuple(b for b, _ in pairs), tuple(sizes), tuple(body)))
    (module,) = compile_unit(unit, Library(flags=[*STRICT, *TRAPPING, "-O0"]))
    library = SharedLibrary(module)
    types = [ctypes.c_void_p] * len(pairs) + [ctypes.c_int64] * len(sizes)
    function = ctypes.CFUNCTYPE(ctypes.c_int32, *types)(library.address(f"{name}_unpacked"))
    status = function(*(array.ctypes.data for _, array in pairs), *sizes.values())
    library.close()
    assert status == 0


def elementwise(make, *arrays):
    """The expressions that `make` builds from one element of each array, with their values."""
    i = Symbol("i", len(arrays[0]))
    inputs = [(ir.Buffer(f"x{n}", DType.of(x.dtype)), x) for n, x in enumerate(arrays)]
    exprs = make(*(ir.Load(buffer.dtype, buffer, i.dim) for buffer, _ in inputs))
    outputs = [
        (ir.Buffer(f"y{n}", e.dtype), np.zeros(i.extent, e.dtype.numpy))
        for n, e in enumerate(exprs)
    ]
    stores = tuple(ir.Store(b, i.dim, e) for (b, _), e in zip(outputs, exprs, strict=True))
    run([ir.For(i, stores, is_parallel=True)], outputs, inputs)
    return zip(exprs, (array for _, array in outputs), strict=True)


@pytest.mark.parametrize("dtype", DType)
def test_primitives(dtype):
    a, b = np.array(list(itertools.product(edges(dtype), repeat=2)), dtype.numpy).T.copy()
    names = [n for n, kinds in PRIMITIVES.items() if dtype.numpy.kind in kinds and n != "fma"]
    for expr, got in elementwise(
        lambda x, y: [apply(n, x, y) if n in BINARY else apply(n, x) for n in names], a, b
    ):
        wanted = apply_to_arrays(expr, [a, b][: len(expr.arguments)])
        if expr.function in EXACT:
            np.testing.assert_array_equal(got, wanted, expr.function)
        else:
            limits = np.finfo(dtype.numpy)
            np.testing.assert_allclose(
                got, wanted, 8 * limits.eps, limits.tiny, True, expr.function
            )


@pytest.mark.parametrize("dtype", DType)
def test_casts(dtype):
    x = edges(dtype)
    for expr, got in elementwise(lambda e: [e.cast(to) for to in DType if to != dtype], x):
        is_defined = np.full(x.shape, True)
        if dtype.is_float and expr.dtype.is_integer:  # the others must merely not trap
            limits, whole = np.iinfo(expr.dtype.numpy), np.trunc(x.astype(np.float64))
            is_defined = (whole >= limits.min) & (whole < float(limits.max))
        wanted = apply_to_arrays(expr, [x])
        np.testing.assert_array_equal(got[is_defined], wanted[is_defined], expr.dtype)


def test_every_float16_and_every_tie_between_two():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    ((_, widened),) = elementwise(lambda e: [e.cast(DType.FLOAT32)], halves)
    np.testing.assert_array_equal(widened, halves.astype(np.float32))
    steps = np.append(halves[:0x7C00].astype(np.float64), 65536)
    ties = (steps[:-1] + steps[1:]) / 2
    x = np.concatenate([steps, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    x = np.concatenate([x, -x])
    ((expr, got),) = elementwise(lambda e: [e.cast(DType.FLOAT16).bitcast(DType.UINT16)], x)
    np.testing.assert_array_equal(got, apply_to_arrays(expr.arguments[0], [x]).view(np.uint16))


@pytest.mark.parametrize("dtype", DType)
def test_literals_keep_every_bit(dtype):
    values = edges(dtype)
    if dtype.is_float:
        drawn = np.frombuffer(np.random.default_rng(0).bytes(800), dtype.numpy)
        values = np.append(values, drawn[np.isfinite(drawn)])
    buffer, got = ir.Buffer("y", dtype), np.zeros_like(values)
    run(
        [ir.Store(buffer, n, as_expr(v.item(), dtype)) for n, v in enumerate(values)],
        [(buffer, got)],
    )
    assert got.tobytes() == values.tobytes()


def test_sizes_are_renamed_and_divide_downwards():
    def formulas(n, smaller=min, larger=max):
        return [(2 - 3 * n) // 4, 7 // (n - 8), n * n // 3, smaller(n, 3) - larger(2 * n, 20)]

    n = symbol("*/ a name")
    buffer, got = ir.Buffer("y", DType.INT64), np.zeros(4, np.int64)
    dims = formulas(n, minimum, maximum)
    body = [ir.Store(buffer, position, as_expr(dim)) for position, dim in enumerate(dims)]
    run(body, [(buffer, got)], sizes={n.symbols[0]: 5})
    assert got.tolist() == formulas(5)


def test_vectors_are_refused():
    buffer = ir.Buffer("y", DType.FLOAT32)
    store = ir.Store(buffer, 0, ir.Load(buffer.dtype, buffer, 4, lanes=4))
    with pytest.raises(UnsupportedError, match="vector_bytes"):
        add_kernel(TranslationUnit(), "k", ir.Kernel((buffer,), (), (store,)))
