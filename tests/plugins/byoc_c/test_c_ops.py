"""Every op's cases, as strict C that traps on undefined behaviour."""

import itertools

import pytest
from onnx import compose

import byoc
from byoc.testing import BackendSuite
from support.c import STRICT, TRAPPING
from support.onnx_cases import assert_same
from support.op_cases import CASES

BATCH = 40
"""Cases share a model, since starting the compiler takes longer than compiling one."""


def batches():
    for _, group in itertools.groupby(sorted(CASES, key=lambda c: c.opset), lambda c: c.opset):
        while batch := list(itertools.islice(group, BATCH)):
            yield pytest.param(batch, id=f"{batch[0]}to-{batch[-1].op}")


@pytest.mark.parametrize("cases", list(batches()))
def test_compiles_to_what_the_oracle_gives(cases):
    model, *others = (compose.add_prefix(c.model(), f"{n}/") for n, c in enumerate(cases))
    for other in others:
        model.graph.MergeFrom(other.graph)
    feeds = {f"{n}/{name}": x for n, case in enumerate(cases) for name, x in case.feeds.items()}
    target = byoc.Target("c", flags=" ".join([*STRICT, *TRAPPING, "-O1"]))
    artifact = byoc.partition_and_build(model, [target], require="c")
    with byoc.load(artifact, threads=1) as loaded:
        outputs = iter(loaded.run(feeds))
    for case in cases:
        try:
            assert_same([next(outputs) for _ in case.expected], case.expected)
        except AssertionError as error:
            error.add_note(f"in the case {case} {case.attrs}")
            raise


class TestC(BackendSuite):
    target = byoc.Target("c", flags=" ".join([*STRICT, "-O0"]))
    cases_per_op = 1
    cases_per_rule = 6
