"""The `cuda` device and runtime in C, for an exported library. They open libcuda as they start."""

from enum import IntEnum
from importlib import resources

from byoc_cutlass.device import KEPT_SEQUENCES, OLDEST_DRIVER, ORIN
from byoc_cutlass.driver import FUNCTIONS, LIBRARY, PARAMETERS, Copy3D, Cu
from byoc_cutlass.launch_queue import Queue, Record
from byoc_cutlass.modules import Header
from json_runtime.native import NativeForm


def device_form(ordinal: int, has_graphs: bool) -> NativeForm:
    flags = [f"-DORDINAL={ordinal}", f"-DHAS_GRAPHS={has_graphs:d}"]
    return NativeForm(_files("device.c"), "cuda_start", flags, ["-ldl"])


def runtime_form() -> NativeForm:
    return NativeForm(_files("runtime.c"), "cuda_load")


def generated_header() -> str:
    """What the C shares with Python: the driver's functions, and every constant and layout."""
    enums: list[type[IntEnum]] = [Cu, Copy3D, Header, Queue, Record]
    numbers = {"KEPT_SEQUENCES": KEPT_SEQUENCES, "OLDEST_DRIVER": OLDEST_DRIVER, "ORIN": ORIN}
    for enum in enums:
        numbers |= {f"{enum.__name__.upper()}_{name}": n for name, n in enum.__members__.items()}
    functions = (
        f"X({name}, {', '.join(PARAMETERS[letter][1] for letter in letters)})"
        for name, letters in FUNCTIONS.items()
    )
    return (
        f'#define LIBRARY "{LIBRARY}"\n'
        f"#define EACH_FUNCTION(X) {' '.join(functions)}\n"
        f"enum {{{', '.join(f'{name} = {number:d}' for name, number in numbers.items())}}};\n"
    )


def _files(source: str) -> dict[str, bytes]:
    files = {name: (resources.files(__name__) / name).read_bytes() for name in (source, "gpu.h")}
    return files | {"generated.h": generated_header().encode()}
