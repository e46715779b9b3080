"""No change to the code behind a backend gets a stale entry."""

import subprocess
import sys

import pytest

import byoc
from byoc.codegen.c import Library, compile_library, compiler
from core_ir.text import parse
from support.passes import main

pytestmark = pytest.mark.usefixtures("empty_cache")

NEG = main("%x: float32[2]", "%y: float32[2] = Neg(%x)")
FILES = {
    "acme-1.dist-info/METADATA": "Name: acme\nVersion: 1\nRequires-Dist: acme-sdk>=1",
    "acme-1.dist-info/entry_points.txt": "[byoc.backends]\nacme = acme:Acme",
    "acme_sdk-1.dist-info/METADATA": "Name: acme-sdk\nVersion: 1",
    "acme/template.txt": "template",
    "acme_helper.py": "WORD = 'helper'",
    "acme/__init__.py": """
from pathlib import Path
import byoc
from byoc.generated import Generated
from json_runtime import RuntimeModule

class Acme(byoc.Backend):
    name = "acme"

    def rules(self):
        return [byoc.Rule.each_op(lambda node: True)]

    def codegen(self, module):
        import os, acme_helper
        print("compiled")
        code = f"source {acme_helper.WORD} {Path(__file__).with_name('template.txt').read_text()}"
        return Generated([RuntimeModule("json", code.encode(), {module.regions[0].name: 2})])
""",
    "model.ir": NEG,
}
BUILD = "print(byoc.partition_and_build('model.ir', ['acme'], fallback=None).modules[0].data)"


@pytest.fixture
def python(tmp_path):
    """Runs a script beside a plugin that is installed, and whose source can be edited."""
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def run(*lines):
        command = [sys.executable, "-B", "-c", "\n".join(["import byoc", *lines])]
        return subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()

    return run


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_an_edit_to_a_plugin_or_to_what_it_uses_is_noticed(python, tmp_path):
    assert python(BUILD) == ["compiled", "b'source helper template'"]
    assert python(BUILD) == ["b'source helper template'"]
    edit(tmp_path / "acme/__init__.py", "source", "SOURCE")
    assert python(BUILD) == ["compiled", "b'SOURCE helper template'"]
    edit(tmp_path / "acme/template.txt", "template", "TEMPLATE")
    assert python(BUILD) == ["compiled", "b'SOURCE helper TEMPLATE'"]
    edit(tmp_path / "acme_helper.py", "helper", "HELPER")
    assert python(BUILD) == ["compiled", "b'SOURCE HELPER TEMPLATE'"]
    edit(tmp_path / "acme_sdk-1.dist-info/METADATA", "Version: 1", "Version: 2")
    assert python(BUILD)[0] == "compiled"


def test_old_code_that_is_still_running_is_not_cached_as_the_new(python):
    change = "path.write_text(path.read_text().replace('source', 'SOURCE'))"
    old = python("import acme", "path = acme.Path(acme.__file__)", change, BUILD)
    assert old == ["compiled", "b'source helper template'"]
    assert python(BUILD) == ["compiled", "b'SOURCE helper template'"]


@pytest.fixture
def compiles(monkeypatch):
    """The commands that the C compiler is given."""
    commands, run = [], compiler._run
    monkeypatch.setattr(compiler, "_run", lambda *args: commands.append(args[0]) or run(*args))
    return commands


def test_c_is_compiled_again_when_a_source_or_a_header_from_elsewhere_changes(compiles, tmp_path):
    source, header = tmp_path / "library.c", tmp_path / "sdk" / "sdk.h"
    header.parent.mkdir()
    header.write_text("#define ANSWER 1\n")
    source.write_text("#include <sdk.h>\nint answer(void) { return ANSWER + 10; }\n")
    library = Library(sources=[source], flags=[f"-I{header.parent}"])
    built = [compile_library(library, "c").data, compile_library(library, "c").data]
    assert (len(compiles), len(set(built))) == (1, 1)
    for path, old, new in [(header, "1", "2"), (source, "10", "20")]:
        edit(path, old, new)
        built.append(compile_library(library, "c").data)
    assert (len(compiles), len(set(built))) == (3, 3)


@pytest.mark.parametrize("flags", [["-L.", "-lc"], ["-Wl,-O1"], ["-mtune=native"]])
def test_c_with_flags_that_reach_outside_is_not_cached(compiles, tmp_path, flags):
    (source := tmp_path / "library.c").write_text("int answer(void) { return 1; }\n")
    for _ in range(2):
        compile_library(Library(sources=[source], link_flags=flags), "c")
    assert len(compiles) == 2


def test_another_c_compiler_misses(compiles, tmp_path, monkeypatch):
    wrapper = tmp_path / "cc"
    monkeypatch.setenv("CC", str(wrapper))
    counts = []
    for flag in ("-fwrapv", None, "-fno-wrapv"):
        if flag:
            wrapper.write_text(f'#!/bin/sh\nexec cc "$@" {flag}\n')
            wrapper.chmod(0o700)
        byoc.partition_and_build(parse(NEG), host="c")
        counts.append(len(compiles))
    assert counts == [3, 3, 6]
