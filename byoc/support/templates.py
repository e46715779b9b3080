"""Folders of templates, for scaffolds and for exported libraries."""

from pathlib import Path
from string import Template


def render_templates(folder: Path, *, name: str, **others: str) -> dict[Path, str]:
    """Fill in each `.in` file under a folder, by its path from there. `NAME` in that is `name`."""
    return {
        Path(str(path.relative_to(folder).with_suffix("")).replace("NAME", name)): Template(
            path.read_text(encoding="utf-8")
        ).substitute(others, name=name)
        for path in sorted(folder.rglob("*.in"))
    }
