"""The warnings for misspelt ops."""

import pytest

import byoc
from core_ir.pattern import op, value
from support.backends import backend, build

MODEL = "func main(%x: float32[4]) {\n %y = LeakyRelu(%x)\n return %y\n}"


def taking(name):
    return backend("acme", byoc.Rule("leaky", op(name, value("x"))))


@pytest.mark.parametrize(
    ("name", "hint"), [("LeakyReLU", "Did you mean 'LeakyRelu'"), ("Blend", "needs its domain")]
)
def test_a_pattern_that_names_no_op(name, hint):
    with pytest.warns(byoc.ByocWarning, match=f"rule 'leaky' of 'acme' names '{name}'.*{hint}"):
        build(MODEL, taking(name))


def test_a_list_that_names_no_op():
    with pytest.warns(byoc.ByocWarning, match="ops= of 'acme' lists 'conv'.* mean 'Conv'"):
        build(MODEL, backend("acme"), targets=["acme:ops=conv"])


def test_an_op_that_another_model_may_have_is_no_mistake():
    artifact = build(MODEL, taking("acme::Blend"), targets=["acme:ops=Conv,Blend,acme::Relu"])
    assert [warning for warning in artifact.report.warnings if "takes no node" not in warning] == []
