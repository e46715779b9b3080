import gzip
import io
import os
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array

import byoc
from byoc.frontend import import_onnx
from core_ir.errors import ModelError
from support.onnx_cases import parse_onnx

W = np.arange(6, dtype=np.float32)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:3f2a\nsize 24\n"


def scaling():
    return parse_onnx("(float[6] x) => (float[6] y) { y = Mul(x, w) }", w=W)


def saved(folder, location="w.data", **entries):
    """A model in `folder`, whose weight is said to be in `location`."""
    model = scaling()
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_mapped_and_not_copied(tmp_path):
    (tmp_path / "w.data").write_bytes(b"abc" + W.tobytes())
    weight = import_onnx(saved(tmp_path, offset=3, length=24)).constants["w"].data
    np.testing.assert_array_equal(weight, W)
    with (tmp_path / "w.data").open("r+b") as file:
        file.write(bytes(27))
    assert not weight.any()


def test_a_length_of_zero_stands_for_the_whole_tensor(tmp_path):
    (tmp_path / "w.data").write_bytes(W.tobytes())
    np.testing.assert_array_equal(import_onnx(saved(tmp_path, length=0)).constants["w"].data, W)


def test_a_model_and_its_data_may_be_links_into_one_folder(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to(saved(blobs))
    (blobs / "3f2a").write_bytes(W.tobytes())
    (snapshot / "w.data").symlink_to(blobs / "3f2a")
    np.testing.assert_array_equal(import_onnx(snapshot / "model.onnx").constants["w"].data, W)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_data_outside_the_folder_is_refused(tmp_path, way):
    (outside := tmp_path / "w.data").write_bytes(W.tobytes())
    location = {"relative": "../w.data", "absolute": outside, "link": "link"}[way]
    path = saved(tmp_path / "model", location)
    (path.parent / "link").symlink_to(outside)
    with pytest.raises(ModelError, match=r"the tensor 'w'.*outside the model's folder"):
        import_onnx(path)


@pytest.mark.parametrize(
    ("size", "entries", "message"),
    [
        (24, {"location": "other.data"}, "other.data, is missing"),
        (0, {}, "bytes 0 to 24 of 'w.data', which has 0"),
        (24, {"offset": 4}, "bytes 4 to 28"),
        (48, {"offset": -24}, "bytes -24 to 0"),
        (24, {"length": 20}, r"not that of a float32\[6\]"),
        (24, {"offset": "four"}, "four"),
    ],
)
def test_data_that_is_missing_or_short_is_refused(tmp_path, size, entries, message):
    (tmp_path / "w.data").write_bytes(bytes(size))
    with pytest.raises(ModelError, match=f"the tensor 'w'.*{message}"):
        import_onnx(saved(tmp_path, **entries))


def test_a_proto_has_no_folder_to_find_its_data_in(tmp_path):
    with pytest.raises(ModelError, match="pass the model's path"):
        import_onnx(onnx.load(saved(tmp_path), load_external_data=False))


def test_bytes_that_disagree_with_their_shape_are_refused():
    model = scaling()
    model.graph.initializer[0].raw_data = bytes(20)
    with pytest.raises(ModelError, match=r"'w': its data is not that of a float32\[6\].* size 5"):
        import_onnx(model)


def with_sparse_weight(indices, dims=(1, 6)):
    model = scaling()
    del model.graph.initializer[:]
    values, indices = from_array(W[4:], "w"), from_array(np.array(indices))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, dims))
    return model


@pytest.mark.parametrize("indices", [[1, 3], [[0, 1], [0, 3]]])
def test_a_sparse_initializer_is_made_dense(indices):
    weight = import_onnx(with_sparse_weight(indices)).constants["w"]
    assert weight.data.tolist() == [[0, 4, 0, 5, 0, 0]]


@pytest.mark.parametrize("indices", [[1, 6], [-1, 3], [1], [0.5, 1.5]])
def test_sparse_indices_that_do_not_fit_are_refused(indices):
    with pytest.raises(ModelError, match=r"'w': its indices do not suit a float32\[1, 6\]"):
        import_onnx(with_sparse_weight(indices))


def test_a_sparse_initializer_may_not_fill_the_memory():
    with pytest.raises(ModelError, match="has more than 1073741824 elements"):
        import_onnx(with_sparse_weight([1, 3], dims=(2**30, 6)))


def test_data_that_is_a_git_lfs_pointer_is_not_taken_for_weights(tmp_path):
    (tmp_path / "w.data").write_bytes(POINTER)
    with pytest.raises(ModelError, match=r"w\.data, is a Git LFS pointer"):
        import_onnx(saved(tmp_path))


def test_data_may_lie_beyond_4_gb_in_a_folder_with_spaces_and_accents(tmp_path):
    path = saved(tmp_path / "mes modèles", "poids à part", offset=5 << 30)
    with (path.parent / "poids à part").open("wb") as file:
        file.seek(5 << 30)
        file.write(W.tobytes())
    byoc.partition_and_build(path).save(artifact := path.with_name("déjà vu.byoc"))
    with byoc.load(artifact) as model:
        np.testing.assert_array_equal(model.run({"x": W})[0], W * W)


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("name", ["model.onnx", "model.txt", "model.json"])
@pytest.mark.parametrize("format_", ["protobuf", "json", "textproto", "onnxtxt"])
def test_each_format_is_read_under_any_name(tmp_path, format_, name):
    onnx.save(scaling(), tmp_path / name, format_)
    np.testing.assert_array_equal(import_onnx(tmp_path / name).constants["w"].data, W)


def zipped(name):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(name, b"")
    return data.getvalue()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "but empty"),
        (POINTER, "but a Git LFS pointer: .*git lfs pull"),
        (b"\x1c\0\0\0TFL3\0\0", "but a TFLite model"),
        (zipped("archive/data.pkl"), "but a PyTorch checkpoint"),
        (pickle.dumps({}, protocol=2), "but a pickle, perhaps a PyTorch checkpoint"),
        (b'\x08\1\0\0\0\0\0\0{"__metadata__"', "but a safetensors file"),
        (b"\n<!DOCTYPE html>", "but a web page"),
        (gzip.compress(b"", mtime=0), "but compressed with gzip"),
        (zipped("x.npy"), "but a file of NumPy arrays"),
        (zipped("manifest.json"), "is an artifact"),
        (scaling().SerializeToString()[:-9], "or is cut short"),
        (b"<ir_version: 9> main (", r"cut short: \[ParseError at position \(line: 1"),
        (b"ir_version: 9 graph {" + b"node { attribute { g {" * 1000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_told_for_what_it_is(tmp_path, contents, message):
    (path := tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(ModelError, match=rf"model\.onnx .*{message}"):
        byoc.partition_and_build(path)


def test_a_file_that_may_never_end_or_is_too_large_for_protobuf_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ModelError, match="pipe: it is not a regular file"):
        byoc.partition_and_build(tmp_path / "pipe")
    with (tmp_path / "large").open("wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(ModelError, match="large is over 2 GB"):
        byoc.partition_and_build(tmp_path / "large")


@pytest.mark.parametrize("suffix", [".onnx", ".json", ".textproto"])
@pytest.mark.parametrize("contents", [b"", b"not a model\xff", scaling().SerializeToString()[:-9]])
def test_a_file_that_is_no_model_is_named(tmp_path, suffix, contents):
    (path := tmp_path / f"broken{suffix}").write_bytes(contents)
    with pytest.raises(ModelError, match="broken"):
        import_onnx(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"cannot read .*absent\.onnx"):
        import_onnx(tmp_path / "absent.onnx")
