"""A small decoder with seeded weights, as optimum spells it and as onnxruntime-genai does."""

import numpy as np

from core_ir.ops.narrow import packed_levels
from support.onnx_cases import parse_onnx

WORDS, WIDTH, HEADS, GROUPS, DEPTH = 50, 64, 4, 2, 16
STATE = {"past_key_values.*": "present.*"}
_SIGNATURE = f"""(int64[batch, length] input_ids, int64[batch, total] attention_mask,
    float[batch, {GROUPS}, past, {DEPTH}] "past_key_values.k",
    float[batch, {GROUPS}, past, {DEPTH}] "past_key_values.v")
    => (float[] logits, float[] "present.k", float[] "present.v")"""


def _weights():
    random = np.random.default_rng(0)
    weights = {
        "table": random.standard_normal((WORDS, WIDTH), "f4"),
        "gain": np.linspace(1, 2, WIDTH, dtype="f4"),
    }
    for name, columns in {"q": WIDTH, "k": GROUPS * DEPTH, "v": GROUPS * DEPTH, "o": WORDS}.items():
        levels = random.integers(16, size=(columns, 2, 32), dtype="u1")
        weights[f"w{name}"] = packed_levels(levels, 4)
        weights[f"s{name}"] = random.uniform(0.01, 0.04, (columns, 2)).astype("f4")
    angles = np.arange(400, dtype="f4")[:, None] / 2 ** np.arange(DEPTH // 2, dtype="f4")
    return weights, angles


def _product(name, x):
    columns = {"q": WIDTH, "o": WORDS}.get(name, GROUPS * DEPTH)
    attrs = f"K = {WIDTH}, N = {columns}, block_size = 32"
    return f"com.microsoft.MatMulNBits <{attrs}> ({x}, w{name}, s{name})"


def _model(body, **constants):
    return parse_onnx(f"{_SIGNATURE} {body}", 21, domains=', "com.microsoft" : 1', **constants)


def fused():
    weights, angles = _weights()
    body = f"""<int64[1] one = {{1}}, int64 axis = {{1}}> {{
        x = Gather(table, input_ids)  n = SimplifiedLayerNormalization(x, gain)
        q = {_product("q", "n")}  k = {_product("k", "n")}  v = {_product("v", "n")}
        used = ReduceSum <keepdims = 0> (attention_mask, one)  last = Sub(used, one)
        last32 = Cast <to = 6> (last)
        shape = Shape(attention_mask)  total = Gather(shape, axis)  total32 = Cast <to = 6> (total)
        y, "present.k", "present.v" = com.microsoft.GroupQueryAttention
            <num_heads = {HEADS}, kv_num_heads = {GROUPS}, do_rotary = 1>
            (q, k, v, "past_key_values.k", "past_key_values.v", last32, total32, cos, sin)
        logits = {_product("o", "y")} }}"""
    return _model(body, **weights, cos=np.cos(angles), sin=np.sin(angles))


def long_hand(**changes):
    """`changes` replaces lines, by the name of their result."""
    weights, angles = _weights()
    lines = {
        "x": "Gather(table, input_ids)",
        "square": "Mul(x, x)",
        "mean": "ReduceMean(square, back)",
        "shifted": "Add(mean, epsilon)",
        "root": "Sqrt(shifted)",
        "inverse": "Div(unit, root)",
        "unscaled": "Mul(x, inverse)",
        "n": "Mul(gain, unscaled)",
        "starts": 'Shape <start = 2, end = 3> ("past_key_values.k")',
        "start": "Squeeze(starts)",
        "lengths": "Shape <start = 1> (input_ids)",
        "ends": "Add(starts, lengths)",
        "end": "Squeeze(ends)",
        "places": "Range(start, end, step)",
        "picked": "Gather(angles, places)",
        "doubled": "Concat <axis = 1> (picked, picked)",
    }
    for name in ("Cos", "Sin"):
        lines |= {
            f"{name}_rows": f"{name}(doubled)",
            f"{name}_table": f"Unsqueeze({name}_rows, front)",
        }
    for x in "qkv":
        lines |= {x: _product(x, "n"), f"{x}_split": f"Reshape({x}, by_head)"}
        lines[f"{x}_heads"] = f"Transpose <perm = [0, 2, 1, 3]> ({x}_split)"
    for x in "qk":
        lines[f"{x}_low"] = f"Slice({x}_heads, first, half, back)"
        lines[f"{x}_high"] = f"Slice({x}_heads, half, whole, back)"
        lines[f"{x}_minus"] = f"Neg({x}_high)"
        lines[f"{x}_turned"] = f"Concat <axis = -1> ({x}_minus, {x}_low)"
        lines |= {
            f"{x}_cos": f"Mul({x}_heads, Cos_table)",
            f"{x}_sin": f"Mul({x}_turned, Sin_table)",
        }
        lines[f"{x}_new"] = f"Add({x}_cos, {x}_sin)"
    for x, new in (("k", "k_new"), ("v", "v_heads")):
        lines[f'"present.{x}"'] = f'Concat <axis = 2> ("past_key_values.{x}", {new})'
        lines[f"{x}_apart"] = f'Unsqueeze("present.{x}", two)'
        lines[f"{x}_twice"] = f"Expand({x}_apart, twice)"
        lines[f"{x}_all"] = f"Reshape({x}_twice, all_heads)"
    lines |= {
        "keys": "Range(zero, end, step)",
        "queries": "Unsqueeze(places, back)",
        "causal": "LessOrEqual(keys, queries)",
        "flags": "Cast <to = 9> (attention_mask)",
        "unpadded": "Unsqueeze(flags, middle)",
        "seen": "And(causal, unpadded)",
        "bias": "Where(seen, nothing, hidden)",
        "columns": "Transpose <perm = [0, 1, 3, 2]> (k_all)",
        "scores": "MatMul(q_new, columns)",
        "scaled": "Mul(scores, quarter)",
        "masked": "Add(scaled, bias)",
        "shares": "Softmax(masked)",
        "mixed": "MatMul(shares, v_all)",
        "by_place": "Transpose <perm = [0, 2, 1, 3]> (mixed)",
        "y": "Reshape(by_place, joined)",
        "logits": _product("o", "y"),
    }
    integers = {
        "back": [-1],
        "step": 1,
        "zero": 0,
        "first": [0],
        "two": [2],
        "front": [0, 1],
        "middle": [1, 2],
    }
    integers |= {
        "half": [DEPTH // 2],
        "whole": [DEPTH],
        "twice": [1, 1, 2, 1, 1],
        "joined": [0, 0, WIDTH],
    }
    integers |= {"by_head": [0, 0, -1, DEPTH], "all_heads": [0, HEADS, -1, DEPTH]}
    reals = {
        "epsilon": 1e-5,
        "unit": 1,
        "quarter": 0.25,
        "nothing": 0,
        "hidden": -np.inf,
        "angles": angles,
    }
    constants = {n: np.int64(x) for n, x in integers.items()} | {
        n: np.float32(x) for n, x in reals.items()
    }
    body = " ".join(f"{result} = {line}" for result, line in (lines | changes).items())
    return _model(f"{{ {body} }}", **weights, **constants)


def empty_cache(batch=1):
    return {f"past_key_values.{x}": np.zeros((batch, GROUPS, 0, DEPTH), "f4") for x in "kv"}


def steps(*lengths):
    """The other feeds of a run for each of these numbers of new tokens."""
    for end, length in zip(np.cumsum(lengths), lengths, strict=True):
        yield {
            "input_ids": np.arange(end - length, end)[None] * 7 % WORDS,
            "attention_mask": np.ones((1, end), "i8"),
        }
