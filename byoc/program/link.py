"""Joining the code and the constants of all targets into one artifact."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from byoc.generated import Generated, KernelCall, Temporary
from byoc.program.compiler import compile_program
from byoc.program.lower import lower
from byoc.program.machine import machine
from byoc.program.memory import plan_control
from byoc.program.target_code import TargetCode, same_constant
from byoc.support.arguments import choice
from core_ir.errors import PluginError, UnsupportedError
from core_ir.graph import IF, MAIN, WHILE, Function, IRModule
from core_ir.loops.ir import Kernel
from core_ir.types import HOST, Array, TensorType
from json_runtime.execute.model import DYNAMIC_EXECUTORS, EXECUTORS
from json_runtime.format.artifact import Artifact, MemoryUsage
from json_runtime.format.constants import ConstantStore
from json_runtime.format.program import Constant, Program
from json_runtime.format.records import described, to_size
from json_runtime.memory.planner import Block, lifetimes, peak_bytes
from json_runtime.module import RuntimeModule
from json_runtime.plugin.discovery import DEVICES, RUNTIMES

EXECUTOR_CHOICES = ("auto", *EXECUTORS)


def choose_executor(module: IRModule, executor: str) -> str:
    """Resolve "auto", or say why the module cannot run. It need not be partitioned yet."""
    choice("executor", executor, EXECUTOR_CHOICES)
    obstacle = next(_obstacles_to_planning(module.main, executor == "aot"), None)
    if executor == "auto":
        return "vm" if obstacle else "graph"
    if obstacle and executor not in DYNAMIC_EXECUTORS:
        also, more = (
            (", like exported C,", "") if executor == "aot" else ("", " and no control flow")
        )
        raise UnsupportedError(
            f"the {executor} executor{also} needs static shapes{more}, but {obstacle}."
            " The vm executor can run the model as it is"
        )
    return executor


def _obstacles_to_planning(main: Function, takes_control: bool) -> Iterator[str]:
    for param in main.params:
        if not param.type.is_static:
            yield f"the input {param.name!r} is {param.type}: fix its sizes with shapes= or --shape"
    for node in (node for function in main.with_bodies() for node in function.nodes):
        culprit = described(node.origins, node.op)
        if node.op in (IF, WHILE) and not takes_control:
            yield f"{culprit} is control flow"
        elif node.binds or not all(value.type.is_static for value in node.outputs):
            yield f"{culprit} has a size that is known only at run time"


def link(
    partitioned: IRModule,
    generated: Mapping[str, Generated],
    host_runtime: str,
    executor: str,
    host_modules: Sequence[RuntimeModule] = (),
    compile_kernel: Callable[[Kernel], RuntimeModule] | None = None,
    launchers: Mapping[str, RuntimeModule] | None = None,
) -> Artifact:
    """Make the artifact of a module whose `main` only calls regions, from each target's code.

    With the host's `compile_kernel` the Program is compiled, unless it is for debugging.
    `launchers` has those that the host compiled, by target.
    """
    executor, launchers = choose_executor(partitioned, executor), launchers or {}
    codes = [
        TargetCode(
            target,
            _launched_by(launchers[target], code) if target in launchers else code,
            [region for region in partitioned.regions if region.target == target],
        )
        for target, code in generated.items()
    ]
    arrays = {c.name: c.data for c in partitioned.defaults.values()}
    weights = {name: c.data for name, c in partitioned.constants.items()} | arrays
    _refuse_clashes(weights, codes)
    arrays |= {name: c.data for name, c in partitioned.main.constants.items()}
    arrays |= {name: array for code in codes for name, array in code.constants.items()}
    store = ConstantStore.of(arrays)
    first = {tuple(module.symbols): module for module in launchers.values()}
    modules = [*first.values(), *_distinct_modules(codes), *host_modules]
    calls = {region: calls for code in codes for region, calls in code.calls.items()}
    made = arrays.keys() - weights.keys()
    program = lower(partitioned, calls, store.types, share_memory=executor != "debug")
    if executor == "aot":
        program = plan_control(program)
    runtimes = [host_runtime, *(module.runtime for module in modules)]
    executable = None
    if compile_kernel and executor != "debug":
        executable = compile_program(program, compile_kernel(machine()))
        runtimes.append(executable.machine.runtime)
    return Artifact(
        executor,
        program,
        modules,
        store,
        partitioned.baked.union(made, *(code.baked for code in codes)),
        host_runtime,
        DEVICES.packages_of(program.devices) | RUNTIMES.packages_of(runtimes),
        usage_of(partitioned, codes, program, store),
        versions=DEVICES.versions_of(program.devices) | RUNTIMES.versions_of(runtimes),
        executable=executable,
        metadata=partitioned.metadata,
    )


def _launched_by(launcher: RuntimeModule, code: Generated) -> Generated:
    """Name a launcher in each module. It stands for their kernels, so its statuses are theirs."""
    (symbol,) = launcher.symbols
    modules = [replace(each, launcher=symbol, messages=launcher.messages) for each in code.modules]
    return replace(code, modules=modules)


def _refuse_clashes(weights: Mapping[str, Array], codes: Sequence[TargetCode]) -> None:
    """Raise if one name stands for different constants, in the model or for any target."""
    owners = {name: ("the model", array) for name, array in weights.items()}
    for code in codes:
        side = f"the target {code.target!r}"
        for name, array in code.constants.items():
            other_side, other = owners.setdefault(name, (side, array))
            if not same_constant(other, array):
                raise PluginError(
                    f"the name {name!r} stands for two different constants: {TensorType.of(other)}"
                    f" from {other_side}, and {TensorType.of(array)} from {side}"
                )


def _distinct_modules(codes: Sequence[TargetCode]) -> list[RuntimeModule]:
    distinct: list[RuntimeModule] = []
    owners: dict[str, tuple[str, RuntimeModule]] = {}
    for code in codes:
        for called, module in code.modules.items():
            if called in owners and owners[called][1] == module:
                continue
            distinct.append(module)
            for symbol in module.symbols:
                if symbol in owners:
                    raise PluginError(
                        f"the symbol {symbol!r} is defined by both the target"
                        f" {owners[symbol][0]!r} and the target {code.target!r}"
                    )
                owners[symbol] = (code.target, module)
    return distinct


def usage_of(
    module: IRModule, codes: Sequence[TargetCode], program: Program, store: ConstantStore
) -> dict[str, dict[str, MemoryUsage]]:
    """Measure the memory that `main` and each region need, on each device."""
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
