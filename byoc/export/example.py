"""`example/main.c`, which shows how the model is called."""

from string import Template

from byoc.codegen.c.syntax import INDENT, Lines, element_type
from byoc.export.interface import Interface
from core_ir.types import DType
from json_runtime.format.program import Input

_PROGRAM = Template("""\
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


def example_file(interface: Interface) -> str:
    buffers = interface.program.buffers
    inputs = [name for i, name in interface.ports.items() if isinstance(buffers[i], Input)]
    return _PROGRAM.substitute(
        name=interface.name,
        globals=_globals(interface),
        bytes=interface.macro("workspace_bytes"),
        alignment=interface.macro("workspace_alignment"),
        inputs=", ".join([*inputs, "NULL"]),
        sizes=", ".join([*(interface.macro(f"{name}_bytes") for name in inputs), "0"]),
        run=_indented(_run(interface)),
        show=_indented(_show(interface)),
    )


def _globals(interface: Interface) -> str:
    lines = [
        f"extern byoc_device example_driver_{device}(void); /* Yours to define. */"
        for device in interface.devices
    ]
    for position, name in interface.ports.items():
        tensor = interface.program.buffers[position]
        lines.append(f"static {element_type(tensor.dtype)} {name}[{tensor.type.size or 1}];")
    return "\n".join(lines)


def _run(interface: Interface) -> str:
    name, arguments = interface.name, ", ".join([*interface.ports.values(), "workspace"])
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


def _show(interface: Interface) -> str:
    """The C that prints each output. A float16 is shown as its bits."""
    lines = []
    for position, name in interface.ports.items():
        if not isinstance(tensor := interface.program.buffers[position], Input):
            digits = 9 if tensor.dtype == DType.FLOAT32 else 17
            element = f'printf("%.{digits}g ", (double){name}[i]);'
            lines += [f"for (long i = 0; i < {tensor.type.size}; i++) {element}", 'puts("");']
    return "\n".join(lines)


def _indented(text: str) -> str:
    return "\n".join(INDENT + line for line in text.splitlines())
