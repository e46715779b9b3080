"""C for Arm's Cortex-M: the DSP extension's SMLAD, and Helium (MVE), each under an `#if`.

The bytes that a `dot` reads are a word under DSP, and an `int8x16_t` under Helium. There, any other
vector has four lanes of 32 bits. A narrower integer lies in the low bits of its lane, and is
extended only when it is cast to a wider type.
"""

from collections.abc import Sequence
from string import Template

from byoc.codegen.c.arithmetic import Arithmetic
from byoc.codegen.c.body import FunctionBody
from core_ir.dim import Symbol
from core_ir.expr import Apply, Expr
from core_ir.loops import ir
from core_ir.loops.analysis import Messages
from core_ir.loops.instruction_sets import InstructionSet, Targets, vector_operation
from core_ir.types import DType

_EXTENSIONS = {
    DType.INT8: "vshrq_n_s32(vshlq_n_s32({0}, 24), 24)",
    DType.UINT8: "vandq_s32({0}, vdupq_n_s32(255))",
    DType.INT32: "{0}",
}
_HELIUM = {
    "load int8": "vldrbq_s32({0})",
    "load uint8": "vreinterpretq_s32_u32(vldrbq_u32({0}))",
    "load int32": "vldrwq_s32({0})",
    "load float32": "vldrwq_f32({0})",
    "store int8": "vstrbq_s32({0}, {1});",
    "store uint8": "vstrbq_u32({0}, vreinterpretq_u32_s32({1}));",
    "store int32": "vstrwq_s32({0}, {1});",
    **{f"splat {dtype}": "vdupq_n_s32({0})" for dtype in _EXTENSIONS},
    **{f"vector {dtype}": "vector_of({0}, {1}, {2}, {3})" for dtype in _EXTENSIONS},
    **{f"lane {dtype}": f"({dtype}_t)vgetq_lane_s32({{0}}, {{1}})" for dtype in _EXTENSIONS},
    **{f"cast {source} {result}": "{0}" for source in _EXTENSIONS for result in _EXTENSIONS},
    **{f"cast {source} float32": "vcvtq_f32_s32({0})" for source in _EXTENSIONS},
    **{
        f"{f} int32": f"v{f}q_s32({{0}}, {{1}})" for f in ("add", "sub", "mul", "min", "max", "and")
    },
    "neg int32": "vnegq_s32({0})",
    # Only fixed-point arithmetic shifts signed numbers, and by no more than 31.
    "shl int32": "vshlq_s32({0}, {1})",
    "shr int32": "vshlq_s32({0}, vnegq_s32({1}))",
    "shr_round int32": "vrshlq_s32({0}, vnegq_s32({1}))",
    "mul_q31 int32": "vqrdmulhq_s32({0}, {1})",
    **{f"{f} float32": f"v{f}q_f32({{0}}, {{1}})" for f in ("add", "sub", "mul")},
    "lt float32": "vcmpgtq_f32({1}, {0})",  # VCMP's LT holds for NaN too
    "select float32": "vpselq_f32({1}, {2}, {0})",
    "splat float32": "vdupq_n_f32({0})",
    "splat bool": "(mve_pred16_t)-({0})",
    "bitcast float32 int32": "vreinterpretq_s32_f32({0})",
}
_HELIUM_TYPES = {DType.BOOL: "mve_pred16_t", DType.FLOAT32: "float32x4_t"}

PORTABLE = InstructionSet("portable", dot_bytes=1, tiles=((2, 2), (1, 4)))
DSP = InstructionSet("dsp", dot_bytes=4, tiles=((2, 2), (1, 4)))
HELIUM = InstructionSet("helium", 16, ((1, 4),), lanes=4, vector_operations=frozenset(_HELIUM))
CPUS = {
    "any": (HELIUM, DSP, PORTABLE),
    "cortex-m3": (PORTABLE,),
    "cortex-m4": (DSP, PORTABLE),
    "cortex-m55": (HELIUM, PORTABLE),
}
"""The variants for each value of the option `cpu`. The build machine runs the portable one."""

_FEATURES = {HELIUM: "__ARM_FEATURE_MVE", DSP: "__ARM_FEATURE_SIMD32"}
_MVE_FLOATS = 2
"""The bit of `__ARM_FEATURE_MVE` that says that vectors of floats are there too."""
_SELECTION = Template("""\
/* Quantised layers have a variant for each of these. Define BYOC_KERNELS to choose one yourself. */
$numbers
#ifndef BYOC_KERNELS
#if !defined(__GNUC__) || defined(__ARM_BIG_ENDIAN)
#define BYOC_KERNELS BYOC_PORTABLE
$choices#else
#define BYOC_KERNELS BYOC_PORTABLE
#endif
#endif
#if BYOC_KERNELS < 1 || BYOC_KERNELS > $count
#error "BYOC_KERNELS names no variant that this file has"
#endif

/* BYOC_PIN keeps sums in the order written. GCC would load far ahead, and spill. */
#if defined(__GNUC__) && defined(__arm__)
#define BYOC_INLINE static inline __attribute__((always_inline)) /* under -Os too */
#define BYOC_PIN(sum) __asm__ __volatile__("" : "+r"(sum) : : "memory")
#define BYOC_PIN_VECTOR(sum) __asm__ __volatile__("" : "+w"(sum) : : "memory")
#else
#define BYOC_INLINE static inline
#define BYOC_PIN(sum)
#endif
#ifdef __clang__
#pragma clang diagnostic ignored "-Wunused-function" /* of helpers that other variants call */
#endif""")
_SUPPORT = {
    PORTABLE: """\
BYOC_INLINE int32_t dot(int8_t a, int8_t b, int32_t total) {
    return (int32_t)((uint32_t)total + (uint32_t)(a * b));
}""",
    # GCC's __sxtb16 does not take the rotation in, and costs an instruction more.
    DSP: """\
BYOC_INLINE uint32_t load_word(const int8_t *bytes) {
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

BYOC_INLINE uint32_t even_bytes(uint32_t word) {
    uint32_t halves;
    __asm__("sxtb16 %0, %1" : "=r"(halves) : "r"(word));
    return halves;
}

BYOC_INLINE uint32_t odd_bytes(uint32_t word) {
    uint32_t halves;
    __asm__("sxtb16 %0, %1, ror #8" : "=r"(halves) : "r"(word));
    return halves;
}

BYOC_INLINE int32_t dot(uint32_t a, uint32_t b, int32_t total) {
    __asm__("smlad %0, %1, %2, %0" : "+r"(total) : "r"(even_bytes(a)), "r"(even_bytes(b)));
    __asm__("smlad %0, %1, %2, %0" : "+r"(total) : "r"(odd_bytes(a)), "r"(odd_bytes(b)));
    return total;
}""",
    HELIUM: """\
#include <arm_mve.h>

BYOC_INLINE int32_t dot(int8x16_t a, int8x16_t b, int32_t total) {
    return vmladavaq_s8(total, a, b);
}

BYOC_INLINE int32x4_t vector_of(int32_t a, int32_t b, int32_t c, int32_t d) {
    const int32x4_t lanes = {a, b, c, d};
    return lanes;
}

BYOC_INLINE void copy_bytes(void *target, const void *source, int32_t count) {
    int8_t *to = target;
    const int8_t *from = source;
    for (; count >= 16; count -= 16, to += 16, from += 16) vstrbq_s8(to, vldrbq_s8(from));
    if (count > 0) vstrbq_p_s8(to, vldrbq_z_s8(from, vctp8q(count)), vctp8q(count));
}""",
}


def _macro(core: InstructionSet) -> str:
    return f"BYOC_{core.name.upper()}"


def _only_for(core: InstructionSet) -> str:
    return f"#if BYOC_KERNELS == {_macro(core)}"


class Variants:
    """The instruction sets that a file has code for, and the lines that choose one of them."""

    def __init__(self) -> None:
        self.needs: dict[InstructionSet, int] = {}
        """For each, the bits that its feature macro must have."""

    def preamble(self) -> list[str]:
        if not self.needs:
            return []
        choices = (
            f"#elif defined({_FEATURES[core]}) && ({_FEATURES[core]} & {bits}) == {bits}\n"
            f"#define BYOC_KERNELS {_macro(core)}\n"
            for core, bits in self.needs.items()
            if core != PORTABLE
        )
        numbers = (f"#define {_macro(core)} {n}" for n, core in enumerate(self.needs, 1))
        selection = _SELECTION.substitute(
            numbers="\n".join(numbers), choices="".join(choices), count=len(self.needs)
        )
        return [selection, *(f"{_only_for(c)}\n{_SUPPORT[c]}\n#endif" for c in self.needs)]


class CortexMBody(FunctionBody):
    """Adds to C99 the variants of a kernel, and the vectors that each of them may use."""

    def __init__(
        self,
        sizes: Sequence[Symbol],
        arithmetic: Arithmetic,
        messages: Messages,
        variants: Variants,
    ) -> None:
        super().__init__(sizes, arithmetic, messages)
        self._variants = variants
        self._core: InstructionSet | None = None
        self._extended: set[Expr] = set()
        """The variables that a load has filled, upper bits and all."""

    def statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.If(Targets(instruction_set=core), body):
                self._variant(core, body)
            case _ if self._core is None:
                super().statement(statement)
            case ir.Define(variable, ir.Load()):
                self._extended.add(variable)
                super().statement(statement)
            case ir.Assign(variable):
                super().statement(statement)
                self.lines.add(f"BYOC_PIN{'_VECTOR' * (variable.lanes > 1)}({variable.name});")
            case ir.Store(buffer, offset, value) if name := vector_operation(statement):
                pointer = self._pointer((buffer, offset))
                self.lines.add(_HELIUM[name].format(pointer, self._value(value)))
            case ir.CopyBytes(target, source, nbytes) if self._core == HELIUM:
                ends = f"{self._pointer(target)}, {self._pointer(source)}"
                self.lines.add(f"copy_bytes({ends}, {nbytes});")
            case _:
                super().statement(statement)

    def expression(self, expr: Expr, operands: list[str]) -> str:
        match expr:
            case _ if self._core is None:
                return super().expression(expr, operands)
            case ir.Variable():
                return expr.name
            case Apply(function="dot"):
                return f"dot({', '.join(operands)})"
            case ir.Load() if expr.lanes == self._core.dot_bytes > 1:
                load = "load_word" if self._core == DSP else "vldrbq_s8"
                return f"{load}({self._pointer((expr.buffer, expr.offset))})"
        if (name := vector_operation(expr)) is None:
            return super().expression(expr, operands)
        if DType.FLOAT32 in name.split():
            self._variants.needs[HELIUM] |= _MVE_FLOATS
        return _HELIUM[name].format(*self._vector_operands(expr, operands))

    def type_of(self, expr: Expr) -> str:
        if self._core is None or expr.lanes == 1:
            return super().type_of(expr)
        if expr.lanes == self._core.dot_bytes:
            return "uint32_t" if self._core == DSP else "int8x16_t"
        return _HELIUM_TYPES.get(expr.dtype, "int32x4_t")

    def _vector_operands(self, expr: Expr, operands: list[str]) -> Sequence[object]:
        """What fills in the template of an operation on vectors."""
        match expr:
            case ir.Load():
                return [self._pointer((expr.buffer, expr.offset))]
            case ir.Shuffle():
                return [*operands, *expr.picks]
            case Apply(function="cast", arguments=(x,)) if x not in self._extended:
                widens = x.dtype.itemsize < expr.dtype.itemsize
                return [_EXTENSIONS[x.dtype].format(*operands)] if widens else operands
            case Apply():
                return [
                    text if x.lanes > 1 else _HELIUM[f"splat {x.dtype}"].format(text)
                    for x, text in zip(expr.arguments, operands, strict=True)
                ]
        return operands

    def _variant(self, core: InstructionSet, body: ir.Block) -> None:
        self._variants.needs.setdefault(core, 1)
        self._core, self._atoms = core, self._atoms.new_child()
        self.lines.add(_only_for(core))
        self.block(body)
        self.lines.add("#endif")
        self._core, self._atoms = None, self._atoms.parents
