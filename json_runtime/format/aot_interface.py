"""The interface of the one function that the `aot` executor makes of a Program.

It is the one kernel of the artifact's last module. Its buffers are a table, an outcome and then
`memories_of`. For each of `steps_of`, the table has the address of a kernel and that of its
context. The outcome is two int32s: the first step that failed and its status, or any step and 0.
"""

from typing import TypeAlias

from core_ir.types import HOST
from json_runtime.format.program import (
    Call,
    Close,
    Constant,
    Copy,
    Input,
    Open,
    Output,
    Program,
    walk,
)

Step: TypeAlias = Call | Copy | Open | Close
Memory: TypeAlias = int | str
"""The position of an input, an output or a constant, or the name of a device for its arena."""


def steps_of(program: Program) -> list[Step]:
    """List the instructions that the function calls out for. It copies within the host itself."""
    steps: list[Step] = [
        each
        for each in walk(program.instructions)
        if isinstance(each, Call | Open | Close)
        or (isinstance(each, Copy) and device_of(program, each) != HOST)
    ]
    return list(dict.fromkeys(steps))


def memories_of(program: Program) -> list[Memory]:
    owners = (i for kind in (Input, Output, Constant) for i in program.positions(kind))
    return [*owners, *program.arenas]


def device_of(program: Program, copy: Copy) -> str:
    """The device that makes a copy."""
    source, target = (program.buffers[position].device for position in copy.buffers)
    return target if source == HOST else source
