"""Ops that a backend defines in its own domain."""

import numpy as np
import onnx.parser
import pytest

import byoc
from byoc import CustomOp, Rule
from byoc.codegen import to_json
from core_ir.pattern import op, value
from core_ir.types import TensorType
from json_runtime import JsonRuntime
from support.backends import layout, registered

X = np.arange(6, dtype=np.float32).reshape(2, 3)
pytestmark = pytest.mark.filterwarnings("ignore:the evaluator is the reference")


def types(x, *, times=2):
    if times < 1:
        raise byoc.ModelError("times must be positive")
    rows, columns = x.shape
    return TensorType(x.dtype, [rows * times, np.int64(columns)])


def expansion(builder, x, *, times=2):
    ones = builder.constant("ones", np.ones(x.shape[1], x.dtype.numpy))
    return builder.add("Concat", *[builder.add("Mul", x, ones)] * times, axis=0)


def reference(x, *, times=2):
    return np.tile(x, (times, 1))


class Kernels(JsonRuntime):
    def kernel(self, node):
        return lambda node, x: reference(x, **(node.parts[0] if node.parts else node).attrs)


def acme(name="acme", members=(), **functions):
    defaults = {
        "name": name,
        "takes_symbolic_sizes": True,
        "custom_ops": [CustomOp("com.acme::Repeat", **functions)],
        "rules": lambda self: [Rule("repeat", op("com.acme::Repeat", value("x")))],
        "codegen": lambda self, module: to_json(module, runtime=name),
    }
    return type("Acme", (byoc.Backend,), defaults | dict(members))


def model(call="r = com.acme.Repeat(x)", x="float[n, 3] x"):
    head = '<ir_version: 10, opset_import: ["": 18, "com.acme": 1]>'
    return onnx.parser.parse_model(f"{head} main({x}) => (float[?, ?] y) {{ {call} y = Neg(r) }}")


def run(backend, targets, source=None):
    with registered(backend, runtime=Kernels):
        artifact = byoc.partition_and_build(source or model(), targets, cache=False)
        with byoc.load(artifact) as loaded:
            return layout(artifact), loaded.run({"x": X})[0]


@pytest.mark.parametrize("functions", [{"types": types}, {"expansion": expansion}])
def test_it_is_typed_with_symbolic_sizes_and_its_backend_takes_it_whole(functions):
    regions, y = run(acme(**functions), ["acme"], model("r = com.acme.Repeat<times=3>(x)"))
    assert regions == [("acme", ["Repeat"]), ("llvm", ["Neg"])]
    np.testing.assert_array_equal(y, -reference(X, times=3))
    with registered(acme(**functions)):
        (output,) = byoc.explain(model(), ["acme"]).outputs
    assert output.type == "float32[2*n, 3]"


@pytest.mark.parametrize("targets", [[], ["acme"]], ids=["no target", "a rejected region"])
def test_the_host_runs_its_expansion_where_its_backend_does_not_take_it(targets):
    backend = acme(members={"check_region": lambda self, region: False}, expansion=expansion)
    regions, y = run(backend, targets)
    assert regions == [("llvm", ["Repeat", "Neg"])]
    np.testing.assert_array_equal(y, -reference(X))


def test_an_expansion_of_constants_is_folded():
    call = "c = Constant<value=float[1, 3] {1, 2, 3}>() k = com.acme.Repeat(c) r = Add(x, k)"
    regions, y = run(acme(expansion=expansion), [], model(call, "float[2, 3] x"))
    assert regions == [("llvm", ["Add", "Neg"])]
    np.testing.assert_array_equal(y, -X - [1, 2, 3])


def test_with_only_a_type_it_needs_its_backend():
    with pytest.raises(byoc.UnsupportedError, match="it is an op of the backend 'acme'"):
        run(acme(types=types), [])


@pytest.mark.parametrize(
    ("functions", "passes"),
    [
        ({"types": types, "reference": reference}, True),
        ({"expansion": expansion}, True),
        ({"types": types, "reference": lambda x: np.repeat(x, 2, axis=0)}, False),
    ],
)
def test_verify_compares_it_with_its_reference(functions, passes):
    with registered(acme(**functions), runtime=Kernels):
        result = byoc.verify(model(), ["acme"], inputs={"x": X})
    assert [(f.target, f.ops) for f in result.findings] == (
        [] if passes else [("acme", ["Repeat"])]
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (model("r = com.acme.Repeat<times=0>(x)"), "Repeat.*times must be positive"),
        (model("r = com.acme.Repeat<count=2>(x)"), "definition in 'acme'.*'count'"),
        (model("r = com.acme.Repeat(x, x)"), "too many positional"),
        (model("r, s = com.acme.Repeat(x)"), "cannot have 2 outputs"),
        (model(x="float[6] x"), "do not fit together"),
    ],
    ids=range(5),
)
def test_a_use_that_does_not_fit_is_the_models_error(source, message):
    with pytest.raises(byoc.ModelError, match=message):
        run(acme(types=types), ["acme"], source)


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"types": lambda x: x.shape}, "typing com.acme::Repeat: it gave .*not one TensorType"),
        ({"types": lambda x: TensorType("float32", [0.5])}, "typing.*'float' object"),
        (
            {"types": types, "expansion": expansion, "reference": lambda x: x.reshape(5)},
            "'acme' failed while evaluating com.acme::Repeat: ValueError",
        ),
        ({"types": lambda x: x.size_of}, "'acme' failed while typing.*AttributeError"),
        ({"types": types, "expansion": lambda _, x: x}, r"expansion.*gives float32\[2, 3\], not"),
        (
            {"types": types, "expansion": expansion, "reference": lambda x: x},
            r"reference.*gives float32\[2, 3\], not float32\[4, 3\]",
        ),
    ],
)
def test_a_faulty_definition_is_the_backends_error(functions, message):
    with registered(acme(**functions)), pytest.raises(byoc.PluginError, match=message):
        byoc.verify(model(), inputs={"x": X})


def test_a_definition_needs_its_own_domain_a_type_and_no_rival():
    for name in ("Repeat", "ai.onnx::Relu"):
        with pytest.raises(byoc.PluginError, match=r"its\.own\.domain"):
            CustomOp(name, types=types)
    with pytest.raises(byoc.PluginError, match="needs types= or expansion="):
        CustomOp("com.acme::Repeat", reference=reference)
    with pytest.raises(byoc.PluginError, match="not a list of CustomOp"):
        byoc.register(acme(members={"custom_ops": ["com.acme::Repeat"]}, types=types))
    with registered(acme("twin", types=types)):
        assert run(acme(types=types), ["acme"])[0][0] == ("acme", ["Repeat"])
        with pytest.raises(byoc.PluginError, match=r"define com\.acme::Repeat differently"):
            run(acme(expansion=expansion), ["acme"])
