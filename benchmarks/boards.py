"""Running an exported folder on QEMU's Cortex-M boards, which count instructions exactly."""

import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

BOARD = Path(__file__).resolve().with_name("board")
GCC = "arm-none-eabi-gcc"
STRICT = "-std=c99 -pedantic -Wall -Wextra -Werror"
QEMU = (
    "qemu-system-arm -icount shift=0,sleep=off -nodefaults -nic none -display none"
    " -semihosting-config enable=on,target=native"
)
CORES = {
    "m3": ("-mcpu=cortex-m3 -mfloat-abi=soft", "mps2-an385"),
    "m4": ("-mcpu=cortex-m4 -mfpu=fpv4-sp-d16 -mfloat-abi=hard", "mps2-an386"),
    "m55": ("-mcpu=cortex-m55 -mfloat-abi=hard", "mps3-an547"),
}
"""GCC's flags, and QEMU's machine."""


def missing_tools():
    """Name what is not installed, or give an empty string."""
    if absent := [tool for tool in (GCC, QEMU.split()[0]) if not shutil.which(tool)]:
        return " and ".join(absent)
    found = subprocess.check_output([GCC, "-print-file-name=libm.a"], text=True).strip()
    return "" if Path(found).is_absolute() else "newlib"


@dataclass(frozen=True)
class Run:
    outputs: list
    instructions: int
    stack_bytes: int


class Firmware:
    """A folder that was exported as `net`, with `packed`, compiled and linked for one core."""

    def __init__(self, folder, core, flags="-O2"):
        self.folder, (target, self.machine) = Path(folder), CORES[core]
        self.metadata = json.loads((self.folder / "net.json").read_text())
        inputs, sources = self.metadata["inputs"], self.metadata["sources"]
        gcc, objects = f"{GCC} -mthumb {target} {flags}", " ".join(s[:-1] + "o" for s in sources)
        self.shell(f"{gcc} {STRICT} -c {' '.join(sources)}")
        totals = self.shell(f"arm-none-eabi-size -t {objects}").splitlines()[-1].split()
        self.flash_bytes, self.global_bytes = int(totals[0]), int(totals[1]) + int(totals[2])
        sizes = ",".join(str(tensor["bytes"]) for tensor in (*inputs, *self.metadata["outputs"]))
        self.shell(
            f"{gcc} -I. -DINPUTS={len(inputs)} -DTENSOR_BYTES={sizes} -nostartfiles {objects}",
            *("-L", BOARD, "-T", f"{self.machine.partition('-')[0]}.ld", BOARD / "firmware.c"),
            *("-lm", "-o", "net.elf"),
        )

    def shell(self, command, *words):
        done = subprocess.run(
            [*command.split(), *words], cwd=self.folder, capture_output=True, text=True, timeout=300
        )
        if done.returncode:
            raise RuntimeError(f"{command} ended with {done.returncode}:\n{done.stderr[:4000]}")
        return done.stdout

    def run(self, feeds):
        data = b"".join(feeds[tensor["name"]].tobytes() for tensor in self.metadata["inputs"])
        (self.folder / "in.bin").write_bytes(data)
        self.shell(f"{QEMU} -M {self.machine} -kernel net.elf")
        with (self.folder / "out.bin").open("rb") as file:
            instructions, stack_bytes = np.frombuffer(file.read(16), np.uint64).tolist()
            outputs = [
                np.frombuffer(file.read(y["bytes"]), y["dtype"]).reshape(y["shape"])
                for y in self.metadata["outputs"]
            ]
        return Run(outputs, instructions, stack_bytes)
