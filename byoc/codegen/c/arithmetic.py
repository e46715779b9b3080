"""The C for each function of `core_ir.expr`, as tables of rules.

Where no operator has the function's meaning, the rule is the body of a small helper. None has
undefined behaviour. They assume that a conversion to a signed type wraps, as it does in every
compiler for two's complement, and that floats are IEEE 754.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from string import Template

from byoc.codegen.c.dialect import C99, Dialect
from byoc.codegen.c.syntax import Lines, as_operand, value_type
from core_ir.expr import COMPARISONS
from core_ir.types import DType


@dataclass(frozen=True)
class _Helper:
    """The body of a helper function of `a`, `b` and `c`.

    `$S` is their type and `$T` the result's. `$U` is an unsigned type that holds the result and is
    not promoted to `int`, in which arithmetic could overflow.
    """

    body: str


RELATIONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_RING = {"add": "+", "sub": "-", "mul": "*"}

_Rules = dict[str, str | _Helper]

# In a helper, a comparison that happens to be always true is not one that a compiler warns of.
_ORDERED: _Rules = {
    **{name: _Helper(f"return a {sign} b;") for name, sign in RELATIONS.items()},
    "min": _Helper("return b < a ? b : a;"),
    "max": _Helper("return b > a ? b : a;"),
}
_BOOL: _Rules = {
    **_ORDERED,
    "and": "{0} && {1}",
    "or": "{0} || {1}",
    "xor": _Helper("return a != b;"),
    "not": "!{0}",
}
_UNSIGNED: _Rules = {
    **_ORDERED,
    **{name: _Helper(f"return ($T)(($U)a {sign} ($U)b);") for name, sign in _RING.items()},
    "div": _Helper("return b == 0 ? 0 : ($T)(a / b);"),
    "rem": _Helper("return b == 0 ? 0 : ($T)(a % b);"),
    "neg": _Helper("return ($T)(0 - ($U)a);"),
    "abs": "{0}",
    "and": _Helper("return a & b;"),
    "or": _Helper("return a | b;"),
    "xor": _Helper("return a ^ b;"),
    "not": _Helper("return ($T)~a;"),
    "shl": _Helper("return ($U)b < $BITS ? ($T)(($U)a << b) : 0;"),
    "shr": _Helper("return b < $BITS ? ($T)(a >> b) : 0;"),
}
_SIGNED: _Rules = {
    **_UNSIGNED,
    "div": _Helper("return b == 0 ? 0 : b == -1 ? ($T)(0 - ($U)a) : ($T)(a / b);"),
    "rem": _Helper("return b == 0 || b == -1 ? 0 : ($T)(a % b);"),
    "abs": _Helper("return a < 0 ? ($T)(0 - ($U)a) : a;"),
    "shr": _Helper(
        "const int count = ($U)b < $BITS ? (int)b : $BITS - 1;\n"
        "return ($T)(a < 0 ? ~(~a >> count) : a >> count);"
    ),
    "mul_q31": _Helper("return ($T)((uint64_t)((int64_t)a * b + 0x40000000) >> 31);"),
    "shr_round": _Helper("return (a < 0 ? ~(~a >> b) : a >> b) + ($T)(($U)a << 1 >> b & 1);"),
    "floor_div": _Helper("return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));"),
}
_FLOAT: _Rules = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (RELATIONS | _RING | {"div": "/"}).items()},
    "neg": "-{0}",
    "fma": "{0} * {1} + {2}",
    "min": _Helper("return b < a || b != b ? b : a;"),
    "max": _Helper("return b > a || b != b ? b : a;"),
}
"""Every other function of floats is libm's."""
_LIBM_NAMES = {"abs": "fabs", "rem": "fmod", "round": "nearbyint"}
_RULES = {"b": _BOOL, "u": _UNSIGNED, "i": _SIGNED, "f": _FLOAT}

_BITCAST = _Helper("const union { $S old; $T cast; } same = {a};\nreturn same.cast;")
# On a microcontroller a conversion to 64 bits goes through software doubles, so most avoid it.
_TRUNCATE_TO_BYTE = _Helper("return a > -0x1p31f && a < 0x1p31f ? ($T)(int32_t)a : 0;")
"""Of a float32, which beyond that range is a multiple of 256."""
_TRUNCATE = _Helper(
    "if (a > -0x1p31f && a < 0x1p31f) return ($T)(int32_t)a;\n"
    "if (a >= 0x1p63f && a < 0x1p64f) return ($T)(uint64_t)a;\n"
    "return a >= -0x1p63f && a < 0x1p63f ? ($T)(int64_t)a : 0;"
)
_FROM_FLOAT16 = _Helper("""\
const uint32_t rest = a & 0x7fffu;
const uint32_t bits = (rest << 13) + (rest < 0x7c00u ? 0x38000000u : 0x70000000u);
const union { uint32_t bits; float value; } normal = {bits};
const float size = rest < 0x400u ? (float)rest * 0x1p-24f : normal.value;
return a & 0x8000u ? -size : size;""")
_TO_FLOAT16 = _Helper("""\
const int sign = signbit(a) ? 0x8000 : 0;
int exponent = -13;
if (a != a) return 0x7e00;
if (fabs(a) >= 65520) return ($T)(sign + 0x7c00);
if (fabs(a) >= 0x1p-14) (void)frexp(a, &exponent);
return ($T)(sign + (exponent + 13) * 0x400 + (int)nearbyint(ldexp(fabs(a), 11 - exponent)));""")


class Arithmetic:
    """Renders scalar operations in a dialect, and collects the `helpers` that they call."""

    def __init__(self, dialect: Dialect = C99) -> None:
        self.dialect = dialect
        self.helpers: dict[str, str] = {}

    def apply(self, function: str, dtype: DType, operands: Sequence[str]) -> str:
        """Apply one of `PRIMITIVES`, or `floor_div`, to operands of the type `dtype`."""
        is_comparison = function in COMPARISONS
        if dtype == DType.FLOAT16:
            widened = [self.cast(x, dtype, DType.FLOAT32) for x in operands]
            wide = self.apply(function, DType.FLOAT32, widened)
            return wide if is_comparison else self.cast(wide, DType.FLOAT32, dtype)
        match self._dialects_rule(function, dtype) or _RULES[dtype.numpy.kind].get(function):
            case str(template):
                return template.format(*map(as_operand, operands))
            case _Helper() as helper:
                result = DType.BOOL if is_comparison else dtype
                return self._call(f"{function}_{_tag(dtype)}", helper, dtype, result, operands)
        suffix = self.dialect.float_suffix if dtype == DType.FLOAT32 else ""
        return f"{_LIBM_NAMES.get(function, function)}{suffix}({', '.join(operands)})"

    def cast(self, x: str, source: DType, result: DType) -> str:
        """Convert `x` to another type.

        A float that is outside an integer type wraps, or is 0 if it is outside 64 bits.
        """
        if source == result:
            return x
        if helper := self._dialects_rule("cast", source, result) or _conversion(source, result):
            return self._call(f"{_tag(source)}_to_{_tag(result)}", helper, source, result, [x])
        if DType.FLOAT16 in (source, result):
            return self.cast(self.cast(x, source, DType.FLOAT32), DType.FLOAT32, result)
        if result == DType.BOOL:
            return self.apply("ne", source, [x, "0"])
        return f"({value_type(result)}){as_operand(x)}"

    def bitcast(self, x: str, source: DType, result: DType) -> str:
        helper = self._dialects_rule("bitcast", source, result) or _BITCAST
        return self._call(f"{_tag(source)}_as_{_tag(result)}", helper, source, result, [x])

    def _dialects_rule(self, function: str, *dtypes: DType) -> _Helper | None:
        body = self.dialect.body_of(function, *dtypes)
        return None if body is None else _Helper(body)

    def _call(
        self, name: str, helper: _Helper, source: DType, result: DType, operands: Sequence[str]
    ) -> str:
        """The C for a call of a helper, which is defined on first use."""
        if name not in self.helpers:
            parameters = ", ".join(f"{value_type(source)} {p}" for p in "abc"[: len(operands)])
            bits, type_, lines = 8 * result.itemsize, value_type(result), Lines()
            types = {"S": value_type(source), "T": type_, "U": f"uint{max(bits, 32)}_t"}
            with lines.block(f"{self.dialect.helper} {type_} {name}({parameters})"):
                lines.add(Template(helper.body).safe_substitute(types, BITS=bits))
            self.helpers[name] = str(lines)
        return f"{name}({', '.join(operands)})"


def _conversion(source: DType, result: DType) -> _Helper | None:
    """The helper for a conversion that is one step, and for which C's cast will not do."""
    if source == DType.FLOAT16:
        return _FROM_FLOAT16 if result == DType.FLOAT32 else None
    if source.is_float and result == DType.FLOAT16:
        return _TO_FLOAT16
    if source == DType.FLOAT32 and result in (DType.INT8, DType.UINT8):
        return _TRUNCATE_TO_BYTE
    return _TRUNCATE if source.is_float and result.is_integer else None


def _tag(dtype: DType) -> str:
    """A type's short name, such as `f32`, for the names of helpers."""
    return "bool" if dtype == DType.BOOL else f"{dtype.numpy.kind}{8 * dtype.itemsize}"
