import ctypes
import dataclasses
from pathlib import Path

import pytest

from byoc.codegen.c import Library, compile_library
from core_ir.errors import ArtifactError
from json_runtime.plugin.shared_library import BINARY, SharedLibrary, bundle


@pytest.fixture
def counter(tmp_path):
    def compiled(start, *link_flags):
        # libc has a `rand` too, which the library's own call must not reach.
        code = f"int rand(void) {{ static int n = {start}; return n++; }}"
        (tmp_path / "counter.c").write_text(f"{code}\nint next(void) {{ return rand(); }}\n")
        library = Library(sources=[tmp_path / "counter.c"], link_flags=link_flags)
        return compile_library(library, "shared_library")

    return compiled


def next_of(library):
    return ctypes.CFUNCTYPE(ctypes.c_int)(library.address("next"))()


def test_each_load_has_its_own_data_and_leaves_nothing(counter):
    module = counter(5)
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    a, b = SharedLibrary(module), SharedLibrary(module)
    assert [next_of(a), next_of(a), next_of(b)] == [5, 6, 5]
    a.close()
    b.close()
    assert len(list(Path("/proc/self/fd").iterdir())) <= descriptors


def test_a_library_that_cannot_be_unloaded_is_not_taken_for_the_next(counter):
    for module, start in [(counter(1, "-Wl,-z,nodelete"), 1), (counter(20), 20)]:
        library = SharedLibrary(module)
        assert next_of(library) == start
        library.close()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cpu_features": ("sparc",)}, "compiled for sparc, and this machine is"),
        ({"data": bundle({BINARY: b"not machine code"})}, "cannot load the artifact's compiled C"),
    ],
)
def test_a_binary_that_cannot_run_here_is_refused(counter, change, message):
    with pytest.raises(ArtifactError, match=message):
        SharedLibrary(dataclasses.replace(counter(0), **change))
