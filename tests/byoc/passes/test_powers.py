import pytest

from byoc.passes.canonicalise import expand_powers
from support.passes import assert_becomes, assert_untouched, main

X = "%x: float32[4]"


@pytest.mark.parametrize(
    ("exponent", "nodes"),
    [
        ("float32(1)", "%y = Neg(%x)"),
        ("float32(2)", "%p = Mul(%x, %x) %y = Neg(%p)"),
        ("int64(3)", "%mul = Mul(%x, %x) %p = Mul(%mul, %x) %y = Neg(%p)"),
        ("float32(4)", "%mul = Mul(%x, %x) %p = Mul(%mul, %mul) %y = Neg(%p)"),
    ],
)
def test_a_small_whole_power_is_a_product(exponent, nodes):
    before = main(X, f"%p = Pow(%x, {exponent}) %y = Neg(%p)")
    assert len(assert_becomes(expand_powers, before, main(X, nodes)).baked) == 1


@pytest.mark.parametrize("exponent", ["float32(2.5)", "float32(-2)", "%x", "@several", "@deeper"])
def test_other_powers_stay(exponent):
    header = "const @several: float32[4] = [2, 2, 2, 3] const @deeper: float32[1, 1] = [2]"
    assert_untouched(expand_powers, main(X, f"%y = Pow(%x, {exponent})", header=header))
