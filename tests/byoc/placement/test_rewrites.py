"""A backend's own rewrites."""

import pytest

import byoc
from byoc import Reject, Rewrite, Rule
from core_ir.pattern import const, op, value
from support.adapting import built, regions
from support.backends import backend, only, reasons, registered
from support.host import Graph

POINTWISE = {"strides": (1, 1), "dilations": (1, 1), "pads": (0,) * 4}
CONV = op("Conv", value("x"), const("w"))


def as_conv(site, match):
    (rows, depth), (_, columns) = match["x"].shape, match["w"].shape
    filters = site.add("Transpose", match["w"], perm=(1, 0))
    filters = site.add("Reshape", filters, shape=(columns, depth, 1, 1))
    images = site.add("Reshape", match["x"], shape=(rows, depth, 1, 1))
    return site.add(
        "Reshape", site.add("Conv", images, filters, **POINTWISE), shape=(rows, columns)
    )


def as_square(site, match):
    return site.add("Mul", match["x"], match["x"])


PRODUCT = op("MatMul", value("x", rank=2), const("w", rank=2))
AS_CONV = Rewrite("as_conv", PRODUCT, as_conv)


def npu(*rules, rewrites=(AS_CONV,), **members):
    rules = rules or [Rule("conv", CONV)]
    return backend("npu", *rules, rewrites=lambda self: rewrites, **members)


def products(*widths):
    g = Graph()
    x = g.input(2, 3)
    for width in widths:
        x = g.add("MatMul", x, g.weights(x.shape[1], width))
    return g, [x]


@pytest.mark.parametrize(("channels_last", "conv"), [(False, "Conv"), (True, "Conv'")])
def test_rewritten_nodes_are_taken_and_the_reshapes_between_them_cancel(channels_last, conv):
    g, results = products(4, 5)
    artifact = built(g, results, npu(channels_last=channels_last))
    assert regions(artifact) == ["host: Reshape", f"npu: {conv} {conv}", "host: Reshape"]
    assert [region.nodes for region in artifact.report.regions] == [[], ["node0", "node1"], []]
    assert artifact.baked >= {node.operands[1].name for node in g.nodes}


def test_it_holds_only_where_the_backend_takes_the_result():
    narrow = Rule("conv", CONV, lambda match: match["w"].shape[0] < 5 or Reject("too wide"))
    artifact = built(*products(4, 5), npu(narrow))
    assert regions(artifact) == ["host: Reshape", "npu: Conv", "host: Reshape MatMul"]
    assert reasons(artifact) == {
        (
            "npu",
            "node1",
        ): "no rule for this op; with the rewrite 'as_conv', as for its Conv: too wide"
    }


def test_it_is_undone_if_the_region_is_rejected():
    assert regions(built(*products(4), npu(check_region=lambda *_: False))) == ["host: MatMul"]


def test_other_targets_see_the_model_as_it_is():
    first = backend("first", only("Conv"))
    assert regions(built(*products(4), first, npu()))[1] == "npu: Conv"
    assert regions(built(*products(4), backend("first"), npu())) == ["first: MatMul"]
    assert regions(built(*products(4), npu(), pin={"node0": "host"})) == ["host: MatMul"]
    assert regions(built(*products(4), npu(), first, pin={"node0": "npu"}))[1] == "npu: Conv"


def test_it_reaches_the_parts_of_a_composite_op():
    g = Graph()
    y = g.add("Gemm", g.input(2, 3), g.weights(4, 3), g.weights(4), transB=True)
    assert regions(built(g, [y], npu())) == ["host: Reshape", "npu: Conv", "host: Reshape Add"]


def test_the_longest_goes_first_and_the_next_is_tried_if_that_is_not_taken():
    x, g = value("x"), Graph()
    y = g.add("Mul", magnitude := g.add("Abs", g.input(4)), magnitude)
    inner = op("Abs", x, name="magnitude")
    as_maximum = Rewrite("max", inner, lambda s, m: s.add("Max", m["x"], s.add("Neg", m["x"])))
    rewrites = as_maximum, Rewrite("square", op("Mul", inner, inner), as_square)
    assert regions(built(g, [y], npu(only("Mul", "Max", "Neg"), rewrites=rewrites))) == ["npu: Mul"]
    assert regions(built(g, [y], npu(only("Max", "Neg"), rewrites=rewrites))) == [
        "npu: Neg Max",
        "host: Mul",
    ]
    assert regions(built(g, [y], npu(only("Max"), rewrites=rewrites))) == ["host: Abs Mul"]


def test_one_whose_result_matches_it_again_is_made_once():
    g = Graph()
    again = Rewrite("again", op("Abs", value("x")), lambda s, m: s.add("Abs", s.add("Neg", m["x"])))
    y = g.add("Abs", g.input(4))
    assert regions(built(g, [y], npu(only("Abs", "Neg"), rewrites=[again]))) == ["npu: Neg Abs"]


@pytest.mark.parametrize(
    ("replace", "reason"),
    [
        (lambda site, match: Reject("K is odd"), "K is odd"),
        (as_square, "it gives float32[2, 3], not float32[2, 4]"),
    ],
)
def test_one_that_does_not_fit_says_why(replace, reason):
    artifact = built(*products(4), npu(rewrites=[Rewrite("try", PRODUCT, replace)]))
    assert reasons(artifact)["npu", "node0"].endswith(f"with the rewrite 'try', {reason}")


@pytest.mark.parametrize(
    ("rewrite", "message"),
    [
        (as_conv, "rewrites.. gave <function as_conv.*not a Rewrite"),
        (Rewrite("bad", value("x"), as_conv), "the pattern of the rewrite 'bad' has no op"),
        (Rewrite("bad", PRODUCT, lambda *_: None), "must give values or Reject.*not None"),
        (Rewrite("bad", PRODUCT, lambda site, _: site.add("Cnv")), "'node0' by 'bad'.*'Cnv'"),
    ],
)
def test_a_faulty_one_is_the_backends_error(rewrite, message):
    with pytest.raises(byoc.PluginError, match=message):
        built(*products(4), npu(rewrites=[rewrite]))


def test_verify_names_the_one_that_changes_the_results():
    g, (x,) = products(4)
    model = g.module(g.add("Abs", x))
    wrong = Rewrite("abs_as_square", op("Abs", value("x")), as_square)
    with registered(npu(only("Conv", "Mul"), rewrites=[AS_CONV, wrong])):
        (finding,) = byoc.verify(model, ["npu"]).findings
    assert str(finding).startswith("The rewrite 'abs_as_square' of 'npu' changes the results.")
