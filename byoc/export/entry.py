"""`<name>.c`: the Program's function as C, and the loading of devices."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from byoc.codegen.c.arithmetic import Arithmetic
from byoc.codegen.c.body import FunctionBody
from byoc.codegen.c.syntax import Lines, function, listed
from byoc.codegen.c.unit import HANDLE
from byoc.export.interface import Interface
from byoc.export.sources import TargetSources, declaration
from byoc.program.aot import STATUS, RunHook, as_whole_run
from core_ir.loops import ir
from core_ir.loops.analysis import Messages
from core_ir.types import HOST, DType
from json_runtime.format.aot_interface import Memory, device_of
from json_runtime.format.program import Call, Copy, Open, Output


def entry_file(interface: Interface, sources: Sequence[TargetSources]) -> str:
    """The text of `<name>.c`."""
    arithmetic = Arithmetic()
    body = _DirectCalls(interface, sources, arithmetic)
    arrays = interface.arrays.items()
    parts = [
        "#include <stdbool.h>\n#include <stddef.h>\n#include <string.h>",
        f'#include "{interface.name}.h"',
        "\n".join(f"extern {declaration(name, array)};" for name, array in arrays),
        "\n".join(body.prototypes),
        *arithmetic.helpers.values(),
        *([_load(interface), _unload(interface)] if interface.devices else []),
        function(interface.run_signature, str(body.lines), f"return (int){STATUS.name};"),
        _packed(interface) if interface.is_packed else "",
    ]
    return "\n\n".join(filter(None, parts))


class _Pointer(NamedTuple):
    name: str
    qualifier: str = ""

    @property
    def bytes(self) -> ir.Buffer:
        return ir.Buffer(f"(({self.qualifier}uint8_t *){self.name})", DType.UINT8)

    def at(self, offset: str) -> str:
        address = self.name if offset == "0" else f"({self.bytes.name} + {offset})"
        return f"({self.qualifier}void *){address}"


def _pointers(interface: Interface) -> dict[Memory, _Pointer]:
    """The C pointers to the workspace, inputs, outputs, constants and devices' slots."""
    pointers: dict[Memory, _Pointer] = {HOST: _Pointer("workspace")}
    for position, name in (interface.ports | interface.constants).items():
        is_written = isinstance(interface.program.buffers[position], Output)
        pointers[position] = _Pointer(name, "" if is_written else "const ")
    for device in interface.devices:
        for slot, memory in enumerate(interface.allocations(device)):
            pointers[memory] = _Pointer(_slot(device, slot))
    return pointers


class _DirectCalls(FunctionBody):
    """Calls kernels and drivers by name, where a host would go through its table."""

    def __init__(
        self, interface: Interface, sources: Sequence[TargetSources], arithmetic: Arithmetic
    ) -> None:
        super().__init__((), arithmetic, Messages())
        self.prototypes: dict[str, None] = {}
        pointers = _pointers(interface)
        memories = {memory: pointer.bytes for memory, pointer in pointers.items()}
        self._pointers = {pointer.bytes: pointer for pointer in pointers.values()}
        self._interface = interface
        self._owners = {symbol: source for source in sources for symbol in source.module.symbols}
        block, self._steps = as_whole_run(interface.program, memories)
        self.block(block)

    def invocation(self, invoke: ir.Invoke) -> str:
        step = self._steps[invoke.row]
        pointers = [self._pointers[b].at(self.index(offset)) for b, offset in invoke.addresses]
        if isinstance(step, Call):
            return self._kernel(step.symbol, [*pointers, *map(str, invoke.sizes)])
        if isinstance(step, Copy):
            return self._transfer(step, *pointers)
        if isinstance(step, RunHook):
            return _driver(step.device, step.hook)
        return _driver(step.device, "open" if isinstance(step, Open) else "close")

    def _kernel(self, symbol: str, arguments: list[str]) -> str:
        owner = self._owners[symbol]
        self.prototypes[owner.prototype(symbol)] = None
        if HANDLE in owner.code.parameters[symbol]:
            device = owner.module.device
            arguments.append("NULL" if device == HOST else _handle(device))
        return listed(owner.function(symbol), arguments)

    def _transfer(self, copy: Copy, source: str, target: str) -> str:
        """The driver's call for a copy to or from a device. A download waits for its result."""
        program, nbytes = self._interface.program, str(self._interface.nbytes(copy.buffers[0]))
        device = device_of(program, copy)
        if program.buffers[copy.buffers[0]].device == HOST:
            return _driver(device, "upload", target, source, nbytes)
        self.lines.add(f"{STATUS.name} = {_driver(device, 'download', target, source, nbytes)};")
        return f"{STATUS.name} != 0 ? {STATUS.name} : {_driver(device, 'synchronise')}"


def _load(interface: Interface) -> str:
    """The C function that allocates the devices' memory and uploads their constants."""
    lines = Lines()
    for device in interface.devices:
        with lines.block(f"for (int i = 0; i < {len(interface.allocations(device))}; i++)"):
            lines.add(f"{_slot(device, 'i')} = NULL;")
    for call in _loading(interface):
        lines.add(f"if (status == 0) status = {call};")
    undo = f"if (status != 0) (void){interface.name}_unload(devices);"
    signature = interface.devices_signature("load")
    return function(signature, "int32_t status = 0;", str(lines), undo, "return (int)status;")


def _loading(interface: Interface) -> Iterator[str]:
    """The calls of the drivers that `_load` makes, in order."""
    for device in interface.devices:
        for slot, (memory, nbytes) in enumerate(interface.allocations(device).items()):
            if nbytes:
                yield _driver(device, "allocate", f"&{_slot(device, slot)}", str(nbytes))
            if nbytes and isinstance(memory, int):
                array = interface.constants[memory]
                yield _driver(device, "upload", _slot(device, slot), array, str(nbytes))


def _unload(interface: Interface) -> str:
    """The C function that waits for the devices and frees their memory."""
    lines = Lines()
    keep_first = "if (status == 0) status = latest;"
    for device in reversed(interface.devices):
        lines.add(f"latest = {_driver(device, 'synchronise')};\n{keep_first}")
        slot, count = _slot(device, "i"), len(interface.allocations(device))
        with lines.block(f"for (int i = {count - 1}; i >= 0; i--)"):
            lines.add(f"if ({slot} == NULL) continue;\nlatest = {_driver(device, 'free', slot)};")
            lines.add(f"{keep_first}\n{slot} = NULL;")
    signature = interface.devices_signature("unload")
    return function(signature, "int32_t status = 0, latest;", str(lines), "return (int)status;")


def _packed(interface: Interface) -> str:
    """The C function that runs the model with the ABI of a kernel."""
    count = len(interface.ports) + 1 + bool(interface.devices)
    call = listed(f"return {interface.name}_run", [f"buffers[{n}]" for n in range(count)], ";")
    return function(interface.packed_signature, call)


def _driver(device: str, member: str, *arguments: str) -> str:
    """The C for a call of one member of a device's driver."""
    return listed(f"devices->{device}.driver.{member}", [_handle(device), *arguments])


def _handle(device: str) -> str:
    return f"devices->{device}.driver.handle"


def _slot(device: str, slot: int | str) -> str:
    return f"devices->{device}.memory[{slot}]"
