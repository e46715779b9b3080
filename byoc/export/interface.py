"""What the firmware sees: the names that every file agrees on, `<name>.h` and `example/main.c`."""

import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from string import Template
from typing import TypeAlias, cast

from byoc.codegen.c.compiler import INTERFACE
from byoc.codegen.c.syntax import (
    INDENT,
    Lines,
    element_type,
    is_identifier,
    listed,
    literal,
    pointer_type,
)
from byoc.export.scales import quantisation_of
from core_ir.errors import OptionError, UnsupportedError
from core_ir.graph import Function
from core_ir.types import HOST, Array, DType
from json_runtime import Artifact
from json_runtime.format.program import Call, Constant, Input, Output, Scratch, walk
from json_runtime.system.allocation import align_up

Memory: TypeAlias = int | str
"""The position of an input, an output or a constant, or the name of a device for its arena."""

_TAKEN = re.compile(r"byoc(_native)?|features|math|string|std(arg|bool|def|int|io|lib)", re.I)
_LEAST_ALIGNMENT = 8
_EXAMPLE = Template("""\
/* Prints each output on a line. Arguments name files of raw inputs, which are otherwise zeros.

       cc -std=c99 -O2 *.c example/main.c -lm -o example/run */
#include <stdio.h>

#include "../$name.h"

$globals
static unsigned char memory[$bytes + $alignment];

static int read_inputs(int argc, char **argv) {
    void *const inputs[] = {$inputs};
    const size_t sizes[] = {$sizes};
    for (int i = 0; i + 1 < argc && inputs[i] != NULL; i++) {
        FILE *file = fopen(argv[i + 1], "rb");
        const int is_whole = file != NULL && fread(inputs[i], 1, sizes[i], file) == sizes[i];
        if (file != NULL) fclose(file);
        if (!is_whole) {
            fprintf(stderr, "cannot read %lu bytes of %s\\n", (unsigned long)sizes[i], argv[i + 1]);
            return 1;
        }
    }
    return 0;
}

int main(int argc, char **argv) {
    void *workspace = memory + -(uintptr_t)memory % $alignment;
    int status = read_inputs(argc, argv);
$run
    if (status != 0) {
        fprintf(stderr, "failed with status %d\\n", status);
        return 1;
    }
$show
    return 0;
}""")


def check_name(name: object) -> None:
    """Check that a model's name can be a prefix in C, and the name of its header."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise OptionError(f"the name {name!r} must be a letter, then up to 63 letters, digits or _")
    if _TAKEN.fullmatch(name):
        raise OptionError(f"the name {name!r} would clash with a header that the code includes")


class Interface:
    """The C names and types of an exported model's functions, tensors and memory."""

    def __init__(self, name: str, artifact: Artifact, main: Function, is_packed: bool) -> None:
        """`main` is the model as it was before partitioning."""
        program, store = artifact.program, artifact.constants
        self.name, self.program, self.is_packed = name, program, is_packed
        self.devices = program.devices
        if odd := [device for device in self.devices if not is_identifier(device)]:
            raise UnsupportedError(f"the device {odd[0]!r} cannot be named in C")
        inputs, outputs = program.positions(Input), program.positions(Output)
        self.states = {inputs[pair.input]: outputs[pair.output] for pair in program.states}
        """The positions of each state's input and output among the buffers."""
        kept = {*self.states, *self.states.values()}
        self.ports = {
            position: f"{kind}{n}"
            for kind, positions in (("input", inputs), ("output", outputs))
            for n, position in enumerate(i for i in positions if i not in kept)
        }
        """The parameter for each other input and output, by its position."""
        values = zip((*inputs, *outputs), (*main.params, *main.results), strict=True)
        self.quantisations = {i: q for i, value in values if (q := quantisation_of(main, value))}
        """Of the inputs and outputs that have one, likewise."""
        self.layers = [each for each in walk(program.instructions) if isinstance(each, Call)]
        """The calls that the hooks tell of, by their numbers."""
        self.constants: dict[int, str] = {}
        """The array for each constant, likewise. Equal ones share an array."""
        self.arrays: dict[str, Array] = {}
        bound = store.bind({})
        for position in program.positions(Constant):
            buffer = cast(Constant, program.buffers[position])
            array = f"{name}_{buffer.dtype}_{store.entries[buffer.name].blob}"
            self.constants[position], self.arrays[array] = array, bound[buffer.name]

    def macro(self, suffix: str) -> str:
        return f"{self.name.upper()}_{suffix.upper()}"

    def nbytes(self, position: int) -> int:
        return cast(int, self.program.buffers[position].type.nbytes)

    @cached_property
    def alignment(self) -> int:
        scratch = (b for b in self.program.buffers if isinstance(b, Scratch) and b.device == HOST)
        return max([_LEAST_ALIGNMENT, *(buffer.alignment for buffer in scratch)])

    @cached_property
    def next_states(self) -> dict[int, int]:
        """Where each state's output lies in the workspace: after the arena, to outlast the run."""
        offsets, end = {}, self.program.workspace_bytes
        for position in self.states.values():
            offsets[position] = align_up(end, _LEAST_ALIGNMENT)
            end = offsets[position] + self.nbytes(position)
        return offsets

    @property
    def workspace_bytes(self) -> int:
        ends = (offset + self.nbytes(position) for position, offset in self.next_states.items())
        return max(ends, default=self.program.workspace_bytes)

    def allocations(self, device: str) -> dict[Memory, int]:
        """The bytes of each slot of a device's `memory`: its arena, then its constants."""
        own = (i for i in self.constants if self.program.buffers[i].device == device)
        return {device: self.program.arenas.get(device, 0), **{i: self.nbytes(i) for i in own}}

    @property
    def run_signature(self) -> str:
        tensors = {name: self.program.buffers[i] for i, name in self.ports.items()}
        parameters = [
            pointer_type(tensor.dtype, is_written=isinstance(tensor, Output)) + name
            for name, tensor in tensors.items()
        ]
        devices = [f"const {self.name}_devices *devices"] if self.devices else []
        state = [f"{self.name}_state *state"] if self.states else []
        return listed(f"int {self.name}_run", [*parameters, *state, "void *workspace", *devices])

    @property
    def packed_signature(self) -> str:
        parameters = ["void **buffers", "const int64_t *dims", "void *context"]
        return listed(f"int32_t {self.name}_run_packed", parameters)

    def devices_signature(self, verb: str) -> str:
        return f"int {self.name}_{verb}({self.name}_devices *devices)"


def header_file(interface: Interface) -> str:
    guard = interface.macro("generated_h")
    includes = "#include <stdint.h>" + (f'\n#include "{INTERFACE}"' if interface.devices else "")
    return "\n\n".join(
        [
            f"#ifndef {guard}\n#define {guard}",
            includes,
            "\n".join(_sizes(interface)),
            '#ifdef __cplusplus\nextern "C" {\n#endif',
            *_declarations(interface),
            "#ifdef __cplusplus\n}\n#endif",
            "#endif",
        ]
    )


def _sizes(interface: Interface) -> Iterator[str]:
    program = interface.program
    yield f"#define {interface.macro('workspace_bytes')} {interface.workspace_bytes}"
    yield f"#define {interface.macro('workspace_alignment')} {interface.alignment}"
    for position, port in interface.ports.items():
        macro, type_ = interface.macro(f"{port}_bytes"), program.buffers[position].type
        yield f"#define {macro} {type_.nbytes} /* {type_} */"
        if position in interface.quantisations:
            scale, zero_point = interface.quantisations[position]
            yield f"#define {interface.macro(f'{port}_scale')} {literal(scale, DType.FLOAT32)}"
            yield f"#define {interface.macro(f'{port}_zero_point')} ({zero_point})"
    yield f"#define {interface.macro('layers')} {len(interface.layers)}"


def _declarations(interface: Interface) -> Iterator[str]:
    if interface.devices:
        yield from _devices(interface)
    if interface.states:
        yield _state(interface)
    yield (
        "/* Runs the model. Returns 0, or the status of the first kernel or hook that failed.\n"
        "   Tensors are dense and row-major. Outputs and the workspace may overlap nothing else.\n"
        "   The workspace need not be cleared, and holds nothing between runs. */\n"
        f"{interface.run_signature};"
    )
    if interface.is_packed:
        yield (
            "/* The same, with its arguments in order in `buffers`. The rest may be NULL. */\n"
            f"{interface.packed_signature};"
        )
    yield (
        f"#ifdef {interface.macro('layer_hooks')}\n"
        f"/* Yours to define. {interface.name}.json names the nodes of each layer. */\n"
        f"void {interface.name}_before_layer(int layer);\n"
        f"void {interface.name}_after_layer(int layer);\n"
        "#endif"
    )


def _state(interface: Interface) -> str:
    """The declaration of the struct of states."""
    tensors = (interface.program.buffers[position] for position in interface.states)
    fields = "".join(
        f"    {element_type(x.dtype)} state{n}[{x.type.size or 1}]; /* {x.type} */\n"
        for n, x in enumerate(tensors)
    )
    return (
        "/* What one run leaves for the next. Start it as zeros. A failed run keeps it. */\n"
        f"typedef struct {{\n{fields}}} {interface.name}_state;"
    )


def _devices(interface: Interface) -> Iterator[str]:
    """The declarations of the struct of devices, and of the functions that load and unload it."""
    fields = "".join(
        f"    struct {{\n"
        f"        byoc_device driver;\n"
        f"        void *memory[{len(interface.allocations(device))}];\n"
        f"    }} {device};\n"
        for device in interface.devices
    )
    yield (
        f"/* Set each `driver`. {interface.name}_load fills in the `memory`. */\n"
        f"typedef struct {{\n{fields}}} {interface.name}_devices;"
    )
    yield (
        "/* Allocates on the devices and uploads their constants. A failure keeps nothing. */\n"
        f"{interface.devices_signature('load')};"
    )
    yield f"/* Waits for the devices, and frees. */\n{interface.devices_signature('unload')};"


def example_file(interface: Interface) -> str:
    buffers = interface.program.buffers
    inputs = [name for i, name in interface.ports.items() if isinstance(buffers[i], Input)]
    return _EXAMPLE.substitute(
        name=interface.name,
        globals=_example_globals(interface),
        bytes=interface.macro("workspace_bytes"),
        alignment=interface.macro("workspace_alignment"),
        inputs=", ".join([*inputs, "NULL"]),
        sizes=", ".join([*(interface.macro(f"{name}_bytes") for name in inputs), "0"]),
        run=textwrap.indent(_example_run(interface), INDENT),
        show=textwrap.indent(_example_output(interface), INDENT),
    )


def _example_globals(interface: Interface) -> str:
    lines = [
        f"extern byoc_device example_driver_{device}(void); /* Yours to define. */"
        for device in interface.devices
    ]
    for position, name in interface.ports.items():
        tensor = interface.program.buffers[position]
        lines.append(f"static {element_type(tensor.dtype)} {name}[{tensor.type.size or 1}];")
    if interface.states:
        lines.append(f"static {interface.name}_state state;")
    return "\n".join(lines)


def _example_run(interface: Interface) -> str:
    name, state = interface.name, ["&state"] if interface.states else []
    arguments = ", ".join([*interface.ports.values(), *state, "workspace"])
    if not interface.devices:
        return f"if (status == 0) status = {name}_run({arguments});"
    lines = Lines()
    lines.add(f"{name}_devices devices;")
    for device in interface.devices:
        lines.add(f"devices.{device}.driver = example_driver_{device}();")
    with lines.block(f"if (status == 0 && (status = {name}_load(&devices)) == 0)"):
        lines.add(f"status = {name}_run({arguments}, &devices);")
        lines.add(f"const int unloaded = {name}_unload(&devices);")
        lines.add("if (status == 0) status = unloaded;")
    return str(lines)


def _example_output(interface: Interface) -> str:
    """The C that prints each output. A float16 is shown as its bits."""
    lines = []
    for position, name in interface.ports.items():
        if not isinstance(tensor := interface.program.buffers[position], Input):
            digits = 9 if tensor.dtype == DType.FLOAT32 else 17
            element = f'printf("%.{digits}g ", (double){name}[i]);'
            lines += [f"for (long i = 0; i < {tensor.type.size}; i++) {element}", 'puts("");']
    return "\n".join(lines)
