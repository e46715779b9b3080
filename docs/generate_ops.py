"""Print docs/ops.md: `python docs/generate_ops.py > docs/ops.md`."""

import inspect
from collections.abc import Iterator

from core_ir.channels_last import CHANNELS_LAST
from core_ir.op import Op, all_ops
from core_ir.ops import FAMILIES
from core_ir.spelling import other_spellings

INTRODUCTION = """\
# Ops

These are the ops that a backend is offered. Each has ONNX's name and one form, whatever the file's
opset. `python docs/generate_ops.py > docs/ops.md` writes this page from the definitions.

- A node has every attribute, defaults included, but for a `rounding` of "onnx".
- A backend that asks for it gets [one more on its layers](chips.md#channels-last): `channels_last`.
- Flags are bools, and element types are `DType`s.
- Axes are never negative, and a list of them is ascending.
- Inputs of ONNX's that only describe shapes (`axes`, `shape`, `starts`, `pads`, `scales`) are
  attributes, and may hold symbolic sizes. `auto_pad` is turned into `pads`.
- Below, operands come before the `;` and attributes after it. `?` marks an optional operand.
- A composite op (†) is defined by simpler ones, and is offered whole before its parts are.

Many ops also take shapes and bounds that only a run can tell. These, If, Loop, Scan and the
sequence ops are in [control flow and dynamic sizes](control-flow.md).

An op that is not here is [read from its schema's function](onnx.md#functions), if it has one. Any
other stays opaque, and so does a use that has no such form, such as an Unsqueeze by axes that only
a run can tell. A backend can still claim it, and the fallback runs it.
[Opaque nodes](onnx.md#opaque-nodes) says how its results are typed.

Elements are bools, integers of 8 to 64 bits, float16, float32 or float64. Only a literal 1
broadcasts: outside Expand, a symbolic size must equal the size that it meets.
"""

ADDING = """\
## Adding an op

Write one function in a file of `core_ir/ops/`, and give it cases in `tests/support/op_cases.py`.
Its result types, its NumPy reference and its loops all follow from that function.

| declared with | is |
| --- | --- |
| `@primitive(name)` | an op, as tensors whose elements are expressions of their index |
| `@composite(name)` | an op, as nodes of simpler ones |
| `@reads(name)` | the way from ONNX's spellings to our form, if they differ |
| `@reads_computed(name)` | the same for operands that only a run can tell |
| `@writes(name)`, `@needs_opset(name)` | the way back, if it is not plain |
| `@written_as(name)` | ONNX's ops for a primitive op that ONNX lacks |

An input of ONNX's becomes an attribute when the reader, or else the definition, has a keyword-only
parameter of its name.

Where elements are no expression of their index, as with NonZero, a primitive returns a `Procedure`
(`core_ir.compute.Procedure`): a NumPy reference beside a function that writes the loops. Those run
on one thread, and are not offered to a GPU. What depends on constants alone, such as a layer's
multipliers, can be a `core_ir.compute.table`, which NumPy works out at build time."""


def signature(op: Op) -> str:
    operands, attributes = [], []
    for name, p in op.signature.parameters.items():
        if name == CHANNELS_LAST:  # no file has it, and the page on layouts lists its ops
            continue
        if p.kind == p.KEYWORD_ONLY:
            attributes.append(name if p.default is p.empty else f"{name}={shown(p.default)}")
        elif p.kind == p.VAR_POSITIONAL:
            operands.append(f"{name}...")
        else:
            operands.append(f"{name}?" if p.default is None else name)
    return ", ".join(operands) + ("; " + ", ".join(attributes) if attributes else "")


def shown(default: object) -> str:
    return f'"{default}"' if isinstance(default, str) else str(default)


def prose(documented: object) -> str:
    return " ".join(inspect.getdoc(documented).split())


def lines() -> Iterator[str]:
    yield INTRODUCTION
    for family in FAMILIES:
        yield f"## {family.__name__.rpartition('.')[2].capitalize()}\n\n{prose(family)}\n"
        yield "| op | form | meaning |\n| --- | --- | --- |"
        for name, op in sorted(all_ops().items()):
            if op.definition.__module__ == family.__name__:
                mark = " †" if op.is_composite else ""
                yield f"| {name}{mark} | `{signature(op)}` | {prose(op.definition)} |"
        yield ""
    yield "## Read as other ops\n\nA backend sees, and `ops=` tests, the ops that these become.\n"
    yield "| ONNX op | becomes |\n| --- | --- |\n| Constant | A constant. |"
    yield from (f"| {name} | {prose(read)} |" for name, read in sorted(other_spellings().items()))
    yield f"\n{ADDING}"


if __name__ == "__main__":
    print("\n".join(lines()))
