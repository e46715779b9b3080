"""The verifier of a Program: against itself, its kernels and its constants."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from core_ir.dim import Symbol, as_symbol
from core_ir.errors import ArtifactError
from core_ir.types import HOST, DType, TensorType
from json_runtime.format.program import (
    BindSizes,
    Body,
    Buffer,
    Call,
    Close,
    Constant,
    Control,
    Copy,
    If,
    Input,
    Instruction,
    Open,
    Output,
    Program,
    Register,
    Scratch,
    StatePair,
    Update,
    View,
    While,
    buffers_of,
    sizes_of,
    walk,
)
from json_runtime.format.records import from_size
from json_runtime.format.sizes import symbols_in
from json_runtime.system.allocation import MAX_ALIGNMENT

_BODY_COUNTS = {BindSizes: 0, If: 2, While: 1}
Faults = Iterator[str]


def verify_program(
    program: Program, arities: Mapping[str, int], constants: Mapping[str, TensorType]
) -> None:
    """Raise an `ArtifactError` at the first fault, given the kernels' arities and the constants."""
    for position, buffer in enumerate(program.buffers):
        fault = _buffer_fault(program, buffer, constants)
        if fault := fault or (_static_fault(program, buffer) if program.is_static else None):
            raise ArtifactError(f"buffer {position} of the program {fault}")
    for position, pair in enumerate(program.states):
        if not _is_sound_state(program, pair):
            raise ArtifactError(
                f"state {position} of the program does not fit its input and output"
            )
    devices = program.devices
    for position, instruction in enumerate(walk(program.instructions)):
        if fault := _instruction_fault(program, instruction, arities, devices):
            raise ArtifactError(f"instruction {position} of the program {fault}")
    for fault in () if program.is_static else _dataflow_faults(program):
        raise ArtifactError(f"the program {fault}")


def _is_sound_state(program: Program, pair: StatePair) -> bool:
    inputs, outputs = program.inputs, program.outputs
    ranks = [len(spec.shape) for spec in inputs]
    if pair.input >= len(inputs) or pair.output >= len(outputs):
        return False
    old, new, rank = inputs[pair.input], outputs[pair.output], len(pair.initial_shape)
    return (
        (old.dtype, old.device, len(old.shape), rank)
        == (new.dtype, new.device, rank, len(new.shape))
        and all(a < rank and i < len(inputs) and b < ranks[i] for a, i, b in pair.like)
        and (pair.axis is None or (pair.axis < rank and pair.in_place and bool(pair.room)))
    )


def _grows(program: Program, position: int) -> bool:
    inputs = program.positions(Input)
    return position in inputs and any(
        p.room and p.input == inputs.index(position) for p in program.states
    )


def _buffer_fault(
    program: Program, buffer: Buffer, constants: Mapping[str, TensorType]
) -> str | None:
    type_ = buffer.type
    type_.require_within_limits()
    match buffer:
        case Constant(name=name) if constants.get(name) != type_:
            return f"needs a constant {name!r} of type {type_}, and there is none"
        case Input(default=str(name)) if name not in constants:
            return f"needs a constant {name!r}, and there is none"
        case Scratch() if not buffer.alignment or MAX_ALIGNMENT % buffer.alignment:
            return f"asks for an alignment of {buffer.alignment}"
        case View(base=base) if base >= len(program.buffers) or program.root(base) != base:
            return "is a view of a buffer that owns no memory"
        case View(base=base) if program.buffers[base].type.nbytes != type_.nbytes:
            return None if _grows(program, base) else "is a view of a buffer of another size"
    return None


def _static_fault(program: Program, buffer: Buffer) -> str | None:
    type_ = buffer.type
    if not isinstance(nbytes := type_.nbytes, int) or not type_.is_static:
        return f"has the symbolic type {type_}"
    match buffer:
        case Register():
            return "has no place in the workspace"
        case Scratch() if buffer.offset + nbytes > program.arenas.get(buffer.device, -1):
            return "ends outside the workspace"
        case Scratch() if buffer.offset % buffer.dtype.itemsize:
            return "is misaligned"
    return None


def _instruction_fault(
    program: Program, instruction: Instruction, arities: Mapping[str, int], devices: tuple[str, ...]
) -> str | None:
    bodies = instruction.bodies if isinstance(instruction, Control) else ()
    named = [*buffers_of(instruction), *(i for b in bodies for i in (*b.params, *b.results))]
    if any(position >= len(program.buffers) for position in named):
        return "names a buffer that does not exist"
    match instruction:
        case Call(symbol, buffers) if arities.get(symbol) != len(buffers):
            return f"calls {symbol!r} on {len(buffers)} buffers, and no module defines that"
        case Call() if program.is_static and any(isinstance(d, str) for d in instruction.dims):
            return "passes a symbolic size"
        case Copy((source, target)):
            return _copy_fault(program.buffers[source], program.buffers[target])
        case Update() if not _is_sound_update(instruction, [program.buffers[i] for i in named]):
            return "updates a state with rows that do not fit it"
        case Open(device) | Close(device) if device not in devices:
            return f"names the device {device!r}, which holds no buffer"
        case BindSizes() if program.is_static:
            return "binds sizes, in a program whose memory is planned"
        case BindSizes() | If() | While() if len(bodies) != _BODY_COUNTS[type(instruction)]:
            return f"has {len(bodies)} bodies"
    return None


def _is_sound_update(update: Update, buffers: Sequence[Buffer]) -> bool:
    if len(buffers) not in (2, 3):
        return False
    state, rows, *starts = buffers
    return (
        (rows.dtype, len(rows.shape)) == (state.dtype, len(state.shape))
        and rows.device in (HOST, state.device)
        and update.axis < len(state.shape)
        and all((b.device, b.dtype, len(b.shape)) == (HOST, DType.INT64, 1) for b in starts)
    )


def _copy_fault(source: Buffer, target: Buffer) -> str | None:
    if source.type != target.type:
        return "copies between buffers of different types"
    return None if HOST in (source.device, target.device) else "copies between two devices"


def _dataflow_faults(program: Program) -> Faults:
    """Find buffers and sizes used before they are defined, once `_instruction_fault` has passed."""
    inputs, outputs = (tuple(program.positions(kind)) for kind in (Input, Output))
    given = set(symbols_in([*_extents(program, inputs), *program.states_by_room]))
    made = tuple(position for n, position in enumerate(outputs) if n not in program.updated)
    pending = [(Body(inputs, program.instructions, made), given)]
    while pending:
        body, known = pending.pop()
        written = set(body.params)
        for instruction in body.instructions:
            if isinstance(instruction, Control):
                yield from _control_faults(program, instruction)
                yield from _handing_faults(program, instruction.operands, written, known)
                carried = _carried_sizes(program, instruction)
                pending += [(inner, known | carried) for inner in instruction.bodies]
                known = known.union(symbols_in(instruction.binds))
            yield from _size_faults(sizes_of(program, instruction), known)
            written.update(map(program.root, buffers_of(instruction)))
        yield from _handing_faults(program, body.results, written, known)


def _extents(program: Program, positions: Iterable[int]) -> Iterator[int | str]:
    return (size for position in positions for size in program.buffers[position].shape)


def _carried_sizes(program: Program, control: Control) -> set[Symbol]:
    if not isinstance(control, While):
        return set()
    extents = _extents(program, control.outputs[: control.carried])
    return set(symbols_in(size for size in extents if size in control.binds))


def _size_faults(sizes: Iterable[int | str], known: set[Symbol]) -> Faults:
    unknown = (size for size in symbols_in(sizes) if size not in known)
    return (f"uses the size {size.text} before it has a value" for size in unknown)


def _handing_faults(
    program: Program, positions: Sequence[int], written: set[int], known: set[Symbol]
) -> Faults:
    """Find the faults of buffers that are passed to control flow, or returned from a body."""
    for position in positions:
        buffer = program.buffers[position]
        if not isinstance(buffer, Input | Output | Register | Constant):
            yield f"hands on buffer {position}, which lasts for one basic block"
        elif position not in written and not isinstance(buffer, Constant) and buffer.type.size != 0:
            yield f"hands on buffer {position}, which nothing has written"
    yield from _size_faults(_extents(program, positions), known)


def _control_faults(program: Program, control: Control) -> Faults:
    def kinds(positions: Sequence[int]) -> list[tuple[str, DType, int]]:
        buffers = (program.buffers[position] for position in positions)
        return [(buffer.device, buffer.dtype, len(buffer.shape)) for buffer in buffers]

    bound = {as_symbol(from_size(size)) for size in control.binds} - {None}
    if len(bound) != len(control.binds):
        yield f"binds {list(control.binds)}, which are not distinct symbols"
    operands, outputs = kinds(control.operands), kinds(control.outputs)
    bodies = [(kinds(body.params), kinds(body.results)) for body in control.bodies]
    if isinstance(control, BindSizes):
        fits = len(operands) == 1 and not outputs and _leads_with(program, control, DType.INT64)
    elif not set(control.binds) <= set(_extents(program, control.outputs)):
        fits = False
    elif isinstance(control, If):
        fits = _leads_with(program, control, DType.BOOL) and bodies == [(operands[1:], outputs)] * 2
    else:
        carried, stacks = outputs[: control.carried], outputs[control.carried :]
        rows = [(device, dtype, rank - 1) for device, dtype, rank in stacks]
        ((params, results),) = bodies
        fits = (
            _leads_with(program, control, DType.BOOL)
            and (params, results[1:]) == (operands[1:], carried + rows)
            and params[: control.carried] == carried
            and [kind[:2] for kind in results[:1]] == [(HOST, DType.BOOL)]
        )
    if not fits:
        yield f"has a {type(control).__name__} whose operands, bodies and outputs disagree"


def _leads_with(program: Program, control: Control, dtype: DType) -> bool:
    """Whether its first operand is a condition, or has an element for each size that it binds."""
    count = len(control.binds) if isinstance(control, BindSizes) else 1
    first = [program.buffers[position] for position in control.operands[:1]]
    return [(b.device, b.dtype, b.type.size) for b in first] == [(HOST, dtype, count)]
