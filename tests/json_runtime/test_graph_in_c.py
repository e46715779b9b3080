"""The reader of JSON graphs in C, and runtimes that are built on it."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import byoc
from byoc.codegen import to_json
from core_ir.dim import evaluate, maximum, minimum, symbol, symbols
from json_runtime import NativeRuntime
from json_runtime.format.records import encode
from json_runtime.json_graph import to_attribute
from json_runtime.native import C_FOLDER, c_headers
from support.c import STRICT
from support.dynamic_cases import floats
from support.library import exported, output_of
from support.onnx_cases import assert_same, parse_onnx, run_in_onnxruntime

SOURCES = sorted(C_FOLDER.glob("*.c"))
N, NN, ODD = map(symbol, ("n", "nn", 'a "+ é'))
SIZES = [2 * NN + 1, (N - 9) // 4 * ODD, minimum(N, NN) - maximum(3, NN // 2), -(N // NN) + N * N]


def tensor(dtype="float32", *shape):
    return {"dtype": dtype, "shape": shape}


def kernel(name, inputs, *outputs, **fields):
    return {"kind": "kernel", "name": name, "inputs": inputs, "outputs": outputs, **fields}


def region(*nodes, results=(0,), version=1):
    sizes = [size.text for size in symbols(N, NN, ODD)]
    graph = {"nodes": nodes, "results": results}
    return json.dumps({"version": version, "symbol": "s", "graph": graph, "sizes": sizes}, indent=1)


X = {"kind": "input", "name": "x", **tensor("uint8")}


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")
    for name, data in c_headers().items():
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture(scope="module")
def probe(headers):
    flags = *STRICT, f"-I{headers}", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    source = Path(__file__).with_name("graph_probe.c")
    output_of("cc", *flags, source, *SOURCES, "-o", headers / "probe")
    return lambda text, *dims: output_of(headers / "probe", *dims, input=text).splitlines()


def test_it_reads_values_nodes_bodies_and_attributes(probe):
    attributes = {"a": (True, 2.5, None, -math.inf, -(2**63) + 1), "s": 'é𝄞"\t\\', "n": 2 * N}
    spelled = json.loads(encode({name: to_attribute(x) for name, x in attributes.items()}))
    body = {"nodes": [X, kernel("Relu", [0], tensor("bool"))], "results": [1]}
    text = region(
        X,
        {"kind": "const", "name": "top", **tensor()},
        kernel("Clip", [0, None, 1], tensor("int64", 3), tensor("float16"), attributes=spelled),
        kernel("rule", [3], tensor("bool"), body=body, unknown={"field": []}),
    )
    assert probe(text, 5, 5, 5) == [
        *("x 1:8", "top 2:32 const", "- 0:64 3", "- 2:16", "- 6:8"),
        "Clip 0 -1 1 -> 2 a 1/1 2.5/2 null -inf/0 -9.22337e+18/-9223372036854775807"
        ' s <é𝄞"\t\\> n 10',
        *("rule 3 -> 4 relu", "x 1:8", "- 6:8", "Relu 0 -> 1 relu"),
    ]


@pytest.mark.parametrize("dims", [(1, 1, 1), (7, 2, 30), (3, 2**31 - 1, 4)])
def test_it_evaluates_sizes_as_python_does(probe, dims):
    values = dict(zip(symbols(N, NN, ODD), dims, strict=True))
    (line,) = probe(region(X | tensor("uint8", *map(str, SIZES))), *dims)
    assert line.split()[2:] == [str(evaluate(size, values)) for size in SIZES]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (region(X, version=2), "has a format version that this runtime does not read"),
        (region(X, results=[1]), "reads a value before it is defined"),
        (region(kernel("Neg", [0], tensor())), "reads a value before it is defined"),
        (region(X | {"kind": "const"}), "needs the missing constant x"),
        (region(X | {"kind": "other"}), "has a node of the unknown kind other"),
        (region(X | {"dtype": "string"}), "has the unknown element type string"),
        (region(X).replace('"x"', r'"\ud800"'), "is malformed"),
        ("[" * 300 + "]" * 300, "is malformed"),
    ],
)
def test_it_refuses_a_bad_graph(probe, text, reason):
    (line,) = probe(text)
    assert line.startswith(f"a JSON graph {reason}")


KERNELS = """
#include <string.h>
#include "byoc_graph.h"

static int32_t clip(const byoc_step *step) {
    const float *x = byoc_operand(step, 0)->data, *top = byoc_operand(step, 2)->data;
    float *y = step->outputs->data;
    if (byoc_operand(step, 1) || byoc_operand(step, 3)) return 7;
    for (int64_t i = 0; i < byoc_elements(step->outputs); i++) {
        if (x[i] != x[i]) return 2;
        y[i] = x[i] < *top ? x[i] : *top;
    }
    return 0;
}

static int32_t copy_operands(void *closure, int64_t begin, int64_t end) {
    const byoc_step *step = closure;
    char *y = step->outputs->data;
    for (int32_t i = 0; i < end; y += byoc_bytes(byoc_operand(step, i++))) {
        const byoc_tensor *x = byoc_operand(step, i);
        if (i >= begin) memcpy(y, x->data, (size_t)byoc_bytes(x));
    }
    return 0;
}

static int32_t concat(const byoc_step *step) {
    byoc_context *pool = step->context;
    return pool->parallel_for(pool, copy_operands, (void *)step, step->node->input_count);
}

int32_t load(byoc_module *module) {
    static const byoc_node_kernel kernels[] = {{"Clip", clip}, {"Concat", concat}, {0}};
    return byoc_graph_load(module, kernels);
}
"""
MODEL = parse_onnx(
    """(float[n,3] x) => (float[?,3] y, float[?,3] joined) {
        [low] low = Clip(x, , top)
        joined = Concat<axis=0>(low, x, low)
        again = Concat<axis=0>(joined, low)
        between = Sin(again)
        y = Clip(between, , half)
    }""",
    top=np.float32(0.25),
    half=np.float32(0.5),
)


class InC(byoc.Backend):
    name = "in_c"
    takes_symbolic_sizes = True

    def rules(self):
        return [byoc.Rule.each_op(lambda node: node.op in ("Clip", "Concat", "Neg"))]

    def codegen(self, module):
        return to_json(module, "in_c", ["out of memory", "it met a NaN"])


@pytest.fixture(scope="module", autouse=True)
def _registered(headers):
    class Runtime(NativeRuntime):
        entry, binary = "load", headers / "kernels.so"
        sources = (headers / "kernels.c", *SOURCES)

    Runtime.sources[0].write_text(KERNELS)
    output_of("cc", "-shared", "-fPIC", f"-I{headers}", *Runtime.sources, "-o", Runtime.binary)
    byoc.register(InC, {"in_c": Runtime})
    yield
    byoc.unregister("in_c")


@pytest.fixture(params=["auto", "debug", "library"])
def opened(request, tmp_path):
    def open_(model):
        if request.param == "library":
            return exported(model, tmp_path, "in_c").Model(threads=2)
        return byoc.load(
            byoc.partition_and_build(model, ["in_c"], executor=request.param), threads=2
        )

    return open_


def test_one_runtime_serves_python_and_the_library(opened):
    with opened(MODEL) as model:
        with pytest.raises(Exception, match=r"Clip 'low'.*: it met a NaN$"):
            model.run({"x": np.full((1, 3), np.nan, "f4")})
        for feeds in ({"x": floats(n, 3)} for n in (2, 0, 50)):
            assert_same(model.run(feeds), run_in_onnxruntime(MODEL, feeds))


def test_a_missing_kernel_is_refused_at_load(opened):
    message = r"the runtime 'in_c' failed while loading in_c_\w+: there is no kernel called 'Neg'"
    with pytest.raises(Exception, match=message):
        opened(parse_onnx("(float[2] x) => (float[2] y) { y = Neg(x) }"))
