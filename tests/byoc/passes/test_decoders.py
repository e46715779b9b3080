"""A decoder becomes the same few ops, however its file spells them."""

import json
from collections import Counter

import numpy as np
import pytest
from onnx import TensorProto, helper

import byoc
from byoc.driver import configure
from byoc.passes.decoders import DECODER_OPS
from core_ir.errors import ByocError, RunError
from core_ir.evaluate import evaluate
from support import decoders
from support.backends import backend, only, registered
from support.onnx_cases import parse_onnx, run_in_onnxruntime

SPELLINGS = pytest.mark.parametrize("spelling", [decoders.fused, decoders.long_hand])
WHOLE = {"RMSNormalization": 1, "RotaryEmbedding": 2, "GroupQueryAttention": 1, "MatMulNBits": 4}


def simplified(model, *targets, **options):
    return configure(targets, **options).read(model)


def decoder_ops(nodes):
    return Counter(node.op for node in nodes if node.op in DECODER_OPS)


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, atol=1e-5 * np.abs(wanted).max(), strict=True)


def assert_generates_the_same(model, run, steps, batch=1):
    cache = decoders.empty_cache(batch)
    for feeds in steps:
        logits, *presents = run_in_onnxruntime(model, feeds | cache)
        assert_close(run(feeds, cache), logits)
        cache = dict(zip(cache, presents, strict=True))


@SPELLINGS
def test_both_spellings_become_the_same_ops(spelling):
    nodes = simplified(spelling()).main.nodes
    assert decoder_ops(nodes) == WHOLE
    (attention,) = (node for node in nodes if node.op == "GroupQueryAttention")
    assert attention.attrs["is_causal"]
    assert attention.inputs[1].shape[1] == decoders.GROUPS
    assert attention.inputs[3] is None or attention.inputs[3].shape[2] == 1


@SPELLINGS
@pytest.mark.parametrize("executor", ["vm", "debug"])
def test_it_generates_with_its_cache_updated_in_place(spelling, executor):
    artifact = byoc.partition_and_build(
        spelling(), state=decoders.STATE, fallback=None, executor=executor
    )
    assert [pair.in_place for pair in artifact.program.states] == [True, True]
    with byoc.load(artifact) as model:
        state = model.new_state()
        steps = decoders.steps(37, 1, 1, 3, 100, 1)
        assert_generates_the_same(
            spelling(), lambda feeds, _: model.run(feeds, state=state)[0], steps
        )


@pytest.mark.parametrize("executor", ["vm", "debug"])
def test_a_padded_batch_goes_on_from_each_own_length_and_a_bad_mask_changes_nothing(executor):
    def step(new, total, second):
        mask = np.int64([[1] * total, [1] * second + [0] * (total - second)])
        return {"input_ids": np.arange(2 * new).reshape(2, new) + total, "attention_mask": mask}

    artifact = byoc.partition_and_build(decoders.fused(), state=decoders.STATE, executor=executor)
    with byoc.load(artifact) as model:
        state = model.new_state()

        def run(feeds, _):
            before = dict(state)
            if before["past_key_values.k"].size:
                with pytest.raises(RunError, match="does not fit"):
                    model.run(
                        feeds | {"attention_mask": feeds["attention_mask"] + np.int64([[0], [1]])},
                        state=state,
                    )
                np.testing.assert_equal(dict(state), before)
            return model.run(feeds, state=state)[0]

        steps = [step(6, 6, 2), step(1, 7, 3), step(1, 8, 4)]
        assert_generates_the_same(decoders.fused(), run, steps, batch=2)


@SPELLINGS
def test_a_json_backend_gets_every_product_and_attention(spelling):
    target = "json:ops=MatMulNBits+GroupQueryAttention"
    artifact = byoc.partition_and_build(spelling(), [target], state=decoders.STATE, fallback=None)
    taken = Counter(n.op for region in artifact.lowered["json"].regions for n in region.nodes)
    assert taken == {"MatMulNBits": 4, "GroupQueryAttention": 1}
    with byoc.load(artifact) as model:
        state = model.new_state()
        assert_generates_the_same(
            spelling(), lambda feeds, _: model.run(feeds, state=state)[0], decoders.steps(5, 1)
        )


@SPELLINGS
def test_a_backend_that_knows_only_plain_attention_still_gets_it(spelling):
    with registered(backend("acme", only("Attention"))):
        artifact = byoc.partition_and_build(spelling(), ["acme"], fallback=None)
        assert [n.op for region in artifact.lowered["acme"].regions for n in region.nodes] == [
            "Attention"
        ]
        with byoc.load(artifact) as model:
            assert_generates_the_same(
                spelling(), lambda feeds, cache: model.run(feeds | cache)[0], decoders.steps(5, 2)
            )


def test_an_idiom_stays_long_hand_for_a_target_that_takes_a_part_of_it():
    nodes = simplified(decoders.long_hand(), "json:ops=Sqrt").main.nodes
    assert decoder_ops(nodes) == {op: n for op, n in WHOLE.items() if op != "RMSNormalization"}


def test_an_idiom_stays_long_hand_for_a_plan_that_divides_it(tmp_path):
    path = tmp_path / "plan.json"
    byoc.partition_and_build(decoders.long_hand(), ["json:ops=Sqrt+Neg+Expand"], save_plan=path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"targets": ["json"]}))
    artifact = byoc.partition_and_build(decoders.long_hand(), plan=path)
    taken = {n.op for region in artifact.lowered["json"].regions for n in region.nodes}
    assert taken >= {"Sqrt", "Neg", "Expand"}
    assert taken.isdisjoint({"Mul", "MatMul", "Attention", *DECODER_OPS})


@pytest.mark.parametrize(
    ("changes", "missing"),
    [
        ({"inverse": "Div(quarter, root)"}, "RMSNormalization"),
        ({"mean": "ReduceMean(square, middle)"}, "RMSNormalization"),
        (
            {"doubled": "Concat <axis = 1> (picked, other)", "other": "Neg(picked)"},
            "RotaryEmbedding",
        ),
        ({"causal": "Less(keys, queries)", "bias": "Where(seen, nothing, unit)"}, "is_causal"),
        ({"causal": "LessOrEqual(queries, keys)"}, "is_causal"),
        (
            {
                "queries": "Unsqueeze(early, back)",
                "early": "Range(zero, count, step)",
                "count": "Squeeze(lengths)",
            },
            "is_causal",
        ),
    ],
)
def test_what_only_resembles_an_idiom_is_left(changes, missing):
    model = decoders.long_hand(**changes)
    module = simplified(model)
    assert not any(node.op == missing or node.attrs.get(missing) for node in module.main.nodes)
    assert_generates_the_same(
        model, lambda feeds, cache: evaluate(module, feeds | cache)[0], decoders.steps(3, 2)
    )


def rotation(x, table, repeats=2):
    """A long-hand rotary embedding of `x`, by a constant whose rows each repeat some angles."""
    text = f"""(float{list(x.shape)} x, int64[1, 1, 3] at) => (float[] y) {{
        angles = {table}
        low = Slice(x, start, half, axis)  high = Slice(x, half, end, axis)  minus = Neg(high)
        turned = Concat <axis = 3> (minus, low)
        a = Mul(x, angles)  b = Mul(turned, angles)  y = Add(a, b) }}"""
    rows = np.tile(np.arange(24 // repeats, dtype="f4").reshape(3, -1), repeats)
    spans = {"start": 0, "half": 4, "end": 8, "axis": 3}
    constants = {name: np.int64([n]) for name, n in spans.items()}
    model = parse_onnx(text, 21, rows=rows if "at" in table else rows[None, None], **constants)
    return model, {"x": x, "at": np.int64([[[2, 0, 1]]])}


@pytest.mark.parametrize("table", ["Identity(rows)", "Gather(rows, at)"])
def test_a_table_whose_halves_were_found_equal_cannot_be_replaced(table):
    model, _ = rotation(np.ones((1, 2, 3, 8), "f4"), table)
    assert decoder_ops(simplified(model).main.nodes) == {"RotaryEmbedding": 1}
    artifact = byoc.partition_and_build(model)
    rows = np.zeros(artifact.report.constants["rows"].shape, "f4")
    with pytest.raises(ByocError, match="cannot be replaced"):
        byoc.load(artifact, constants={"rows": rows})


@pytest.mark.parametrize(("places", "repeats"), [(1, 2), (3, 1)])
def test_a_table_that_stretches_the_input_or_has_unequal_halves_is_left(places, repeats):
    x = np.arange(16 * places, dtype="f4").reshape(1, 2, places, 8)
    model, feeds = rotation(x, "Gather(rows, at)", repeats)
    assert_close(evaluate(simplified(model), feeds)[0], run_in_onnxruntime(model, feeds)[0])


def test_key_heads_that_take_turns_are_no_groups():
    model = decoders.long_hand(
        **{f"{x}_apart": f'Unsqueeze("present.{x}", second)' for x in "kv"},
        **{f"{x}_twice": f"Expand({x}_apart, in_turn)" for x in "kv"},
        second="Constant <value_ints = [1]> ()",
        in_turn="Constant <value_ints = [1, 2, 1, 1, 1]> ()",
    )
    module = simplified(model)
    assert_generates_the_same(
        model, lambda feeds, cache: evaluate(module, feeds | cache)[0], decoders.steps(3, 2)
    )


@pytest.mark.parametrize(("depth", "columns"), [(0, 7), (16, 0)])
def test_dequantised_blocks_that_are_empty(depth, columns):
    text = f"""(float[3, {depth}] x) => (float[] y) {{
        real = DequantizeLinear <axis = 0, block_size = 16> (w, s)  y = MatMul(x, real) }}"""
    weights = {"w": np.ones((depth, columns), "i1"), "s": np.ones((depth // 16, columns), "f4")}
    (y,) = evaluate(simplified(parse_onnx(text, 21, **weights)), {"x": np.ones((3, depth), "f4")})
    np.testing.assert_array_equal(y, np.zeros((3, columns), "f4"), strict=True)


@pytest.mark.parametrize(
    ("kind", "span", "has_zeros", "axis", "bits"),
    [
        (TensorProto.INT4, (-8, 8), False, 0, 4),
        (TensorProto.UINT4, (0, 16), True, 1, 4),
        (TensorProto.INT8, (-128, 128), True, 0, 8),
        (TensorProto.UINT8, (0, 256), False, 0, 8),
        (TensorProto.INT8, (-2, 2), False, 1, 2),
    ],
)
def test_dequantised_blocks_before_a_product(kind, span, has_zeros, axis, bits):
    random, order = np.random.default_rng(0), 1 - 2 * axis
    text = f"""(float[3, 40] x) => (float[] y) {{
        real = DequantizeLinear <axis = {axis}, block_size = 16> (w, s{", z" * has_zeros})
        matrix = {["Identity", "Transpose"][axis]}(real)  y = MatMul(x, matrix) }}"""
    model = parse_onnx(text, 21, s=random.standard_normal((3, 7)[::order], "f4"))
    for name, shape in [("w", (40, 7)), ("z", (3, 7))][: 1 + has_zeros]:
        values = random.integers(*span, shape[::order])
        model.graph.initializer.append(helper.make_tensor(name, kind, values.shape, values))
    (node,) = (module := simplified(model)).main.nodes
    assert (node.op, node.attrs["bits"]) == ("MatMulNBits", bits)
    feeds = {"x": random.standard_normal((3, 40), "f4")}
    assert_close(evaluate(module, feeds)[0], run_in_onnxruntime(model, feeds)[0])
