"""The two examples that generate with a language model, beside onnxruntime."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import byoc
from support import decoders
from support.library import compiled, needs_tools, output_of
from support.onnx_cases import run_in_onnxruntime

EXAMPLES = Path(__file__).parents[2] / "examples"
PROMPT = [3, 14, 15, 9, 26]


@pytest.fixture(scope="module")
def expected():
    ids = list(PROMPT)
    for _ in range(6):
        feeds = {"input_ids": np.int64([ids]), "attention_mask": np.ones((1, len(ids)), "i8")}
        logits, *_ = run_in_onnxruntime(decoders.fused(), feeds | decoders.empty_cache())
        ids.append(int(logits[0, -1].argmax()))
    assert len(set(ids[len(PROMPT) :])) > 1
    return ids


def test_in_python(expected, tmp_path):
    command = sys.executable, EXAMPLES / "generate.py", tmp_path, "w3 w14 w15 w9 w26", "--tokens", 6
    assert "tokenizer.json" in output_of(*command, status=1)
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(decoders.WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    onnx.save(decoders.fused(), tmp_path / "model.onnx")
    assert output_of(*command).split() == [f"w{n}" for n in expected]


@needs_tools("cc", "objcopy")
def test_in_c(expected, tmp_path):
    byoc.export_lib(decoders.fused(), tmp_path, name="net", state=decoders.STATE)
    command = compiled(EXAMPLES / "generate.c", tmp_path), tmp_path / "net.weights", 6
    assert list(map(int, output_of(*command, *PROMPT).split())) == expected[len(PROMPT) :]
    assert "out of range" in output_of(*command, decoders.WORDS, status=1)
