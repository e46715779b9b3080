"""The manual's links and names lead somewhere, and it names every flag of the command."""

import pkgutil
import re
from pathlib import Path

import pytest

from byoc.cli import main

ROOT = Path(__file__).parents[1]
README, PAGES = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))
PAGE_OF_COMMAND = {
    "explain": "explain",
    **dict.fromkeys(["verify", "profile"], "verify-and-profile"),
}
NOT_OURS = {
    *("byoc.backends", "byoc.runtimes"),  # groups of entry points
    *("byoc.entropy", "byoc.run"),  # hidden inputs
    *("tests/test_acme.py", "test_BACKEND_OP.py", "net.py"),  # files that byoc writes
}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.name}: {path.name}#{anchor}"
        for page in (README, *PAGES)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def exists(name, files):
    """Whether a name in code type is a file or a folder of the project, or can be imported."""
    if "/" in name or name.endswith(".py"):
        return any(f"/{name}/" in f"{path}/" for path in files)
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_every_file_and_dotted_name_of_the_project_exists():
    folders = "byoc|core_ir|json_runtime|plugins|tests|docs|examples|benchmarks"
    files = [path for folder in folders.split("|") for path in (ROOT / folder).rglob("*")]
    path = rf"(?:{folders}|byoc_cutlass)/[\w./]*\w|\w+\.py"
    pattern = rf"`({path}|(?:byoc|core_ir|json_runtime)(?:\.\w+)+)[`(]"
    named = {(page.name, n) for page in (README, *PAGES) for n in re.findall(pattern, prose(page))}
    missing = [(page, n) for page, n in named if n not in NOT_OURS and not exists(n, files)]
    assert sorted(missing) == []


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES} <= {path for path, _ in links(README)}


@pytest.mark.parametrize("name", main.commands)
def test_every_flag_is_on_its_page(name):
    pages = {"command", PAGE_OF_COMMAND.get(name, "command")}
    text = "".join(prose(ROOT / "docs" / f"{page}.md") for page in pages)
    named = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))
    flags = [p.opts for p in main.commands[name].params if p.param_type_name == "option"]
    assert [spellings for spellings in flags if named.isdisjoint(spellings)] == []
