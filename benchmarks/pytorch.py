"""ResNet-50 and BERT-base under torch.compile(backend="byoc"), beside eager PyTorch.

    pip install ".[torch]" transformers
    python benchmarks/pytorch.py [resnet50] [bert] [--target dnnl] [--threads 1]

Each has seeded weights and open sizes, and is checked and timed at three sizes.
"""

import argparse
import statistics
import time

import torch
import transformers

ROUNDS = 7


def resnet50():
    config = transformers.ResNetConfig(num_labels=1000)
    inputs = [torch.randn(1, 3, side, side + 32) for side in (128, 192, 256)]
    return transformers.ResNetForImageClassification(config), inputs


def bert():
    inputs = [torch.randint(30000, (1, length)) for length in (16, 64, 128)]
    return transformers.BertModel(transformers.BertConfig()), inputs


MODELS = {"resnet50": resnet50, "bert": bert}


def milliseconds(nets, x):
    """The median time of each, taken in turns so that they meet the same noise."""
    times = [[] for _ in nets]
    for _ in range(ROUNDS):
        for net, own in zip(nets, times, strict=True):
            start = time.perf_counter()
            net(x)
            own.append(time.perf_counter() - start)
    return [statistics.median(own) * 1e3 for own in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--target", action="append", default=[])
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    for name in arguments.models:
        torch.manual_seed(0)
        net, inputs = MODELS[name]()
        options = {"targets": arguments.target, "fallback": None}
        compiled = torch.compile(net.eval(), backend="byoc", dynamic=True, options=options)
        for x in inputs:
            got, expected = compiled(x)[0], net(x)[0]
            error = float((got - expected).abs().max() / expected.abs().max())
            assert error < 1e-4, f"{name} at {list(x.shape)} is off by {error}"
            ours, eager = milliseconds([compiled, net], x)
            print(
                f"{name} {list(x.shape)}: {ours:.1f} ms, eager {eager:.1f} ms,"
                f" {eager / ours:.2f} times as fast, error {error:.0e}"
            )


if __name__ == "__main__":
    main()
