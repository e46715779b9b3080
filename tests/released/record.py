"""Record what a release writes and offers. Run it from `tests`, with that release installed:

    python -m released.record released/COMMIT

It needs the extras `cuda` and `dnnl`, an x86-64 machine and a C compiler for AArch64. The folder's
`api.txt` must list the names already, with `()` after those that are called: this fills those in.
"""

import os
import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np

import byoc
from released import offered, vendor
from released.cases import ARCHITECTURES, CASES, devices_of, network


def record_artifacts(folder):
    outputs = {}
    for name, case in CASES.items():
        for architecture, level in ARCHITECTURES.items():
            options = {"host": f"llvm:cpu={level}", "cache": False, **case.options}
            with mock.patch.dict(os.environ, CC=f"{architecture}-linux-gnu-gcc"):
                artifact = byoc.partition_and_build(case.model, strict=True, **options)
            if not any(module.cpu_features for module in artifact.modules):
                artifact.save(path := folder / f"{name}.any.byoc")
                break
            artifact.save(folder / f"{name}.{architecture}.byoc")
            path = folder / f"{name}.x86_64.byoc"
        with byoc.load(path, devices=devices_of(name)) as model:
            for run, feeds in enumerate(case.runs):
                outputs |= {f"{name}.{run}.{n}": y for n, y in enumerate(model.run(feeds))}
    np.savez_compressed(folder / "outputs.npz", **outputs)


def record_plans(folder):
    for strategy in ("greedy", "search"):
        options = {"strategy": strategy, "save_plan": folder / f"{strategy}.plan.json"}
        byoc.partition_and_build(
            network("n"), ["json:ops=Relu"], shapes={"x": (2, 2, 4, 4)}, **options
        )


def record_parameters(path):
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        samples = offered.samples(scratch)
    for owner, members in offered.read(path).items():
        found = {name: offered.member(samples, owner, name) for name in members}
        plain = " ".join(name for name, parameters in members.items() if parameters is None)
        called = [
            f"{name}{offered.signature(found[name])}"
            for name in members
            if members[name] is not None
        ]
        wrapped = textwrap.wrap(plain, 96, break_on_hyphens=False)
        lines += [
            owner,
            *(f"    {line}".replace("=Ellipsis", "=...") for line in (*wrapped, *called)),
        ]
    path.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    release = Path(sys.argv[1])
    record_parameters(release / "api.txt")
    record_plans(release)
    with vendor.installed():
        record_artifacts(release)
