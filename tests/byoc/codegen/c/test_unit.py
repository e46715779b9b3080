"""The packed entry points, with sizes that are known only at run time."""

import ctypes
import dataclasses

import numpy as np
import pytest

from byoc.codegen.c import Call, Library, to_c_calls, to_c_loops
from byoc.generated import Param
from core_ir.dim import evaluate, symbol
from core_ir.graph import IRModule
from core_ir.text import parse
from json_runtime import native
from json_runtime.plugin.shared_library import SharedLibrary
from support.c import STRICT

NEGATION = "func main(%x: float32[rows, columns]) {\n %y = Neg(%x)\n return %y\n}"

Pointer, Size, Status = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int32


@ctypes.CFUNCTYPE(Status, Pointer, ctypes.CFUNCTYPE(Status, Pointer, Size, Size), Pointer, Size)
def in_two_halves(context, task, closure, count):
    return task(closure, count // 2, count) or task(closure, 0, count // 2)


def as_loops(module, folder):
    return to_c_loops(module, *STRICT)


def as_calls(module, folder):
    (folder / "neg.h").write_text(
        "static void neg(float *y, const float *x, int64_t n) { while (n--) y[n] = -x[n]; }\n"
    )
    library = Library(headers=[folder / "neg.h"], flags=STRICT)
    return to_c_calls(module, library, Neg=lambda n, x: Call("neg", n.output, x, x.type.size))


@pytest.mark.parametrize("codegen", [as_loops, as_calls])
def test_sizes_arrive_in_dims(tmp_path, codegen):
    region = dataclasses.replace(parse(NEGATION).main, name="region", target="c")
    generated = codegen(IRModule({"region": region}), tmp_path)
    (call,), library = generated.calls["region"], SharedLibrary(*generated.modules)
    kernel = ctypes.CFUNCTYPE(Status, Pointer, Pointer, Pointer)(library.address(call.symbol))
    context = native.Context(parallel_for=ctypes.cast(in_two_halves, Pointer))
    for shape in [(5, 3), (1, 7), (0, 2)]:
        x = np.random.default_rng(0).random(shape, np.float32)
        y = np.zeros_like(x)
        sizes = dict(zip((symbol("rows").symbols + symbol("columns").symbols), shape, strict=True))
        buffers = np.array([(x if a == Param(0) else y).ctypes.data for a in call.arguments])
        dims = np.array([evaluate(dim, sizes) for dim in call.dims])
        assert kernel(buffers.ctypes.data, dims.ctypes.data, ctypes.addressof(context)) == 0
        np.testing.assert_array_equal(y, -x)
    library.close()
