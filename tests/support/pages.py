"""A model for the explanation page, with an If, a Loop, a device and two targets."""

import warnings
from functools import cache

import numpy as np

import byoc
from support.onnx_cases import parse_onnx
from support.recording_device import recording

_LAYERS = "\n".join(
    f"[mix{i}] m{i} = MatMul(h{i}, w) [curve{i}] e{i} = Erf(m{i}) [join{i}] h{i + 1} = Add(e{i}, x)"
    for i in range(6)
)
MODEL = parse_onnx(
    f"""(float[rows, 4] x, bool flag, int64 trips) => (float[rows, 4] y) {{
        [first] h0 = Neg(x)
        {_LAYERS}
        [choice] p = If(flag) <
            then_branch = yes () => (float[rows, 4] a) {{ [taken] a = Abs(h6) }},
            else_branch = no () => (float[rows, 4] b) {{ [untaken] b = Sqrt(h6) }}
        >
        [repeat] q = Loop(trips, , p) <
            body = body (int64 i, bool go, float[rows, 4] s) => (bool on, float[rows, 4] t) {{
                on = Identity(go)
                [inner] t = MatMul(s, w)
            }}
        >
        [wide] r = MatMul(q, w)
        [last] y = Relu(r)
    }}""",
    w=np.eye(4, dtype="float32") / 2,
)
FEEDS = {"x": np.ones((50, 4), "float32"), "flag": np.array(True), "trips": np.array(3)}
TARGETS = ["npu", "json:ops=MatMul+Relu"]


def _quietly(tool, model=MODEL, targets=TARGETS, **options):
    with recording("npu"), warnings.catch_warnings(action="ignore", category=byoc.ByocWarning):
        return tool(model, targets=targets, **options)


def explained(model=MODEL, targets=TARGETS, **options):
    return _quietly(byoc.explain, model, targets, **options)


@cache
def profiled():
    return _quietly(byoc.profile, inputs=FEEDS, runs=1)
