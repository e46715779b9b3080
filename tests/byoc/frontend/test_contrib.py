"""onnxruntime's transformer ops and block-quantised ops, beside onnxruntime."""

import json
import math

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import byoc
from byoc.frontend.export import to_onnx
from byoc.frontend.importer import import_onnx
from core_ir.errors import InputError, ModelError, UnsupportedError
from core_ir.evaluate import evaluate
from core_ir.pattern import op, value
from support.backends import backend, layout, registered
from support.onnx_cases import run_in_onnxruntime

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype("f4")


def levels(*shape):
    return RANDOM.integers(256, size=shape, dtype="u1")


def nibbles(kind, *shape):
    values = RANDOM.integers(16, size=shape) - 8 * (kind == TensorProto.INT4)
    return helper.make_tensor("", kind, shape, values)


def case(op_type, *inputs, outputs="y", **attrs):
    """A model of one node, and its feeds. The first input is fed, and so is each list."""
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    domain = "" if op_type == "SimplifiedLayerNormalization" else "com.microsoft"
    node = helper.make_node(op_type, names, outputs.split(","), "node", domain=domain, **attrs)
    graph, feeds = helper.make_graph([node], "g", [], []), {}
    for name, x in zip(names, inputs, strict=True):
        if isinstance(x, list) or (name == "x0" and op_type != "GatherBlockQuantized"):
            array = feeds[name] = np.asarray(x[0] if isinstance(x, list) else x)
            code = helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(helper.make_tensor_value_info(name, code, array.shape))
        elif name:
            tensor = x if isinstance(x, TensorProto) else numpy_helper.from_array(np.asarray(x))
            graph.initializer.append(tensor)
            graph.initializer[-1].name = name
    graph.output.extend(helper.make_empty_tensor_value_info(y) for y in node.output if y)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), feeds


def grouped(queries, past, lengths, total, *others, is_packed=False, **attrs):
    batch = len(lengths)
    parts = [floats(batch, queries, 16 * heads) for heads in (4, 2, 2)]
    q, k, v = (np.concatenate(parts, 2), None, None) if is_packed else parts
    caches = ([floats(batch, 2, past, 16)] for _ in range(2))
    for_lengths = [np.int32(lengths) - 1], [np.int32(total)]
    operands = q, k, v, *caches, *for_lengths, *others
    return case(
        "GroupQueryAttention", *operands, outputs="y,k,v", num_heads=4, kv_num_heads=2, **attrs
    )


def n_bits(*others, bits=4, **attrs):
    operands = floats(3, 40), levels(5, 3, 2 * bits), floats(15), *others
    return case("MatMulNBits", *operands, K=40, N=5, bits=bits, block_size=16, **attrs)


X, ROW, IDS = floats(2, 3, 16), floats(16), np.int32([[1, 0, 3], [2, 2, 1]])
MASK, ANGLES = np.int32([[1, 1, 1], [1, 1, 0]]), (floats(9, 8), floats(9, 8))
WORDS, PLACES, SEGMENTS = floats(4, 16), floats(5, 16), floats(4, 16)
PROJECTION, PASTS = (floats(16, 48) / 4, floats(48)), ([floats(2, 2, 4, 8)], [floats(2, 2, 4, 8)])
CASES = {
    "Gelu": case("Gelu", X),
    "BiasGelu": case("BiasGelu", X, ROW),
    "FastGelu": case("FastGelu", X, ROW),
    "QuickGelu": case("QuickGelu", X),
    "RMS": case("SimplifiedLayerNormalization", X, floats(3, 16), axis=1, epsilon=0.5),
    "skip": case("SkipLayerNormalization", X, X[0], ROW, -ROW, ROW, outputs="y,,,sum"),
    "skip RMS": case("SkipSimplifiedLayerNormalization", X, [X], ROW, ROW, outputs="y,,,sum"),
    "embed": case(
        "EmbedLayerNormalization",
        IDS,
        IDS[::-1],
        WORDS,
        PLACES,
        SEGMENTS,
        ROW,
        -ROW,
        [MASK],
        outputs="y,n,sum",
    ),
    "embed at": case(
        "EmbedLayerNormalization",
        IDS,
        None,
        WORDS,
        PLACES,
        None,
        ROW,
        ROW,
        None,
        IDS[:1],
        outputs="y,n",
    ),
    "rotary": case("RotaryEmbedding", X, [np.int64(IDS)], floats(9, 4), floats(9, 4)),
    "rotary from": case(
        "RotaryEmbedding", floats(2, 2, 3, 16), [np.int64([4])], *ANGLES, interleaved=1
    ),
    "rotary part": case(
        "RotaryEmbedding",
        X,
        np.int64(IDS),
        floats(9, 2),
        floats(9, 2),
        num_heads=2,
        rotary_embedding_dim=4,
    ),
    "lengths": case("Attention", X, *PROJECTION, [np.int32([3, 2])], num_heads=2),
    "widths": case(
        "Attention",
        X,
        *PROJECTION,
        [MASK],
        None,
        floats(1, 2, 3, 3),
        num_heads=2,
        qkv_hidden_sizes=[12, 12, 24],
        scale=0.2,
    ),
    "past": case(
        "Attention",
        X,
        *PROJECTION,
        None,
        [floats(2, 2, 2, 4, 8)],
        outputs="y,present",
        num_heads=2,
        unidirectional=1,
    ),
    "cross": case(
        "MultiHeadAttention", X, floats(2, 5, 16), floats(2, 5, 8), floats(40), num_heads=2
    ),
    "heads apart": case("MultiHeadAttention", X, *PASTS, num_heads=2),
    "mask by query": case(
        "MultiHeadAttention", X, X, X, None, [np.int32([np.tri(3)] * 2)], num_heads=2
    ),
    "cache": case(
        "MultiHeadAttention",
        X,
        X,
        X,
        None,
        None,
        None,
        *PASTS,
        outputs="y,k,v",
        num_heads=2,
        unidirectional=1,
    ),
    "padded prompt": grouped(6, 0, [6, 2], 6, *ANGLES, do_rotary=1, is_packed=True),
    "token": grouped(1, 4, [5, 5], 5, *ANGLES, do_rotary=1, rotary_interleaved=1, scale=0.4),
    "window": grouped(5, 2, [7], 7, local_window_size=3),
    "bias": grouped(2, 3, [5], 5, *ANGLES, [np.int64([[7, 2]])], floats(1, 4, 2, 5), do_rotary=1),
    "not causal": grouped(3, 0, [3], 3, causal=0),
    "4 bits": n_bits(),
    "4 bits with zeros and a bias": n_bits(levels(10), None, floats(5)),
    "8 bits": n_bits(levels(15), bits=8),
    "2 bits": n_bits(bits=2),
    "bytes": case(
        "GatherBlockQuantized", levels(4, 24), [IDS], floats(4, 3), levels(4, 2), block_size=16
    ),
    "symmetric bytes": case(
        "GatherBlockQuantized", levels(4, 24), [IDS], floats(4, 2), bits=8, block_size=16
    ),
    "int4": case(
        "GatherBlockQuantized",
        nibbles(TensorProto.INT4, 4, 21),
        [IDS],
        floats(4, 2),
        nibbles(TensorProto.INT4, 4, 2),
        block_size=16,
    ),
    "uint4": case(
        "GatherBlockQuantized",
        nibbles(TensorProto.UINT4, 4, 32),
        [IDS],
        floats(4, 2),
        block_size=16,
    ),
}


def assert_close(outputs, expected):
    for got, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-5 * np.abs(wanted).max(), strict=True)


def run(model, feeds, **options):
    artifact = byoc.partition_and_build(model, **options)
    with byoc.load(artifact) as loaded:
        return loaded.run(feeds), artifact


@pytest.mark.parametrize("name", CASES)
def test_each_form_means_what_it_does_in_onnxruntime(name):
    model, feeds = CASES[name]
    assert_close(evaluate(import_onnx(model), feeds), run_in_onnxruntime(model, feeds))


@pytest.mark.parametrize("name", ["padded prompt", "4 bits with zeros and a bias", "int4"])
@pytest.mark.parametrize("targets", [[], ["json"]])
def test_they_build_with_no_fallback(name, targets):
    assert_close(
        run(*CASES[name], targets=targets, fallback=None)[0], run_in_onnxruntime(*CASES[name])
    )


@pytest.mark.parametrize("name", ["cache", "4 bits with zeros and a bias", "2 bits", "int4"])
def test_what_they_become_can_be_written_in_onnx_ops(name):
    model, feeds = CASES[name]
    written, _ = to_onnx(import_onnx(model).main, embed_up_to=math.inf)
    assert {node.domain for node in written.graph.node} == {""}
    assert_close(run_in_onnxruntime(written, feeds), run_in_onnxruntime(model, feeds))


@pytest.mark.parametrize("open_input", [None, 0, 1])
@pytest.mark.parametrize("mask", [[3, 2], [3, 2, 1, 0]])
def test_a_mask_of_ends_may_have_starts_too(mask, open_input):
    model, feeds = case("Attention", X, *PROJECTION, [np.int32(mask)], num_heads=2)
    if open_input is not None:
        model.graph.input[open_input].type.tensor_type.shape.dim[0].dim_param = "n"
    assert_close(evaluate(import_onnx(model), feeds), run_in_onnxruntime(model, feeds))


def test_a_mask_of_neither_length_is_refused():
    model, feeds = case("Attention", X, *PROJECTION, [np.int32([3, 2, 1])], num_heads=2)
    with pytest.raises(UnsupportedError, match="its mask"):
        run(model, feeds, fallback=None)
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "n"
    with pytest.raises(InputError, match="n is 3"):
        run(model, feeds, fallback=None)


def test_a_filter_value_that_float16_cannot_hold_stays_finite():
    x, hidden = X.astype("f2"), [np.zeros_like(MASK)]
    model, feeds = case(
        "MultiHeadAttention", x, x, x, None, hidden, num_heads=2, mask_filter_value=-3e38
    )
    assert np.isfinite(evaluate(import_onnx(model), feeds)[0]).all()


def test_activations_are_rounded_only_where_the_file_allows_it():
    def rounds(level):
        (node,) = import_onnx(n_bits(accuracy_level=level)[0]).main.nodes
        return node.attrs["rounds_activations"]

    assert list(map(rounds, range(5))) == [False] * 4 + [True]


@pytest.mark.parametrize(("past", "lengths", "total"), [(4, [5, 3], 5), (7, [3, 2], 3)])
def test_each_batch_writes_its_cache_at_its_own_length(past, lengths, total):
    model, feeds = grouped(1, past, lengths, total, *ANGLES, do_rotary=1)
    (y, *caches), (wanted, *wanted_caches) = run(model, feeds)[0], run_in_onnxruntime(model, feeds)
    assert_close([y], [wanted])
    for batch, length in enumerate(lengths):
        assert_close(*([c[batch, :, :length] for c in each] for each in (caches, wanted_caches)))


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (grouped(2, 0, [2], 2, softcap=2.0), "'softcap'"),
        (grouped(2, 0, [2], 2, None, None, None, None, floats(4)), "'head_sink'"),
        (n_bits(floats(15)), "zero points are float32"),
        (
            case("RotaryEmbedding", X, np.int64(IDS), *ANGLES, num_heads=1, rotary_embedding_dim=4),
            "'rotary_embedding_dim'",
        ),
        (case("SkipLayerNormalization", X, X, ROW, outputs="y,mean"), "'mean' is read"),
    ],
)
def test_an_option_that_we_lack_goes_to_the_fallback_by_name(use, reason):
    with pytest.raises(UnsupportedError, match=reason):
        run(*use, fallback=None)
    if "mean" not in reason:  # onnxruntime does not compute it either
        with pytest.warns(UserWarning, match="the fallback"):
            assert_close(run(*use)[0], run_in_onnxruntime(*use))


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (case("QuickGelu", X, alpha=1.0, beta=2.0), UnsupportedError, "attribute 'beta'"),
        (case("QuickGelu", X, ROW), UnsupportedError, "input number 1"),
        (case("QuickGelu", X, alpha="big"), ModelError, "'alpha' must be of type float"),
        (case("Attention", X, *PROJECTION), ModelError, "'num_heads' is missing"),
        (case("EmbedLayerNormalization", IDS), ModelError, "is missing"),
        (n_bits(levels(9)), ModelError, "element counts"),
    ],
)
def test_a_node_that_is_not_understood_is_refused(use, error, message):
    with pytest.raises(error, match=message):
        run(*use, fallback=None)


def test_a_target_that_names_an_op_gets_it_as_the_file_has_it():
    pattern = op("com.microsoft::BiasGelu", value("x"), value("bias"))
    with registered(backend("acme", byoc.Rule("gelu", pattern))):
        artifact = byoc.partition_and_build(CASES["BiasGelu"][0], ["acme"])
    (fused,) = artifact.lowered["acme"].regions[0].nodes
    assert [node.op for node in fused.bodies[0].nodes] == ["com.microsoft::BiasGelu"]


def test_a_plan_that_gives_an_op_to_the_fallback_still_holds(tmp_path):
    plan = {"version": 1, "host": "llvm", "parts": [{"nodes": {"node": "ort"}}]}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    with pytest.warns(UserWarning, match="the fallback"):
        outputs, artifact = run(*CASES["4 bits"], plan=tmp_path / "plan.json")
    assert layout(artifact) == [("ort", ["MatMulNBits"])]
    assert_close(outputs, run_in_onnxruntime(*CASES["4 bits"]))
