"""Artifacts and plans that a release wrote still open, and give what they gave then."""

import json
import platform
import zipfile
from pathlib import Path

import numpy as np
import pytest

import byoc
from json_runtime.format.artifact import read_artifact
from released import vendor
from released.cases import CASES, devices_of, network, ramp
from support.launching import needs_simulator
from support.needs import needs_backend

HERE = Path(__file__).parent
ARTIFACTS = sorted(HERE.glob("*/*.byoc"))
NEEDS = {"dnnl": needs_backend("dnnl"), "cutlass": needs_simulator}


def case_of(path):
    return path.name.split(".")[0]


def runs_here(path):
    return path.suffixes[0] in (".any", f".{platform.machine()}")


def each(paths):
    cases = [pytest.param(path, marks=NEEDS.get(case_of(path), ())) for path in paths]
    return pytest.mark.parametrize("path", cases, ids=lambda p: f"{p.parent.name}/{p.name}")


def runnable(*cases):
    return [path for path in ARTIFACTS if runs_here(path) and case_of(path) in cases]


@pytest.fixture(autouse=True)
def _with_the_vendors_plugins():
    with vendor.installed():
        yield


def assert_as_recorded(outputs, path, run):
    """The outputs were recorded on x86-64, and other machines may round otherwise."""
    with np.load(path.with_name("outputs.npz")) as recorded:
        expected = [y for key, y in recorded.items() if key.startswith(f"{case_of(path)}.{run}.")]
    for got, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-7, strict=True)


def test_no_recording_is_missing():
    assert {case_of(path) for path in ARTIFACTS if runs_here(path)} == set(CASES)
    assert sorted(path.name for path in HERE.glob("8400d85/*.plan.json")) == [
        "greedy.plan.json",
        "search.plan.json",
    ]


@each(runnable(*CASES))
def test_an_artifact_gives_the_same_outputs(path):
    with byoc.load(path, devices=devices_of(case_of(path))) as model:
        for run, feeds in enumerate(CASES[case_of(path)].runs):
            assert_as_recorded(model.run(feeds), path, run)


@each(path for path in ARTIFACTS if not runs_here(path))
def test_one_for_another_architecture_opens_whole_and_is_refused_for_that_alone(path):
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read("manifest.json"))
        modules = {archive.read(f"modules/{n}") for n in range(len(manifest["modules"]))}
        constants = {
            name: archive.read(f"constants/{entry['blob']}")
            for name, entry in manifest["constants"].items()
        }
    artifact = read_artifact(path)
    assert {module.data for module in artifact.modules} == modules
    assert {name: data.tobytes() for name, data in artifact.constants.bind({}).items()} == constants
    with pytest.raises(byoc.ByocError, match=f"(for|with) {path.suffixes[0][1:]}"):
        byoc.load(path)


@each(runnable("graph", "vm", "aot", "debug"))
def test_its_weights_can_be_replaced_unless_they_were_baked(path):
    with byoc.load(path, constants={"w": np.zeros((48, 5), np.float32)}) as model:
        (y,) = model.run({"x": ramp(2, 2, 4, 4)})
    np.testing.assert_allclose(y, [np.exp(ramp(5)) / np.exp(ramp(5)).sum()] * 2, rtol=1e-5)
    with pytest.raises(byoc.OptionError, match="'k'"):
        byoc.load(path, constants={"k": ramp(3, 2, 3, 3)})


@each(runnable("debug"))
def test_its_trace_has_the_models_names(path):
    with byoc.load(path) as model:
        trace = model.trace(CASES["debug"].runs[0])
    assert_as_recorded(trace.outputs, path, 0)
    np.testing.assert_array_equal(trace.tensors["r"], np.maximum(trace.tensors["c"], 0))
    assert {"conv", "matmul"} <= {origin.node for call in trace.calls for origin in call.origins}


@each(runnable("sizes_from_data"))
def test_it_still_checks_its_inputs(path):
    with byoc.load(path) as model, pytest.raises(byoc.InputError, match="n is 3 and m is 4"):
        model.run({"x": ramp(3), "limit": ramp(4)})


@each(sorted(HERE.glob("*/*.plan.json")))
def test_a_plan_places_each_node_as_it_says_and_fixes_the_shapes(path):
    parts = json.loads(path.read_text())["parts"]
    artifact = byoc.partition_and_build(network("n"), plan=path)
    placed = {node: region.target for region in artifact.report.regions for node in region.nodes}
    assert placed == {node: target for part in parts for node, target in part["nodes"].items()}
    with byoc.load(artifact) as model:
        assert tuple(model.inputs[0].shape) == (2, 2, 4, 4)
        assert_as_recorded(model.run(CASES["llvm"].runs[0]), path.with_name("llvm"), 0)
