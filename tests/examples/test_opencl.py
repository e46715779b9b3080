"""The OpenCL example, installed with pip outside the checkout, on whatever driver there is."""

import shutil
from pathlib import Path

import pytest

from support.shell import INSTALL, shell

EXAMPLE = Path(__file__).parents[2] / "examples" / "opencl"
OPS = ("BitCast", "Cast", "Gather", "MaxPool", "Mod", "Pow", "Round", "Softmax", "Transpose")


@pytest.fixture(scope="module")
def pytest_on(tmp_path_factory):
    cl = pytest.importorskip("pyopencl")
    try:
        cl.get_platforms()
    except cl.Error as error:
        pytest.skip(f"there is no OpenCL driver: {error}")
    folder = tmp_path_factory.mktemp("opencl")
    shutil.copytree(EXAMPLE, folder / "source")
    shutil.copy(Path(__file__).with_name("opencl_in_use.py"), folder)
    shell(INSTALL, folder / "source")
    path = folder / "site", Path(__file__).parents[1]
    return lambda arguments: shell(f"pytest -q {arguments}", folder, *path)


def test_it_has_at_most_200_lines():
    assert sum(len(path.read_text().splitlines()) for path in EXAMPLE.rglob("*.py")) <= 200


@pytest.mark.slow
def test_it_runs_whole_networks(pytest_on):
    assert "skipped" not in pytest_on("opencl_in_use.py")


@pytest.mark.slow
def test_it_passes_the_suite(pytest_on):
    """Of the tests for each op, which take minutes together, only those of `OPS` run."""
    chosen = " or ".join(["not test_rule", *(f"[{op}]" for op in OPS)])
    assert " passed" in pytest_on(f"source -k '{chosen}'")
