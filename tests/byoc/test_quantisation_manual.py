"""The examples of docs/quantisation.md run, in order."""

import re
from pathlib import Path

import onnx

import byoc
from byoc.driver import configure
from core_ir.pattern import matches
from support.backends import TextBackend, registered
from support.quantised import Qdq, residual_network

MANUAL = Path(__file__).parents[2] / "docs" / "quantisation.md"


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(residual_network()[0], "net.onnx")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.S):
        exec(example, names)
    assert any(name.startswith("multipliers#") for name in names["artifact"].report.constants)

    class Completed(names["Npu"], TextBackend):
        def codegen(self, module):
            super().codegen(module)
            return TextBackend.codegen(self, module)

    with registered(Completed):
        result = byoc.verify("net.onnx", ["npu"])
    assert result.passed
    assert "npu" in {region.target for region in result.regions}

    m = Qdq()
    x = m.input(4)
    main = configure().read(m.model(m.quantise(m.add("Elu", x)), m.add("Exp", x))).main
    assert any(matches(names["elu"], main, node) for node in main.nodes)
