"""What the control instructions do, given their operands and a way to run each of their bodies."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from core_ir.dim import MAX_SIZE, Symbol
from core_ir.errors import RunError
from core_ir.types import Array
from json_runtime.format.program import BindSizes, Buffer, Control, If, Program, While
from json_runtime.format.records import described
from json_runtime.format.sizes import SizeResolver, Sizes, symbols_in
from json_runtime.system.process import take_interrupt

BodyRunner: TypeAlias = Callable[[Sequence[Any], Sizes], list[Any]]
"""From operands to outputs. It adds the sizes that it binds."""


def control_runner(program: Program, control: Control, bodies: Sequence[BodyRunner]) -> BodyRunner:
    outputs = [program.buffers[position] for position in control.outputs]
    match control:
        case BindSizes():
            return _size_binder(control)
        case If():
            return _branch(_Extents(control, outputs), *bodies)
        case While():
            return _loop(control, outputs, *bodies)


class _Extents:
    """Gives those sizes in the shapes of some buffers that an instruction binds their values."""

    def __init__(self, control: Control, buffers: Sequence[Buffer]) -> None:
        symbols = dict(zip(control.binds, symbols_in(control.binds), strict=True))
        self._control = control
        self._places = [
            (symbols[size], index, axis)
            for index, buffer in enumerate(buffers)
            for axis, size in enumerate(buffer.shape)
            if isinstance(size, str) and size in symbols
        ]

    def bind(self, tensors: Sequence[Any], sizes: Sizes) -> None:
        for symbol, index, axis in self._places:
            sizes[symbol] = _checked(self._control, symbol, tensors[index].shape[axis])


def _size_binder(control: BindSizes) -> BodyRunner:
    symbols = symbols_in(control.binds)

    def run(operands: Sequence[Array], sizes: Sizes) -> list[Any]:
        for symbol, value in zip(symbols, operands[0].reshape(-1).tolist(), strict=True):
            if value < 0 and control.if_negative:
                raise _failure(control, control.if_negative)
            sizes[symbol] = _checked(control, symbol, value)
        return []

    return run


def _branch(extents: _Extents, then: BodyRunner, otherwise: BodyRunner) -> BodyRunner:
    def run(operands: Sequence[Any], sizes: Sizes) -> list[Any]:
        outputs = (then if operands[0].item() else otherwise)(operands[1:], sizes)
        extents.bind(outputs, sizes)
        return outputs

    return run


def _loop(control: While, outputs: Sequence[Buffer], body: BodyRunner) -> BodyRunner:
    count = control.carried
    extents = _Extents(control, outputs[:count])

    def run(operands: Sequence[Any], sizes: Sizes) -> list[Any]:
        condition, carried, fixed = operands[0], [*operands[1 : 1 + count]], operands[1 + count :]
        rows: list[list[Array]] = [[] for _ in outputs[count:]]
        extents.bind(carried, sizes)
        while condition.item():
            take_interrupt()
            condition, *results = body([*carried, *fixed], sizes)
            carried = results[:count]
            extents.bind(carried, sizes)
            for earlier, row in zip(rows, results[count:], strict=True):
                if earlier and row.shape != earlier[0].shape:
                    raise _failure(
                        control,
                        f"trip {len(earlier)} gives a row of shape {list(row.shape)},"
                        f" and trip 0 gave one of {list(earlier[0].shape)}",
                    )
                earlier.append(row)
        stacks = zip(outputs[count:], rows, strict=True)
        return carried + [_stacked(control, *stack, sizes) for stack in stacks]

    return run


def _stacked(control: While, buffer: Buffer, rows: Sequence[Array], sizes: Sizes) -> Array:
    known = SizeResolver(sizes)
    if rows:
        stack = np.stack(rows)
    else:
        shape = [0 if size in control.binds else known.value(size) for size in buffer.shape[1:]]
        stack = np.empty((0, *shape), buffer.dtype.numpy)
    _Extents(control, [buffer]).bind([stack], sizes)
    if stack.shape != (expected := known.type(buffer)).shape:
        raise _failure(control, f"its rows make {list(stack.shape)}, and must make {expected}")
    return stack


def _checked(control: Control, symbol: Symbol, value: int) -> int:
    if not 0 <= value <= MAX_SIZE:
        raise _failure(control, f"the size {symbol.text} is {value}, not from 0 to {MAX_SIZE}")
    return value


def _failure(control: Control, what: str) -> RunError:
    return RunError(f"{described(control.origins, type(control).__name__)}: {what}")
