"""The models that a release is recorded with, and how each is built."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx.parser

EXECUTORS = ("graph", "vm", "aot", "debug")
ARCHITECTURES = {"x86_64": "sse2", "aarch64": "neon"}
"""Each with the level that all of its CPUs have."""


def ramp(*shape):
    """Exact values, of both signs, that depend on no random generator."""
    return ((np.arange(np.prod(shape)) * 7 % 11 - 5) / 16).astype(np.float32).reshape(shape)


def model_of(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> main {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    return model


def network(batch=2):
    text = f"""(float[{batch},2,4,4] x) => (float[{batch},5] y) {{
        [conv] c = Conv <pads = [1,1,1,1]> (x, k)
        [relu] r = Relu(c)
        [flatten] f = Flatten(r)
        [matmul] m = MatMul(f, w)
        [add] a = Add(m, b)
        [softmax] y = Softmax(a)
    }}"""
    return model_of(text, k=ramp(3, 2, 3, 3), w=ramp(48, 5), b=ramp(5))


BRANCH = model_of("""(float[3] x, bool go) => (float[3] y) {
    y = If(go) <then_branch = a () => (float[3] t) { t = Neg(x) },
                else_branch = b () => (float[3] e) { e = Exp(x) }>
}""")
LOOP = model_of(
    """(float[1,3] x, int64 trips, bool go) => (float[1,3] y, float[t,1,3] rows) {
    y, rows = Loop(trips, go, x) <body = trip (int64 i, bool c, float[1,3] v)
            => (bool d, float[1,3] n, float[1,3] r) {
        d = Identity(c)
        n = MatMul(v, w)
        r = Tanh(n)
    }>
}""",
    w=ramp(3, 3) * 4,
)
SELECTION = model_of("""(float[n] x, float[m] limit) => (int64[1,k] where) {
    above = Greater(x, limit)
    where = NonZero(above)
}""")
HIDDEN_INPUTS = model_of(
    """(float[3] x, float[3] b) => (float[3] y, bool[3] is_in_range) {
    y = Add(x, b)
    noise = RandomUniformLike(x)
    two = Constant <value_float = 2.0> ()
    is_in_range = Less(noise, two)
}""",
    b=ramp(3) + 1,
)
"""One input has a default, and a random op adds another."""


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    runs: list[dict]
    options: dict = field(default_factory=dict)


def _network(*targets, batch=2, **options):
    runs = [{"x": ramp(size, 2, 4, 4)} for size in ([3, 1] if batch == "n" else [batch])]
    return Case(network(batch), runs, {"targets": targets, **options})


_BRANCHES = [{"x": ramp(3), "go": np.array(go)} for go in (True, False)]
_TRIPS = [{"x": ramp(1, 3), "trips": np.array(n), "go": np.array(True)} for n in (3, 1)]

CASES = {
    **{name: _network("board", "json:ops=Relu", executor=name) for name in EXECUTORS},
    **{name: _network(name) for name in ("llvm", "c", "dnnl", "ort", "cutlass")},
    "c_host": _network(host="c", executor="aot"),
    "open_sizes": _network("board", "json:ops=Relu", batch="n"),
    **{f"if_{name}": Case(BRANCH, _BRANCHES, {"executor": name}) for name in ("vm", "aot")},
    "loop_vm": Case(LOOP, _TRIPS, {"targets": ["board"]}),
    "loop_debug": Case(LOOP, _TRIPS, {"executor": "debug"}),
    "sizes_from_data": Case(SELECTION, [{"x": ramp(9), "limit": -ramp(9)}]),
    "hidden_inputs": Case(HIDDEN_INPUTS, [{"x": ramp(3)}, {"x": ramp(3), "b": ramp(3)}]),
}


def devices_of(name):
    return {"cuda": {"simulate": True}} if name == "cutlass" else None
