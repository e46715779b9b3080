"""A dialect of C as a table: how it spells types, address spaces, threads, barriers and math."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from core_ir.errors import PluginError
from core_ir.expr import PRIMITIVES
from core_ir.types import DType

_CONVERSIONS = ("cast", "bitcast")
_DTYPES = frozenset(DType)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How a language such as CUDA C++ or OpenCL C differs from C99, which the defaults describe."""

    preamble: str = ""
    """What a file starts with: pragmas, includes, and `INFINITY` and `NAN` if it lacks them."""
    types: Mapping[str, str] = field(default_factory=dict)
    """Its names for the integers, if it has no `<stdint.h>`, as in `{"uint8": "uchar"}`."""
    math: Mapping[str, str] = field(default_factory=dict)
    """Its code for a function of `a`, `b` and `c`: an expression, or statements that return.

    A key is a function, as in "round"; that and a type, as in "mul float32"; or a conversion, as in
    "cast float16 float32". `$T` stands for the result's type.
    """
    float_suffix: str = "f"
    """What libm's functions end in for a float32. It is empty where they are overloaded."""
    helper: str = "static inline"
    """The qualifiers of a function that kernels call."""

    kernel: str = ""
    """The qualifiers of a kernel. `{threads}` is the size of its blocks."""
    restrict: str = "restrict"
    global_space: str = ""
    """The qualifier of a pointer into the device's memory."""
    takes_offsets: bool = False
    """Whether a buffer is passed as two parameters: its allocation, and its offset in bytes."""
    shared_space: str = ""
    """The qualifier of a pointer into the memory that a block shares."""
    shared_memory: str | None = None
    """Declares that memory as `char shared[]`, aligned to 8 bytes. `{nbytes}` is its size."""
    aligned: str | None = None
    """The attribute that aligns a struct to `{nbytes}`. Vectors are loaded and stored as those."""
    block_index: str | None = None
    thread_index: str | None = None
    barrier: str | None = None
    """The statement that waits for a block's threads, and makes their shared writes visible."""
    shuffle: str | None = None
    """`{value}` in the thread whose index is this one's xor `{distance}`."""

    def __post_init__(self) -> None:
        for name in self.types:
            if name not in _DTYPES or not DType(name).is_integer:
                raise PluginError(f"a Dialect's types are integers, such as 'int8', not {name!r}")
        for key in self.math:
            if not _is_key_of_math(key):
                raise PluginError(
                    f"{key!r} is no key of a Dialect's math. One is like 'exp', 'exp float32' or"
                    f" 'cast float16 float32', with a function of: {', '.join(sorted(PRIMITIVES))}."
                    " A function of float16 is computed in float32"
                )

    def body_of(self, function: str, *dtypes: DType) -> str | None:
        """The statements that compute a function at these types, unless C99's will do."""
        code = self.math.get(" ".join([function, *dtypes]), self.math.get(function))
        return code if code is None or code.rstrip().endswith((";", "}")) else f"return {code};"

    def spelling(self, entry: str, **values: object) -> str:
        """Fill in an entry that has no default, or say that a kernel needs it."""
        text: str | None = getattr(self, entry)
        if text is None:
            hint = ": lower for a Geometry whose warp is 1" if entry == "shuffle" else ""
            raise PluginError(f"a kernel needs the Dialect's {entry}, and it has none{hint}")
        for name, value in values.items():  # C has braces of its own, which `format` would refuse
            text = text.replace(f"{{{name}}}", str(value))
        return text


def _is_key_of_math(key: str) -> bool:
    function, *dtypes = key.split(" ")
    if not _DTYPES.issuperset(dtypes):
        return False
    if function in _CONVERSIONS:
        return len(dtypes) == 2
    return function in PRIMITIVES and len(dtypes) <= 1 and DType.FLOAT16 not in dtypes


C99 = Dialect()
