import numpy as np
import pytest

from core_ir.errors import InputError, OptionError
from core_ir.types import DType
from json_runtime import load
from json_runtime.execute.inputs import InputBinder
from json_runtime.format.program import Input
from support.toy_runtime import registered, shifted_negation

X = np.arange(6, dtype=np.float32).reshape(2, 3)
bind = InputBinder(
    [Input(DType.FLOAT32, (2, 3), "pixels"), Input(DType.INT8, (), "level", default="k")],
    {"k": np.array(7, np.int8)},
)


class Exporter:
    """It has DLPack, and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_a_fit_array_is_not_copied_and_a_default_stands_in():
    pixels, level = bind({"pixels": X})
    assert pixels is X
    assert level == 7


@pytest.mark.parametrize(
    "pixels",
    [
        X.tolist(),
        [[0, 1, 2], [3, 4, 5]],
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        np.frombuffer(X.tobytes(), np.float32).reshape(2, 3),
        np.frombuffer(b"." + X.tobytes(), np.float32, offset=1).reshape(2, 3),
        X.astype(">f4"),
        memoryview(X),
        Exporter(X),
        Exporter(np.asfortranarray(X)),
    ],
    ids=[
        *("list", "ints", "columns", "strided", "read-only", "unaligned", "swapped", "buffer"),
        *("dlpack", "strided dlpack"),
    ],
)
def test_ordinary_inputs_become_dense_arrays(pixels):
    array, level = bind({"level": -3, "pixels": pixels})
    np.testing.assert_array_equal(array, X, strict=True)
    np.testing.assert_array_equal(level, np.array(-3, np.int8), strict=True)
    assert array.flags.c_contiguous
    assert array.flags.aligned


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, r"'pixels' is missing: it must be float32\[2, 3\]"),
        ({"pixel": X}, r"is missing.*no input 'pixel'\. Did you mean 'pixels'\?"),
        ({"pixels": X, "level": 1, 5: X}, "no input 5"),
        ({"pixels": X.astype(float)}, r"'pixels' must be float32\[2, 3\], but is float64\[2, 3\]"),
        ({"pixels": X.T}, r"'pixels' must be float32\[2, 3\], but is float32\[3, 2\]"),
        ({"pixels": [[1], [2, 3]]}, "'pixels' must be"),
        ({"pixels": Exporter(X.astype(">f4"))}, "'pixels' must be .*DLPack"),
        ({"pixels": None}, "'pixels' must be .* but is object"),
        ({"pixels": X, "level": 1.5}, r"'level' must be int8\[\], but is float64"),
        ({"pixels": X, "level": 300}, "'level' .* out of range"),
        ({"pixels": X, "level": np.int64(1)}, "'level' .* but is int64"),
        ([X], "as a dict by name, not as list"),
    ],
)
def test_an_unfit_input_is_refused_by_name(feeds, message):
    with pytest.raises(InputError, match=message):
        bind(feeds)


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({"ww": X}, r"no constant 'ww'\. Did you mean 'w'\?"),
        ({"w": X}, r"constant 'w' must be float32\[4\], but is float32\[2, 3\]"),
        ({"w": np.zeros(4)}, "but is float64"),
        ([X], "as a dict by name"),
    ],
)
def test_an_unfit_replacement_is_refused_by_name(constants, message):
    with pytest.raises(OptionError, match=message):
        load(shifted_negation(), constants=constants)


def test_a_replacement_is_read_at_load():
    w = np.full(4, 5, np.float32)
    with registered(), load(shifted_negation(), constants={"w": w}) as model:
        w[...] = 0
        assert model.run({"x": [1, 2, 3, 4]})[0].tolist() == [4, 3, 2, 1]
