"""Exported libraries, as a program in Python or in C uses them."""

import os
import shlex
import shutil
import subprocess

import pytest

import byoc
from byoc.testing.library import binding_of
from support.c import STRICT

WRAPPED = "-Wl,--wrap=malloc,--wrap=calloc,--wrap=posix_memalign"
"""For a program that includes checks.h."""


def needs_tools(*tools):
    return pytest.mark.skipif(not all(map(shutil.which, tools)), reason=f"needs {', '.join(tools)}")


def exported(model, folder, *targets, name="net", **options):
    """Export a model, and import the folder's module for Python."""
    byoc.export_lib(model, folder, targets, name=name, **options)
    return binding_of(folder / f"{name}.py")


def output_of(*words, status=0, **options):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def compiled(source, folder, *flags):
    """Build a program with `$CC` and the folder's static library."""
    compiler, program = shlex.split(os.environ.get("CC", "cc")), folder / source.stem
    libraries = folder / "libnet.a", "-pthread", "-lm"
    output_of(*compiler, *STRICT, f"-I{folder}", source, *flags, *libraries, "-o", program)
    return program


def run_example_by_cmake(folder, *arguments):
    output_of("cmake", "-S", folder / "example", "-B", folder / "build")
    output_of("cmake", "--build", folder / "build")
    return output_of(folder / "build/net_example", folder / "net.weights", *arguments)


def printed_values(line):
    """The numbers in a line that the example prints for an output."""
    return [float(word) for word in line.partition("]")[2].split()]
