"""Random numbers are a pure function of an input that the model gains, so no pass folds them.

Without a `seed`, that input is `byoc.entropy`, which is drawn afresh for each run. With one, it is
`byoc.run`, which counts the runs: they differ, and every load repeats their series. Pass either as
a uint64 to repeat a run; exported C takes them as its last inputs. The numbers are not those of any
other runtime, and are not for cryptography.
"""

import math
import struct
from collections.abc import Sequence

from core_ir.builder import Builder
from core_ir.compute import Tensor, compute
from core_ir.dim import Dim
from core_ir.expr import Expr, apply, as_expr
from core_ir.graph import Value
from core_ir.op import primitive
from core_ir.ops._checks import require, require_kind
from core_ir.ops._common import converted, reshaped, wide_type
from core_ir.shapes import flatten
from core_ir.spelling import Results, Use, reads, reads_computed
from core_ir.types import DType, Shape

RANDOM = "Random"

_WIDE = DType.FLOAT64
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_DROPOUT_MASK_IS_BOOL = 10


@primitive(RANDOM)
def random(
    key: Tensor, *trips: Tensor, shape: tuple[Dim, ...], seed: float | None, stream: int
) -> Tensor:
    """Not in ONNX. Uniform float64s from 0 up to 1, by SplitMix64 from the integer scalars `key`
    and `trips` (of the loops around it), and `seed` or else `stream`, which numbers the node."""
    for scalar in (key, *trips):
        require_kind("iu", scalar)
    (salt,) = (stream,) if seed is None else struct.unpack("<Q", struct.pack("<d", seed))
    state = as_expr(salt, DType.UINT64)
    for scalar in (key, *trips):
        state = _mixed(state + _GOLDEN_RATIO) ^ scalar[()].cast(DType.UINT64)
    start = compute((), lambda: _mixed(state + _GOLDEN_RATIO))

    def element(*index: Dim) -> Expr:
        bits = _mixed(start[()] + as_expr(flatten(index, shape), DType.UINT64) * _GOLDEN_RATIO)
        return apply("shr", bits, 11).cast(DType.INT64).cast(_WIDE) * 2.0**-53

    return compute(shape, element)


def _mixed(bits: Expr) -> Expr:
    """SplitMix64's finaliser."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ apply("shr", bits, shift)) * factor
    return bits ^ apply("shr", bits, 31)


def _scaled(b: Builder, x: Value, scale: float, offset: float) -> Value:
    return b.add("Add", b.add("Mul", x, b.scalar(scale, _WIDE)), b.scalar(offset, _WIDE))


def _form(like: Value | None, shape: Shape, dtype: DType | None) -> tuple[Shape, DType]:
    """The shape and the type of a random op's result, from its attributes or from `like`."""
    dtype = dtype or (like.dtype if like else DType.FLOAT32)
    require(dtype.is_float, f"it cannot draw {dtype} elements")
    return like.shape if like else shape, dtype


@reads("RandomUniform", "RandomUniformLike")
def _read_uniform(
    use: Use,
    like: Value | None = None,
    *,
    low: float,
    high: float,
    shape: Shape = (),
    dtype: DType | None = None,
    seed: float | None = None,
) -> Results:
    """Random, scaled."""
    b, (shape, dtype) = use.builder, _form(like, shape, dtype)
    # Cut to the bits that the type holds, so that no number rounds up to 1.
    steps = 2.0 ** {DType.FLOAT16: 11, DType.FLOAT32: 24}.get(dtype, 53)
    levels = b.add("Floor", b.add("Mul", use.random(shape, seed), b.scalar(steps, _WIDE)))
    return converted(b, _scaled(b, levels, (high - low) / steps, low), dtype)


@reads("RandomNormal", "RandomNormalLike")
def _read_normal(
    use: Use,
    like: Value | None = None,
    *,
    mean: float,
    scale: float,
    shape: Shape = (),
    dtype: DType | None = None,
    seed: float | None = None,
) -> Results:
    """Random, through Box and Muller's transform."""
    b, (shape, dtype) = use.builder, _form(like, shape, dtype)
    u, v = b.node("Split", [use.random((2, *shape), seed)], {"axis": 0, "split": (1, 1)}).outputs
    radius = b.add("Sqrt", _scaled(b, b.add("Log1p", b.add("Neg", u)), -2, 0))
    normal = b.add("Mul", radius, b.add("Cos", _scaled(b, v, math.tau, 0)))
    return reshaped(b, converted(b, _scaled(b, normal, scale, mean), dtype), shape)


@reads("Bernoulli")
def _read_bernoulli(
    use: Use, p: Value, *, dtype: DType | None = None, seed: float | None = None
) -> Results:
    """Random, compared with the probabilities."""
    b = use.builder
    hits = b.add("Less", use.random(p.shape, seed), converted(b, p, _WIDE))
    return converted(b, hits, dtype or p.dtype)


@reads("Multinomial")
def _read_multinomial(
    use: Use, logits: Value, *, sample_size: int, dtype: DType, seed: float | None = None
) -> Results:
    """Random, compared with the running sums of a Softmax."""
    require(logits.rank == 2, f"expected a matrix, not {logits.type}")
    require(dtype in (DType.INT32, DType.INT64), f"it cannot draw {dtype} elements")
    b, (batch, classes) = use.builder, logits.shape
    sums = b.add("CumSum", b.add("Softmax", converted(b, logits, _WIDE), axis=1), axis=1)
    sums = reshaped(b, sums, (batch, 1, classes))
    totals = b.add("ReduceMax", sums, axes=(2,))
    marks = b.add("Mul", use.random((batch, sample_size, 1), seed), totals)
    passed = converted(b, b.add("LessOrEqual", sums, marks), dtype)
    return b.add("ReduceSum", passed, axes=(2,), keepdims=False)


@reads("Dropout")
def _read_dropout(
    use: Use,
    x: Value,
    *,
    ratio: Sequence[float] | float = (0.5,),
    training_mode: Sequence[bool] = (),
    seed: int | None = None,
) -> Results:
    """An Identity. In training, Random makes its mask."""
    b = use.builder
    if any(training_mode) and isinstance(ratio, Sequence) and any(ratio):
        require(0 <= ratio[0] < 1, f"ratio is {ratio[0]}, not from 0 up to 1")
        return _dropped(use, x, b.scalar(ratio[0], _WIDE), seed)
    mask_type = x.dtype if use.opset < _DROPOUT_MASK_IS_BOOL else DType.BOOL
    return b.add("Identity", x), b.add("ConstantOfShape", shape=x.shape, value=1, dtype=mask_type)


@reads_computed("Dropout")
def _read_computed_dropout(
    use: Use,
    x: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
) -> Results:
    b = use.builder
    if training_mode is None:
        return _read_dropout(use, x)
    share = converted(b, reshaped(b, ratio, ()), _WIDE) if ratio else b.scalar(0.5, _WIDE)
    share = b.add("Where", reshaped(b, training_mode, ()), share, b.scalar(0, _WIDE))
    return _dropped(use, x, share, seed)


def _dropped(use: Use, x: Value, share: Value, seed: int | None) -> Results:
    """Dropout in training: the result and the mask, with a `share` of the elements dropped."""
    b, wide = use.builder, wide_type(x.dtype)
    mask = b.add("GreaterOrEqual", use.random(x.shape, seed), share)
    left = converted(b, b.add("Sub", b.scalar(1, _WIDE), share), wide)
    scaled = converted(b, b.add("Div", converted(b, x, wide), left), x.dtype)
    return b.add("Where", mask, scaled, b.scalar(0, x.dtype)), mask
