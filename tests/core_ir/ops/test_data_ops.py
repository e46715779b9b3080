"""The ops that write their own loops or index by data, compiled, at their edges."""

import numpy as np
import pytest

import byoc
from byoc.frontend import import_onnx
from core_ir.errors import ModelError
from core_ir.evaluate import evaluate
from support.arrays import f32, f64, ints, scalar
from support.data_cases import int64
from support.onnx_cases import Case, assert_same, parse_onnx


def runners(model):
    """The evaluator, and compiled code."""
    module = import_onnx(model)
    compiled = byoc.load(byoc.partition_and_build(model, fallback=None), threads=1)
    return [lambda feeds: evaluate(module, feeds), compiled.run]


@pytest.mark.parametrize(
    ("case", "bad", "message"),
    [
        (Case("ScatterElements", f32(3), int64(0), f32(1)), [3, -4, 2**62], "whose size is 3"),
        (Case("ScatterND", f32(3, 2), int64([2, 1]), f32(1)), [2, -3], "axis 1, whose size is 2"),
        (Case("ReverseSequence", f32(3, 1), int64(2)), [4, -1], "not between 0 and 3"),
        (Case("TopK", f32(3), int64(2), outputs=2), [4, -1], "TopK"),
    ],
    ids=lambda x: getattr(x, "op", ""),
)
def test_an_operand_out_of_range_fails_only_that_run(case, bad, message):
    for run in runners(case.model()):
        for number in bad:
            with pytest.raises(byoc.ByocError, match=message):
                run(case.feeds | {"x1": np.full_like(case.feeds["x1"], number)})
        assert_same(run(case.feeds), case.expected)


def test_an_update_must_fit_in_its_cache():
    case = Case("TensorScatter", f32(1, 4, 2), f32(1, 2, 2), int64(3), opset=24)
    for run in runners(case.model()):
        with pytest.raises(byoc.RunError, match="does not fit in axis 1"):
            run(case.feeds)


@pytest.mark.parametrize("dtype", ["float16", "double"])
def test_sorting_puts_nan_last_and_keeps_ties_in_order(dtype):
    model = parse_onnx(f"""({dtype}[n] x) => (int64[] down, int64[] up, int64[] counts) {{
        k = Shape(x)
        a, down = TopK(x, k)
        b, up = TopK <largest = 0> (x, k)
        c, d, e, counts = Unique(x)
    }}""")
    x = np.array([0, np.nan, -0.0, -np.inf, -np.nan, np.inf, -1], dtype)
    for run in runners(model):
        wanted = [[1, 4, 5, 0, 2, 6, 3], [3, 6, 0, 2, 5, 1, 4], [1, 1, 2, 1, 2]]
        assert [y.tolist() for y in run({"x": x})] == wanted
        assert [y.size for y in run({"x": x[:0]})] == [0, 0, 0]


def test_one_build_serves_every_size():
    model = parse_onnx(
        """(double[n, n] x, int64[m] at, double[n, 2] signal) => (a, b, c, d) {
            a = Det(x)
            b = CumSum <reverse = 1> (x, one)
            rows = Unsqueeze(at, last) updates = Gather(x, at)
            c = ScatterND <reduction = "add"> (x, rows, updates)
            d = DFT(signal)
        }""",
        20,
        one=1,
        last=[-1],
    )
    for run in runners(model):
        for n, m in ((1, 0), (2, 5), (13, 40)):
            x, at, signal = f64(n, n), ints("i8", m, low=0, high=n), f64(n, 2)
            wanted = [
                np.array(np.linalg.det(x)),
                x[:, ::-1].cumsum(1)[:, ::-1],
                x * (1 + np.bincount(at, minlength=n)[:, None]),
                np.fft.fft(signal.view(complex), axis=0).view(float),
            ]
            assert_same(run({"x": x, "at": at, "signal": signal}), wanted)


@pytest.mark.parametrize(
    ("declared", "shapes"),
    [
        ("b,n", [(2, 1), (3, 64), (1, 1031), (0, 5), (1, 2**16 + 3)]),
        ("b,60", [(1, 60), (19, 60)]),
        ("2,67", [(2, 67)]),
    ],
)
def test_a_transform_of_any_length_is_precise(declared, shapes):
    text = f"(double[{declared},2] x) => (y) {{ y = DFT <inverse = 1> (x) }}"
    for run in runners(parse_onnx(text, 20)):
        for shape in shapes:
            x = f64(*shape, 2)
            expected = np.fft.ifft(x.view(complex), axis=1).view(float)
            np.testing.assert_allclose(run({"x": x})[0], expected, rtol=0, atol=1e-14)


def test_boxes_of_any_number_are_suppressed():
    def case(count):
        boxes, scores = f32(1, count, 4, low=0), f32(1, 2, count)
        return Case("NonMaxSuppression", boxes, scores, [9], scalar(0.2), scalar(0))

    for run in runners(case(7).model(lambda size: "n" if size == 7 else size)):
        for each in map(case, (0, 1, 200)):
            assert_same(run(each.feeds), each.expected)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("TopK", f32(3), [4], outputs=2), "k is 4, over 3"),
        (Case("ScatterND", f32(3), int64([0, 0]), f32(1)), "cannot index"),
        (Case("ScatterND", f32(3, 2), int64([0]), f32(1, 3)), "axis 1 of the updates"),
        (Case("ScatterElements", f32(3), int64(0), f32(1), reduction="or"), "not one of none"),
        (Case("Det", f32(2, 3)), "rows and of columns"),
        (Case("DepthToSpace", f32(1, 6, 1, 1), blocksize=2), "element counts"),
        (Case("DFT", f32(2, 4, 3)), "must be 1 or 2"),
        (Case("STFT", f32(1, 4, 1), scalar(0, "i8")), "frame_step is 0"),
        (Case("NonMaxSuppression", f32(1, 3, 4), f32(1, 1, 2)), "axis 1 of the boxes"),
        (Case("OneHot", int64(0), scalar(-2, "i8"), f32(2)), "negative dimension"),
        (Case("Dropout", f32(2), scalar(1), scalar(True, bool)), "ratio is 1.0"),
    ],
    ids=str,
)
def test_an_invalid_use_is_refused(case, message):
    with pytest.raises(ModelError, match=message):
        import_onnx(case.model())


def test_an_empty_tensor_takes_a_computed_shape():
    case = Case("Reshape", f32(0, 3), int64(3, 4, 0), allowzero=1)
    for run in runners(case.model()):
        assert_same(run(case.feeds), case.expected)


def test_erf_once_took_integers():
    case = Case("Erf", int64(-9, -1, 0, 2, 9), opset=9)
    assert_same(evaluate(import_onnx(case.model()), case.feeds), [int64(-1, 0, 0, 0, 1)])
