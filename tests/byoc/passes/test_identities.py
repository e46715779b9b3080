import pytest

from byoc.passes.canonicalise import remove_identities
from support.passes import assert_becomes, assert_untouched, main

X = "%x: float32[n, 2, 2]"


@pytest.mark.parametrize(
    "idle",
    [
        "Identity(%x)",
        "Cast(%x, to=float32)",
        "Reshape(%x, shape=[n, 2, 2])",
        "Expand(%x, shape=[n, 2, 2])",
        "Tile(%x, repeats=[1, 1, 1])",
        "Transpose(%x, perm=[0, 1, 2])",
        "Slice(%x, axes=[0], starts=[0], ends=[n], steps=[1])",
        "Pad(%x, pads=[0, 0, 0, 0, 0, 0])",
        "Concat(%x, axis=1)",
        "Split(%x, axis=1, split=[2])",
    ],
)
def test_a_node_that_changes_nothing_goes(idle):
    assert_becomes(remove_identities, main(X, f"%i = {idle} %y = Neg(%i)"), main(X, "%y = Neg(%x)"))


@pytest.mark.parametrize(
    "nodes",
    [
        "%y = Transpose(%x, perm=[0, 2, 1])",
        "%y = Slice(%x, axes=[1], starts=[1], ends=[-1], steps=[-1])",
        "%y = Slice(%x, axes=[1], starts=[0], ends=[2], steps=[2])",
        "%y = Pad(%x, pads=[0, 1, 0, 0, -1, 0])",
        "%y = Reshape(%x, shape=[2, n, 2])",
        "%y, %none = Split(%x, axis=1, split=[2, 0])",
        "%half = Cast(%x, to=float16) %y = Cast(%half, to=float32)",
    ],
)
def test_a_node_that_only_looks_idle_stays(nodes):
    assert_untouched(remove_identities, main(X, nodes))


def test_outputs_keep_their_names_and_places():
    before = main(X, "%a = Identity(%x) %y = Neg(%a) %z = Identity(%y)", "%a, %z, %y")
    after = main(X, "%y = Neg(%x)", "%x, %y, %y", header="outputs a, z, y")
    assert_becomes(remove_identities, before, after)


def test_a_chain_of_reshapes_becomes_one():
    before = """
        %a = Flatten(%x) from Flatten "a"
        %b = Unsqueeze(%a, axes=[0, 1]) from Unsqueeze "b"
        %y = Squeeze(%b, axes=[0]) from Squeeze "c"
    """
    after = '%y = Reshape(%x, shape=[1, n, 4]) from Flatten "a", Unsqueeze "b", Squeeze "c"'
    assert_becomes(remove_identities, main(X, before), main(X, after))


@pytest.mark.parametrize(
    "there_and_back",
    [
        "%a = Flatten(%x) %b = Reshape(%a, shape=[n, 2, 2])",
        "%a = Transpose(%x, perm=[1, 2, 0]) %b = Transpose(%a, perm=[2, 0, 1])",
    ],
)
def test_a_chain_that_undoes_itself_goes(there_and_back):
    before = main(X, f"{there_and_back} %y = Neg(%b)")
    assert_becomes(remove_identities, before, main(X, "%y = Neg(%x)"))


def test_a_shared_transpose_stays_and_keeps_its_origin_to_itself():
    first = '%a = Transpose(%x, perm=[1, 0, 2]) from Transpose "a"'
    before = main(X, f'{first} %y = Transpose(%a, perm=[0, 2, 1]) from Transpose "y"', "%y, %a")
    after = main(X, f'{first} %y = Transpose(%x, perm=[1, 2, 0]) from Transpose "y"', "%y, %a")
    assert_becomes(remove_identities, before, after)


def through_reshapes(merged, last):
    nodes = f"""
        %m = Reshape(%x, shape={merged})
        %t = Transpose(%m, perm=[0, 2, 1])
        %y = Reshape(%t, shape={last})
    """
    return main("%x: float32[n, 2, 4, 4]", nodes)


def test_a_transpose_between_a_merge_and_a_split_needs_neither():
    after = main("%x: float32[n, 2, 4, 4]", "%y = Transpose(%x, perm=[0, 1, 3, 2])")
    assert_becomes(remove_identities, through_reshapes("[2*n, 4, 4]", "[n, 2, 4, 4]"), after)


@pytest.mark.parametrize(
    ("merged", "last"), [("[2*n, 4, 4]", "[2, n, 4, 4]"), ("[2*n, 2, 8]", "[n, 2, 4, 4]")]
)
def test_reshapes_that_regroup_the_axes_stay(merged, last):
    assert_untouched(remove_identities, through_reshapes(merged, last))


def test_an_activation_needs_no_reshapes_around_it():
    nodes = """%r = Reshape(%x, shape=[n, 4]) %a = Gelu(%r, approximate="tanh") from Gelu "g"
        %y = Reshape(%a, shape={})"""
    after = main(X, '%y = Gelu(%x, approximate="tanh") from Gelu "g"')
    assert_becomes(remove_identities, main(X, nodes.format("[n, 2, 2]")), after)
    assert_untouched(remove_identities, main(X, nodes.format("[2, n, 2]")))
