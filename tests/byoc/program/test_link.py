import numpy as np
import pytest

from byoc.generated import Generated, KernelCall, NamedConstant, Param, Result, Temporary
from byoc.program import choose_executor
from core_ir.dim import symbol
from core_ir.errors import OptionError, PluginError, UnsupportedError
from core_ir.types import DType, TensorType
from json_runtime import load
from json_runtime.format.program import Scratch
from support.toy_runtime import Partitioned, add_weight, registered, toy_module, weight

X = np.array([1, -2, 3, -4], np.float32)
NEG, ADD = toy_module("neg", "neg", 2), toy_module("add", "add", 3)


@pytest.fixture(autouse=True)
def _toy():
    with registered():
        yield


def run(artifact, **options):
    with load(artifact, **options) as model:
        return [output.tolist() for output in model.run({"x": X})]


def link_one(generated, *constants, **fields):
    graph = Partitioned("x")
    return graph.link([graph.call("f", *graph.params, *constants)], generated, **fields)


def link_two(first, second, *constants):
    """`g(f(x))`, with f on the target "a" and g on "b"."""
    graph = Partitioned("x")
    y = graph.call("f", *graph.params, *constants[:1], target="a")
    return graph.link([graph.call("g", y, *constants[1:], target="b")], {"a": first, "b": second})


def adding(region, constant, **fields):
    calls = {region: add_weight("add", constant)}
    return Generated([ADD], {constant.name: constant.data}, calls, **fields)


def test_each_call_of_a_region_is_spliced_in_and_reuses_dead_memory():
    t, u = Temporary(16), Temporary(16, alignment=256)
    steps = [(Param(0), t), (t, u), (u, Result(0))]
    graph = Partitioned("x")
    y = graph.call("f", graph.call("f", graph.call("f", *graph.params)))
    artifact = graph.link([y], Generated([NEG], calls={"f": [KernelCall("neg", s) for s in steps]}))
    assert run(artifact) == [(-X).tolist()]
    program = artifact.program
    assert len(program.instructions) == 9
    assert program.workspace_bytes == 256 + 64 + 64  # without reuse, three times as much
    assert program.buffers[program.instructions[1].buffers[1]].offset % 256 == 0


def test_outputs_that_are_inputs_constants_or_repeats_are_copies():
    graph, w = Partitioned("x"), weight()
    y = graph.call("neg", *graph.params)
    artifact = graph.link([y, y, *graph.params, w], Generated([NEG]))
    assert not any(isinstance(buffer, Scratch) for buffer in artifact.program.buffers)
    with load(artifact) as model:
        for _ in range(2):
            outputs = model.run({"x": X})
            for output, expected in zip(outputs, [-X, -X, X, w.data], strict=True):
                np.testing.assert_array_equal(output, expected)
                output[...] = 0
    assert X.all()


def test_equal_modules_and_equal_bytes_are_stored_once():
    v, w = weight("v"), weight("w")
    artifact = link_two(adding("f", v), adding("g", w), v, w)
    assert len(artifact.modules) == 1
    assert list(artifact.constants.types) == ["v", "w"]
    assert artifact.constants.nbytes == 16
    assert run(artifact) == [(X + 2 * w.data).tolist()]


def test_replacing_a_constant_leaves_its_twin_and_the_artifact_alone():
    v, w = weight("v"), weight("w")
    artifact = link_two(adding("f", v), adding("g", w), v, w)
    assert run(artifact, constants={"v": [10, 10, 10, 10]}) == [(X + 10 + w.data).tolist()]
    assert run(artifact) == [(X + 2 * w.data).tolist()]


def test_what_nothing_calls_or_names_is_dropped():
    artifact = link_one(Generated([toy_module("f", "neg", 2), ADD], {"spare": X}))
    assert [list(module.symbols) for module in artifact.modules] == [["f"]]
    assert artifact.constants.nbytes == 0


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda w: link_one(adding("f", w), w, baked=frozenset("w")), "w"),
        (lambda w: link_one(adding("f", w, baked=frozenset("w")), w), "w"),
        (lambda w: link_one(adding("f", weight("packed")), w), "w"),
        (lambda w: link_one(adding("f", weight("packed")), w), "packed"),
        (lambda w: link_two(adding("f", w), adding("g", weight("packed")), w, w), "w"),
    ],
    ids=["by a pass", "by a codegen", "never named", "made", "by one region of two"],
)
def test_a_baked_constant_cannot_be_replaced(make, name):
    with pytest.raises(OptionError, match=f"'{name}' cannot be replaced"):
        load(make(weight()), constants={name: X})


def test_a_clash_of_names_gives_both_sides():
    one, other = weight("k"), weight("k", (1, 2, 3, 5))
    with pytest.raises(PluginError, match=r"'k'.* from the target 'a', .* from the target 'b'"):
        link_two(adding("f", one), adding("g", other))
    with pytest.raises(PluginError, match=r"'k'.* from the model, .* from the target 'toy'"):
        link_one(adding("f", other), one)


def test_a_duplicate_symbol_gives_both_sides():
    calls = [KernelCall("neg", (Param(0), Result(0)))]
    rival = toy_module("neg", "root", 2)
    with pytest.raises(PluginError, match=r"'neg' is defined by both the target 'a' and .* 'b'"):
        link_two(Generated([NEG], calls={"f": calls}), Generated([rival], calls={"g": calls}))


def calling(*arguments):
    return Generated([NEG], calls={"f": [KernelCall("neg", arguments)]})


@pytest.mark.parametrize(
    ("generated", "message"),
    [
        (Generated([NEG]), "calls the symbol 'f' for the region f, and none"),
        (Generated([toy_module("f", "add", 3)]), "on 2 buffers .* takes 3"),
        (Generated([NEG, toy_module("neg", "root", 2)]), "'neg' in two different modules"),
        (Generated([toy_module("f", "neg", 2, constants=("k",))]), "constant 'k' for 'f'"),
        (Generated([toy_module("f", "neg", 2, constants=("k",))], {"k": [1]}), "not an array"),
        (Generated([b"code"]), "not a RuntimeModule"),
        (calling(NamedConstant("k"), Result(0)), "needs the constant 'k' for 'neg'"),
        (calling(Param(1), Result(0)), r"Param\(position=1\)"),
        (calling(Param(0), Result(-1)), r"Result\(position=-1\)"),
        (calling(Temporary(16, alignment=48), Result(0)), "alignment=48"),
        (calling(Param(0), Temporary(16)), "never computes result 0"),
    ],
)
def test_code_that_breaks_the_contract_is_refused(generated, message):
    with pytest.raises(PluginError, match=f"the target 'toy' .*{message}"):
        link_one(generated)


def test_an_executor_that_cannot_run_the_model_says_why():
    graph = Partitioned("x", type_=TensorType(DType.FLOAT32, (symbol("batch"), 4)))
    module = graph.module(*graph.params)
    assert choose_executor(module, "auto") == "vm"
    with pytest.raises(UnsupportedError, match=r"'x' is float32\[batch, 4\].*shapes=.*vm"):
        choose_executor(module, "graph")
    with pytest.raises(OptionError, match="no executor 'warp': the choices are 'auto', 'graph'"):
        choose_executor(module, "warp")
