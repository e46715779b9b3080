from dataclasses import dataclass
from typing import Literal

import pytest

import byoc
from byoc import Target
from byoc.placement.targets import TargetSet
from support.backends import backend, registered


@dataclass(frozen=True)
class Options:
    max_k: int = 4096
    scale: float = 1.0
    tune: bool = False
    flags: str | None = None
    precision: Literal["fp32", "fp16"] = "fp32"

    def __post_init__(self):
        if self.max_k < 1:
            raise ValueError("max_k must be positive")


def target_set(*targets, **roles):
    with registered(backend("acme", Options=Options), backend("guest", host_runtime=None)):
        return TargetSet.of(targets, **{"host": "acme", **roles})


def options(target):
    return target_set(target).backends["acme"].options


def test_a_string_spells_a_target():
    target = Target("acme", ops=["Conv", "Relu"], flags="-Wl,-x", max_k="8")
    assert Target.of("acme:ops=Conv,Relu, flags=-Wl,-x,max_k=8") == target
    assert Target.of(str(target)) == target
    assert Target.of("acme") == Target("acme")


@pytest.mark.parametrize("text", ["", "a b", "acme:fast", "acme:a=1,a=2", "acme:name=b", None])
def test_a_malformed_target_is_refused(text):
    with pytest.raises(byoc.OptionError):
        Target.of(text)


def test_options_are_typed_and_have_defaults():
    assert options("acme") == Options()
    expected = Options(8, 2.0, True, "-O2", "fp16")
    assert options("acme:max_k=8,scale=2,tune=true,flags=-O2,precision=fp16") == expected
    given = options(Target("acme", max_k=8, scale=2, tune=True, flags="-O2", precision="fp16"))
    assert given == expected
    assert type(given.scale) is float


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("acme:max_j=1", "'acme' has no option 'max_j'. Did you mean 'max_k'"),
        ("acme:z=1", "It has: max_k, scale, tune, flags, precision"),
        ("guest:z=1", "It has no options"),
        ("acme:max_k=big", "max_k must be int, not 'big'"),
        (Target("acme", max_k=True), "max_k must be int, not True"),
        (Target("acme", max_k=1.5), "max_k must be int, not 1.5"),
        ("acme:tune=maybe", "tune must be bool"),
        ("acme:precision=fp8", r"precision must be 'fp32' \| 'fp16', not 'fp8'"),
        ("acme:max_k=0", "target 'acme': max_k must be positive"),
    ],
)
def test_a_bad_option_is_named(target, message):
    with pytest.raises(byoc.OptionError, match=message):
        target_set(target)


def test_a_backend_with_two_roles_has_one_set_of_options():
    assert target_set("acme", host="acme:max_k=2").backends["acme"].options.max_k == 2
    with pytest.raises(byoc.OptionError, match="two sets of options"):
        target_set("acme:max_k=1", host="acme:max_k=2")


def test_roles_are_validated():
    with pytest.raises(byoc.OptionError, match="'guest' is listed twice"):
        target_set("guest", "guest")
    with pytest.raises(byoc.OptionError, match="'guest' cannot be the host"):
        target_set(host="guest")
    with pytest.raises(byoc.OptionError, match=r"must be a list, such as \['acme'\]"):
        TargetSet.of("acme")
    with pytest.raises(byoc.PluginError, match=r"'acne' is installed\. Did you mean 'acme'"):
        target_set(fallback="acne")


def test_an_option_that_lacks_its_comma_is_not_taken_for_an_op():
    with pytest.raises(byoc.OptionError, match="a comma must part the options in 'Conv repack=1'"):
        byoc.Target.of("ort:ops=Conv repack=1")


def test_two_backends_in_one_target_are_told_apart():
    with pytest.raises(byoc.OptionError, match="give each by itself"):
        byoc.Target.of("dnnl,ort")
