"""Check the `cutlass` backend on a GPU, and time it beside eager PyTorch.

    python benchmarks/gpu.py [--precision fp16] [--tune] [--only checks]

The checks reach every kind of kernel and of driver call, and each gives its largest error.
It needs the extra [cuda], PyTorch and a C compiler, and no network: see `pack_gpu.py`.
With --simulate it needs no GPU and runs the same code at tiny sizes, whose times say nothing about
a GPU. It goes on after a failure, and then exits with 1.
"""

import argparse
import statistics
import sys
import time
from functools import partial
from importlib.util import find_spec

import numpy as np
from gpu_checks import ids, in_each_precision, in_one_precision, small_encoder, small_resnet
from harness import largest_error
from networks import (
    CHAIN_WORDS,
    TorchOps,
    as_onnx,
    chain,
    dense,
    depthwise,
    encoder,
    resnet,
    seeded,
)

import byoc
from byoc.support.timing import time_calls
from byoc_cutlass.device import CudaDevice

TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 8e-2}
"""Of the largest error, over the largest result."""
WARM_UPS = 3
"""The first run launches, and the second makes a graph."""
REPEATS = 8
"""A kernel is timed so many times in a row, so that a run's own cost counts for little."""


class Bench:
    def __init__(self, flags):
        self.flags, self.failures, self.start = flags, [], time.monotonic()
        self.is_tiny = flags.simulate
        self.arch, machine = ("sm_80", "the simulator") if flags.simulate else find_gpu()
        self.torch = find_torch(needs_cuda=not flags.simulate)
        peer = f"PyTorch {self.torch.__version__}" if self.torch else "no PyTorch to compare with"
        print(f"{machine}, code for {self.arch}, {peer}", flush=True)

    def build(self, model, state=None, **options):
        target = byoc.Target("cutlass", **{"arch": self.arch} | options)
        artifact = byoc.partition_and_build(
            model, [target], fallback=None, strict=True, state=state or {}
        )
        if {region["target"] for region in artifact.report.to_dict()["regions"]} != {"cutlass"}:
            raise byoc.ByocError("the model is not all on the GPU")
        return artifact

    def load(self, model, **options):
        devices = {"cuda": {"simulate": self.flags.simulate}}
        return byoc.load(self.build(model, **options), devices=devices)

    def report(self, name, precision, work):
        """Run `work` and print its outcome. It gives its error, or None, and a remark."""
        try:
            error, remark = work()
        except Exception as failure:  # PyTorch and an exported library have errors of their own
            is_right, text = False, f"FAILED: {type(failure).__name__}: {failure}"
        else:
            is_right = error is None or error <= TOLERANCES[precision]
            verdict = "" if error is None else f"error {error:.1e} {'ok' if is_right else 'WRONG'}"
            text = f"{verdict}  {remark}".strip()
        if not is_right:
            self.failures.append(f"{name} ({precision})")
        print(f"{time.monotonic() - self.start:4.0f} s  {name:28} {precision}  {text}", flush=True)

    def check(self, checks, precision):
        for name, check in checks.items():
            self.report(name, precision, lambda check=check: (check(self, precision), ""))

    def seconds(self, run):
        """Time a second's runs. Also give one's result."""
        result, least = run(), 0 if self.flags.simulate else 1
        return statistics.median(time_calls(run, 5, seconds=least, warm_up=WARM_UPS - 1)), result

    def compare(self, network, x, shape=None, precision=None, is_resident=False):
        """Give how far byoc and PyTorch differ, and the seconds of each that is there.

        Runs go from the host's memory to the host's, unless `x` and a result like it stay resident.
        """
        precision, torch = precision or self.flags.precision, self.torch
        is_resident = is_resident and torch and not self.is_tiny
        given = torch.from_numpy(x).cuda() if is_resident else x
        out = [torch.empty_like(given)] if is_resident else None
        with self.load(
            as_onnx(network, x, shape), precision=precision, tune=self.flags.tune
        ) as ours:
            seconds, (got,) = self.seconds(partial(ours.run, {"x": given}, out=out))
        if not torch:
            return None, np.array([seconds])
        ops = TorchOps(torch, "cpu" if self.is_tiny else "cuda", precision)
        if is_resident:
            theirs, expected = self.seconds(partial(ops.run_resident, network, ops.uploaded(x)))
            got, expected = (y.float().cpu().numpy() for y in (got, expected))
        else:
            theirs, expected = self.seconds(partial(ops.run, network, x))
        return largest_error([got], [expected]), np.array([seconds, theirs])

    def compare_model(self, *arguments, **options):
        error, times = self.compare(*arguments, **options)
        return error, side_by_side(times, lambda seconds: f"{seconds * 1e3:.3f} ms")

    def compare_products(self, size, length):
        """Time square products by two lengths of chain, so that all other costs cancel."""
        (error, short), (_, long) = (
            self.compare(partial(chain, size=size, length=n), np.arange(size) % CHAIN_WORDS)
            for n in (length, 3 * length)
        )
        times = (long - short) / (2 * length)
        return error, side_by_side(times, lambda s: f"{2 * size**3 / s / 1e12:.3g} TFLOP/s")


def side_by_side(times, shown):
    ours, *peer = times
    beside = (f", PyTorch {shown(theirs)}: {theirs / ours:.2f} times as fast" for theirs in peer)
    return f"byoc {shown(ours)}{''.join(beside)}"


def find_gpu():
    gpu = CudaDevice()
    gpu.release()
    if not gpu.arch:
        sys.exit(f"the {gpu.hardware} is older than sm_80")
    return gpu.arch, gpu.hardware


def find_torch(needs_cuda):
    if not find_spec("torch"):
        return None
    import torch

    return torch if not needs_cuda or torch.cuda.is_available() else None


def repeated(layer):
    def network(ops, x):
        for _ in range(REPEATS):
            x = layer(ops, x)
        return x

    return network


def kernel_networks(is_tiny):
    """List networks that are each one kind of kernel, with an input and perhaps a precision."""

    def attended(ops, x):
        return ops.add(x, ops.attention(x, x, x, 16, 64))

    def narrowed(ops, x):
        return dense(ops, dense(ops, x, "down", 8192, 256), "up", 256, 8192)

    def normalised(ops, x):
        return ops.layer_norm(x, *(ops.weight(name, (768,), 0.5) for name in ("scale", "bias")))

    cases = {
        "attention": (attended, (4, 2048, 1024), (1, 5, 1024), None),
        "small results": (narrowed, (16, 8192), (1, 8192), None),
        "depthwise": (partial(depthwise, channels=144), (16, 144, 56, 56), (1, 144, 3, 3), None),
        "layer norm": (normalised, (16384, 768), (2, 768), "fp32"),
        "softmax of long rows": (lambda ops, x: ops.softmax(x), (2, 1 << 22), (2, 1 << 14), "fp32"),
    }
    for name, (layer, shape, tiny_shape, precision) in cases.items():
        x = seeded("x", tiny_shape if is_tiny else shape, 0.1)
        yield f"{REPEATS} x {name}", layer if is_tiny else repeated(layer), x, precision


def comparisons(bench):
    sizes, length = ([32], 1) if bench.is_tiny else ([2048, 4096, 8192], 16)
    models = {"encoder": small_encoder(16, 2, 32), "residual network": small_resnet(8)}
    if not bench.is_tiny:
        models = {
            "BERT-base, 1 x 128": (encoder, ids(1, 128)),
            "BERT-base, open batch of 1": (encoder, ids(1, 128), ("batch", 128)),
            "ResNet-50": (resnet, seeded("x", (1, 3, 224, 224))),
        }
    for name, model in models.items():
        yield name, bench.flags.precision, partial(bench.compare_model, *model)
    for size in sizes:
        compare = partial(bench.compare_products, size, length)
        yield f"GEMM, size {size}", bench.flags.precision, compare
    for name, network, x, own in kernel_networks(bench.is_tiny):
        compare = partial(bench.compare_model, network, x, precision=own, is_resident=True)
        yield name, own or bench.flags.precision, compare


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--precision", choices=TOLERANCES, default="fp16", help="of the timings")
    parser.add_argument("--only", choices=["checks", "timings"])
    exclusive = parser.add_mutually_exclusive_group()
    exclusive.add_argument("--tune", action="store_true", help="measure the timed models' tiles")
    exclusive.add_argument("--simulate", action="store_true", help="with no GPU, at tiny sizes")
    flags = parser.parse_args()
    bench, is_tiny = Bench(flags), flags.simulate
    if flags.only != "timings":
        for precision in [flags.precision] if is_tiny else TOLERANCES:
            bench.check(in_each_precision(bench), precision)
        bench.check(in_one_precision(bench), "fp32")
    if flags.only != "checks":
        for name, precision, compare in comparisons(bench):
            bench.report(name, precision, compare)
        if is_tiny:
            print("These are the simulator's times. They say nothing about a GPU.")
    if bench.failures:
        sys.exit(f"failed: {', '.join(bench.failures)}")


if __name__ == "__main__":
    try:
        main()
    except byoc.ByocError as error:
        sys.exit(str(error))
