"""How much memory each function needs, on each device."""

from collections.abc import Iterable, Mapping, Sequence

from byoc.generated import KernelCall, Temporary
from byoc.program.target_code import TargetCode
from core_ir.graph import MAIN, Function, IRModule
from core_ir.types import HOST
from json_runtime.format.artifact import MemoryUsage
from json_runtime.format.constants import ConstantStore
from json_runtime.format.program import Constant, Program
from json_runtime.format.records import to_size
from json_runtime.memory.planner import Block, lifetimes, peak_bytes


def usage_of(
    module: IRModule, codes: Sequence[TargetCode], program: Program, store: ConstantStore
) -> dict[str, dict[str, MemoryUsage]]:
    main = {HOST: MemoryUsage(program.arenas.get(HOST), store.nbytes, _io_bytes(module.main))}
    for device in program.devices:
        names = [b.name for b in program.buffers if isinstance(b, Constant) and b.device == device]
        main[device] = MemoryUsage(program.arenas.get(device), _constant_bytes(names, store), 0)
    return {MAIN: main} | {
        name: _region_usage(module.functions[name], code, store)
        for code in codes
        for name in code.calls
    }


def _region_usage(
    region: Function, code: TargetCode, store: ConstantStore
) -> dict[str, MemoryUsage]:
    calls = code.calls[region.name]
    names = [name for call in calls for name in code.constants_of(call)]
    usage = MemoryUsage(_temporary_bytes(calls), _constant_bytes(names, store), _io_bytes(region))
    return {region.results[0].device: usage}


def _temporary_bytes(calls: Sequence[KernelCall]) -> int | None:
    spans: Mapping[Temporary, tuple[int, int]] = lifetimes(
        [argument for argument in call.arguments if isinstance(argument, Temporary)]
        for call in calls
    )
    blocks = [
        Block(temporary.nbytes, temporary.alignment, *span)
        for temporary, span in spans.items()
        if isinstance(temporary.nbytes, int)
    ]
    return peak_bytes(blocks) if len(blocks) == len(spans) else None


def _constant_bytes(names: Iterable[str], store: ConstantStore) -> int:
    return sum(store.blobs[blob].nbytes for blob in {store.entries[name].blob for name in names})


def _io_bytes(function: Function) -> int | str:
    return to_size(sum(value.type.nbytes for value in (*function.params, *function.results)))
