import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core_ir.dim import minimum, symbol
from core_ir.errors import ModelError
from core_ir.graph import Constant, Foreign, Function, IRModule, Node, Origin, Value
from core_ir.text import parse, to_text
from core_ir.types import DType, TensorType
from core_ir.verify import verify

EVERYTHING = """\
const @"a weight": int64[2] = [-9223372036854775808, 9007199254740993]
const @w: float32[2, 2] = [1.0, -0.0, inf, nan]
const @ones: float16[8, 8] = 1.0
const @k: float32[2, 2] = [0.1, 1e-45, 3.4028235e+38, 4.0]
baked @gone, @w
outputs y, "y again", w, ones

func main(%x: float32["batch size", 2], %k: float32[2, 2] = @k, %u: int8[n, inf]) {
  %x~1: float32["batch size", 2] = call(%x, callee="acme_1") on acme
  %"y\\n": float32[(n // 2) + 1], %"": bool[] = com.acme::Odd(%x~1, _, @"a weight", float32(0.1), \
to=int8, sizes=[[2*n, (inf)], []], mode="n") from Odd "/odd" opaque "it is unknown" "AAEC"
  return %x~1, %x~1, @w, @ones
}

func acme_1(%x: float32["batch size", 2]) on acme {
  %y: float32["batch size", 2] = fused(%x, @w, rule="dense") on acme from MatMul "a", Add "b"
    body dense(%x: float32["batch size", 2], %w: float32[2, 2]) {
      %y: float32["batch size", 2] = MatMul(%x, %w) from MatMul "a"
      return %y
    }
  return %y
}
"""


def test_printing_restores_the_text():
    module = parse(EVERYTHING)
    verify(module)
    assert to_text(module) == EVERYTHING


def test_the_text_means_what_it_says():
    module = parse(EVERYTHING)
    call, odd = module.main.nodes
    assert module.output_names == ("y", "y again", "w", "ones")
    assert module.baked == {"gone", "w"}
    assert module.defaults["k"].data[1, 1] == 4
    assert [region.name for region in module.regions] == ["acme_1"]
    assert (call.output.name, call.target) == ("x", "acme")
    assert call.output is not module.main.params[0]
    assert odd.inputs[:2] == (call.output, None)
    assert odd.inputs[2].data.tolist() == [-(2**63), 2**53 + 1]
    assert odd.attrs["sizes"] == ((2 * symbol("n"), symbol("inf")), ())
    assert odd.attrs["to"] is DType.INT8
    assert odd.origins == (Origin("/odd", "Odd"),)
    assert odd.foreign == Foreign(b"\0\1\2", "it is unknown")


def test_result_types_and_default_attributes_may_be_left_out():
    module = parse("""
        const @w: float32[1, 1, 2] = [[[1, 2]]]  # nested, and integers will do
        func main(%x: float32[n, 1, 9]) {
          %y = Conv(%x, @w, pads=[0, 0], strides=[2], dilations=[1])
          return %y
        }
    """)
    (conv,) = module.main.nodes
    assert str(conv.output.type) == "float32[n, 1, 4]"
    assert conv.attrs["group"] == 1
    assert module.constants["w"].data.tolist() == [[[1.0, 2.0]]]


def returning(*constants):
    return IRModule({"main": Function("main", (), (), constants)})


def test_only_large_constants_are_elided():
    module = returning(Constant.of("small", np.arange(2)), Constant.of("large", np.arange(99)))
    text = to_text(module, elide_constants=True)
    assert text.startswith("const @small: int64[2] = [0, 1]\nconst @large: int64[99] = elided\n")
    with pytest.raises(ModelError, match=r"line 2, column 27: .* were elided"):
        parse(text)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(DType), st.sampled_from([(), (0, 2), (1,), (2, 3), (5, 4)]), st.data())
def test_every_bit_of_a_constant_survives(dtype, shape, data):
    size = math.prod(shape) * dtype.itemsize
    raw = np.frombuffer(data.draw(st.binary(min_size=size, max_size=size)), np.uint8)
    strided = (raw % 2 if dtype == DType.BOOL else raw).view(dtype.numpy).reshape(shape).T
    restored = parse(to_text(returning(Constant.of("c", strided)))).constants["c"].data
    assert (restored.dtype, restored.shape) == (strided.dtype, strided.shape)
    assert restored.tobytes() == strided.tobytes()


def test_a_nan_keeps_its_sign():
    negative = np.copysign(np.float32("nan"), np.float32(-1))
    restored = parse(to_text(returning(Constant.of("float32(nan)", negative))))
    assert np.signbit(restored.main.results[0].data)


names = st.text(max_size=6) | st.sampled_from(["_", "on", "return", "inf", "int8", "a::b", "x~1"])
sizes = names.map(symbol).flatmap(lambda n: st.sampled_from([n, -n, n // 2 + 1, minimum(n, 5)]))
atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(DType)
attributes = st.recursive(
    atoms | names | sizes, lambda inner: st.lists(inner, max_size=3).map(tuple)
)


@settings(derandomize=True, deadline=None)
@given(names, attributes)
def test_any_name_and_any_attribute_survive(name, attribute):
    type_ = TensorType(DType.BOOL, (symbol(name),))
    x, y, constant = Value(name, type_), Value(name, type_), Constant.of(name, np.zeros(1))
    origins, foreign = (Origin(name, name),), Foreign(b"", name)
    node = Node(f"{name}::Op", (x, constant), (y,), {name: attribute}, origins, (), foreign, name)
    function = Function(name, (x,), (node,), (y, x), name)
    module = parse(to_text(IRModule({name: function}, (name, name), baked=frozenset([name]))))
    restored = module.functions[name]
    assert repr(restored) == repr(function)
    assert restored.results == (restored.nodes[0].output, restored.params[0])
    assert (module.output_names, module.baked) == ((name, name), {name})


def in_main(line):
    return f"func main(%x: float32[2, 3]) {{\n  {line}\n  return %x\n}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model", "line 1, column 1: expected 'const', 'func', 'baked', 'outputs' or 'state'"),
        ("func main() {", "line 1, column 14: expected a node or 'return', found the end"),
        ("func f() { return } func f() { return }", "column 21: 'f' is defined twice"),
        ("func f(%x: float[2])", "column 12: expected a type, found 'float[2])'"),
        ("func f(%x: int8[2 +])", "column 17: '2 +' is not a size"),
        ("func f(%x: int8[-2])", "column 12: a size cannot be negative"),
        ("const @c: int8[n] = 0", "column 11: a constant cannot have the symbolic type int8[n]"),
        ("const @c: int8[2] = [1]", "column 21: int8[2] has 2 elements, not 1"),
        ("const @c: int8[1] = [300]", "column 21: Python integer 300 out of bounds for int8"),
        ("const @c: int8[1] = [0.5]", "column 21: 0.5 is not of the type int8"),
        ('const @c: int8[1] = base64 "?"', "line 1, column 28: "),
        ("const @c: int8[1] = " + "[" * 5000, "the nesting is too deep"),
        (in_main("%y = MatMul(%x, %z)"), "line 2, column 19: %z is not defined"),
        (in_main("%y = MatMul(%x, @w)"), "line 2, column 19: @w is not defined"),
        (in_main("%y = MatMul(x, x)"), "column 15: expected an operand or an attribute, found 'x'"),
        (in_main("%y = MatMul(%x, %x)"), "column 8: the inner dimensions must be equal"),
        (in_main("%y = MatMul(%x)"), "line 2, column 8: MatMul: missing a required argument"),
        (in_main("%y = Magic(%x)"), "line 2, column 8: there is no op called 'Magic'"),
        (in_main("%y = Magic(a=1, a=2)"), "column 19: the attribute 'a' is given twice"),
        (in_main("%x: int8[] = Magic()"), "line 2, column 3: %x is defined twice"),
        (in_main('%y = a::B() opaque "" ""'), "the result types of an opaque node must be given"),
    ],
    ids=lambda text: text[:30],
)
def test_errors_give_their_place(text, message):
    with pytest.raises(ModelError) as caught:
        parse(text)
    assert message in str(caught.value)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.integers(0, len(EVERYTHING)), st.integers(0, 9), st.text('%@"()[]{},:=-~ 1xn_', max_size=3)
)
def test_damaged_text_raises_nothing_but_model_errors(start, length, inserted):
    try:
        module = parse(EVERYTHING[:start] + inserted + EVERYTHING[start + length :])
        verify(module)
    except ModelError:
        return
    assert to_text(parse(to_text(module))) == to_text(module)
