"""Models that only onnxruntime can type, built with the default options."""

from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

import byoc
from support.backends import backend, layout, only, registered
from support.dynamic_cases import floats
from support.onnx_cases import assert_same, parse_onnx, run_in_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore:the fallback")
DOMAINS = ', "com.microsoft" : 1, "ai.onnx.ml" : 3'
X = floats(2, 3)


def check(model, *runs, **options):
    artifact = byoc.partition_and_build(model, **options)
    with byoc.load(artifact, threads=1) as loaded:
        for feeds in runs:
            feeds = {name: np.asarray(x) for name, x in feeds.items()}
            assert_same(loaded.run(feeds), run_in_onnxruntime(model, feeds))
    return artifact


def fallen(artifact):
    return [ops for target, ops in layout(artifact) if target == "ort"]


def test_onnxruntime_types_its_own_ops():
    text = """(float[2, 3] x) => (float[] y) <float[9] g> {
        g = com.microsoft.FusedMatMul(x, b) y = Neg(g) }"""
    artifact = check(parse_onnx(text, domains=DOMAINS, b=floats(3, 4)), {"x": X})
    assert (fallen(artifact), artifact.executor) == ([["FusedMatMul"]], "graph")


UNSQUEEZE = """(float[2, 3] x, int64[1] axes) => (float[] y) <float[1, 2, 3] u> {
    u = Unsqueeze(x, axes) y = Neg(u) }"""


def test_declared_sizes_are_left_to_the_run():
    check(parse_onnx(UNSQUEEZE), {"x": X, "axes": [0]}, {"x": X, "axes": [2]})


def test_declared_sizes_serve_an_executor_or_a_target_that_needs_them():
    check(parse_onnx(UNSQUEEZE), {"x": X, "axes": [0]}, executor="graph")
    with registered(backend("vendor", only("ai.onnx::Unsqueeze"))):
        artifact = byoc.partition_and_build(parse_onnx(UNSQUEEZE), ["vendor"])
    assert layout(artifact)[0] == ("vendor", ["Unsqueeze"])


@pytest.mark.parametrize(("declared", "executor"), [("2, 1", "graph"), ("1, 1", "vm")])
def test_declared_sizes_are_believed_if_a_trial_gives_them(declared, executor):
    text = f"""(float[2, 3] x) => (float[] y) <float[{declared}] s> {{
        s = ai.onnx.ml.SVMRegressor <coefficients = [1.0, 2.0, 3.0], rho = [0.5],
            kernel_params = [1.0, 0.0, 1.0]> (x) y = Neg(s) }}"""
    model = parse_onnx(text, domains=DOMAINS)
    assert check(model, {"x": X}).executor == executor


def test_a_result_of_unknown_sizes_is_computed_once():
    text = """(float[n] x, int64[1] axes) => (float[?, ?] y) {
        r = ai.onnx.ml.Binarizer(x) y = Unsqueeze(r, axes) }"""
    artifact = check(parse_onnx(text, domains=DOMAINS), {"x": floats(4), "axes": [1]})
    (module,) = (module for module in artifact.modules if module.runtime == "ort")
    assert module.data.count(b'"\tUnsqueeze') == 1


SQUEEZE = """(float[n, 3, 1] x) => (float{} y, float[] other) {{
    e = Exp(x) s = Squeeze(e) other = Abs(x) r = Relu(s) flat = Reshape(r, all) y = Neg(flat) }}"""


def test_a_node_of_unknown_rank_absorbs_its_readers_until_one_has_a_rank():
    model = parse_onnx(SQUEEZE.format("[]"), all=[-1])
    artifact = check(model, {"x": floats(1, 3, 1)}, {"x": floats(2, 3, 1)})
    assert {op for ops in fallen(artifact) for op in ops} == {"Squeeze", "Relu", "Reshape"}
    assert byoc.verify(model, inputs={"x": floats(2, 3, 1)}, keep_open=True)


@pytest.mark.parametrize("declared", ["[?, ?]", "[]"], ids=["declared", "tried"])
def test_a_run_fails_if_an_output_has_another_rank(declared):
    model = parse_onnx(f"(float[n, 3] x) => (float{declared} y) {{ y = Squeeze(x) }}")
    with byoc.load(check(model, {"x": X})) as loaded:
        with pytest.raises(byoc.RunError, match=r"the shape \[3\], but was built for rank 2"):
            loaded.run({"x": X[:1]})
        assert_same(loaded.run({"x": X}), [X])


@pytest.mark.parametrize(
    "nodes",
    [
        """i = Cast <to = 7> (x) s = Cast <to = 8> (i) y = ai.onnx.ml.LabelEncoder <
            keys_strings = ["0", "1"], values_floats = [5.0, 6.0]> (s)""",
        "h = Cast <to = 16> (x) t = Transpose(h) y = Cast <to = 1> (t)",
        "rows = SplitToSequence(x) y = ConcatFromSequence <axis = 1> (rows)",
        """none = SequenceEmpty() all = Loop(two, , none) <
            body = b (int64 i, bool c, seq(float[]) s) => (bool d, seq(float[]) t) {
                d = Identity(c) t = SequenceInsert(s, x) }>
            y = ConcatFromSequence <axis = 0> (all)""",
    ],
    ids=["strings", "bfloat16", "sequence", "sequence_in_a_loop"],
)
def test_values_that_the_ir_cannot_hold_stay_inside_the_fallback(nodes):
    text = f"(float[n, 3] x) => (float[?, ?] z) {{ {nodes} z = Neg(y) }}"
    check(parse_onnx(text, domains=DOMAINS, two=2), {"x": X}, {"x": floats(5, 3)})


def four_bit_layers(count, between="Tanh(p{})"):
    """Their zero points are floats, which only the fallback takes."""
    layers = " ".join(
        f"p{i} = com.microsoft.MatMulNBits <K = 40, N = 40, bits = 4, block_size = 16>"
        f" (h{i}, w{i}, scales, zeros) h{i + 1} = {between.format(i)}"
        for i in range(count)
    )
    random = np.random.default_rng(0)
    weights = {f"w{i}": random.integers(256, size=(40, 3, 8), dtype=np.uint8) for i in range(count)}
    weights |= {"scales": floats(120) / 30, "zeros": floats(120) + 8}
    weights["dense"] = floats(40, 40) / 6
    text = f"(float[n, 40] h0) => (float[] h{count}) {{ {layers} }}"
    return parse_onnx(text, domains=DOMAINS, **weights)


def test_all_regions_share_one_thread_pool():
    model = four_bit_layers(5, between="MatMul(p{}, dense)")
    artifact, tasks = check(model, {"h0": floats(2, 40)}), Path("/proc/self/task")
    assert fallen(artifact) == [["MatMulNBits"]] * 5
    before = set(tasks.iterdir())
    with byoc.load(artifact, threads=4):
        assert len(set(tasks.iterdir()) - before) == 2 * 3  # the host's, and onnxruntime's


def test_light_work_between_many_regions_joins_them_and_a_plan_can_say_so(tmp_path):
    model, plan = four_bit_layers(5), tmp_path / "plan.json"
    artifact = check(model, {"h0": floats(2, 40)}, save_plan=plan)
    assert [(target, len(ops)) for target, ops in layout(artifact)] == [("ort", 9), ("llvm", 1)]
    assert layout(byoc.partition_and_build(model, plan=plan)) == layout(artifact)


def test_four_bit_integers_that_only_the_fallback_reads():
    text = (
        "(float[2] x) => (float[] y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
    )
    model = parse_onnx(text, 21, s=np.float32(0.5))
    model.graph.initializer.append(helper.make_tensor("z", TensorProto.INT4, (), [1]))
    check(model, {"x": np.float32([-9, 1.2])})
