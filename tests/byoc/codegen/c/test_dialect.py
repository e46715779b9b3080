"""Dialects of C: the manual's, and what is said of a table that is wrong or incomplete."""

import re
from pathlib import Path

import numpy as np
import pytest

import byoc
from byoc.codegen.c import Dialect
from byoc.codegen.c.grids import render_kernel
from byoc.lowering.gpu import lower_for_device
from core_ir.loops.device import Geometry
from core_ir.text import parse

MANUAL = (Path(__file__).parents[4] / "docs" / "accelerators.md").read_text()
LOOKUP = """
func main(%table: float32[5, 20], %rows: int64[n]) {
  %found = Gather(%table, %rows, axis=0)
  %y = Softmax(%found, axis=1)
  return %y
}
"""


@pytest.fixture
def manual():
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.S)), names)
    yield names
    byoc.unregister("serial")


@pytest.mark.usefixtures("manual")
def test_the_manuals_dialect_runs_symbolic_launches_and_reports_a_failure():
    artifact = byoc.partition_and_build(parse(LOOKUP), ["serial"])
    assert [region.target for region in artifact.report.regions] == ["serial"]
    assert b"exp2f(" in artifact.modules[0].data
    table = np.random.default_rng(0).normal(size=(5, 20)).astype(np.float32)
    with byoc.load(artifact) as model:
        for rows in map(np.int64, ([], [4], [0, -1, 2])):
            powers = np.exp(table[rows])
            (y,) = model.run({"table": table, "rows": rows})
            np.testing.assert_allclose(y, powers / powers.sum(1, keepdims=True), rtol=1e-5)
        with pytest.raises(byoc.RunError, match="out of range"):
            model.run({"table": table, "rows": np.int64([5])})


def test_the_manuals_own_renderer_is_given_each_kernel(manual):
    calls = manual["calls_of"](parse(LOOKUP).main, lambda _, launch: f"of_{launch.threads}")
    assert {call.symbol for call in calls} == {"of_256"}


@pytest.mark.parametrize(
    ("warp", "fields", "message"),
    [
        (4, {}, "Dialect's block_index"),
        (4, {"block_index": "b", "thread_index": "t"}, "shuffle, .* Geometry whose warp is 1"),
        (1, {"block_index": "b", "thread_index": "t", "shared_memory": ""}, "Dialect's barrier"),
    ],
)
def test_a_field_that_a_kernel_needs_is_named(warp, fields, message):
    region = parse("func main(%x: float32[3, 16]) {\n %y = Softmax(%x, axis=1)\n return %y\n}").main
    (step,) = lower_for_device(region, Geometry(warp, threads=16)).steps
    with pytest.raises(byoc.PluginError, match=message):
        render_kernel(step.kernel, Dialect(**fields))


@pytest.mark.parametrize("key", ["expp", "exp half", "exp float16", "cast float32"])
def test_a_key_of_math_that_would_never_be_used_is_refused(key):
    with pytest.raises(byoc.PluginError, match=f"{key!r} is no key"):
        Dialect(math={key: "a"})


def test_only_integer_types_are_renamed():
    with pytest.raises(byoc.PluginError, match="integers, such as 'int8', not 'float32'"):
        Dialect(types={"float32": "real"})
