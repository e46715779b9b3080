"""Check the `cutlass` backend on a GPU, and time it beside eager PyTorch.

    python benchmarks/gpu.py [--precision fp16] [--tune] [--only checks]

The checks reach every kind of kernel and of driver call, and each gives its largest error.
It needs the extra [cuda] and PyTorch, and no network. With --simulate it needs no GPU and runs
the same code at tiny sizes, whose times say nothing about a GPU. It goes on after a failure, and
then exits with 1.
"""

import argparse
import statistics
import sys
import time
from functools import partial
from importlib.util import find_spec

import numpy as np
from harness import largest_error
from networks import (
    CHAIN_WORDS,
    TorchOps,
    as_onnx,
    chain,
    convolved,
    dense,
    encoder,
    resnet,
    seeded,
)

import byoc
from byoc.frontend import import_onnx
from byoc.support.timing import time_calls
from byoc_cutlass.driver import GpuDriver
from core_ir.evaluate import evaluate

TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2}
"""Of the largest error, over the largest result."""
WORDS = 50
WARM_UPS = 3
"""The first run launches, and the second captures a graph."""


def ids(*shape):
    return np.random.default_rng(0).integers(0, WORDS, shape)


def small_encoder(length, heads, width):
    sizes = {"layers": 1, "heads": heads, "width": width, "hidden": 2 * width, "words": WORDS}
    return partial(encoder, length=length, **sizes), ids(2, length)


def small_resnet(width):
    return partial(resnet, blocks=(1, 1), width=width, classes=8), seeded("x", (1, 3, 19, 23))


def gated_layer(columns):
    def network(ops, x):
        y = dense(ops, x, "layer", 72, columns)
        return ops.node("Mul", y, ops.node("Sigmoid", y))

    return network, seeded("x", (16999, 72))


def wide_convolution(filters):
    network = partial(convolved, name="conv", inputs=8, outputs=filters, size=3)
    return network, seeded("x", (1, 8, 127, 135))


def generated_kernels():
    """Make a network of a depthwise convolution, a transposition, and long and short rows."""

    def network(ops, x):
        x = ops.node("Conv", x, ops.weight("w", (300, 1, 3, 3), 0.3), group=300)
        x = ops.node("Softmax", ops.node("Transpose", x, perm=(0, 2, 3, 1)))
        return ops.node("Concat", ops.node("Softmax", x, axis=1), x, axis=3)

    return network, seeded("x", (2, 300, 7, 11))


def against_evaluator(network, x, load, **options):
    """Check three runs on different data: one launches, one captures a graph, one replays it."""
    model = as_onnx(network, x)
    return _error_over(model, [np.roll(x, n) for n in range(3)], load, options)


def at_open_sizes(load):
    network, _ = small_resnet(8)
    images = [seeded("x", shape) for shape in [(1, 3, 19, 23), (3, 3, 8, 33)]]
    model = as_onnx(network, images[0], ("batch", 3, "height", "width"))
    return _error_over(model, images * 3, load, {})


def after_a_wrong_index(load):
    """Check that a kernel reports an index out of range, and that the next run is right."""
    network, x = small_encoder(16, 2, 32)
    with load(as_onnx(network, x)) as loaded:
        expected = loaded.run({"x": x})
        try:
            loaded.run({"x": x + WORDS})
        except byoc.ByocError as error:
            if "out of range" not in str(error):
                raise
            return largest_error(loaded.run({"x": x}), expected)
    return np.inf


def _error_over(model, inputs, load, options):
    module = import_onnx(model)
    with load(model, **options) as loaded:
        pairs = [(loaded.run({"x": x})[0], evaluate(module, {"x": x})[0]) for x in inputs]
    return largest_error(*zip(*pairs, strict=True))


def in_each_precision(is_tiny):
    """List each precision's checks, which reach every template, alignment, tile and epilogue."""
    networks = {"encoder": small_encoder(16, 2, 32), "residual network": small_resnet(8)}
    if not is_tiny:
        networks |= {
            "encoder, odd sizes": small_encoder(13, 3, 21),
            "residual network, odd sizes": small_resnet(5),
            "product, middle tile": gated_layer(136),
            "product, large tile": gated_layer(264),
            "convolution, middle tile": wide_convolution(136),
            "convolution, large tile": wide_convolution(264),
        }
    return {name: partial(against_evaluator, *case) for name, case in networks.items()}


def in_one_precision(is_tiny):
    encoder_with = partial(against_evaluator, *small_encoder(16, 2, 32))
    checks = {
        "generated kernels": partial(against_evaluator, *generated_kernels()),
        "open sizes": at_open_sizes,
        "an index out of range": after_a_wrong_index,
        "code for sm_80": partial(encoder_with, arch="sm_80"),
    }
    return checks if is_tiny else checks | {"tuned tiles": partial(encoder_with, tune=True)}


class Bench:
    def __init__(self, flags):
        self.flags, self.failures, self.start = flags, [], time.monotonic()
        self.arch, machine = ("sm_80", "the simulator") if flags.simulate else find_gpu()
        self.torch = find_torch(needs_cuda=not flags.simulate)
        peer = f"PyTorch {self.torch.__version__}" if self.torch else "no PyTorch to compare with"
        print(f"{machine}, code for {self.arch}, {peer}", flush=True)

    def load(self, model, **options):
        target = byoc.Target("cutlass", **{"arch": self.arch} | options)
        artifact = byoc.partition_and_build(model, [target], fallback=None)
        if [region["target"] for region in artifact.report.to_dict()["regions"]] != ["cutlass"]:
            raise byoc.ByocError("the model is not one cutlass region")
        return byoc.load(artifact, devices={"cuda": {"simulate": self.flags.simulate}})

    def report(self, name, precision, work):
        """Run `work` and print its outcome. It gives its error, or None, and a remark."""
        try:
            error, remark = work()
        except byoc.ByocError as failure:
            is_right, text = False, f"FAILED: {failure}"
        else:
            is_right = error is None or error <= TOLERANCES[precision]
            verdict = "" if error is None else f"error {error:.1e} {'ok' if is_right else 'WRONG'}"
            text = f"{verdict}  {remark}".strip()
        if not is_right:
            self.failures.append(f"{name} ({precision})")
        print(f"{time.monotonic() - self.start:4.0f} s  {name:28} {precision}  {text}", flush=True)

    def check(self, checks, precision):
        load = partial(self.load, precision=precision)
        for name, check in checks.items():
            self.report(name, precision, lambda check=check: (check(load), ""))

    def seconds(self, run):
        """Time a second's runs, from the host's memory to the host's. Also give one's result."""
        result, least = run(), 0 if self.flags.simulate else 1
        return statistics.median(time_calls(run, 5, seconds=least, warm_up=WARM_UPS - 1)), result

    def compare(self, network, x):
        """Give how far byoc and PyTorch differ, and the seconds of each that is there."""
        precision = self.flags.precision
        with self.load(as_onnx(network, x), precision=precision, tune=self.flags.tune) as loaded:
            ours, (got,) = self.seconds(partial(loaded.run, {"x": x}))
        if not self.torch:
            return None, np.array([ours])
        ops = TorchOps(self.torch, "cpu" if self.flags.simulate else "cuda", precision)
        theirs, expected = self.seconds(partial(ops.run, network, x))
        return largest_error([got], [expected]), np.array([ours, theirs])

    def compare_model(self, network, x):
        error, times = self.compare(network, x)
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
    gpu = GpuDriver()
    gpu.release()
    if not gpu.arch:
        sys.exit(f"the {gpu.name} is older than sm_80")
    return gpu.arch, gpu.name


def find_torch(needs_cuda):
    if not find_spec("torch"):
        return None
    import torch

    return torch if not needs_cuda or torch.cuda.is_available() else None


def comparisons(bench, is_tiny):
    sizes, length = ([32], 1) if is_tiny else ([2048, 4096, 8192], 16)
    models = {"encoder": small_encoder(16, 2, 32), "residual network": small_resnet(8)}
    if not is_tiny:
        image = seeded("x", (1, 3, 224, 224))
        models = {"BERT-base, 1 x 128": (encoder, ids(1, 128)), "ResNet-50": (resnet, image)}
    for name, model in models.items():
        yield name, partial(bench.compare_model, *model)
    for size in sizes:
        yield f"GEMM, size {size}", partial(bench.compare_products, size, length)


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
            bench.check(in_each_precision(is_tiny), precision)
        bench.check(in_one_precision(is_tiny), "fp32")
    if flags.only != "checks":
        for name, compare in comparisons(bench, is_tiny):
            bench.report(name, flags.precision, compare)
        if is_tiny:
            print("These are the simulator's times. They say nothing about a GPU.")
    if bench.failures:
        sys.exit(f"failed: {', '.join(bench.failures)}")


if __name__ == "__main__":
    try:
        main()
    except byoc.ByocError as error:
        sys.exit(str(error))
