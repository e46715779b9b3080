import ast
import itertools

import pytest

from byoc.passes.idioms import recognise_gelu
from core_ir.rewrite import expand_composites, map_functions
from support.passes import assert_becomes, assert_untouched, main

OPS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Div: "Div"}


def model(formula, dtype="float32", results="%y"):
    """The nodes of a Python expression. Its `x` is a sum, as it is after a bias."""
    nodes, numbers = ["%x = Add(%p, %q)"], itertools.count()

    def emit(tree, name=None):
        if isinstance(tree, ast.Name):
            return f"%{tree.id}"
        if isinstance(tree, ast.Constant):
            return f"{dtype}({tree.value})"
        if isinstance(tree, ast.Call):
            call = f"{tree.func.id}({emit(tree.args[0])})"
        else:
            call = f"{OPS[type(tree.op)]}({emit(tree.left)}, {emit(tree.right)})"
        name = name or f"%t{next(numbers)}"
        nodes.append(f"{name} = {call}")
        return name

    emit(ast.parse(formula, mode="eval").body, "%y")
    return main(f"%p: {dtype}[n, 8], %q: {dtype}[8]", "\n".join(nodes), results)


def gelu(approximate, dtype="float32"):
    nodes = f'%x = Add(%p, %q) %y = Gelu(%x, approximate="{approximate}")'
    return main(f"%p: {dtype}[n, 8], %q: {dtype}[8]", nodes)


CURVES = {
    "Erf(x / 1.4142135)": "none",
    "Erf(0.70710678 * x)": "none",
    "Tanh(0.79788456 * (x + 0.044715 * (x * x * x)))": "tanh",
    "Tanh(x * 0.79788456 * (1 + 0.044715 * x * x))": "tanh",
    "Tanh(x * x * x * 0.035677408 + x * 0.79788456)": "tanh",
}
ARRANGEMENTS = [
    "x * (CURVE + 1) * 0.5",
    "0.5 * x * (1 + CURVE)",
    "(1 + CURVE) / 2 * x",
    "x * (0.5 + 0.5 * CURVE)",
    "x / 2 + x / 2 * CURVE",
]


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_spellings(arrangement, curve):
    before = model(arrangement.replace("CURVE", curve))
    assert assert_becomes(recognise_gelu, before, gelu(CURVES[curve])).baked


@pytest.mark.parametrize("curve", CURVES)
def test_constants_may_be_rounded_to_float16(curve):
    before = model(f"0.5 * x * (1 + {curve})", "float16")
    assert_becomes(recognise_gelu, before, gelu(CURVES[curve], "float16"))


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_the_parts_of_the_op_itself(approximate):
    def there_and_back(module):
        return recognise_gelu(map_functions(module, expand_composites))

    assert_becomes(there_and_back, gelu(approximate), gelu(approximate))


@pytest.mark.parametrize(
    "formula",
    [
        "0.5 * x * (1 + Erf(x / 1.41))",
        "0.6 * x * (1 + Erf(x / 1.4142135))",
        "0.5 * x * (2 + Erf(x / 1.4142135))",
        "0.5 * x * (1 - Erf(x / 1.4142135))",
        "0.5 * p * (1 + Erf(x / 1.4142135))",
        "0.5 * x * (1 + Erf(1.4142135 / x))",
        "0.5 * x * (1 + Erf(x / 0))",
        "0.5 * x * (1 + Tanh(x / 1.4142135))",
        "0.5 * x * (1 + Tanh(0.79788456 * (x + 0.044715 * x * x)))",
        "0.5 * (1 + Erf(x / 1.4142135))",
    ],
)
def test_near_misses(formula):
    assert_untouched(recognise_gelu, model(formula))


def test_a_part_that_is_used_elsewhere_is_not_computed_twice():
    text = model("(1 + Erf(x / 1.4142135)) * x * 0.5", results="%y, %t1")
    assert_untouched(recognise_gelu, text)


def test_float64_is_held_to_its_own_precision():
    formula = "0.5 * x * (1 + Erf(x / {}))"
    assert_untouched(recognise_gelu, model(formula.format(1.4142135), "float64"))
    assert_becomes(
        recognise_gelu, model(formula.format(2**0.5), "float64"), gelu("none", "float64")
    )
