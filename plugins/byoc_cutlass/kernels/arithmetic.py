"""Where CUDA's arithmetic is written differently from C's."""

from collections.abc import Sequence

from byoc.provisional import RELATIONS, Arithmetic, as_operand, function, value_type
from core_ir.types import DType

_REGISTERS = {DType.FLOAT16: ("f16", "h"), DType.FLOAT32: ("f32", "f"), DType.FLOAT64: ("f64", "d")}
"""PTX's name for each type of float, and its constraint in `asm`."""
_PRODUCTS = {DType.FLOAT32: ("__fmul_rn", "fmaf"), DType.FLOAT64: ("__dmul_rn", "fma")}
"""`*` may be fused with a later sum, which would move the ties of a Resize or a quantisation."""


class CudaArithmetic(Arithmetic):
    qualifiers = "static __device__"

    def apply(self, function: str, dtype: DType, operands: Sequence[str]) -> str:
        if function in ("mul", "fma") and dtype in _PRODUCTS:
            return f"{_PRODUCTS[dtype][function == 'fma']}({', '.join(operands)})"
        if function in RELATIONS and dtype.is_integer:
            return f" {RELATIONS[function]} ".join(map(as_operand, operands))
        return super().apply(function, dtype, operands)

    def cast(self, x: str, source: DType, result: DType) -> str:
        """One instruction converts to or from float16, which is held as its bits."""
        if source == result or DType.FLOAT16 not in (source, result):
            return super().cast(x, source, result)
        if not (source.is_float and result.is_float):
            return self.cast(self.cast(x, source, DType.FLOAT32), DType.FLOAT32, result)
        (old, a), (new, b) = _REGISTERS[source], _REGISTERS[result]
        name, rounding = f"{old}_to_{new}", ".rn" if result == DType.FLOAT16 else ""
        self.helpers[name] = function(
            f"{self.qualifiers} {value_type(result)} {name}({value_type(source)} a)",
            f"{value_type(result)} b;",
            f'asm("cvt{rounding}.{new}.{old} %0, %1;" : "={b}"(b) : "{a}"(a));',
            "return b;",
        )
        return f"{name}({x})"
