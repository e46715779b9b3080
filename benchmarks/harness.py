"""What the benchmarks share: the peer runtimes, timing by turns, errors, memory and tables."""

import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from byoc.support.timing import time_calls

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

TOLERANCE = 1e-4
TURNS, TURN_SECONDS = 5, 0.4
SETTLE_SECONDS = 0.25
"""The wait until the threads of the runtime before have stopped spinning."""


def onnxruntime_runner(path, feeds, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None)


def openvino_runner(path, feeds, threads):
    """Open a model at its best: with fixed shapes, in float32, with no copies at its boundary."""
    import openvino

    core = openvino.Core()
    network = core.read_model(path)
    network.reshape(shapes_of(feeds))
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return partial(request.infer, share_inputs=True, share_outputs=True)


def installed_peers():
    """Map each peer to its runner. OpenVINO counts only without its telemetry: use --no-deps."""
    peers = {"onnxruntime": onnxruntime_runner}
    if find_spec("openvino") and not find_spec("openvino_telemetry"):
        peers["openvino"] = openvino_runner
    return peers


def shapes_of(feeds):
    return {name: array.shape for name, array in feeds.items()}


def median_ms(runners, feeds):
    """Time each runner, by turns, so that a drift in the machine's speed reaches all alike."""
    samples = {name: [] for name in runners}
    for name in [*runners] * TURNS:
        time.sleep(SETTLE_SECONDS)
        samples[name] += time_calls(partial(runners[name], feeds), seconds=TURN_SECONDS, warm_up=1)
    return {name: statistics.median(times) * 1e3 for name, times in samples.items()}


def largest_error(got, expected):
    """Give the largest error of any output, as a share of that output's largest value."""
    if [x.shape for x in got] != [x.shape for x in expected]:
        return np.inf
    pairs = zip(got, expected, strict=True)
    return np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs])


def checked_error(name, runners, feeds, tolerance=TOLERANCE):
    """Give the error of byoc's first output against onnxruntime's, or exit if it is too large."""
    error = largest_error(*(runners[who](feeds)[:1] for who in ("byoc", "onnxruntime")))
    if not error <= tolerance:
        sys.exit(f"{name}: the output is wrong, by {error:.1e} of its largest value")
    return error


def memory_bytes(field):
    """Read this process's resident size, "VmRSS", or its peak, "VmHWM"."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_row(*cells, is_header=False):
    """Print a row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    if is_header:
        print_row(*["---"] * len(cells))
