"""Building a `Graph` for backends that change its form, and looking at what they were given."""

import numpy as np

import byoc
from byoc.placement.place import leaves
from core_ir.evaluate import evaluate
from support.backends import backend, registered
from support.host import assert_close


def built(g, results, *targets, **options):
    """Build for these backends and one called "host", and check the results."""
    module = g.module(*results)
    with registered(*targets, backend("host")):
        names = options.pop("targets", [target.name for target in targets])
        artifact = byoc.partition_and_build(
            module, names, host="host", fallback=None, strict=True, cache=False, **options
        )
        with byoc.load(artifact) as model:
            assert_close(model.run(g.feeds), list(map(np.asarray, evaluate(module, g.feeds))))
    return artifact


def regions(artifact):
    """Each region in running order, as its target and its ops. A channels-last one has a prime."""
    functions = {r.name: r for module in artifact.lowered.values() for r in module.regions}
    return [
        f"{region.target}: {' '.join(map(_spelled, nodes_of(functions[region.symbol])))}"
        for region in artifact.report.regions
    ]


def nodes_of(region):
    return [leaf for node in region.nodes for leaf in leaves(node)]


def _spelled(node):
    return node.op + "'" * ("channels_last" in node.attrs)
