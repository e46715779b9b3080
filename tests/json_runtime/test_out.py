"""`run(out=)`."""

from functools import cache

import numpy as np
import pytest

import byoc
from core_ir.text import parse

MODEL = """
func main(%x: float32[SIZE]) {
  %y = Neg(%x)
  %twice = Concat(%x, %x, axis=0)
  return %y, %twice, %x
}
"""
X = np.array([1, 2, 3], np.float32)
each_way = pytest.mark.parametrize(
    ("size", "options"),
    [("3", {}), ("n", {}), ("n", {"targets": ("json",)}), ("n", {"executor": "debug"})],
)


@cache
def built(size, **options):
    return byoc.partition_and_build(parse(MODEL.replace("SIZE", size)), **options)


def floats(count):
    return np.zeros(count, np.float32)


@each_way
def test_it_writes_into_the_given_arrays_and_returns_those(size, options):
    y, same = floats(3), floats(3)
    with byoc.load(built(size, **options)) as model:
        results = model.run({"x": X}, out=[y, None, same])
        model.run({"x": X * 9})
    assert (results[0] is y, results[2] is same) == (True, True)
    assert [each.tolist() for each in results] == [[-1, -2, -3], [1, 2, 3] * 2, [1, 2, 3]]


@each_way
def test_a_wrong_shape_is_refused_before_anything_is_written(size, options):
    y = floats(3)
    with byoc.load(built(size, **options)) as model:
        with pytest.raises(byoc.InputError, match=r"'twice' must be float32\[6\], but is .*\[5\]"):
            model.run({"x": X}, out=[y, floats(5), None])
        assert options.get("executor") == "debug" or not y.any()
        assert model.run({"x": X}, out=(y, floats(6), None))[0].tolist() == [-1, -2, -3]


def test_arrays_that_cannot_be_written_are_refused_by_name():
    memory = floats(12)
    cases = [
        ([np.broadcast_to(X, 3), None, None], "output 'y' is read-only"),
        ([memory[2:5], None, None], "output 'y' overlaps the input 'x'"),
        ([memory[3:6], memory[5:11], None], "'twice' overlaps the array for the output 'y'"),
        ([None, floats(12)[::2], None], "'twice' must be dense"),
        ([np.zeros(3), None, None], r"'y' must be float32\[n\], but is float64\[3\]"),
        ([floats((3, 1)), None, None], r"but is float32\[3, 1\]"),
        ([[0, 0, 0], None, None], "'y' must be a NumPy array or None, not list"),
        ([floats(3)], "each of the 3 outputs, not 1"),
        (floats(3), "each of the 3 outputs, not ndarray"),
    ]
    with byoc.load(built("n")) as model:
        for out, message in cases:
            with pytest.raises(byoc.InputError, match=message):
                model.run({"x": memory[:3]}, out=out)


def test_an_overlap_with_an_input_that_is_copied_first_is_refused_too():
    memory = floats(6)
    with byoc.load(built("n")) as model:
        for x in (memory[::2], memory[4:1:-1], memoryview(memory)[::2]):
            with pytest.raises(byoc.InputError, match="'y' overlaps the input 'x'"):
                model.run({"x": x}, out=[memory[:3], None, None])
