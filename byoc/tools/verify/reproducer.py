"""Writing a fault as files that a backend's author can run: a model, its inputs and a test."""

import math
import re
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

import onnx

from byoc.frontend.export import first_opset, to_onnx
from byoc.frontend.protos import schema_of
from byoc.placement.targets import TargetSet
from byoc.running.arrays import write_arrays
from byoc.target import Target
from byoc.tools.verify.narrowing import Fault, Piece, RegionBisector
from byoc.tools.verify.reference import expected_of
from core_ir.errors import ByocError, OptionError, UnsupportedError
from core_ir.graph import Node
from core_ir.rewrite import is_composite
from core_ir.text import to_text
from core_ir.types import HOST

_TEST = """\
{summary}

from pathlib import Path

import byoc

HERE = Path(__file__).parent


def check(targets, **options):
    result = byoc.verify(
        HERE / {model!r},
        targets,
        inputs=HERE / "inputs.npz",
{options}        **options,
    )
    assert result.passed, "\\n\\n".join(map(str, result.findings))


def test_with_{name}():
    check({arguments})
"""
_TEST_WITHOUT = """

def test_without_{name}():
    check([])
"""


def write_reproducer(
    inquiry: RegionBisector, fault: Fault, summary: str, parent: Path
) -> tuple[Path, bool]:
    """Returns the test's path, in a folder that is new, and whether its model was seen to fail."""
    piece = fault.piece
    try:
        folder = _new_folder(parent, f"{inquiry.suspect.name}_{piece.nodes[-1].op}")
        write_arrays(folder / "inputs.npz", piece.feeds)
        failing = next((m for m in _models(piece, folder) if _fails(inquiry, piece, m)), None)
        model = failing or next(_models(piece, folder))
        test = folder / f"test_{folder.name}.py"
        test.write_text(_test_text(inquiry, piece, summary, model.name), encoding="utf-8")
    except OSError as error:
        raise OptionError(f"cannot write a reproducer in {parent}: {error.strerror}") from None
    return test, failing is not None


def _new_folder(parent: Path, name: str) -> Path:
    stem = re.sub(r"\W+", "_", name, flags=re.ASCII).lower()
    names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
    folder = next(parent / each for each in names if not (parent / each).exists())
    folder.mkdir(parents=True)
    return folder


def _models(piece: Piece, folder: Path) -> Iterator[Path]:
    """Write each spelling in turn, the shortest first.

    The IR's text is for an op that ONNX lacks, or that does not come back from it the same.
    """
    main = piece.module.main
    terse = tuple(map(_with_onnx_attributes_alone, main.nodes))
    for nodes in dict.fromkeys([terse, main.nodes]):
        try:
            model, _ = to_onnx(replace(main, nodes=nodes), embed_up_to=math.inf)
        except UnsupportedError:
            continue
        onnx.save(model, folder / "model.onnx")
        yield folder / "model.onnx"
    (folder / "model.ir").write_text(to_text(piece.module), encoding="utf-8")
    yield folder / "model.ir"


def _with_onnx_attributes_alone(node: Node) -> Node:
    """An op with an attribute of our own, such as Attention, is otherwise written as its parts."""
    schema = schema_of(node.op, onnx.defs.onnx_opset_version())
    if schema is None or not is_composite(node) or first_opset(node) is not None:
        return node
    terse = replace(node, attrs={k: v for k, v in node.attrs.items() if k in schema.attributes})
    return terse if first_opset(terse) else node


def _fails(inquiry: RegionBisector, piece: Piece, model: Path) -> bool:
    """Whether the file still means what the piece does, and the backend gets that wrong."""
    suspect = inquiry.suspect
    try:
        module = suspect.build.read(model)
        meaning, _ = expected_of(module, piece.feeds, inquiry.reference)
    except ByocError:
        return False
    if not inquiry.verdict(piece, meaning).passes:
        return False
    got = suspect.run(module, piece.feeds)
    suspect.runner.start_afresh()
    return got is not None and not inquiry.verdict(piece, got).passes


def _test_text(inquiry: RegionBisector, piece: Piece, summary: str, model: str) -> str:
    name, build, runner = inquiry.suspect.name, inquiry.suspect.build, inquiry.suspect.runner
    device = build.target_set.backends[name].device
    common = {
        "host": _spelled(build.target_set, build.target_set.host.name),
        "executor": build.executor,
        "threads": runner.loading.threads,
        "timeout": runner.timeout,
        "keep_open": bool(piece.module.main.sizes),
    }
    own = {
        "devices": {k: v for k, v in runner.loading.devices.items() if k == device},
        "simulate": runner.loading.simulate and device != HOST,
    }
    targets = [_spelled(build.target_set, target.name) for target in build.target_set.targets]
    text = _TEST.format(
        summary=textwrap.indent(summary.encode("unicode_escape").decode(), "# "),
        model=model,
        options="".join(f"        {key}={value!r},\n" for key, value in common.items() if value),
        name=name,
        arguments=", ".join([repr(targets), *(f"{k}={v!r}" for k, v in own.items() if v)]),
    )
    return text + (_TEST_WITHOUT.format(name=name) if targets else "")


def _spelled(target_set: TargetSet, name: str) -> str:
    """With its options, in whichever role they were given."""
    roles = [each.target for tier in target_set.tiers for each in tier if each.name == name]
    return str(Target(name, roles[0].ops, **{k: v for r in roles for k, v in r.options.items()}))
