"""The warning for a target that gets no code."""

import pytest

import byoc
from support.backends import backend, build, only, registered
from support.host import Graph


def warnings_of(*targets):
    g = Graph()
    module = g.module(g.add("Exp", g.add("Relu", g.add("Exp", g.input(4)))))
    with registered(*targets, backend("host")):
        names = [target.name for target in targets]
        return byoc.partition_and_build(module, names, host="host", fallback=None).report.warnings


def test_it_gives_the_commonest_reasons_first():
    gpu = backend("gpu", byoc.Rule.each_op(lambda _: byoc.Reject("too small")), device="card")
    with pytest.warns(byoc.ByocWarning):
        assert warnings_of(gpu) == [
            "the target 'gpu' has no code for the device 'card': "
            "it declined Exp (too small), Relu (too small)"
        ]


def test_it_says_when_an_earlier_target_took_everything():
    with pytest.warns(byoc.ByocWarning, match="each node went to an earlier target"):
        warnings_of(backend("first"), backend("gpu", device="card"))


def test_it_names_only_the_idle_target_and_what_rejected_its_regions():
    busy = backend("gpu", only("Relu"), device="card")
    idle = backend("idle", check_region=lambda self, region: byoc.Reject("too small"))
    with pytest.warns(byoc.ByocWarning, match="'idle' takes no node"):
        assert warnings_of(busy, idle) == [
            "the target 'idle' takes no node: it declined Exp (its region was rejected: too small)"
        ]


def test_it_says_when_open_sizes_leave_a_target_nothing():
    model = "func main(%x: float32[n]) {\n %y = Exp(%x)\n return %y\n}"
    fixed = backend("fixed", takes_symbolic_sizes=False)
    with pytest.warns(byoc.ByocWarning, match="'fixed' got nothing.* input 'x' with shapes="):
        build(model, fixed)
    assert build(model, fixed, shapes={"x": (4,)}).report.warnings == []
