import gc
import mmap
import signal
import tracemalloc
from functools import cache

import numpy as np
import pytest

import byoc
from core_ir.evaluate import evaluate
from core_ir.text import parse
from support.models import dense_layer, dense_layer_of
from support.onnx_cases import parse_onnx

PAIR = """
func main(%a: float32[n, 2], %b: float32[n, 2], %c: float32[m, 2]) {
  %sum = Add(%a, %b)
  %all = Add(%sum, %c) from Add "/all"
  %y = Reshape(%all, shape=[2*m])
  return %y
}
"""
WINDOW = """
const @w: float32[1, 1, 5] = 1
func main(%x: float32[1, 1, n]) {
  %c = Conv(%x, @w, strides=[1], pads=[0, 0], dilations=[1]) from Conv "/conv"
  %y = ReduceSum(%c, axes=[2])
  return %y
}
"""
FILL = """
func main(%x: float32[1, 1], %shape: int64[2]) {
  bind_sizes(%shape, binds=[h, w]) from Expand "/fill"
  %wide = Expand(%x, shape=[h, w])
  %y = Neg(%wide)
  return %y
}
"""
BRANCH = """
const @w: float32[3] = [1, 2, 3]
func main(%c: bool[], %x: float32[n]) {
  %some: float32[k], %same: float32[n] = if(%c, %x, binds=[k])
    body then(%a: float32[n]) {
      %twice = Concat(%a, %a, axis=0)
      return %twice, %a
    }
    body otherwise(%a: float32[n]) {
      %negated = Neg(%a)
      return @w, %negated
    }
  %y = Neg(%some)
  return %y, %some, %same
}
"""
# It doubles a vector, swaps two numbers, and stacks ROW.
LOOP = """
func main(%x: float32[n], %p: float32[], %q: float32[], %trips: int64[]) {
  %any = Greater(%trips, int64(0))
  %y: float32[k], %a: float32[], %b: float32[], %left: int64[], %rows: float32[t, r] = while(
      %any, %x, %p, %q, %trips, %x, carried=4, binds=[k, t, r]) from Loop "/loop"
    body trip(%v: float32[k], %c: float32[], %d: float32[], %count: int64[], %z: float32[n]) {
      %longer = Concat(%v, %v, axis=0)
      %row = Mul(ROW, %c)
      %fewer = Sub(%count, int64(1))
      %more = Greater(%fewer, int64(0))
      return %more, %longer, %d, %c, %fewer, %row
    }
  return %y, %a, %b, %rows
}
""".replace("while(\n      ", "while(")
ENDLESS = """
func main(%go: bool[], %x: float32[100000]) {
  %y: float32[100000] = while(%go, %x, %go, carried=1, binds=[])
    body trip(%v: float32[100000], %again: bool[]) {
      %next = Neg(%v)
      return %again, %next
    }
  return %y
}
"""

everywhere = pytest.mark.parametrize(
    "options", [{}, {"targets": ("json",)}, {"executor": "debug"}], ids=["vm", "json", "debug"]
)


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@cache
def built(text, **options):
    return byoc.partition_and_build(parse(text), **options)


def assert_like_the_evaluator(text, options, *runs):
    with byoc.load(built(text, **options)) as model:
        for feeds in runs:
            feeds = {name: np.array(value) for name, value in feeds.items()}
            expected = evaluate(parse(text), feeds)
            for _ in range(2):
                for got, wanted in zip(model.run(feeds), expected, strict=True):
                    np.testing.assert_allclose(got, wanted, rtol=1e-5, strict=True)
                    got[...] = 7  # it is the caller's, so this must reach nothing else


@pytest.mark.parametrize("targets", [[], ["json:ops=Add"], ["json"]])
def test_one_build_runs_at_any_size(targets, tmp_path):
    artifact = byoc.partition_and_build(dense_layer("float[n,4] x"), targets)
    assert (artifact.report.executor, artifact.report.workspace_bytes) == ("vm", None)
    assert ("json" in artifact.lowered) == bool(targets)
    artifact.save(tmp_path / "model.byoc")
    with byoc.load(tmp_path / "model.byoc") as model:
        for n in (1, 3, 1, 0, 5000, 3, 2, 1):
            x = floats(n, 4)
            np.testing.assert_allclose(model.run({"x": x})[0], dense_layer_of(x), atol=1e-5)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 2), (4, 2), (3, 2)], "0 of the input 'b' is 4 long, but must be n, which is 3 .*'a'"),
        ([(3, 2), (3, 2), (4, 2)], "Add '/all' needs n == m, but n is 3 and m is 4$"),
        ([(3, 2), (3, 2), (1, 2)], "m is 1 .*broadcasts only if it is fixed"),
        ([(3, 2), (3, 3), (3, 2)], r"'b' must be float32\[n, 2\], but is float32\[3, 3\]"),
        ([(3, 2), (3,), (3, 2)], r"'b' must be float32\[n, 2\], but is float32\[3\]"),
    ],
)
def test_sizes_that_disagree_are_refused_and_the_model_goes_on(shapes, message):
    with byoc.load(built(PAIR)) as model:
        for _ in range(2):
            with pytest.raises(byoc.InputError, match=message):
                model.run({name: floats(*shape) for name, shape in zip("abc", shapes, strict=True)})
            assert model.run(dict.fromkeys("abc", floats(3, 2)))[0].shape == (6,)


@everywhere
def test_an_input_that_is_too_small_for_a_window_is_refused(options):
    with byoc.load(built(WINDOW, **options)) as model:
        assert model.run({"x": np.ones((1, 1, 6), "f")})[0].item() == 10
        with pytest.raises(byoc.InputError, match="Conv '/conv' needs 0 <= n - 4, but n is 2"):
            model.run({"x": floats(1, 1, 2)})


def test_an_input_beyond_the_largest_size_is_refused():
    text = "func main(%x: float32[n, m]) {\n %y = Neg(%x)\n return %y\n}"
    with pytest.raises(byoc.InputError, match="axis 0 of the input 'x' is 2147483648 long"):
        byoc.load(built(text)).run({"x": np.empty((2**31, 0), "f")})


@everywhere
def test_sizes_are_bound_from_data(options):
    runs = ({"x": floats(1, 1), "shape": shape} for shape in ([2, 3], [0, 3], [40, 1]))
    assert_like_the_evaluator(FILL, options, *runs)


@everywhere
@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ([2, -1], "Expand '/fill': the size w is -1, not from 0 to"),
        ([2**31, 1], "the size h is 2147483648"),
        ([2**28, 2**28], "needs a tensor of at most 1099511627776 bytes, but h is 268435456"),
        ([2**28, 2**28], "which makes 288230376151711744$"),
        ([2**31 - 1, 2**31 - 1], "at most 1099511627776 bytes, but h is 2147483647 and w is .*7$"),
    ],
)
def test_a_size_from_data_that_cannot_be_is_refused(options, shape, message):
    with byoc.load(built(FILL, **options)) as model:
        with pytest.raises(byoc.RunError, match=message):
            model.run({"x": [[1]], "shape": shape})
        assert model.run({"x": [[1]], "shape": [1, 2]})[0].tolist() == [[-1, -1]]


@everywhere
def test_an_open_extent_is_expanded_only_if_it_is_one_or_fits(options):
    text = """func main(%x: float32[n]) { %y = Expand(%x, shape=[4]) from Expand "/e" return %y }"""
    assert_like_the_evaluator(text, options, {"x": floats(1)}, {"x": floats(4)})
    with byoc.load(built(text, **options)) as model:
        for n in (0, 3, 5):
            with pytest.raises(byoc.InputError, match=f"'/e' needs n to be 1 or 4, but n is {n}$"):
                model.run({"x": floats(n)})


def test_a_range_that_never_ends_says_so():
    endless = parse_onnx("(int64 a, int64 b, int64 c) => (int64[n] y) { [r] y = Range(a, b, c) }")
    with (
        byoc.load(byoc.partition_and_build(endless, ["json"])) as model,
        pytest.raises(byoc.RunError, match="Range 'r': its step is 0, or it has no end"),
    ):
        model.run({"a": 0, "b": 4, "c": 0})


@everywhere
def test_branches_return_arguments_constants_and_sizes_of_their_own(options):
    runs = ({"c": c, "x": floats(n)} for n in (2, 0, 5) for c in (True, False))
    assert_like_the_evaluator(BRANCH, options, *runs)


@everywhere
def test_a_loop_grows_swaps_and_stacks(options):
    feeds = {"x": floats(3), "p": np.float32(2), "q": np.float32(3)}
    runs = (feeds | {"trips": trips} for trips in (3, 0, 1, 4))
    text = LOOP.replace("ROW", "%z").replace("[t, r]", "[t, n]").replace("t, r]", "t]")
    assert_like_the_evaluator(text, options, *runs)


def test_rows_that_differ_in_shape_are_refused():
    with pytest.raises(byoc.RunError, match=r"Loop '/loop': trip 1 gives a row of shape \[6\]"):
        byoc.load(built(LOOP.replace("ROW", "%v"))).run(
            {"x": floats(3), "p": 1, "q": 1, "trips": 2}
        )


@pytest.mark.usefixtures("no_collection")
def test_an_endless_loop_holds_no_more_memory_as_it_goes_and_can_be_interrupted():
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    with byoc.load(built(ENDLESS)) as model:
        x = floats(100_000)
        tracemalloc.start()
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
            with pytest.raises(KeyboardInterrupt):
                model.run({"go": True, "x": x})
            assert tracemalloc.get_traced_memory()[1] < 4 * x.nbytes
        finally:
            tracemalloc.stop()
            signal.signal(signal.SIGVTALRM, previous)
        np.testing.assert_array_equal(model.run({"go": False, "x": x})[0], x)


@everywhere
def test_closing_frees_the_workspace_without_waiting_for_the_collector(options, no_collection):
    def mappings():
        return [each for each in gc.get_objects() if issubclass(type(each), mmap.mmap)]

    artifact, before = built(BRANCH, **options), mappings()
    with byoc.load(artifact) as model:
        model.run({"c": True, "x": floats(2)})
    assert len(mappings()) == len(before)


@pytest.mark.parametrize(
    ("text", "reason"),
    [(ENDLESS, "while is control flow"), (FILL, "Expand '/fill' has a size that is known")],
)
def test_the_graph_executor_says_why_it_cannot(text, reason):
    with pytest.raises(byoc.UnsupportedError, match=f"{reason}.*The vm executor can"):
        built(text, executor="graph")
