"""Temporary files that a killed writer leaves, and systems other than Linux."""

import os
import subprocess
import sys

import pytest

from json_runtime.system.files import replacing


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_killed_writers_file_is_removed_and_a_live_ones_kept(tmp_path):
    (tmp_path / ".byoc-mine.tmp").touch()
    if (child := os.fork()) == 0:
        with replacing(tmp_path / "killed"):
            os._exit(0)
    os.waitpid(child, 0)
    assert len(list(tmp_path.iterdir())) == 2
    with replacing(tmp_path / "slow") as slow, replacing(tmp_path / "quick"):
        slow.write(b"whole")
    assert {path.name for path in tmp_path.iterdir()} == {".byoc-mine.tmp", "slow", "quick"}
    assert (tmp_path / "slow").read_bytes() == b"whole"


@pytest.mark.parametrize(
    ("statement", "lines"), [("import byoc.cli", slice(None)), ("byoc.load", slice(-1, None))]
)
def test_another_system_is_told_that_byoc_needs_linux(statement, lines):
    code = f"import sys, byoc, click, numpy; sys.platform = 'darwin'; {statement}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    (message,) = done.stderr.splitlines()[lines]
    assert "byoc needs Linux, and this system is darwin" in message
