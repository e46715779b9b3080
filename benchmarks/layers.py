"""Time common layers one by one beside onnxruntime, at fixed and open sizes, to find cliffs.

    python benchmarks/layers.py [PATTERN] [--floor RATIO]

A time is the least CPU time of many runs on one thread. A ratio is onnxruntime's time over ours.
"""

import argparse
import re
import statistics
import sys
import time

import numpy as np
from harness import onnxruntime_runner, print_row
from layer_cases import LAYERS

import byoc

RUNS, SECONDS = 30, 0.05
TOLERANCE = 1e-3


def least_ms(runners, feeds):
    """Time the runners by turns, until they have had enough runs or enough time."""
    best, start = dict.fromkeys(runners, np.inf), time.thread_time()
    for turn in range(RUNS):
        for name, run in runners.items():
            before = time.thread_time()
            run(feeds)
            best[name] = min(best[name], (time.thread_time() - before) * 1e3)
        if turn > 1 and time.thread_time() - start > SECONDS * len(runners):
            break
    return best


def agrees(got, expected, name):
    """Bytes may round the other way. onnxruntime rounds the operand of byte weights to bytes."""
    share = 2e-2 if "byte_weights" in name else TOLERANCE
    margin = 1 if expected.dtype == np.uint8 else share * np.abs(expected).max()
    return got.shape == expected.shape and np.abs(got.astype(float) - expected).max() <= margin


def compare(name):
    """Print a layer's row, and return its ratios at fixed and at open sizes."""
    layer = LAYERS[name]
    fixed, open_ = (layer.model(is_open) for is_open in (False, True))
    feeds, peer = layer.feeds(), onnxruntime_runner(fixed.SerializeToString(), None, 1)
    with (
        byoc.load(byoc.partition_and_build(fixed, fallback=None), threads=1) as one,
        byoc.load(byoc.partition_and_build(open_, fallback=None), threads=1) as other,
    ):
        if not all(agrees(ours.run(feeds)[0], peer(feeds)[0], name) for ours in (one, other)):
            sys.exit(f"{name}: the output is wrong")
        ms = least_ms({"peer": peer, "fixed": one.run, "open": other.run}, feeds)
    ratios = [ms["peer"] / ms[sizes] for sizes in ("fixed", "open")]
    print_row(name, *(f"{t:.3f}" for t in ms.values()), *(f"{ratio:.2f}" for ratio in ratios))
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--floor", type=float, default=0.8, help="the least ratio that is no cliff")
    args = parser.parse_args()
    names = [name for name in LAYERS if re.search(args.pattern, name)]
    if not names:
        parser.error(f"no layer's name matches {args.pattern!r}")
    times = ("onnxruntime, ms", "fixed, ms", "open, ms")
    print_row("layer", *times, "ratio, fixed", "ratio, open", is_header=True)
    ratios = {name: compare(name) for name in names}
    means = (statistics.geometric_mean(column) for column in zip(*ratios.values(), strict=True))
    print("\n{} layers. Geometric means: {:.2f} fixed, {:.2f} open.".format(len(names), *means))
    cliffs = [name for name, pair in ratios.items() if min(pair) < args.floor]
    print(f"Under {args.floor}:", ", ".join(cliffs) or "none")


if __name__ == "__main__":
    main()
