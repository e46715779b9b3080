"""The example accelerator, installed with pip outside the checkout."""

import shutil
from pathlib import Path

import pytest

from support.shell import INSTALL, shell

EXAMPLE = Path(__file__).parents[2] / "examples" / "acme_npu"


@pytest.mark.slow
def test_it_installs_and_passes_its_tests(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "source")
    shutil.copy(Path(__file__).with_name("acme_npu_in_use.py"), tmp_path)
    shell(INSTALL, tmp_path / "source")
    python_path = tmp_path / "site", Path(__file__).parents[1]
    assert "skipped" not in shell("pytest -q acme_npu_in_use.py", tmp_path, *python_path)
