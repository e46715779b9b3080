"""Backends whose ops take set times, on a clock that nothing else moves."""

import pickle
from contextlib import contextmanager

import byoc
from byoc.search import timing, worker
from core_ir.text import parse
from support.backends import TextRuntime, backend, only, registered

CLOCK = {"seconds": 0.0, "waited": 0.0}
PRICES = {}
"""Milliseconds by backend and op. "call" is for each region, and "waiting" the part of
that spent without a core. A backend that has "unplugged" does not load."""


def price_of(region):
    prices = PRICES[region.target]
    leaves = [leaf for n in region.nodes for leaf in (n.bodies[0].nodes if n.bodies else [n])]
    return (prices.get("call", 0) + sum(prices.get(leaf.op, 0) for leaf in leaves)) / 1e3


class PricedRuntime(TextRuntime):
    def load(self, module, constants):
        (region,) = parse(module.data.decode()).regions
        if "unplugged" in PRICES[region.target]:
            raise OSError("no board")
        kernel = super().load(module, constants)[region.name]

        def priced(buffers, dims):
            CLOCK["seconds"] += price_of(region)
            CLOCK["waited"] += PRICES[region.target].get("waiting", 0) / 1e3
            kernel(buffers, dims)

        return {region.name: priced}


@contextmanager
def priced(monkeypatch, members=None, **prices):
    """Each backend but "host" takes the ops that it has prices for. Trials run in this process.

    Yields the list of those that were run.
    """
    trials = []

    def run(job, wanted, timeout):
        _, task = pickle.loads(job)
        if task.func is timing.run_trial:
            trials.append(task.args[1])
        return task(wanted, lambda position: None)

    monkeypatch.setattr(worker, "run", run)
    monkeypatch.setattr("byoc.support.timing.perf_counter", lambda: CLOCK["seconds"])
    monkeypatch.setattr(timing, "_seconds_waited", lambda: CLOCK["waited"])
    monkeypatch.setattr(timing, "_MOST_ROUNDS", 1)
    PRICES.clear()
    PRICES.update(prices)
    plain = [backend(n) if n == "host" else backend(n, only(*ops)) for n, ops in prices.items()]
    backends = [type(b.__name__, (b,), (members or {}).get(b.name, {})) for b in plain]
    with registered(*backends, runtime=PricedRuntime):
        yield trials


def chain(*ops, shape="4"):
    """Its nodes are named like "tanh2", after their ops and positions."""
    names = ["x", *(f"{op.lower()}{i}" for i, op in enumerate(ops))]
    lines = [f"%{names[i + 1]} = {op}(%{names[i]})" for i, op in enumerate(ops)]
    return "\n".join([f"func main(%x: float32[{shape}]) {{", *lines, f"return %{names[-1]}", "}"])


def build(text, **options):
    """For all the priced backends."""
    targets = [name for name in PRICES if name != "host"]
    options = {"targets": targets, "host": "host", "fallback": None, **options}
    return byoc.partition_and_build(parse(text), **options)


def milliseconds(artifact):
    regions = [region for module in artifact.lowered.values() for region in module.regions]
    return round(sum(map(price_of, regions)) * 1e3, 6)
