"""Suites for one sound backend and many broken ones. test_planted_bugs.py runs pytest on this."""

import numpy as np

import byoc
from byoc import Reject, Rule
from byoc.codegen import to_json
from byoc.testing import BackendSuite
from core_ir.pattern import const, maybe, op, value
from json_runtime import JsonRuntime
from json_runtime.native import NativeForm

NO_BIAS = np.float32(0)


class Acme(byoc.Backend):
    def rules(self):
        x = value("x", dtype="float32")
        product = op("MatMul", x, const("w", rank=2))
        return [
            Rule("dense", maybe("Relu", maybe("Add", product, const("bias")))),
            Rule("minus", op("Sub", x, value("y"))),
            Rule("leaky", op("LeakyRelu", x)),
            Rule("typo", op("Softmx", x)),
            Rule("huge", op("Exp", x), lambda m: m["x"].type.size > 10**9 or Reject("too small")),
        ]

    def codegen(self, module):
        return to_json(module, runtime=self.name)


class Sound(JsonRuntime):
    def dense(self, node, x, w, bias=NO_BIAS):
        y = x @ w + bias
        return np.maximum(y, 0) if "Relu" in node.ops else y

    def minus(self, node, x, y):
        return x - y

    def leaky(self, node, x):
        return np.where(x < 0, x * np.float32(node.part("LeakyRelu").attrs["alpha"]), x)


class SwapsOperands(Sound):
    def minus(self, node, x, y):
        return y - x


class IgnoresAnAttribute(Sound):
    def leaky(self, node, x):
        return np.where(x < 0, x * np.float32(0.01), x)


class ForgetsTheActivation(Sound):
    def dense(self, node, x, w, bias=NO_BIAS):
        return x @ w + bias


class TakesEveryBiasForARow(Sound):
    def dense(self, node, x, w, bias=NO_BIAS):
        is_column = bias.ndim > 1 and bias.shape[-2:] == (w.shape[1], 1) and x.ndim > 1
        return super().dense(node, x, w, bias.swapaxes(-1, -2) if is_column else bias)


class KeepsConstantsByName(Sound):
    uploaded = {}  # noqa: RUF012 - the bug

    def load(self, module, constants):
        kept = {name: self.uploaded.setdefault(name, x.copy()) for name, x in constants.items()}
        return super().load(module, kept)


class WritesToAnInput(Sound):
    def compile(self, graph, interpreter):
        kernel = super().compile(graph, interpreter)

        def run(buffers, dims):
            kernel(buffers, dims)
            buffers[0] *= 2

        return run


class RemembersItsResult(Sound):
    def leaky(self, node, x):
        return vars(self).setdefault("result", super().leaky(node, x))


class TakesOperandsToDiffer(Sound):
    def minus(self, node, x, y):
        return x + 0 if x is y else x - y


class FailsOnEmptyTensors(Sound):
    def leaky(self, node, x):
        x.max()
        return super().leaky(node, x)


class FailsOnlyInC(Sound):
    @classmethod
    def native_form(cls, module):
        return NativeForm({"runtime.c": b"#error not yet ported"}, "load")


class ClaimsNothing(Acme):
    def rules(self):
        return [Rule("never", op("Relu", value("x")), lambda match: False)]


class AssumesAnAxis(Acme):
    def rules(self):
        return [Rule("leaky", op("LeakyRelu", value("x")), lambda m: m["x"].shape[0] > 99)]


class HasNoDriver(Acme):
    @classmethod
    def unavailable(cls):
        return "no driver"


def add_suite(name, backend, runtime):
    byoc.register(type(name, (backend,), {"name": name}), {name: runtime})
    globals()[f"Test{name}"] = type(f"Test{name}", (BackendSuite,), {"target": name})


for runtime in (Sound, *Sound.__subclasses__()):
    add_suite(runtime.__name__, Acme, runtime)
for backend in (ClaimsNothing, AssumesAnAxis, HasNoDriver):
    add_suite(backend.__name__, backend, Sound)
