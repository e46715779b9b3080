"""An explanation as one HTML file, which holds its data, its style and its scripts.

`vendor` has @dagrejs/dagre 3.1.5 as published on npm, less the comment that names its source map.
"""

import base64
import hashlib
import html
import json
import os
from collections.abc import Mapping
from importlib.resources import files
from string import Template
from typing import Any

from byoc.support.arguments import writing

_SCRIPTS = "text tree times solvers layout draw view search panel details address main"


def write_page(path: str | os.PathLike[str], facts: Mapping[str, Any]) -> None:
    page = _render_page(facts)
    with writing(path) as file:
        file.write(page.encode(errors="replace"))


def _render_page(facts: Mapping[str, Any]) -> str:
    licence = _asset("vendor/dagre.min.js.LEGAL.txt")
    library = f"/* dagre\n{licence}*/\n{_asset('vendor/dagre.min.js')}"
    script = '"use strict";\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS.split())
    style = _asset("page.css")
    return Template(_asset("page.html")).substitute(
        title=html.escape(facts["model"]),
        # Whatever a name holds, the browser runs nothing but these and fetches nothing.
        policy=f"default-src 'none'; style-src {_policy_hash(style)}; "
        f"script-src {_policy_hash(library)} {_policy_hash(script)}",
        style=style,
        facts=json.dumps(facts, separators=(",", ":")).replace("<", "\\u003c"),
        library=library,
        script=script,
    )


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _policy_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
