"""Saving a fault that `verify` or `BackendSuite` found as files that a backend's author can run."""

import math
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TypeAlias

import onnx

from byoc.frontend.export import first_opset, to_onnx
from byoc.frontend.protos import schema_of
from byoc.running.inputs import write_arrays
from byoc.support.arguments import writing
from core_ir.errors import OptionError, UnsupportedError
from core_ir.graph import IRModule, Node
from core_ir.rewrite import is_composite
from core_ir.text import to_text
from core_ir.types import Array

Arrays: TypeAlias = Mapping[str, Array]
Options: TypeAlias = Mapping[str, object]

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


def save_case(
    folder: Path, model: onnx.ModelProto | IRModule, feeds: Arrays, expected: Arrays
) -> Path:
    """Write a model, its inputs and its expected outputs to a folder. Return the model's path."""
    write_arrays(folder / "inputs.npz", feeds)
    write_arrays(folder / "expected.npz", expected)
    if isinstance(model, IRModule):
        path, data = folder / "model.ir", to_text(model).encode()
    else:
        path, data = folder / "model.onnx", model.SerializeToString()
    with writing(path) as file:
        file.write(data)
    return path


def save_first_failing(
    parent: Path,
    name: str,
    module: IRModule,
    feeds: Arrays,
    expected: Arrays,
    fails: Callable[[Path], bool],
) -> tuple[Path, bool]:
    """Save a case in a new folder, in the first form that `fails`, and say whether any did."""
    stem = re.sub(r"\W+", "_", name, flags=re.ASCII).lower()
    folders = (parent / (stem if number == 1 else f"{stem}_{number}") for number in count(1))
    try:
        (folder := next(each for each in folders if not each.exists())).mkdir(parents=True)
    except OSError as error:
        raise OptionError(f"cannot write a reproducer in {parent}: {error.strerror}") from None
    for model in _serialisations(module):
        if fails(path := save_case(folder, model, feeds, expected)):
            return path, True
    return save_case(folder, next(_serialisations(module)), feeds, expected), False


def write_test(
    model: Path, summary: str, name: str, targets: list[str], common: Options, own: Options
) -> Path:
    """Write a pytest file that verifies a saved model with the backend `name`, and without it."""
    text = _TEST.format(
        summary=textwrap.indent(summary.encode("unicode_escape").decode(), "# "),
        model=model.name,
        options="".join(f"        {key}={value!r},\n" for key, value in common.items() if value),
        name=name,
        arguments=", ".join([repr(targets), *(f"{k}={v!r}" for k, v in own.items() if v)]),
    )
    with writing(test := model.with_name(f"test_{model.parent.name}.py")) as file:
        file.write((text + (_TEST_WITHOUT.format(name=name) if targets else "")).encode())
    return test


def _serialisations(module: IRModule) -> Iterator[onnx.ModelProto | IRModule]:
    """Yield each way to save a model, the shortest first.

    The IR's text is for an op that ONNX lacks, or that does not come back from it the same.
    """
    terse = tuple(map(_with_onnx_attributes_alone, module.main.nodes))
    for nodes in dict.fromkeys([terse, module.main.nodes]):
        with suppress(UnsupportedError):
            yield to_onnx(replace(module.main, nodes=nodes), embed_up_to=math.inf)[0]
    yield module


def _with_onnx_attributes_alone(node: Node) -> Node:
    """Drop our own attributes from an op such as Attention, or it is exported as its parts."""
    schema = schema_of(node.op, onnx.defs.onnx_opset_version())
    if schema is None or not is_composite(node) or first_opset(node) is not None:
        return node
    terse = replace(node, attrs={k: v for k, v in node.attrs.items() if k in schema.attributes})
    return terse if first_opset(terse) else node
