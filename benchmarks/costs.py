"""What it costs to build a model, to load it and to run it in the NumPy evaluator.

Each is measured in a process of its own, from after its imports. Memory is that process's peak
resident size. The first build has an empty cache, and "again" has what that left in it.
Loading is set beside onnxruntime's opening of the ONNX file, best of three each.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import peers
import zoo

import byoc
from json_runtime.format.artifact import read_artifact
from json_runtime.format.sizes import SizeResolver
from json_runtime.memory.planner import ArenaPlanner, peak_bytes

LOADS = 3
COLUMNS = [
    "model",
    "weights, MB",
    "build, s",
    "build, MB",
    "again, s",
    "workspace, MB",
    "alive at once, MB",
    "load, ms",
    "onnxruntime opens, ms",
    "evaluator, s",
    "evaluator, MB",
]


def building(path, feeds, saved):
    build = byoc.partition_and_build
    return lambda: build(path, fallback=None, shapes=shapes_of(feeds)).save(saved)


def loading(saved):
    import byoc_llvm.runtime  # noqa: F401 - as onnxruntime is imported before it is timed

    return partial(byoc.load, saved, threads=1)


def opening(path, feeds):
    import onnxruntime  # noqa: F401

    return partial(peers.onnxruntime_runner, path, feeds, threads=1)


def evaluating(path, feeds):
    from byoc.frontend import import_onnx
    from core_ir.evaluate import evaluate

    return partial(evaluate, import_onnx(path, shapes_of(feeds)), feeds)


def shapes_of(feeds):
    return {name: array.shape for name, array in feeds.items()}


def timed(prepare, *arguments):
    """The seconds that a prepared job takes, and the megabytes that this process has reached."""
    job = prepare(*arguments)
    start = time.perf_counter()
    result = job()
    seconds = time.perf_counter() - start
    del result  # only now, so that tearing it down is not timed
    kibibytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return seconds, int(kibibytes) * 1024 / 1e6


def in_new_process(prepare, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(timed, prepare, *arguments).result()


def workspace_mb(saved):
    """What the plan takes, and the least that any plan could."""
    program = read_artifact(saved).program
    blocks = ArenaPlanner(program, program.instructions).blocks("cpu", SizeResolver({}))
    unpadded = [replace(block, alignment=1) for block in blocks]
    return program.workspace_bytes / 1e6, peak_bytes(unpadded) / 1e6


def row(name, saved):
    path, feeds = zoo.exported(name)
    weights = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6
    build, (again, _) = (in_new_process(building, path, feeds, saved) for _ in range(2))
    load = min(in_new_process(loading, saved)[0] for _ in range(LOADS))
    open_ = min(in_new_process(opening, path, feeds)[0] for _ in range(LOADS))
    evaluator = in_new_process(evaluating, path, feeds)
    figures = [weights, *build, again, *workspace_mb(saved), load * 1e3, open_ * 1e3, *evaluator]
    return [name, *(f"{figure:.0f}" if figure >= 100 else f"{figure:.3g}" for figure in figures)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(zoo.MODELS))
    models = parser.parse_args().models
    print(f"| {' | '.join(COLUMNS)} |\n{'| --- ' * len(COLUMNS)}|")
    for name in models:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CACHE_HOME"] = folder
            print(f"| {' | '.join(row(name, Path(folder, 'model.byoc')))} |", flush=True)


if __name__ == "__main__":
    main()
