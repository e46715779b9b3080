"""Whether many runs, or many loads, leave a process with more memory, threads or open files.

Each row is warmed up first, since allocators and caches fill once. The exit status is 1 if a thread
or a file is gained, or more memory than `--slack`.
"""

import argparse
import ctypes
import gc
import itertools
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import harness
import numpy as np
import onnx

import byoc
from byoc import registry

MODEL = """<ir_version: 10, opset_import: ["" : 18]>
main (int64[{rows}] ids) => (y) {{
    embedded = Gather(w, ids)
    hidden = MatMul(embedded, w)
    active = Relu(hidden)
    y = Softmax(active)
}}"""
ROWS, WIDTH = 32, 64
BUILDS = {
    "graph": {},
    "vm, 400 shapes": {"executor": "vm"},
    "aot with callbacks": {"executor": "aot", "targets": ["json:ops=Relu"]},
    "debug": {"executor": "debug"},
    "host c": {"host": "c"},
    "json": {"targets": ["json"]},
    "ort": {"targets": ["ort"]},
    "dnnl": {"targets": ["dnnl"]},
}


class ResourceUsage(NamedTuple):
    kilobytes: int
    threads: int
    files: int
    mappings: int

    @classmethod
    def now(cls):
        gc.collect()
        with suppress(AttributeError):  # glibc alone has it
            ctypes.CDLL(None).malloc_trim(0)
        process = Path("/proc/self")
        counts = (len(list((process / name).iterdir())) for name in ("task", "fd"))
        mappings = (process / "maps").read_text().count("\n")
        return cls(harness.memory_bytes("VmRSS") // 1000, *counts, mappings)


def growth(job, warm_up, times):
    for _ in range(warm_up):
        job()
    before = ResourceUsage.now()
    for _ in range(times):
        job()
    return ResourceUsage(*np.subtract(ResourceUsage.now(), before))


def measured(options, path, runs, loads):
    is_open = options.get("executor") == "vm"
    model = onnx.parser.parse_model(MODEL.format(rows="n" if is_open else ROWS))
    weights = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    byoc.partition_and_build(model, **options).save(path)
    lengths, counter = itertools.cycle(range(1, 401) if is_open else [ROWS]), itertools.count()

    def run(loaded):
        """Run once. One run in ten fails, on an index out of range."""
        ids = np.full(next(lengths), WIDTH if next(counter) % 10 == 0 else 1)
        with suppress(byoc.RunError):
            loaded.run({"ids": ids})

    def load():
        with byoc.load(path, threads=2) as loaded:
            run(loaded)

    with byoc.load(path, threads=2) as loaded:
        yield f"{runs} runs", growth(lambda: run(loaded), 1000, runs)
    yield f"{loads} loads", growth(load, 20, loads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--loads", type=int, default=200)
    parser.add_argument("--slack", type=int, default=1000, help="in kB")
    arguments = parser.parse_args()
    print(f"{'build':20}{'after':12}", *(f"{name:>10}" for name in ResourceUsage._fields))
    has_grown = False
    with tempfile.TemporaryDirectory() as folder:
        for name, options in BUILDS.items():
            if name == "dnnl" and (problem := registry.find(name).why_unusable()):
                print(f"{name:20}{problem}")
                continue
            path = Path(folder, "model.byoc")
            for after, gain in measured(options, path, arguments.runs, arguments.loads):
                print(f"{name:20}{after:12}", *(f"{value:+10}" for value in gain), flush=True)
                has_grown |= gain.kilobytes > arguments.slack or max(gain.threads, gain.files) > 0
    sys.exit(int(has_grown))


if __name__ == "__main__":
    main()
