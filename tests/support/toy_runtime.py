"""A runtime for tests of linking and running, and hand-partitioned modules to run on it.

A module's bytes name one of `KERNELS`. With the prefix "native ", its kernel has the binary
interface, and takes float32 vectors of the length in `dims[0]`.
"""

import ctypes
from contextlib import contextmanager

import numpy as np

from byoc.generated import Generated, KernelCall, NamedConstant, Param, Result
from byoc.program import link
from core_ir.graph import CALL, Constant, Function, IRModule, Node, Origin, Value
from core_ir.types import DType, TensorType
from json_runtime import HostRuntime, RuntimeModule, native, register_runtime, unregister_runtime

VECTOR = TensorType(DType.FLOAT32, (4,))
Packed = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


def floats(buffer):
    return buffer.reshape(-1).view(np.float32)


def root(x, y):
    if (x < 0).any():
        return 1
    np.sqrt(x, out=y)
    return 0


def add_reversed(x, y, z):
    """Element by element, so `z` may be `x`, and may not be `y`."""
    for i in range(len(z)):
        z[i] = x[i] + y[-1 - i]


KERNELS = {"neg": np.negative, "add": np.add, "root": root}
KERNELS |= {"copy": np.positive, "add_reversed": add_reversed}


class ToyRuntime(HostRuntime):
    reentrant = True

    def __init__(self, threads):
        super().__init__(threads)
        self.callbacks, self.is_closed = [], False
        self.instances.append(self)

    def load(self, module, constants):
        *is_native, name = module.data.decode().split()
        wrap = self.native_kernel if is_native else self.python_kernel
        return {symbol: wrap(KERNELS[name], arity) for symbol, arity in module.symbols.items()}

    def python_kernel(self, function, arity):
        return lambda buffers, dims: function(*map(floats, buffers))

    def native_kernel(self, function, arity):
        def kernel(buffers, dims, context):
            vector = ctypes.c_float * ctypes.c_int64.from_address(dims).value
            pointers = (ctypes.c_void_p * arity).from_address(buffers)
            status = function(*(np.ctypeslib.as_array(vector.from_address(p)) for p in pointers))
            return status if isinstance(status, int) else 0

        return native.NativeKernel(self.address(Packed(kernel)))

    def thread_pool(self):
        return native.ThreadPool(0, 0)

    def address(self, callback):
        self.callbacks.append(callback)
        return ctypes.cast(callback, ctypes.c_void_p).value

    def close(self):
        self.is_closed = True


@contextmanager
def registered(runtime=ToyRuntime):
    """Make it the runtime "toy". Yields the list of its instances."""
    runtime.instances = []
    register_runtime("toy", runtime)
    try:
        yield runtime.instances
    finally:
        unregister_runtime("toy")


def toy_module(symbol, code, arity, **fields):
    return RuntimeModule("toy", code.encode(), {symbol: arity}, **fields)


class Partitioned:
    """Builds a `main` that calls regions. Each region is one node, which link never looks into."""

    def __init__(self, *inputs, type_=VECTOR):
        self.params = [Value(name, type_) for name in inputs]
        self.nodes, self.regions = [], {}

    def call(self, name, *operands, target="toy"):
        variables = [v for v in operands if not isinstance(v, Constant)]
        params = {v: Value("p", v.type) for v in variables}
        type_, origins = operands[0].type, (Origin(f"/{name}", "Toy"),)
        inner = Node(
            "Toy", tuple(params.get(v, v) for v in operands), (Value("r", type_),), {}, origins
        )
        self.regions[name] = Function(name, tuple(params.values()), (inner,), inner.outputs, target)
        self.nodes.append(Node(CALL, tuple(params), (Value(name, type_),), {"callee": name}))
        return self.nodes[-1].output

    def module(self, *results, **fields):
        main = Function("main", tuple(self.params), tuple(self.nodes), results)
        return IRModule({"main": main, **self.regions}, **fields)

    def link(self, results, generated, **fields):
        targets = generated if isinstance(generated, dict) else {"toy": generated}
        return link(self.module(*results, **fields), targets, "toy", "auto")


def weight(name="w", values=(1, 2, 3, 4)):
    return Constant.of(name, np.array(values, np.float32))


def add_weight(symbol, constant):
    return [KernelCall(symbol, (Param(0), NamedConstant(constant.name), Result(0)), dims=(4,))]


def shifted_negation(w=None):
    """The artifact of `-x + w`, in two regions."""
    w = w or weight()
    graph = Partitioned("x")
    y = graph.call("shift", graph.call("neg", *graph.params), w)
    modules = [toy_module("neg", "neg", 2), toy_module("add", "add", 3)]
    return graph.link([y], Generated(modules, {w.name: w.data}, {"shift": add_weight("add", w)}))
