"""A vendor's plugins, written against the first release. They must keep working as they are."""

import ctypes
from contextlib import contextmanager

import numpy as np

import byoc
from byoc.codegen import to_json
from byoc.generated import Generated, KernelCall, NamedConstant, Param, Result, Temporary
from core_ir.pattern import const, op, value
from json_runtime import (
    Device,
    JsonRuntime,
    Runtime,
    RuntimeModule,
    register_device,
    unregister_device,
)

PRODUCT = op("MatMul", value("x", dtype="float32", constant=False), const("w", rank=2))


class Board(Device):
    def __init__(self, options=None):
        super().__init__(options)
        self.blocks = {}

    def allocate(self, nbytes):
        block = np.empty(nbytes, np.uint8)
        self.blocks[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address):
        del self.blocks[address]

    def upload(self, address, source):
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def download(self, target, address):
        ctypes.memmove(target.ctypes.data, address, target.nbytes)


class BoardBackend(byoc.Backend):
    """It multiplies into a temporary, and copies that to the result."""

    name = device = "board"
    takes_symbolic_sizes = True

    def rules(self):
        return [byoc.Rule("product", PRODUCT)]

    def codegen(self, module):
        calls = {}
        for region in module.regions:
            (weights,) = region.constants
            product = Temporary(region.results[0].type.nbytes)
            calls[region.name] = [
                KernelCall("board_product", (Param(0), NamedConstant(weights), product)),
                KernelCall("board_copy", (product, Result(0)), origins=region.origins),
            ]
        code = RuntimeModule(self.name, b"", symbols={"board_product": 3, "board_copy": 2})
        constants = {name: constant.data for name, constant in module.constants.items()}
        return Generated([code], constants, calls)


class BoardRuntime(Runtime):
    def load(self, module, constants):
        return {"board_product": self.product, "board_copy": self.copy}

    def product(self, buffers, dims):
        x, w = (np.empty(tensor.shape, tensor.dtype) for tensor in buffers[:2])
        self.device.download(x, buffers[0].address)
        self.device.download(w, buffers[1].address)
        self.device.upload(buffers[2].address, x @ w)

    def copy(self, buffers, dims):
        ctypes.memmove(buffers[1].address, buffers[0].address, buffers[1].nbytes)


class WrongBackend(byoc.Backend):
    """It gives the tools something to report: its Relu does not compile, and its product is off."""

    name = "wrong"

    def rules(self):
        return [byoc.Rule("product", PRODUCT), byoc.Rule.each_op(lambda node: node.op == "Relu")]

    def codegen(self, module):
        if any(node.op == "Relu" for region in module.regions for node in region.nodes):
            raise NotImplementedError("Relu")
        return to_json(module, runtime="wrong")


class WrongRuntime(JsonRuntime):
    last_node = None

    def product(self, node, x, w):
        WrongRuntime.last_node = node
        return x @ w + 1


@contextmanager
def installed():
    register_device("board", Board)
    byoc.register(BoardBackend, runtimes={"board": BoardRuntime})
    byoc.register(WrongBackend, {"wrong": WrongRuntime})
    try:
        yield
    finally:
        byoc.unregister("wrong")
        byoc.unregister("board")
        unregister_device("board")
