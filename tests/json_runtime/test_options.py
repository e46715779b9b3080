"""Filling a device's options, which may have types that a backend's may not."""

from dataclasses import dataclass, field

import pytest

from core_ir.errors import OptionError
from json_runtime.plugin.options import fill


@dataclass(frozen=True)
class Options:
    cores: list[int] = field(default_factory=list)
    simulate: bool = False
    capacity: int | None = 1


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("cores", (0, "2"), [0, 2]),
        ("simulate", 1, True),
        ("simulate", "yes", True),
        ("capacity", "1e3", 1000),
        ("capacity", "null", None),
    ],
)
def test_a_value_is_converted_to_its_fields_type(name, given, expected):
    assert repr(getattr(fill(Options, {name: given}, "the device"), name)) == repr(expected)


def test_a_wrong_value_names_its_option():
    with pytest.raises(OptionError, match=r"^the device: cores must be list\[int\], not 'all'"):
        fill(Options, {"cores": "all"}, "the device")
