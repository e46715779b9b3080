"""What it costs to build a model, to load it and to run it in the NumPy evaluator.

Each is measured in a process of its own, from after its imports. Memory is that process's peak
resident size. The first build has an empty cache, and "again" has what that left in it.
Loading is set beside onnxruntime's opening of the ONNX file, best of three each.
"""

import argparse
import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import harness
import zoo

import byoc
from byoc.support.timing import time_call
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


def prepare_build(path, feeds, saved):
    build = byoc.partition_and_build
    return lambda: build(path, fallback=None, shapes=harness.shapes_of(feeds)).save(saved)


def prepare_load(saved):
    import byoc_llvm.runtime  # noqa: F401 - as onnxruntime is imported before it is timed

    return partial(byoc.load, saved, threads=1)


def prepare_peer_load(path, feeds):
    import onnxruntime  # noqa: F401

    return partial(harness.onnxruntime_runner, path, feeds, threads=1)


def prepare_evaluation(path, feeds):
    from byoc.frontend import import_onnx
    from core_ir.evaluate import evaluate

    return partial(evaluate, import_onnx(path, harness.shapes_of(feeds)), feeds)


def cost(prepare, *arguments):
    """Give the seconds that a prepared job takes, and the megabytes that this process reaches."""
    _, seconds = time_call(prepare(*arguments))
    return seconds, harness.memory_bytes("VmHWM") / 1e6


def workspace_mb(saved):
    """Give the size of the memory plan, and the least that any plan could take."""
    program = read_artifact(saved).program
    blocks = ArenaPlanner(program, program.instructions).blocks("cpu", SizeResolver({}))
    unpadded = [replace(block, alignment=1) for block in blocks]
    return program.workspace_bytes / 1e6, peak_bytes(unpadded) / 1e6


def row(name, saved):
    path, feeds = zoo.exported(name)
    measure = partial(harness.in_new_process, cost)
    weights = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6
    build, (again, _) = (measure(prepare_build, path, feeds, saved) for _ in range(2))
    load = min(measure(prepare_load, saved)[0] for _ in range(LOADS))
    open_ = min(measure(prepare_peer_load, path, feeds)[0] for _ in range(LOADS))
    evaluator = measure(prepare_evaluation, path, feeds)
    figures = [weights, *build, again, *workspace_mb(saved), load * 1e3, open_ * 1e3, *evaluator]
    return [name, *(f"{figure:.0f}" if figure >= 100 else f"{figure:.3g}" for figure in figures)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(zoo.MODELS))
    models = parser.parse_args().models
    harness.print_row(*COLUMNS, is_header=True)
    for name in models:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CACHE_HOME"] = folder
            harness.print_row(*row(name, Path(folder, "model.byoc")))


if __name__ == "__main__":
    main()
