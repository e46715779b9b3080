import pytest

from byoc.passes.canonicalise import merge_common_subexpressions, remove_dead_code
from support.passes import assert_becomes, assert_untouched, main

X = "%x: float32[2], %unused: float32[2]"


def test_dead_nodes_go_and_inputs_stay():
    alive = "%y, %unread = Split(%x, axis=0, split=[1, 1])"
    before = main(X, f"%a = Neg(%unused) {alive} %b = Add(%a, %y)")
    assert_becomes(remove_dead_code, before, main(X, alive))


def test_equal_chains_are_computed_once():
    before = """
        %a = Add(%x, float32(1)) from Add "a"
        %b = Add(%x, float32(1)) from Add "b"
        %y = Neg(%a)
        %z = Neg(%b)
    """
    after = '%a = Add(%x, float32(1)) from Add "a", Add "b" %y = Neg(%a)'
    assert_becomes(
        merge_common_subexpressions,
        main(X, before, "%y, %z"),
        main(X, after, "%y, %y", header="outputs y, z"),
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Sub(%x, %unused)", "Sub(%unused, %x)"),
        ("Pad(%x, pads=[1, 0], value=0.0)", "Pad(%x, pads=[1, 0], value=-0.0)"),
        ("Add(%x, @w)", "Add(%x, @twin)"),
        ("Neg(%x) on acme", "Neg(%x) on other"),
    ],
)
def test_nodes_that_differ_stay_apart(first, second):
    twins = "const @w: float32[1] = [1] const @twin: float32[1] = [1]"
    text = main(X, f"%y = {first} %z = {second}", "%y, %z", header=twins)
    assert_untouched(merge_common_subexpressions, text)


def test_opaque_nodes_stay_apart():
    draw = 'float32[2] = ai.onnx::RandomNormalLike(%x) opaque "it is random" ""'
    assert_untouched(merge_common_subexpressions, main(X, f"%y: {draw} %z: {draw}", "%y, %z"))
