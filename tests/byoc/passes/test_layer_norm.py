import pytest

from byoc.passes.idioms import recognise_layer_norm
from support.passes import assert_becomes, assert_untouched, main

X = "%x: float32[n, 2, 2]"
WEIGHTS = """
    const @g: float32[2] = [2, 3]
    const @b: float32[2] = [4, 5]
    const @column: float32[2, 1] = [2, 3]
    const @deep: float32[1, 2, 2] = [1, 2, 3, 4]
    const @deep.reshaped: float32[2, 2] = [1, 2, 3, 4]
"""
NORM = "LayerNormalization(%x, {}, axis=2, epsilon=0.25)"


def model(tail, axes="[2]", variance_axes=None, results="%y", params=X):
    nodes = f"""
        %mean = ReduceMean(%x, axes={axes})
        %centred = Sub(%x, %mean)
        %squares = Mul(%centred, %centred)
        %variance = ReduceMean(%squares, axes={variance_axes or axes})
        %padded = Add(float32(0.25), %variance)
        %deviation = Sqrt(%padded)
        {tail}
    """
    return main(params, nodes, results, WEIGHTS)


DIVIDED = "%z = Div(%centred, %deviation)"
AFFINE = "%s = Mul(@g, %z) %y = Add(%s, @b)"


@pytest.mark.parametrize(
    "tail",
    [
        f"{DIVIDED} {AFFINE}",
        f"%r = Reciprocal(%deviation) %z = Mul(%r, %centred) {AFFINE}",
        f"%r = Div(float32(1), %deviation) %z = Mul(%centred, %r) {AFFINE}",
        """%r = Reciprocal(%deviation) %f = Mul(%r, @g) %s = Mul(%x, %f)
           %m = Mul(%mean, %f) %shift = Sub(@b, %m) %y = Add(%s, %shift)""",
    ],
)
def test_spellings(tail):
    after = main(X, f"%y = {NORM.format('@g, @b')}", header=WEIGHTS)
    result = assert_becomes(recognise_layer_norm, model(tail), after)
    assert "float32(0.25)" in result.baked
    assert result.baked.isdisjoint({"g", "b"})


def test_several_axes_and_no_bias():
    before = model(f"{DIVIDED} %y = Mul(%z, @deep)", axes="[1, 2]")
    after = "%y = LayerNormalization(%x, @deep.reshaped, axis=1, epsilon=0.25)"
    assert_becomes(recognise_layer_norm, before, main(X, after, header=WEIGHTS))


@pytest.mark.parametrize("rest", ["%y = Mul(%z, @column)", "%y = Add(%z, %x)", "%y = Neg(%z)"])
def test_what_is_no_scale_or_bias_stays_outside(rest):
    header = f"{WEIGHTS} const @z.scale: float32[2] = [1, 1]"
    after = main(X, f"%z = {NORM.format('@z.scale')} {rest}", header=header)
    assert_becomes(recognise_layer_norm, model(f"{DIVIDED} {rest}"), after)


@pytest.mark.parametrize(
    "text",
    [
        model(f"{DIVIDED} {AFFINE}", axes="[1]"),
        model(f"{DIVIDED} {AFFINE}", axes="[]"),
        model(f"{DIVIDED} {AFFINE}", variance_axes="[1, 2]"),
        model(f"{DIVIDED} {AFFINE}", results="%y, %mean"),
        model(f"%z = Div(%x, %deviation) {AFFINE}"),
        model(f"%r = Div(float32(2), %deviation) %z = Mul(%centred, %r) {AFFINE}"),
        model("%y = Div(%centred, %deviation)", params="%x: float32[2, 2, n]"),
    ],
    ids=["inner axis", "no axis", "two axes", "escape", "not centred", "doubled", "open size"],
)
def test_near_misses(text):
    assert_untouched(recognise_layer_norm, text)
