"""The weights, as `const` arrays that stay in flash."""

import textwrap
from collections.abc import Sequence

from byoc.codegen.c.syntax import INDENT, LINE_LENGTH, element_type, literal
from byoc.export.interface import Interface
from byoc.export.kernels import TargetSources
from core_ir.types import Array, DType
from json_runtime.format.program import Call, walk
from json_runtime.system.allocation import ALIGNMENT

_ALIGNED = f"""\
/* A plugin's functions may rely on this. Define it for a compiler that spells it otherwise. */
#ifndef BYOC_ALIGNED
#define BYOC_ALIGNED __attribute__((aligned({ALIGNMENT})))
#endif"""


def declaration(name: str, array: Array) -> str:
    return f"const {element_type(DType.of(array.dtype))} {name}[{max(array.size, 1)}]"


def constants_file(interface: Interface, sources: Sequence[TargetSources]) -> str:
    aligned = _read_by_libraries(interface, sources)
    definitions = [
        ("BYOC_ALIGNED " if name in aligned else "")
        + f"{declaration(name, array)} = {{\n{_listed(array)}\n}};"
        for name, array in interface.arrays.items()
    ]
    includes = "#include <math.h>\n#include <stdint.h>"
    return "\n\n".join([includes, *([_ALIGNED] if aligned else []), *definitions])


def _read_by_libraries(interface: Interface, sources: Sequence[TargetSources]) -> set[str]:
    program = interface.program
    symbols = {symbol for s in sources if s.code.headers for symbol in s.module.symbols}
    calls = (c for c in walk(program.instructions) if isinstance(c, Call) and c.symbol in symbols)
    roots = {program.root(position) for call in calls for position in call.buffers}
    return {name for position, name in interface.constants.items() if position in roots}


def _listed(array: Array) -> str:
    dtype = DType.UINT8 if array.dtype == bool else DType.of(array.dtype)
    texts = [f"{literal(x, dtype)}," for x in array.astype(dtype.numpy).ravel().tolist()] or ["0"]
    count = (LINE_LENGTH - len(INDENT)) // (max(map(len, texts)) + 1)
    rows = (" ".join(texts[start : start + count]) for start in range(0, len(texts), count))
    return textwrap.indent("\n".join(rows), INDENT)
