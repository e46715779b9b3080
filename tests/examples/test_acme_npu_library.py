"""The example accelerator inside an exported library."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from byoc.frontend import import_onnx
from byoc.testing.library import binding_of
from core_ir.evaluate import evaluate
from support.library import needs_tools, printed_values, run_example_by_cmake
from support.quantised import assert_nearly_same, residual_network
from support.shell import INSTALL, shell

EXAMPLE = Path(__file__).parents[2] / "examples" / "acme_npu"


@pytest.mark.slow
@needs_tools("cmake")
def test_it_runs_in_a_program_that_cmake_builds(tmp_path):
    model, feeds = residual_network()
    onnx.save(model, tmp_path / "model.onnx")
    shell(INSTALL, shutil.copytree(EXAMPLE, tmp_path / "source"))
    script = """byoc build model.onnx -t acme_npu -o model.byoc --json
        byoc export-lib model.byoc --name net -o net >&2
        byoc export-lib model.byoc --name net -o small --device acme_npu:kilobytes=9 >&2"""
    report = json.loads(shell(script, tmp_path, tmp_path / "site"))
    assert "acme_npu" in {region["device"] for region in report["regions"]}

    module, zeros = import_onnx(model), {name: np.zeros_like(x) for name, x in feeds.items()}
    printed = printed_values(run_example_by_cmake(tmp_path / "net"))
    np.testing.assert_allclose(printed, evaluate(module, zeros)[0].flat[:8], atol=1)
    with binding_of(tmp_path / "net/net.py").Model() as library:
        for _ in range(2):
            assert_nearly_same(library.run(feeds), evaluate(module, feeds))
    with pytest.raises(
        RuntimeError, match="'acme_npu' failed to allocate: the NPU's memory is full"
    ):
        binding_of(tmp_path / "small/net.py").Model()
