"""An explanation as one HTML file, which holds its data, its style and its scripts.

`vendor` has @dagrejs/dagre 3.1.5 as published on npm, less the comment that names its source map.
"""

import base64
import hashlib
import html
import json
import math
import os
from collections.abc import Mapping, Sequence
from importlib.resources import files
from numbers import Real
from string import Template
from typing import Any

from byoc.support.arguments import writing
from byoc.tools.explain.graph import OfferedOp
from core_ir.errors import OptionError

_SCRIPTS = ("text", "tree", "solvers", "layout", "draw", "view", "panel", "details", "main")


def write_page(
    path: str | os.PathLike[str],
    facts: Mapping[str, Any],
    steps: Sequence[OfferedOp],
    seconds: Mapping[str, float] | None,
) -> None:
    times = None if seconds is None else _seconds_by_step(steps, seconds)
    page = _render_page({**facts, "seconds": times})
    with writing(path) as file:
        file.write(page.encode(errors="replace"))


def _render_page(facts: Mapping[str, Any]) -> str:
    licence = _asset("vendor/dagre.min.js.LEGAL.txt")
    library = f"/* dagre\n{licence}*/\n{_asset('vendor/dagre.min.js')}"
    script = '"use strict";\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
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


def _seconds_by_step(steps: Sequence[OfferedOp], seconds: Mapping[str, float]) -> list[float]:
    """Share each ONNX node's time among the steps that it became, by their arithmetic."""
    if not isinstance(seconds, Mapping):
        raise OptionError(f"seconds must map the names of nodes to times, not be {seconds!r:.60}")
    for name, time in seconds.items():
        if not isinstance(time, Real) or not math.isfinite(time) or time < 0:
            raise OptionError(f"the time of {name!r} must be a number of seconds, not {time!r}")
    weights: dict[str, int] = {}
    for step in steps:
        for name in step.nodes:
            weights[name] = weights.get(name, 0) + step.operations + 1
    if seconds and weights.keys().isdisjoint(seconds):
        raise OptionError(f"the times are of another model: this has no {next(iter(seconds))!r}")
    rates = {name: float(seconds.get(name, 0)) / weight for name, weight in weights.items()}
    return [(step.operations + 1) * sum(rates[name] for name in step.nodes) for step in steps]
