"""Fast Fourier transforms, in float64.

Both are Stockham's, which goes to and fro between two arrays and so needs no reordering. A fixed
length with small factors has a tensor for each pass. Any other has loops that find their passes in
the run: a power of two directly, and the rest as a convolution of such a length, by Bluestein.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from core_ir.compute import Procedure, Readable, Tensor, Writable, compute, reduce, reshape
from core_ir.dim import Dim, ceil_div, minimum, proves_at_most
from core_ir.expr import Expr, apply, as_expr, select
from core_ir.loops.builder import LoopBuilder
from core_ir.types import Array, DType, TensorType

WIDE = DType.FLOAT64
_LARGEST_RADIX = 64
"""A pass takes time in proportion to its radix."""
_MOST_LEVELS = 33
_ABREAST = 8
"""How many signals are interleaved, so that even the last pass has contiguous vectors."""
_SHORT = 1024
"""Signals of up to this length are interleaved even if an open size may leave only one."""

Samples = Callable[[Dim, Dim, Dim], Expr]
"""Gives the value of a signal's real or imaginary part at a time: `(signal, part, t)`."""


def fft(samples: Samples, signals: Dim, length: Dim, inverse: bool) -> Samples:
    """The discrete Fourier transform of each signal. The inverse is left unscaled."""
    turn = math.tau if inverse else -math.tau
    if not isinstance(length, int) or (radices := _radices(length)) is None:
        spectra = _of_any_length(compute((signals, 2, length), samples), turn)
        return lambda signal, part, k: spectra[signal, part, k]
    are_many = proves_at_most(_ABREAST, signals) or (
        length <= _SHORT and not isinstance(signals, int)
    )
    abreast = _ABREAST if are_many else 1
    batches = ceil_div(signals, abreast)

    def interleaved(batch: Dim, part: Dim, n: Dim) -> Expr:
        return samples(minimum(batch * abreast + n % abreast, signals - 1), part, n // abreast)

    def root(part: Dim, t: Dim) -> Expr:
        angle = as_expr(t, WIDE) * turn / length
        return select(as_expr(part).eq(0), apply("cos", angle), apply("sin", angle))

    x: Tensor = compute((batches, 2, length * abreast), interleaved)
    roots, done = compute((2, length), root), 1
    for radix in radices:
        left = length // (done * radix)
        x = _combined(reshape(x, (batches, 2, done, radix, left * abreast)), roots, left)
        done *= radix
    x = reshape(x, (batches, 2, length, abreast))
    return lambda signal, part, k: x[signal // abreast, part, k, signal % abreast]


def _radices(length: int) -> list[int] | None:
    """The factors of a length, fours first; or None, if one is too large."""
    radices = []
    for radix in (4, *range(2, _LARGEST_RADIX + 1)):
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    return radices if length == 1 else None


def _combined(x: Tensor, roots: Tensor, stride: Dim) -> Tensor:
    """One pass: it merges `radix` interleaved transforms of `done` points each."""
    batches, _, done, radix, rest = x.shape

    def element(batch: Dim, part: Dim, block: Dim, k: Dim, m: Dim) -> Expr:
        def term(j: Dim) -> Expr:
            turn = j * (block * done + k) % (radix * done) * stride
            sine = roots[1, turn] * as_expr(2 * part - 1, WIDE)
            return x[batch, part, k, j, m] * roots[0, turn] + x[batch, 1 - part, k, j, m] * sine

        return reduce("add", [radix], term)

    return compute((batches, 2, radix, done, rest), element)


@dataclass(frozen=True)
class _Complex:
    real: Expr
    imaginary: Expr

    @classmethod
    def at_angle(cls, angle: Expr) -> _Complex:
        return cls(apply("cos", angle), apply("sin", angle))

    def __add__(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.real, self.imaginary - other.imaginary)

    def __mul__(self, other: _Complex) -> _Complex:
        a, b, c, d = self.real, self.imaginary, other.real, other.imaginary
        return _Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, count: Dim) -> _Complex:
        return _Complex(self.real / count, self.imaginary / count)

    def conjugate(self) -> _Complex:
        return _Complex(self.real, -self.imaginary)


_Signal = Callable[[Dim], _Complex]
_Transform = Callable[[_Signal], _Signal]


@dataclass(frozen=True)
class _Vector:
    """Complex numbers in one row of the scratch tensor."""

    scratch: Writable
    row: Dim

    def __getitem__(self, t: Dim) -> _Complex:
        return _Complex(*(self.scratch.load((self.row, t, part)) for part in range(2)))

    def __setitem__(self, t: Dim, value: _Complex) -> None:
        self.scratch.store((self.row, t, 0), value.real)
        self.scratch.store((self.row, t, 1), value.imaginary)


class _Radix2:
    """Writes transforms whose `size` is the least power of two that is `at_least` something.

    They use the first three rows of the scratch tensor.
    """

    def __init__(
        self, loops: LoopBuilder, scratch: Writable, at_least: Expr, room: Dim, turn: float
    ) -> None:
        self._loops, self._scratch, self._room = loops, scratch, room
        levels = loops.variable(as_expr(0))
        with loops.loop(_MOST_LEVELS) as level, loops.when(apply("shl", 1, level) < at_least):
            loops.assign(levels, as_expr(level + 1))
        self._levels = loops.index(levels, _MOST_LEVELS + 1)
        self.size = self._power(self._levels)
        self._roots = _Vector(scratch, 2)
        with loops.loop(self.size // 2) as t:
            self._roots[t] = _Complex.at_angle(as_expr(t, WIDE) * turn / self.size)

    def transform(self, length: Dim, signal: _Signal) -> _Signal:
        """Transform a signal, with zeros from `length` on. The result lasts until the next."""
        loops, data = self._loops, _Vector(self._scratch, 0)
        with loops.loop(length) as t:
            data[t] = signal(t)
        with loops.loop(self.size - length) as t:
            data[length + t] = _Complex(as_expr(0, WIDE), as_expr(0, WIDE))
        with loops.loop(self._levels) as level:
            source, target = (_Vector(self._scratch, (level + n) % 2) for n in range(2))
            done, stride = self._power(level), self._power(self._levels - 1 - level)
            with loops.loop(done) as k:
                root = self._roots[k * stride]
                with loops.loop(stride) as m:
                    even, odd = source[2 * k * stride + m], source[(2 * k + 1) * stride + m] * root
                    target[k * stride + m] = even + odd
                    target[(k + done) * stride + m] = even - odd
        return _Vector(self._scratch, self._levels % 2).__getitem__

    def _power(self, exponent: Dim) -> Dim:
        return self._loops.index(apply("shl", 1, exponent), self._room + 1)


def _of_any_length(x: Tensor, turn: float) -> Tensor:
    """The transforms of [signal, part, time], by loops."""
    signals, _, length = x.shape
    room = 4 * length

    def reference(array: Array) -> Array:
        transform = np.fft.fft if turn < 0 else partial(np.fft.ifft, norm="forward")
        with np.errstate(all="ignore"):
            spectra = transform(array[:, 0] + 1j * array[:, 1])
        return np.stack([spectra.real, spectra.imag], axis=1)

    def write(loops: LoopBuilder, output: Writable, given: Readable, scratch: Writable) -> None:
        def through(transform: _Transform) -> None:
            with loops.loop(signals) as signal:
                spectrum = transform(
                    lambda t: _Complex(*(given.load((signal, p, t)) for p in range(2)))
                )
                with loops.loop(length) as k:
                    value = spectrum(k)
                    output.store((signal, 0, k), value.real)
                    output.store((signal, 1, k), value.imaginary)

        is_power = loops.let((as_expr(length) & (length - 1)).eq(0))
        needed = select(is_power, as_expr(length), 2 * length - 1)
        radix2 = _Radix2(loops, scratch, needed, room, turn)
        with loops.when(is_power):
            through(partial(radix2.transform, length))
        with loops.when(~is_power):
            through(_bluestein(loops, scratch, radix2, length, turn))

    return Procedure(x.type, (x,), reference, write, TensorType(WIDE, (5, room, 2)))


def _bluestein(
    loops: LoopBuilder, scratch: Writable, radix2: _Radix2, length: Dim, turn: float
) -> _Transform:
    """Prepare a transform of any length, as a convolution with a chirp that is done by `radix2`.

    It uses the last two rows of the scratch tensor.
    """
    chirp, response, size = _Vector(scratch, 3), _Vector(scratch, 4), radix2.size
    with loops.loop(length) as t:
        chirp[t] = _Complex.at_angle(as_expr(t * t % (2 * length), WIDE) * (turn / 2) / length)
    # Beyond `length` from 0, the filter meets only results that are not wanted.
    mirrored = radix2.transform(
        size, lambda t: chirp[minimum(minimum(t, size - t), length - 1)].conjugate()
    )
    with loops.loop(size) as t:
        response[t] = mirrored(t) / size

    def transform(signal: _Signal) -> _Signal:
        spectrum = radix2.transform(length, lambda t: signal(t) * chirp[t])
        # The inverse transform is the conjugate of that of the conjugate.
        convolved = radix2.transform(size, lambda t: (spectrum(t) * response[t]).conjugate())
        return lambda k: convolved(k).conjugate() * chirp[k]

    return transform
