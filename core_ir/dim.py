"""Dimensions and indices: integers, or canonical polynomials over symbols.

One algebra serves tensor shapes and loop indices. A result with no symbol left is a plain `int`,
and `==` means "provably equal". There is no remainder atom: `a % b` is `a - b * (a // b)`, so an
index that is split and joined again cancels by itself.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, TypeAlias

from core_ir.errors import ModelError

__all__ = [
    "Atom",
    "Dim",
    "Operation",
    "Symbol",
    "Symbolic",
    "ceil_div",
    "evaluate",
    "maximum",
    "minimum",
    "one_if_at_most",
    "product",
    "proves_at_most",
    "symbols",
    "terms",
]

MAX_SIZE = 2**31 - 1
"""The largest value of a model's symbol. It lets `min(n, INT_MAX)` simplify to `n`."""
MAX_FACTORS = 1 << 16
"""Of a product that is multiplied out. Each squaring of a sum would otherwise square the work."""
_MANY_TERMS = 16
"""A deep search for a proof grows with their fourth power, so more get only a shallow one."""


@dataclass(frozen=True)
class Symbol:
    """A non-negative unknown: a size of the model or, if it has an extent, a loop's index."""

    name: str
    extent: Dim | None = None

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[type[Symbol], tuple[str, Dim | None]]:
        return Symbol, (self.name, self.extent)  # without `dim`, which leads back here

    @cached_property
    def dim(self) -> Symbolic:
        """This symbol, for use in arithmetic."""
        return _from_atom(self)

    @cached_property
    def text(self) -> str:
        if self.extent is not None:
            return f"${self.name}"
        is_plain = self.name.isidentifier() and self.name.isascii()
        return self.name if is_plain and self.name not in ("min", "max") else json.dumps(self.name)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return 0, MAX_SIZE if self.extent is None else max(bounds(self.extent)[1] - 1, 0)


@dataclass(frozen=True)
class Operation:
    """A floor division, minimum or maximum that does not simplify."""

    kind: Literal["//", "min", "max"]
    left: Dim
    right: Dim

    def __hash__(self) -> int:
        return hash(self.text)

    @cached_property
    def text(self) -> str:
        if self.kind == "//":
            return f"({_bracketed(self.left)} // {_bracketed(self.right)})"
        return f"{self.kind}({self.left}, {self.right})"

    @cached_property
    def bounds(self) -> tuple[int, int]:
        (low, high), (right_low, right_high) = bounds(self.left), bounds(self.right)
        if self.kind != "//":
            pick = min if self.kind == "min" else max
            return pick(low, right_low), pick(high, right_high)
        if right_low < 0:
            return -max(-low, high), max(-low, high)
        corners = [n // max(d, 1) for n in (low, high) for d in (right_low, right_high)]
        return min(corners), max(corners)


Atom: TypeAlias = Symbol | Operation
Monomial: TypeAlias = tuple[Atom, ...]
Term: TypeAlias = tuple[Monomial, int]


class Symbolic:
    """A sum of products of atoms, never constant. Make one with `symbol` and arithmetic."""

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type[Symbolic], tuple[tuple[Term, ...]]]:
        return Symbolic, (self.terms,)  # another process hashes strings differently

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Symbolic):
            return NotImplemented
        return _from_terms(self.terms + terms(other)) if other != 0 else self

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Symbolic):
            return NotImplemented
        if other == 1:
            return self
        if isinstance(other, Symbolic) and _factors(self) * _factors(other) > MAX_FACTORS:
            raise ModelError(f"a size multiplies out to more than {MAX_FACTORS} factors")
        return _from_terms((_times(m, n), a * b) for m, a in self.terms for n, b in terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * (other // self)

    def __repr__(self) -> str:
        return self.spelled(lambda atom: atom.text, "*")

    def spelled(self, name_of: Callable[[Atom], str], times: str) -> str:
        """The sum as text, given that of each atom and of the multiplication sign."""
        text = ""
        for monomial, coefficient in self.terms:
            factors = list(map(name_of, monomial))
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            text += f" {'-' if coefficient < 0 else '+'} {times.join(factors)}"
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        found: list[Symbol] = []
        for monomial, _ in self.terms:
            for atom in monomial:
                found += [atom] if isinstance(atom, Symbol) else symbols(atom.left, atom.right)
        return tuple(dict.fromkeys(found))


Dim: TypeAlias = int | Symbolic


def symbol(name: str) -> Symbolic:
    """A size that is known only at run time."""
    return Symbol(name).dim


def as_symbol(dim: Dim) -> Symbol | None:
    """The symbol that `dim` is, if it is nothing more."""
    return next((s for s in symbols(dim) if s.dim == dim), None)


def symbols(*dims: Dim) -> tuple[Symbol, ...]:
    """The symbols in these dimensions, each once, in order of appearance."""
    return tuple(dict.fromkeys(s for d in dims if isinstance(d, Symbolic) for s in d.symbols))


def terms(dim: Dim) -> tuple[Term, ...]:
    """The monomials of `dim`, each with its coefficient."""
    if isinstance(dim, Symbolic):
        return dim.terms
    return (((), dim),) if dim else ()


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def minimum(a: Dim, b: Dim) -> Dim:
    if proves_at_most(a, b):
        return a
    return b if proves_at_most(b, a) else _from_atom(Operation("min", *sorted((a, b), key=str)))


def maximum(a: Dim, b: Dim) -> Dim:
    if proves_at_most(a, b):
        return b
    return a if proves_at_most(b, a) else _from_atom(Operation("max", *sorted((a, b), key=str)))


def one_if_at_most(a: Dim, b: Dim) -> Dim:
    """1 where `a <= b`, and else 0: a size by which a run can switch a loop off."""
    return minimum(maximum(b + 1 - a, 0), 1)


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """Replace symbols, all at once, and simplify."""
    if isinstance(dim, int) or not any(s in values for s in dim.symbols):
        return dim

    def replaced(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return values.get(atom, atom.dim)
        return _OPERATIONS[atom.kind](substitute(atom.left, values), substitute(atom.right, values))

    result: list[Term] = []
    for monomial, coefficient in dim.terms:
        factor = product(map(replaced, monomial))
        result += [(m, c * coefficient) for m, c in terms(factor)]
    return _from_terms(result)


def evaluate(dim: Dim, sizes: Mapping[Symbol, int]) -> int:
    """The value of `dim`, given the values of all its symbols."""
    result = substitute(dim, sizes)
    if isinstance(result, Symbolic):
        raise ModelError(f"the size {dim} needs a value for {result.symbols[0].text}")
    return result


def stride(dim: Dim, index: Symbol) -> Dim | None:
    """How much `dim` grows with each step of `index`, or None if that varies."""
    slope: list[Term] = []
    for monomial, coefficient in terms(dim):
        rest = tuple(atom for atom in monomial if atom != index)
        inner = (s for a in rest if isinstance(a, Operation) for s in symbols(a.left, a.right))
        if len(monomial) - len(rest) > 1 or index in inner:
            return None
        if len(rest) < len(monomial):
            slope.append((rest, coefficient))
    return _from_terms(slope)


def bounds(dim: Dim) -> tuple[int, int]:
    """An interval, ends included, that holds every value of `dim`."""
    low = high = 0
    for monomial, coefficient in terms(dim):
        corners = [coefficient]
        for atom in monomial:
            corners = [corner * end for corner in corners for end in atom.bounds]
            corners = [min(corners), max(corners)]
        low, high = low + min(corners), high + max(corners)
    return low, high


def proves_at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` for every value of the symbols. False means "not proved"."""
    gap = b - a
    return _proves_non_negative(gap, depth=4 if len(terms(gap)) <= _MANY_TERMS else 1)


def proves_within(index: Dim, extent: Dim) -> bool:
    """Whether `0 <= index < extent` for every value of the symbols."""
    return proves_at_most(0, index) and proves_at_most(index + 1, extent)


@lru_cache(maxsize=4096)  # the same trades are met in every order
def _proves_non_negative(dim: Dim, depth: int) -> bool:
    low, high = bounds(dim)
    if low >= 0 or high < 0 or depth == 0:
        return low >= 0
    return any(_proves_non_negative(smaller, depth - 1) for smaller in _lower_estimates(dim))


def _lower_estimates(dim: Dim) -> Iterator[Dim]:
    """Expressions that are at most `dim`, each with one atom traded for a symbolic bound on it."""
    for monomial, coefficient in terms(dim):
        for position, atom in enumerate(monomial):
            rest = monomial[:position] + monomial[position + 1 :]
            if any(other.bounds[0] < 0 for other in rest):
                continue
            limits: tuple[Dim, ...] = ()
            if isinstance(atom, Symbol):
                if coefficient < 0 and isinstance(atom.extent, Symbolic):
                    limits = (atom.extent - 1,)
            elif atom.kind == ("min" if coefficient < 0 else "max"):
                limits = (atom.left, atom.right)
            for limit in limits:
                yield dim + _from_terms([(rest, coefficient)]) * (limit - _from_atom(atom))


@lru_cache(maxsize=4096)
def _floor_divide(a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise ModelError(f"the size {a} is divided by zero")
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if isinstance(b, int):
        return _divide_by_constant(a, b) if b > 0 else _divide_by_constant(-a, -b)
    quotient, rest = _long_division(a, b)
    if rest == 0 or proves_within(rest, b):
        return quotient
    return quotient + _from_atom(Operation("//", rest, b))


def _divide_by_constant(a: Dim, b: int) -> Dim:
    quotient, rest = _split_multiples(a, b)
    low, high = bounds(rest)
    if low // b == high // b:
        return quotient + low // b
    # (g*x + y) // (g*c) is x // c wherever 0 <= y < g.
    for factor in sorted({math.gcd(c, b) for m, c in terms(rest) if m} - {1}, reverse=True):
        coarse, fine = _split_multiples(rest, factor)
        if proves_within(fine, factor):
            return quotient + coarse // (b // factor)
    match terms(rest):
        case [((Operation("//", inner, int(divisor)) as atom,), 1), *_]:
            addend = rest - _from_atom(atom)
            return quotient + (inner + addend * divisor) // (divisor * b)
    return quotient + _from_atom(Operation("//", rest, b))


def _split_multiples(dim: Dim, factor: int) -> tuple[Dim, Dim]:
    """Write `dim` as `factor * whole + rest`, with the constant of `rest` in `range(factor)`."""
    whole = _from_terms((m, c // factor) for m, c in terms(dim) if not m or c % factor == 0)
    return whole, dim - whole * factor


def _long_division(a: Dim, b: Symbolic) -> tuple[Dim, Dim]:
    """Divide polynomials, and return the quotient and the remainder."""
    leading, leading_coefficient = b.terms[0]
    quotient: Dim = 0
    while True:
        for monomial, coefficient in terms(a):
            factors = _without(monomial, leading)
            if factors is not None and coefficient % leading_coefficient == 0:
                step = _from_terms([(factors, coefficient // leading_coefficient)])
                quotient, a = quotient + step, a - step * b
                break
        else:
            return quotient, a


def _without(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    """`monomial` divided by `divisor`, or None if that leaves a remainder."""
    rest = list(monomial)
    for atom in divisor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _factors(dim: Symbolic) -> int:
    """How many factors `dim` has in all its terms, coefficients included."""
    return sum(len(monomial) + 1 for monomial, _ in dim.terms)


def _times(a: Monomial, b: Monomial) -> Monomial:
    return tuple(sorted(a + b, key=lambda atom: atom.text)) if a and b else a or b


def _from_atom(atom: Atom) -> Symbolic:
    return Symbolic((((atom,), 1),))


def _from_terms(unsorted: Iterable[Term]) -> Dim:
    """The canonical form of a sum: like terms merged and sorted, or an `int` if it is constant."""
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in unsorted:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = [term for term in sums.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return sums.get((), 0)
    kept.sort(key=lambda term: (-len(term[0]), [atom.text for atom in term[0]]))
    return Symbolic(tuple(kept))


def _bracketed(dim: Dim) -> str:
    return str(dim) if isinstance(dim, int) or as_symbol(dim) else f"({dim})"


_OPERATIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "//": _floor_divide,
    "min": minimum,
    "max": maximum,
}
