"""The facades of docs/api.md are all that plugins stand on. `tests/released` pins their names."""

import ast
import configparser
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path
from string import Template

import pytest

import byoc
from released import offered

ROOT = Path(__file__).parents[2]
CORE = ("byoc", "core_ir", "json_runtime")
PLUGINS = sorted(path.name for path in ROOT.glob("plugins/byoc_*"))


def listed_under(heading):
    """The names that a table of the page gives for each module."""
    section = (ROOT / "docs/api.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `([\w.]+)` \|([^|]*)\|", section, re.M)
    return {module: set(re.findall(r"`(\w+)`", names)) for module, names in rows}


STABLE, PROVISIONAL = listed_under("Stable"), listed_under("Provisional")
EXPORTS = {name: set(importlib.import_module(name).__all__) for name in STABLE | PROVISIONAL}


def test_the_page_lists_the_modules_that_import_linter_allows():
    (contracts := configparser.ConfigParser()).read(ROOT / ".importlinter")
    allowed = contracts["importlinter:contract:facades"]["allowed_imports"]
    assert set(re.findall(r"-> (\S+)", allowed)) == set(EXPORTS)


@pytest.mark.parametrize("module", EXPORTS)
def test_a_facade_has_the_names_that_the_page_gives_it(module):
    assert EXPORTS[module] <= set(dir(importlib.import_module(module)))
    if module in PROVISIONAL:
        assert STABLE.get(module, set()) < EXPORTS[module]
    else:
        assert STABLE[module] == EXPORTS[module]


def test_what_was_released_is_stable():
    released = {
        (owner, name)
        for path in ROOT.glob("tests/released/*/api.txt")
        for owner, members in offered.read(path).items()
        if re.fullmatch(r"[\w.]+", owner)
        for name in members
        if f"{owner}.{name}" not in STABLE
    }
    assert released - {(module, name) for module in STABLE for name in STABLE[module]} == set()


def client_code():
    """By where it is: the code that may use only the API."""
    for path in (*ROOT.glob("plugins/**/*.py"), *ROOT.glob("examples/**/*.py")):
        yield path, path.read_text()
    for path in ROOT.glob("byoc/cli/templates/**/*.py.in"):
        text = Template(path.read_text()).substitute(name="acme", Name="Acme")
        yield path, f"if True:\n{text}" if text.startswith(" ") else text
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for text in re.findall(r"```python\n(.*?)```", path.read_text(), re.S):
            yield path, text


def core_names_in(code):
    """The dotted names that it imports from the core, or reaches through an imported module."""
    nodes = list(ast.walk(ast.parse(code)))
    bound = {"byoc": "byoc"}
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
            bound |= {
                a.asname or a.name: a.name for a in node.names if a.asname or "." not in a.name
            }
        elif isinstance(node, ast.ImportFrom):
            names = {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
            yield from names.values()
            bound |= names
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            if root in bound and re.fullmatch(r"[\w.]+", rest):
                name = f"{bound[root]}.{rest}"
                if name.rpartition(".")[0] in EXPORTS:
                    yield name


def is_allowed(path, name):
    facades = EXPORTS if path.startswith("plugins/") else STABLE
    module, _, member = name.rpartition(".")
    return name in facades or member in facades.get(module, ())


def test_plugins_use_only_exported_names_and_what_a_vendor_copies_only_stable_ones():
    used = {
        (str(path.relative_to(ROOT)), name)
        for path, code in client_code()
        for name in core_names_in(code)
        if name.split(".")[0] in CORE
    }
    assert {path.split("/")[0] for path, _ in used} >= {"plugins", "examples", "byoc", "docs"}
    assert sorted((path, name) for path, name in used if not is_allowed(path, name)) == []


def classes_in(package):
    modules = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
    for name in (package, *(m.name for m in modules if not m.name.endswith("__main__"))):
        members = vars(importlib.import_module(name)).values()
        yield from (c for c in members if isinstance(c, type) and c.__module__ == name)


def private_members(cls):
    """Those that its own code defines or assigns."""
    tree = ast.parse(inspect.getsource(cls))
    names = {
        n.attr
        for n in ast.walk(tree)
        if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)
    }
    return {n for n in names | set(vars(cls)) if re.match(r"_(?!_|abc_)", n)}


def test_no_private_member_is_overridden_from_outside_its_package():
    pairs = [
        (cls, base)
        for package in (*CORE, *PLUGINS)
        for cls in classes_in(package)
        for base in cls.__mro__
        if base.__module__.split(".")[0] in set(CORE) - {package}
    ]
    assert pairs
    overridden = [
        f"{cls.__module__}.{cls.__name__}.{name} of {base.__name__}"
        for cls, base in pairs
        for name in private_members(cls) & private_members(base)
    ]
    assert overridden == []


def test_every_error_is_a_byoc_error():
    errors = [getattr(byoc, name) for name in byoc.__all__ if name.endswith("Error")]
    assert errors
    assert all(issubclass(error, byoc.ByocError) for error in errors)


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import byoc; byoc.load", ["onnx", "core_ir.graph", "byoc.building", "click"]),
        ("import byoc.cli", ["onnx", "core_ir.graph", "byoc.building"]),
        ("import byoc.registry as r; r.plugins()", ["onnxruntime", "llvmlite.binding"]),
    ],
)
def test_nothing_heavy_is_imported_early(code, unwanted):
    code += f"; import sys; print([name for name in {unwanted} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
