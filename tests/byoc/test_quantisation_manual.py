"""The examples of docs/quantisation.md run, in order."""

import re
from pathlib import Path

import onnx

from support.quantised import residual_network

MANUAL = Path(__file__).parents[2] / "docs" / "quantisation.md"


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(residual_network()[0], "net.onnx")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.S):
        exec(example, names)
    assert any(name.startswith("multipliers#") for name in names["artifact"].report.constants)
