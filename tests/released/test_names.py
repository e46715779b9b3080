"""Every name, key and flag that a release offered is still there, and takes the same arguments.

More may be added, so long as nothing new is required.
"""

from inspect import Parameter
from pathlib import Path

import pytest

import byoc
import json_runtime
from released import offered

LISTS = sorted(Path(__file__).parent.glob("*/api.txt"))
BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def breaks(old, new):
    """How a call that fits the parameters `old` may not mean the same to `new`."""
    for position, was in enumerate(old):
        if was.kind in VARIADIC:
            places = [n for n, now in enumerate(new) if now.kind == was.kind]
            if not places or (was.kind == was.VAR_POSITIONAL and places != [position]):
                yield f"{was} is gone or has moved"
            continue
        now = next((now for now in new if now.name == was.name), None)
        if now is None:
            yield f"{was.name} is gone"
        elif now.kind not in (was.kind, was.POSITIONAL_OR_KEYWORD):
            yield f"{was.name} is now {now.kind.description}"
        elif was.kind in BY_POSITION and new.index(now) != position:
            yield f"{was.name} has moved"
        elif was.default is not was.empty and now.default != was.default:
            yield f"{was} is now {now}"
    for now in new:
        is_required = now.default is now.empty and now.kind not in VARIADIC
        if is_required and now.name not in [was.name for was in old]:
            yield f"{now.name} is new and required"


def parameters(function):
    if isinstance(function, str):
        function = eval(f"lambda {function}: None")
    return list(offered.signature(function).parameters.values())


def test_what_was_offered_is_there_and_takes_its_arguments(tmp_path):
    assert LISTS
    samples, faults = offered.samples(tmp_path), []
    for owner, members in (entry for path in LISTS for entry in offered.read(path).items()):
        for name, old in members.items():
            try:
                found = offered.member(samples, owner, name)
            except (ImportError, AttributeError, KeyError):
                faults.append(f"{owner} has no {name}")
                continue
            if old is not None:
                changes = breaks(parameters(old), parameters(found))
                faults += [f"{owner} {name}: {change}" for change in changes]
    assert faults == []


@pytest.mark.parametrize(
    ("new", "is_break"),
    [
        ("a, b=1, *, c=None", False),
        ("a=0, b=1, c=None, *, d=2, **more", False),
        ("a, *, b=1, c=None", True),
        ("a, d=0, b=1, *, c=None", True),
        ("x, b=1, *, c=None", True),
        ("a, b=2, *, c=None", True),
        ("a, b=1, *, c", True),
        ("a, b=1, *, c=None, d", True),
    ],
)
def test_what_counts_as_a_break(new, is_break):
    assert any(breaks(parameters("a, b=1, *, c=None"), parameters(new))) == is_break


@pytest.mark.parametrize(
    ("base", "required"),
    [
        (byoc.Backend, {"rules", "codegen"}),
        (json_runtime.Runtime, {"load"}),
        (json_runtime.HostRuntime, {"load", "thread_pool"}),
        (json_runtime.JsonRuntime, set()),
        (json_runtime.Device, {"allocate", "free", "upload", "download"}),
        (json_runtime.NativeDevice, set()),
    ],
)
def test_a_subclass_need_define_no_more_than_it_did(base, required):
    assert base.__abstractmethods__ <= required


@pytest.mark.parametrize(
    ("struct", "fields"),
    [
        (json_runtime.native.Context, "version threads parallel_for pool failed_call device"),
        (
            json_runtime.native.Device,
            "handle allocate free upload download synchronise activate open close deactivate",
        ),
    ],
)
def test_the_structs_that_compiled_code_reads_only_grow_at_the_end(struct, fields):
    assert " ".join(name for name, _ in struct._fields_).startswith(fields)
