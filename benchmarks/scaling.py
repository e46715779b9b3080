"""How a build's CPU time and memory grow with the number of nodes.

    python benchmarks/scaling.py [--nodes 3000] [GRAPH...]

It builds each graph at that size and at ten times that, each in a process of its own with an
empty cache. It fails if the larger takes over 15 times the time or the memory. Neither figure
counts what the process had used before the build, on imports and on the graph.
"""

import argparse
import gc
import os
import sys
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import byoc
from byoc.support.timing import time_call

GROWTH, MOST_GROWTH = 10, 15
WIDTH = 16


def chain(count):
    """Yield the nodes of dense layers, each with weights of its own."""
    x = "x"
    for n in range(count // 3):
        yield "MatMul", [x, f"w{n}"], f"product{n}"
        yield "Add", [f"product{n}", f"b{n}"], f"sum{n}"
        yield "Tanh", [f"sum{n}"], (x := f"y{n}")


def ladder(count):
    """Yield two rails whose steps each read both, so that the paths double at each rung."""
    left, right = "x", "x"
    for n in range(count // 4):
        yield "Add", [left, right], f"sum{n}"
        yield "Mul", [left, right], f"product{n}"
        yield "Sin", [f"sum{n}"], (left := f"left{n}")
        yield "Tanh", [f"product{n}"], (right := f"right{n}")
    yield "Sub", [left, right], "y"


def alternating(count):
    """Yield a chain whose nodes alternate between two targets, so that each is a region."""
    x = "x"
    for n in range(count // 2):
        yield "Add", [x, f"b{n}"], f"sum{n}"
        yield "Tanh", [f"sum{n}"], (x := f"y{n}")


GRAPHS = {
    "chain": (chain, []),
    "ladder": (ladder, []),
    "alternating": (alternating, ["json:ops=Tanh"]),
}


def model_of(graph, count):
    steps, random = list(graph(count)), np.random.default_rng(0)
    shapes = {"w": (WIDTH, WIDTH), "b": (WIDTH,)}
    weights = [
        numpy_helper.from_array(random.normal(size=shapes[name[0]]).astype(np.float32), name)
        for _, inputs, _ in steps
        for name in inputs
        if name[0] in shapes
    ]
    nodes = [helper.make_node(op, inputs, [y], name=f"/{y}") for op, inputs, y in steps]
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, (4, WIDTH))
        for name in ("x", steps[-1][2])
    )
    graph = helper.make_graph(nodes, graph.__name__, [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def build(path, targets):
    artifact = byoc.partition_and_build(path, targets, fallback=None, strict=True)
    artifact.save(path.with_suffix(".byoc"))


def measure(small, path, targets):
    """Give a build's CPU seconds and bytes. The small model brings in all that a build imports."""
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=path.parent)
    build(small, targets)
    gc.collect()
    resident = harness.memory_bytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    _, seconds = time_call(lambda: build(path, targets), time.process_time)
    return seconds, harness.memory_bytes("VmHWM") - resident


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("graphs", nargs="*", metavar="GRAPH", help=", ".join(GRAPHS))
    parser.add_argument("--nodes", type=int, default=3000)
    arguments = parser.parse_args()
    if unknown := set(arguments.graphs) - set(GRAPHS):
        parser.error(f"there is no graph {unknown.pop()!r}")
    counts, worst = (arguments.nodes, arguments.nodes * GROWTH), 0
    print(f"{'nodes':12}{counts[0]:>18}{counts[1]:>18}{'time':>9}{'memory':>9}")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.graphs or GRAPHS:
            graph, targets = GRAPHS[name]
            small, *paths = (Path(folder, f"{count}.onnx") for count in (12, *counts))
            for path in (small, *paths):
                onnx.save(model_of(graph, int(path.stem)), path)
            costs = [harness.in_new_process(measure, small, path, targets) for path in paths]
            ratios = [large / small for small, large in zip(*costs, strict=True)]
            cells = [f"{seconds:8.1f} s{nbytes / 1e6:5.0f} MB" for seconds, nbytes in costs]
            print(f"{name:12}", *cells, *(f"{r:8.1f}x" for r in ratios), sep="", flush=True)
            worst = max(worst, *ratios)
    sys.exit(worst > MOST_GROWTH)


if __name__ == "__main__":
    main()
