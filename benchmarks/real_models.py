"""Run what real_exports.py wrote, with no fallback, beside onnxruntime.

Each model is built once, with its open sizes left open. T5 translates a sentence with its cache.
Every turn has a length that no earlier one had, as real inputs do, so the time to plan for new
sizes counts. The ratio is onnxruntime's time over byoc's.
"""

import argparse
import sys
import time

import harness
import numpy as np
import zoo

import byoc
from byoc.support.timing import time_call

COLUMNS = ["model", "exporter", "byoc, ms", "onnxruntime, ms", "ratio", "error"]
TOLERANCE = 1e-3
LEAST_RATIO = 0.5
TURNS = 5
END_OF_TEXT = 1
# "translate English to German: The house is wonderful."
SENTENCE = np.array([[13959, 1566, 12, 2968, 10, 37, 629, 19, 1627, 5, END_OF_TEXT]])


def recognise(turn, wav2vec2):
    run, feeds = wav2vec2
    return run({"audio": feeds["audio"][:, 1234 * turn :]})


def once(_, graph):
    run, feeds = graph
    return run(feeds)


def translate(turn, encoder, decoder):
    """Decode greedily from an empty cache, and return the logits of every step."""
    (encode, _), (decode, example) = encoder, decoder
    source = encode({"tokens": np.append(SENTENCE, np.full((1, turn), END_OF_TEXT), axis=1)})
    past = [tensor[:, :, :0] for tensor in source]
    token, steps = 0, []
    while token != END_OF_TEXT and len(steps) < 2 * SENTENCE.size:
        logits, *past = decode(
            dict(zip(example, [np.array([[token]]), *past, *source], strict=True))
        )
        token = logits.argmax()
        steps.append(logits)
    return steps


TASKS = {
    "wav2vec2": (recognise, ["wav2vec2"]),
    "detr": (once, ["detr"]),
    "t5": (translate, ["t5_encoder", "t5_decoder"]),
    "whisper": (once, ["whisper_encoder"]),
}


def timed(clock, task, *arguments):
    time.sleep(harness.SETTLE_SECONDS)
    return time_call(lambda: task(*arguments), clock)


def measure(name, exporter, threads, clock):
    """Print a row, and tell whether it is good enough."""
    task, graphs = TASKS[name]
    ours, theirs = [], []
    for path, feeds in (zoo.exported(f"{graph}_{exporter}") for graph in graphs):
        model = byoc.load(byoc.partition_and_build(path, fallback=None), threads=threads)
        ours.append((model.run, feeds))
        theirs.append((harness.onnxruntime_runner(path, feeds, threads), feeds))
    errors, times = [], []
    for turn in range(1 + TURNS):  # the first only warms up
        results, took = zip(*(timed(clock, task, turn, *x) for x in (ours, theirs)), strict=True)
        errors.append(harness.largest_error(*results))
        times.append(took)
    error, (byoc_ms, peer_ms) = np.max(errors), np.median(times[1:], axis=0) * 1e3
    figures = f"{byoc_ms:.1f}", f"{peer_ms:.1f}", f"{peer_ms / byoc_ms:.2f}", f"{error:.0e}"
    harness.print_row(name, exporter, *figures)
    return error <= TOLERANCE and peer_ms / byoc_ms >= LEAST_RATIO


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--exporters", nargs="+", choices=zoo.EXPORTERS, default=zoo.EXPORTERS)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in TASKS]:
        parser.error(f"there is no model called {unknown[0]}")
    clock = time.process_time if options.cpu_time else time.perf_counter
    harness.print_row(*COLUMNS, is_header=True)
    rows = [(name, exporter) for name in options.models for exporter in options.exporters]
    if failed := [row for row in rows if not measure(*row, options.threads, clock)]:
        sys.exit(f"wrong, or under {LEAST_RATIO} of onnxruntime's speed: {failed}")


if __name__ == "__main__":
    main()
