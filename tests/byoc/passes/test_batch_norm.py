import pytest

from byoc.passes.canonicalise import fold_batch_norm
from support.passes import assert_becomes, assert_untouched, main

X = "%x: float32[n, 2, 5], %open: float32[2]"
WINDOW = "strides=[2], dilations=[1], pads=[1, 0], group=2"
WEIGHTS = """
    const @w: float32[2, 1, 2] = [1, 2, 3, 4]
    const @b: float32[2] = [10, 20]
    const @scale: float32[2] = [4, -2]
    const @shift: float32[2] = [1, 2]
    const @mean: float32[2] = [3, 4]
    const @variance: float32[2] = [3, 15]
    const @none: float32[2] = [3, -1]
"""


def model(operands="%x, @w", statistics="@mean, @variance", results="%y"):
    nodes = f"""
        %c = Conv({operands}, {WINDOW}) from Conv "c"
        %y = BatchNormalization(%c, @scale, @shift, {statistics}, epsilon=1.0) from Norm "n"
    """
    return main(X, nodes, results, WEIGHTS)


@pytest.mark.parametrize(("bias", "folded"), [("", "[-5, 4]"), (", @b", "[15, -6]")])
def test_the_statistics_go_into_the_weights(bias, folded):
    header = f"""
        const @w.folded: float32[2, 1, 2] = [2, 4, -1.5, -2]
        const @shift.folded: float32[2] = {folded}
    """
    conv = f'%y = Conv(%x, @w.folded, @shift.folded, {WINDOW}) from Conv "c", Norm "n"'
    result = assert_becomes(fold_batch_norm, model(f"%x, @w{bias}"), main(X, conv, header=header))
    assert result.baked == {"w", "scale", "shift", "mean", "variance", *(["b"] if bias else [])}


@pytest.mark.parametrize(
    "near_miss",
    [
        {"results": "%y, %c"},
        {"operands": "%x, @w, %open"},
        {"statistics": "%open, @variance"},
        {"statistics": "@mean, @none"},
    ],
)
def test_near_misses(near_miss):
    assert_untouched(fold_batch_norm, model(**near_miss))
