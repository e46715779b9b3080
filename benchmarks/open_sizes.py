"""MiniLM built once with its sizes left open, beside a build for each fixed shape.

The open build is first checked against onnxruntime over a range of batches and lengths.
"First run" is what a shape that was never met costs beyond a known one.
"""

import argparse
import statistics

import harness
import numpy as np
import zoo

import byoc
from byoc.support.timing import time_calls
from json_runtime.format.sizes import SizeResolver, sizes_of_inputs
from json_runtime.memory.planner import ArenaPlanner

CHECKED = [(1, 1), (8, 1), (2, 2), (3, 7), (5, 33), (8, 64), (4, 129), (6, 17), (7, 31), (1, 512)]
TIMED = [(1, 16), (1, 128), (8, 32)]
COLUMNS = ["shape", "fixed, ms", "open, ms", "ratio", "first run, ms", "fixed, MB", "open, MB"]


def sentences(batch, length):
    """Make the inputs for a batch of sentences, each padded from some point on."""
    random = np.random.default_rng(0)
    mask = np.arange(length) <= random.integers(length // 2, length, (batch, 1))
    ids = random.integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": ids % 2}


def first_run_ms(artifact, feeds, threads):
    """Time what a shape's first run adds, after a larger shape has warmed the memory."""
    with byoc.load(artifact, threads=threads) as model:
        batch, length = feeds["input_ids"].shape
        model.run(sentences(batch, length + 1))
        first, *later = time_calls(lambda: model.run(feeds), 6)
    return (first - statistics.median(later)) * 1e3


def planned_mb(program, feeds):
    sizes = sizes_of_inputs(program.inputs, [feeds[spec.name].shape for spec in program.inputs])
    layout = ArenaPlanner(program, program.instructions).place(SizeResolver(sizes))
    return layout.arenas["cpu"] / 1e6


def row(path, artifact, model, shape):
    feeds = sentences(*shape)
    fixed = byoc.partition_and_build(path, fallback=None, shapes=dict.fromkeys(feeds, shape))
    with byoc.load(fixed, threads=model.threads) as rival:
        ms = harness.median_ms({"fixed": rival.run, "open": model.run}, feeds)
    times = [*ms.values(), ms["open"] / ms["fixed"], first_run_ms(artifact, feeds, model.threads)]
    megabytes = [fixed.report.workspace_bytes / 1e6, planned_mb(artifact.program, feeds)]
    return [f"{shape[0]}x{shape[1]}", *(f"{figure:.2f}" for figure in (*times, *megabytes))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    threads = parser.parse_args().threads
    path, feeds = zoo.exported("minilm")
    artifact = byoc.partition_and_build(path, fallback=None)
    with byoc.load(artifact, threads=threads) as model:
        peer = harness.onnxruntime_runner(path, feeds, threads)
        runners = {"byoc": model.run, "onnxruntime": peer}
        errors = [harness.checked_error(shape, runners, sentences(*shape)) for shape in CHECKED]
        print(f"Right at {len(errors)} shapes, within {max(errors):.0e} of the largest value.\n")
        harness.print_row(*COLUMNS, is_header=True)
        for shape in TIMED:
            harness.print_row(*row(path, artifact, model, shape))


if __name__ == "__main__":
    main()
