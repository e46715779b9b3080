"""A write that fails half-way leaves what was there before, and nothing else."""

import resource
from contextlib import contextmanager

import numpy as np
import pytest

import byoc
from byoc.export.files import write_folder
from byoc.running.inputs import write_arrays
from support.models import dense_layer

LARGE = np.zeros(4096, np.uint8)


@contextmanager
def files_of_at_most(nbytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("what", ["artifact", "arrays", "page", "export"])
def test_a_full_disk(tmp_path, what):
    (path := tmp_path / "old").write_bytes(b"whole")
    artifact = byoc.partition_and_build(dense_layer(), ["json"])
    write = {
        "artifact": lambda: artifact.save(path),
        "arrays": lambda: write_arrays(path, {"y": LARGE}),
        "page": lambda: byoc.explain(dense_layer()).save_html(path),
        "export": lambda: write_folder(tmp_path, {"old": b"new", "large": bytes(LARGE)}),
    }[what]
    with (
        pytest.raises(byoc.ByocError, match=r"cannot write .*: File too large"),
        files_of_at_most(1000),
    ):
        write()
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"old": b"whole"}
