"""What a loaded model costs besides its arithmetic: a call, a loop's trip, an append to a state,
standing idle, and too many threads."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import harness
import numpy as np
import onnx.parser
import zoo

import byoc
from byoc.support.timing import time_calls

ONE_OP = """
<ir_version: 10, opset_import: ["" : 18]>
main (float[8] x) => (float[8] y) { y = Relu(x) }
"""
CROWDED_MODELS = ("mobilenetv2", "minilm")
LOOP = """<ir_version: 9, opset_import: ["": 20]>
loop (int64 trips, float[8] x) => (float[8] y) {
    y = Loop (trips, , x) <body = trip (int64 i, bool go, float[8] a) => (bool on, float[8] b) {
        on = Identity(go)  b = Neg(a) }> }"""
APPEND = """<ir_version: 9, opset_import: ["": 20]>
append (float[n, 256] past, float[1, 256] row) => (float[1, 256] y, float[m, 256] present) {
    present = Concat <axis = 0> (past, row)  y = Neg(row) }"""


def call_microseconds(run, feeds):
    # In batches, since reading the clock is not cheap beside such a call.
    return min(timeit.repeat(lambda: run(feeds), number=10_000, repeat=7)) * 100


def mean_ms(artifact, feeds, threads):
    """Time a run by its mean, since a median would hide the runs that lose their core."""
    with byoc.load(artifact, threads=threads) as model:
        return statistics.mean(time_calls(lambda: model.run(feeds), 200, warm_up=1)) * 1e3


def report_call_overhead():
    feeds = {"x": np.ones(8, "f4")}
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(ONE_OP), path := Path(folder, "relu.onnx"))
        theirs = call_microseconds(harness.onnxruntime_runner(path, feeds, threads=1), feeds)
        with byoc.load(byoc.partition_and_build(path)) as model:
            ours = call_microseconds(model.run, feeds)
    print(f"A call of one op: {ours:.1f} µs, and {theirs:.1f} µs in onnxruntime")


def report_loop_trip():
    trips, model = 100_000, onnx.parser.parse_model(LOOP)
    feeds = {"trips": np.array(trips), "x": np.ones(8, "f4")}
    with byoc.load(byoc.partition_and_build(model)) as loaded:
        seconds = min(time_calls(lambda: loaded.run(feeds), 9))
    print(f"A trip of a loop of one op: {seconds / trips * 1e6:.2f} µs")


def report_append():
    artifact = byoc.partition_and_build(onnx.parser.parse_model(APPEND), state={"past": "present"})
    feeds = {"row": np.ones((1, 256), "f4")}
    with byoc.load(artifact) as model:
        for rows in (0, 50_000):
            state = model.new_state({"past": np.ones((rows, 256), "f4")})
            seconds = statistics.median(time_calls(partial(model.run, feeds, state=state), 200))
            print(f"An append to a state of {rows * 1024 / 1e6:.0f} MB: {seconds * 1e6:.1f} µs")


def report_idle_cpu(artifact, feeds):
    with byoc.load(artifact) as model:
        model.run(feeds)
        start = time.process_time()
        time.sleep(2)
        print(f"  2 s idle after a run: {(time.process_time() - start) * 1e3:.1f} ms of CPU")


def report_oversubscription(artifact, feeds):
    cores = len(os.sched_getaffinity(0))

    def compare(threads, where):
        many, one = (mean_ms(artifact, feeds, count) for count in (threads, 1))
        print(f"  {threads} threads, {where}: {many / one:.2f} times the time of one thread")

    compare(4 * cores, f"{cores} cores")
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(cores - 1)]
    try:
        compare(cores, "one free core")
    finally:
        for process in busy:
            process.kill()
            process.wait()


def main():
    report_call_overhead()
    report_loop_trip()
    report_append()
    for name in CROWDED_MODELS:
        path, feeds = zoo.exported(name)
        artifact = byoc.partition_and_build(path, shapes=harness.shapes_of(feeds))
        print(name)
        report_idle_cpu(artifact, feeds)
        report_oversubscription(artifact, feeds)


if __name__ == "__main__":
    main()
