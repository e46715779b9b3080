import json
import os
import subprocess
import sys
import tracemalloc
import zipfile
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import byoc
from core_ir.errors import ArtifactError
from json_runtime import load
from json_runtime.format.archive import read_archive, write_archive
from json_runtime.format.artifact import read_artifact
from json_runtime.format.constants import ConstantStore
from json_runtime.system.allocation import address_of, allocate
from support.onnx_cases import parse_onnx
from support.toy_runtime import registered, shifted_negation, weight

X = np.array([1, 1, 1, 1], np.float32)


@pytest.fixture
def path(tmp_path):
    shifted_negation().save(tmp_path / "model.byoc")
    with registered():
        yield tmp_path / "model.byoc"


def with_constants(**arrays):
    return replace(shifted_negation(), constants=ConstantStore.of({"w": X, **arrays}))


def test_a_saved_model_runs_even_after_its_file_is_replaced(path):
    with load(path) as model:
        shifted_negation(weight(values=(9, 9, 9, 9))).save(path)
        assert model.run({"x": X})[0].tolist() == [0, 1, 2, 3]
    with load(str(path)) as model:
        assert model.run({"x": X})[0].tolist() == [8, 8, 8, 8]


def test_it_is_an_ordinary_zip_with_aligned_members(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        assert archive.read("constants/0") == weight().data.tobytes()
    for member in read_archive(path).values():
        assert address_of(np.frombuffer(member, np.uint8)) % 64 == 0


def test_saving_what_was_read_gives_the_same_bytes(path, tmp_path):
    read_artifact(path).save(tmp_path / "again.byoc")
    assert (tmp_path / "again.byoc").read_bytes() == path.read_bytes()


def test_awkward_constants_survive_in_memory_and_on_disk(path):
    arrays = {
        "transposed": np.arange(600_000, dtype=np.int64).reshape(1000, 600).T,
        "broadcast": np.broadcast_to(np.float16(2), (3, 5)),
        "swapped": np.arange(3, dtype=">i4"),
        "scalar": np.array(True),
        "empty": np.zeros((0, 3), np.float32),
        "zero": np.array([0.0]),
        "minus zero": np.array([-0.0]),
        "same bytes as w": X.view(np.int16).reshape(2, 4),
    }
    artifact = with_constants(**arrays)
    assert len(artifact.constants.blobs) == len(arrays)
    artifact.save(path)
    for store in (artifact.constants, read_artifact(path).constants):
        bound = store.bind({})
        for name, array in arrays.items():
            expected = array.astype(array.dtype.name)
            np.testing.assert_array_equal(bound[name], expected, strict=True)
            assert bound[name].tobytes() == expected.tobytes()
            assert address_of(bound[name]) % 64 == 0
            assert not bound[name].flags.writeable


def test_a_constant_that_is_fit_for_kernels_is_not_copied():
    array = allocate(256)
    assert np.shares_memory(ConstantStore.of({"k": array}).bind({})["k"], array)
    assert array.flags.writeable


def test_saving_holds_no_second_copy_of_the_weights(path):
    artifact = with_constants(big=np.broadcast_to(np.arange(4096.0), (1024, 4096)))
    tracemalloc.start()
    try:
        artifact.save(path)
        assert tracemalloc.get_traced_memory()[1] < artifact.constants.nbytes / 4
    finally:
        tracemalloc.stop()


def test_every_altered_byte_and_every_truncation_is_refused(path):
    whole = path.read_bytes()
    flipped = [whole[:i] + bytes([b ^ 1 << i % 8]) + whole[i + 1 :] for i, b in enumerate(whole)]
    for damaged in [*flipped, *(whole[:i] for i in range(len(whole))), whole + b"\0"]:
        path.unlink()  # some file systems flush a file that is written over
        path.write_bytes(damaged)
        with pytest.raises(ArtifactError, match=r"cannot load .*model\.byoc"):
            read_artifact(path)


def test_damage_names_its_member(path):
    path.write_bytes(path.read_bytes().replace(weight().data.tobytes(), X.tobytes()))
    with pytest.raises(ArtifactError, match="member 'constants/0' is damaged"):
        load(path)


@pytest.mark.parametrize(
    ("member", "where", "lie", "message"),
    [
        ("manifest", ["version"], 99, "format version 99, .* upgrade byoc"),
        ("manifest", ["executor"], "warp", "needs the executor 'warp'"),
        ("manifest", ["modules"], 7, r"manifest is malformed.*\$\.modules"),
        ("manifest", ["constants", "w", "shape"], [5], r"'w' is float32\[5\], but has 16 bytes"),
        ("manifest", ["constants", "w", "shape"], [-2, -2], "malformed"),
        ("manifest", ["constants", "w", "blob"], 10**15, "no member 'constants/1'"),
        ("manifest", ["modules", 0, "constants"], ["v"], "needs the constant 'v'"),
        ("manifest", ["modules", 0, "symbols"], {"add": 3}, "two modules define the symbol"),
        ("program", ["buffers", 1, "shape"], [2], "disagree on the inputs and outputs"),
        ("program", ["arenas", "cpu"], 10**15, "disagree on the workspace"),
        ("program", ["buffers", 2, "shape"], [0, 2**62], "is too large"),
        ("program", ["arenas", "cpu"], 8, "buffer 2 .* outside the workspace"),
        ("program", ["buffers", 2, "offset"], 2, "buffer 2 .* misaligned"),
        ("program", ["buffers", 2, "shape"], ["n"], "symbolic type"),
        ("program", ["buffers", 2, "shape"], ["n +"], "is not a size"),
        ("program", ["buffers", 2, "shape"], ["-4"], "negative"),
        ("program", ["buffers", 3, "dtype"], "float64", "needs a constant 'w' of type float64"),
        ("program", ["buffers", 0, "default"], "v", "needs a constant 'v'"),
        ("program", ["instructions", 0, "buffers"], [0, 9], "buffer that does not exist"),
        ("program", ["instructions", 0, "buffers"], [0], "calls 'neg' on 1 buffers"),
        ("program", ["instructions", 0, "dims"], ["n"], "symbolic size"),
        ("program", ["instructions", 0, "kind"], "jump", "program is malformed"),
    ],
)
def test_a_whole_file_that_lies_is_refused(path, member, where, lie, message):
    forge(path, member, where, lie)
    with pytest.raises(ArtifactError, match=message):
        load(path)


@pytest.mark.parametrize(
    ("where", "lie", "message"),
    [
        (["binds"], [], "uses the size|disagree"),
        (["binds"], ["2*k"], "not distinct symbols"),
        (["operands"], [0], "If whose operands, bodies and outputs disagree"),
        (["operands"], [1, 1], "If whose operands, bodies and outputs disagree"),
        (["bodies", 0, "instructions"], [], r"hands on buffer \d+, which nothing has written"),
    ],
)
def test_control_flow_that_lies_is_refused(tmp_path, where, lie, message):
    branching().save(path := tmp_path / "model.byoc")
    forge(path, "program", ["instructions", 0, *where], lie)
    with pytest.raises(ArtifactError, match=message):
        load(path)


@cache
def branching():
    return byoc.partition_and_build(
        parse_onnx("""(bool c, float[n] x) => (float[] y) {
        y = If <
            then_branch = twice () => (float[] a) { a = Concat <axis = 0> (x, x) },
            else_branch = once () => (float[] b) { b = Neg(x) }
        > (c)
    }"""),
        ["json"],
    )


def forge(path, member, where, lie):
    members = {name: bytes(data) for name, data in read_archive(path).items()}
    inner = document = json.loads(members[f"{member}.json"])
    for key in where[:-1]:
        inner = inner[key]
    inner[where[-1]] = lie
    members[f"{member}.json"] = json.dumps(document).encode()
    write_archive(path, {name: [data] for name, data in members.items()})


def test_paths_that_are_no_artifact_are_refused(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"\x08\x09")
    (tmp_path / "pointer").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    os.mkfifo(tmp_path / "pipe")
    cases = {"absent": "No such file", ".": "Is a directory", "model.onnx": "not a byoc artifact"}
    cases |= {"pointer": "but a Git LFS pointer", "pipe": "not a regular file", "\0": "null char"}
    for name, message in cases.items():
        with pytest.raises(ArtifactError, match=message):
            load(tmp_path / name)
    for name in (".", "absent/model.byoc"):
        with pytest.raises(ArtifactError, match="cannot write"):
            shifted_negation().save(tmp_path / name)


def test_an_interrupted_save_leaves_the_old_file_and_nothing_else(path):
    def interrupted():
        yield b"half"
        raise KeyboardInterrupt

    before = path.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        write_archive(path, {"member": interrupted()})
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_saving_over_a_file_keeps_its_permissions(path):
    path.chmod(0o600)
    shifted_negation().save(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_the_runtime_imports_no_compiler():
    code = "import sys, json_runtime; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "json_runtime.execute.model" in imported
    assert not {"onnx", "byoc", "core_ir.graph"} & set(imported)
