"""A static Program as the body of `<name>_run`: direct calls of kernels and drivers.

Every step is skipped once one has failed, but for the hook that undoes one which succeeded.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from byoc.codegen.c.syntax import Lines, listed
from byoc.export.interface import Interface, Memory
from core_ir.types import HOST
from json_runtime.format.program import (
    Call,
    Close,
    Copy,
    If,
    Instruction,
    Open,
    Output,
    Scratch,
    While,
)

_IS_WELL = "status == 0"


def layer_macro(interface: Interface) -> str:
    """The definition of `LAYER`, which calls a kernel, between the hooks if those are on."""
    before, after = (f"{interface.name}_{when}_layer(n)" for when in ("before", "after"))
    return (
        f"#ifdef {interface.macro('layer_hooks')}\n"
        f"#define LAYER(n, call) if ({_IS_WELL}) {before}, status = (call), {after}\n"
        "#else\n"
        f"#define LAYER(n, call) if ({_IS_WELL}) status = (call)\n"
        "#endif"
    )


class RunWriter:
    """Writes the statements of a run into `lines`. They leave its result in `status`."""

    def __init__(self, interface: Interface, kernel: Callable[[str, list[str]], str]) -> None:
        """`kernel` gives the C for a call of a symbol on these buffers and sizes."""
        self.lines = Lines()
        self._interface, self._program, self._kernel = interface, interface.program, kernel
        self._numbers = itertools.count()
        self._layers = itertools.count()  # calls are met in the order of `Interface.layers`
        self._memories: dict[Memory, tuple[str, str]] = {HOST: ("workspace", "")}
        """The pointer to each, and its qualifier."""
        for position, name in (interface.ports | interface.constants).items():
            is_written = isinstance(self._program.buffers[position], Output)
            self._memories[position] = name, "" if is_written else "const "
        for n, position in enumerate(interface.states):
            self._memories[position] = f"state->state{n}", ""
        for device in interface.devices:
            for slot, memory in enumerate(interface.allocations(device)):
                self._memories[memory] = device_memory(device, slot), ""
        self.lines.add("int32_t status = 0;")
        with ExitStack() as active:
            for device in interface.devices:
                active.enter_context(self._between(device, "activate", "deactivate"))
            self._instructions(self._program.instructions)
        for state, following in interface.states.items():
            self._copy(following, state)

    @contextmanager
    def _between(self, device: str, start: str, end: str) -> Iterator[None]:
        with self.lines.block(f"if ({_IS_WELL} && (status = {driver_call(device, start)}) == 0)"):
            yield
            ended = f"ended{next(self._numbers)}"
            self.lines.add(f"const int32_t {ended} = {driver_call(device, end)};")
            self._step(ended)

    def _instructions(self, instructions: Sequence[Instruction]) -> None:
        region = ExitStack()
        for each in instructions:
            match each:
                case Open(device):
                    region.enter_context(self._between(device, "open", "close"))
                case Close():
                    region.close()
                case Copy((source, target)):
                    self._copy(source, target)
                case Call():
                    self._call(each)
                case If():
                    self._branch(each)
                case While():
                    self._loop(each)
                case _:
                    raise AssertionError(f"a static Program has no {type(each).__name__}")

    def _step(self, status: str) -> None:
        self.lines.add(f"if ({_IS_WELL}) status = {status};")

    def _call(self, call: Call) -> None:
        arguments = [*map(self._pointer, call.buffers), *map(str, call.dims)]
        kernel = self._kernel(call.symbol, arguments)
        self.lines.add(f"LAYER({next(self._layers)}, {kernel});")

    def _copy(self, source: int, target: int, row: str = "") -> None:
        """Copy a buffer into another, or into this row of it. A download waits for its result."""
        if not (nbytes := self._interface.nbytes(source)):
            return
        to = self._pointer(target, f"{row} * {nbytes}" if row else "")
        arguments = to, self._pointer(source), str(nbytes)
        from_device, to_device = (self._program.buffers[i].device for i in (source, target))
        if to_device != HOST:
            self._step(driver_call(to_device, "upload", *arguments))
        elif from_device != HOST:
            self._step(driver_call(from_device, "download", *arguments))
            self._step(driver_call(from_device, "synchronise"))
        else:
            self.lines.add(listed(f"if ({_IS_WELL}) memcpy", arguments, ";"))

    def _branch(self, branch: If) -> None:
        heads = f"if ({_IS_WELL} && {self._holds(branch.operands[0])})", "else"
        for head, body in zip(heads, branch.bodies, strict=True):
            with self.lines.block(head):
                self._instructions(body.instructions)

    def _loop(self, loop: While) -> None:
        number, (body,) = next(self._numbers), loop.bodies
        trip, (again, *rows) = f"trip{number}", body.results
        condition = f"{trip} == 0 ? {self._holds(loop.operands[0])} : {self._holds(again)}"
        step = f"{trip}++" if rows else f"{trip} = 1"
        with self.lines.block(f"for (size_t {trip} = 0; {_IS_WELL} && ({condition}); {step})"):
            self._instructions(body.instructions)
            for row, stack in zip(rows, loop.outputs, strict=True):
                self._copy(row, stack, trip)

    def _holds(self, position: int) -> str:
        return f"*(const uint8_t *){self._pointer(position)}"

    def _pointer(self, position: int, further: str = "") -> str:
        """The C for a buffer's address, or for one so many bytes further."""
        owner = self._program.buffers[root := self._program.root(position)]
        memory, offset = (owner.device, owner.offset) if isinstance(owner, Scratch) else (root, 0)
        if root in self._interface.next_states:
            memory, offset = HOST, self._interface.next_states[root]
        name, qualifier = self._memories[memory]
        if added := "".join(f" + {each}" for each in (offset, further) if each):
            name = f"(({qualifier}uint8_t *){name}{added})"
        return f"({qualifier}void *){name}"


def driver_call(device: str, member: str, *arguments: str) -> str:
    """The C for a call of one member of a device's driver."""
    return listed(f"devices->{device}.driver.{member}", [device_handle(device), *arguments])


def device_handle(device: str) -> str:
    return f"devices->{device}.driver.handle"


def device_memory(device: str, slot: int | str) -> str:
    return f"devices->{device}.memory[{slot}]"
