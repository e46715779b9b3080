"""Median latency beside onnxruntime and, where it is installed, OpenVINO.

The runtimes take turns, so that a drift in the machine's speed reaches all alike. The ratio is
the faster peer's time over byoc's: above 1, byoc is ahead. The share of peak is the model's own
arithmetic over what the threads' cores could do in float32, so Winograd's algorithm and integers
can take it past 100%. Use an otherwise idle machine.
"""

import argparse
import statistics

import harness
import zoo
from peak import peak_gflops

import byoc
from core_ir.cost import operation_count

INT8_TOLERANCE = 0.25
"""One level apart in an early layer grows from there. The peers are up to 0.15 apart."""


def measure(name, options, peak):
    """Print a row, and yield its ratio, for each number of threads."""
    path, feeds = zoo.exported(name)
    shapes = harness.shapes_of(feeds)
    artifact = byoc.partition_and_build(
        path, options.target, fallback=None, shapes=shapes, strategy=options.strategy
    )
    regions = (region for module in artifact.lowered.values() for region in module.regions)
    gflop = sum(operation_count(node) for region in regions for node in region.nodes) / 1e9
    tolerance = INT8_TOLERANCE if name.endswith("_int8") else harness.TOLERANCE
    peers = harness.installed_peers()
    for threads in options.threads:
        rivals = {peer: make(path, feeds, threads) for peer, make in peers.items()}
        with byoc.load(artifact, threads=threads) as model:
            runners = {"byoc": model.run, **rivals}
            error = harness.checked_error(name, runners, feeds, tolerance)
            ms = harness.median_ms(runners, feeds)
        ratio = min(ms[peer] for peer in rivals) / ms["byoc"]
        times = (f"{value:.2f}" for value in (*ms.values(), ratio))
        share = gflop / (ms["byoc"] / 1e3) / (peak * threads)
        harness.print_row(name, threads, *times, f"{share:.0%}", f"{error:.0e}")
        yield ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(zoo.MODELS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("-t", "--target", action="append", default=[])
    parser.add_argument("--strategy", default="greedy")
    options = parser.parse_args()
    peak = peak_gflops()
    print(f"One core peaks at {peak:.0f} GFLOP/s\n")
    runtimes = [f"{name}, ms" for name in ("byoc", *harness.installed_peers())]
    harness.print_row("model", "threads", *runtimes, "ratio", "of peak", "error", is_header=True)
    ratios = [r for name in options.models for r in measure(name, options, peak)]
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
