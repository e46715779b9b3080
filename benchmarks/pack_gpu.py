"""Pack `gpu.py` with the wheels that it needs, for a Linux machine that has a GPU and no network.

    python benchmarks/pack_gpu.py FOLDER [--python 3.12] [--small]
    sh FOLDER/run.sh [the flags of gpu.py]      # on that machine

`run.sh` installs the wheels in the folder itself, and changes nothing else. PyTorch is not packed.
"""

import argparse
import platform
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

HERE = Path(__file__).parent
SCRIPTS = ("gpu.py", "gpu_checks.py", "harness.py", "networks.py")
UNCOMMON = ("msgspec", "zlib-ng", "nvidia-cutlass", "nvidia-cuda-cccl", "nvidia-cuda-crt")
RUN = """\
set -e
cd "$(dirname "$0")"
python=${PYTHON:-python3}
[ -d site ] || "$python" -m pip install --quiet --no-index --no-deps --target site wheels/*.whl
export LD_LIBRARY_PATH="$PWD/site/nvidia/cu13/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
PYTHONPATH="$PWD/site${PYTHONPATH:+:$PYTHONPATH}" exec "$python" gpu.py "$@"
"""


def pip(*words):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, words)], check=True)


def download(wheels, python, is_small):
    project = tomllib.loads((HERE.parent / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["cuda"]]
    flags = ["--dest", wheels, "--only-binary=:all:", "--python-version", python]
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 35))]
    flags += [f"--platform={tag}_{platform.machine()}" for tag in tags]
    headers = [each for each in wanted if each.startswith("nvidia-cutlass")]
    pip("download", *flags, "--no-deps", *headers)  # its dependencies are for its own Python
    others = [each for each in wanted if each not in headers]
    if is_small:
        pip(
            "download", *flags, "--no-deps", *(each for each in others if each.startswith(UNCOMMON))
        )
    else:
        pip("download", *flags, *others)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="which must not exist")
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), help="its version")
    parser.add_argument(
        "--small",
        action="store_true",
        help=f"pack only byoc and {', '.join(UNCOMMON)}, for a machine that has the rest",
    )
    flags = parser.parse_args()
    if flags.folder.exists():
        parser.error(f"{flags.folder} exists already")
    pip("wheel", "--no-deps", "--wheel-dir", flags.folder / "wheels", HERE.parent.resolve())
    download(flags.folder / "wheels", flags.python, flags.small)
    for name in SCRIPTS:
        shutil.copy(HERE / name, flags.folder)
    (flags.folder / "run.sh").write_text(RUN)
    nbytes = sum(path.stat().st_size for path in flags.folder.rglob("*"))
    print(f"{flags.folder} holds {nbytes / 1e6:.0f} MB. On the GPU's machine: sh run.sh")


if __name__ == "__main__":
    main()
