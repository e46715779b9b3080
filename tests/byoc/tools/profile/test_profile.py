import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import byoc
from byoc.cli import main
from core_ir.text import parse
from json_runtime.format.program import Call
from support.backends import TextRuntime, backend, only, registered
from support.onnx_cases import parse_onnx
from support.recording_device import recording

pytestmark = pytest.mark.filterwarnings("ignore::byoc.ByocWarning")

NEGATED = "func main(%x: float32[n]) {\n %a = Neg(%x)\n %y = Exp(%a)\n return %y\n}"


def two_layers():
    weights = np.ones((8, 8), np.float32)
    return parse_onnx(
        """(float[n,8] x) => (float[n,8] y) {
            [first] a = MatMul(x, v)
            [relu] b = Relu(a)
            [second] y = MatMul(b, w)
        }""",
        v=weights,
        w=2 * weights,
    )


def kernels(result):
    return [step for step in result.steps if step.kind == "kernel"]


@pytest.mark.parametrize("executor", ["graph", "aot"])
def test_the_kernels_are_those_of_a_normal_build(executor):
    options = {"shapes": {"x": (4, 8)}, "executor": executor}
    result = byoc.profile(two_layers(), runs=3, **options)
    program = byoc.partition_and_build(two_layers(), **options).program
    calls = [each.symbol for each in program.instructions if isinstance(each, Call)]
    assert [kernel.name for kernel in kernels(result)] == calls
    assert [kernel.nodes for kernel in kernels(result)] == [["first", "relu"], ["second"]]
    assert [kernel.operations for kernel in kernels(result)] == [512 + 32, 512]
    assert result.executor == executor
    assert sum(result.seconds_by_node.values()) == pytest.approx(result.regions[0].seconds)
    assert result.seconds_by_node["first"] == pytest.approx(16 * result.seconds_by_node["relu"])


def test_open_sizes_count_at_those_of_the_inputs():
    inputs = {"x": np.ones((5, 8), np.float32)}
    assert byoc.profile(two_layers(), inputs=inputs, runs=1).executor == "graph"
    result = byoc.profile(two_layers(), inputs=inputs, runs=1, keep_open=True)
    assert (result.executor, result.regions[0].operations) == ("vm", 5 * (128 + 8 + 128))


def test_the_flags_of_a_build_do_not_bind_the_one_for_the_host(tmp_path):
    with registered(backend("acme")):
        plan = tmp_path / "plan.json"
        options = {"shapes": {"x": (3, 8)}, "require": "acme", "save_plan": plan}
        assert byoc.profile(two_layers(), ["acme"], runs=1, **options).regions[0].host_seconds
        replayed = byoc.profile(two_layers(), plan=plan, runs=1)
        assert byoc.verify(two_layers(), plan=plan).inputs == replayed.inputs
    assert (replayed.inputs["x"].shape, replayed.regions[0].target) == ((3, 8), "acme")


def test_a_branch_under_aot():
    model = parse_onnx(
        """(bool flag, float[4] x) => (float[4] y) {
            y = If(flag) <
                then_branch = t () => (float[4] p) { [taken] p = Neg(x) },
                else_branch = e () => (float[4] q) { [skipped] q = Abs(x) }>
        }"""
    )
    inputs = {"flag": True, "x": np.ones(4, np.float32)}
    result = byoc.profile(model, inputs=inputs, runs=1, executor="aot")
    assert (result.executor, list(result.seconds_by_node)) == ("aot", ["taken"])


def test_a_loop_counts_each_trip_and_a_branch_only_if_taken():
    model = parse_onnx(
        """(int64 trips, bool flag, float[4] x) => (float[4] y) {
            a = Loop(trips, "", x) <body = b (int64 i, bool c, float[4] v) => (bool d, float[4] w) {
                d = Identity(c)
                [twice] w = Add(v, v)
            }>
            y = If(flag) <
                then_branch = t () => (float[4] p) { [taken] p = Neg(a) },
                else_branch = e () => (float[4] q) { [skipped] q = Abs(a) }>
        }"""
    )
    inputs = {"trips": 7, "flag": True, "x": np.ones(4, np.float32)}
    result = byoc.profile(model, inputs=inputs, runs=1)
    (twice,) = (kernel for kernel in kernels(result) if "twice" in kernel.nodes)
    assert (twice.count, twice.operations) == (7, 28)
    assert "taken" in result.seconds_by_node
    assert "skipped" not in result.seconds_by_node


def test_copies_and_hooks_are_charged_to_their_region():
    with recording("npu"):
        result = byoc.profile(parse(NEGATED), ["npu"], shapes={"x": (5,)}, runs=2)
    on_npu, on_host = result.regions
    steps = [(s.name, s.region, s.bytes) for s in result.steps if s.device == "npu"]
    assert steps == [
        ("activate", None, 0),
        ("upload", on_npu.symbol, 20),
        ("open", on_npu.symbol, 0),
        ("npu_Neg", on_npu.symbol, 0),
        ("close", on_npu.symbol, 0),
        ("download", on_npu.symbol, 20),
        ("deactivate", None, 0),
    ]
    assert min(on_npu.copy_seconds, on_npu.hook_seconds, on_npu.host_seconds) > 0
    assert (on_host.copy_seconds, on_host.hook_seconds, on_host.host_seconds) == (0, 0, None)


class Clock:
    """Stands in for the timeline's, and moves only when a kernel says so."""

    now = 0.0

    def runtime(self, **seconds):
        clock = self

        class Runtime(TextRuntime):
            def load(self, module, constants):
                ((symbol, kernel),) = super().load(module, constants).items()

                def slow(buffers, dims):
                    clock.now += seconds[module.runtime]
                    kernel(buffers, dims)

                return {symbol: slow}

        return Runtime


@pytest.mark.parametrize(("seconds", "is_slower"), [(0.003, True), (0.0005, False)])
def test_a_region_that_loses_to_the_host_gets_a_warning(monkeypatch, seconds, is_slower):
    clock = Clock()
    monkeypatch.setattr("json_runtime.execute.timeline.perf_counter", lambda: clock.now)
    runtime = clock.runtime(host=0.002, acme=seconds)
    with registered(backend("host"), backend("acme", only("Neg")), runtime=runtime):
        result = byoc.profile(parse(NEGATED), ["acme"], host="host", runs=1)
    assert result.regions[0].host_seconds == pytest.approx(0.001)
    warning = "Neg 'a' would take 1.000 ms on the host, but the region {} takes 3.000 ms"
    assert result.warnings == [warning.format(result.regions[0].symbol)] * is_slower


def test_the_warning_names_a_region_by_its_product(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("json_runtime.execute.timeline.perf_counter", lambda: clock.now)
    runtime = clock.runtime(host=0.001, acme=0.01)
    with registered(backend("host"), backend("acme"), runtime=runtime):
        (warning,) = byoc.profile(two_layers(), ["acme"], host="host", runs=1).warnings
    assert warning.startswith("MatMul 'first' and 2 more would take")


def test_a_region_that_the_host_lacks_is_not_compared():
    with registered(backend("host", only("Exp")), backend("acme", only("Neg"))):
        result = byoc.profile(parse(NEGATED), ["acme"], host="host", fallback=None, runs=1)
    assert [region.host_seconds for region in result.regions] == [None, None]


def test_the_command_and_its_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.ir").write_text(NEGATED)
    with recording("npu"):
        shown = CliRunner().invoke(main, "profile m.ir -t npu --runs 2 --trace t.json")
        data = json.loads(CliRunner().invoke(main, "profile m.ir -t npu --runs 1 --json").stdout)
    assert shown.exit_code == 0, shown.output
    assert all(word in shown.stdout for word in ("GFLOP/s", "upload", "128 bytes", "deactivate"))
    assert data["seconds_by_node"].keys() == {"a", "y"}
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    slices = [e for e in events if e["ph"] == "X" and tracks[e["tid"]] == "npu"]
    _, region, *inner, _ = slices
    assert [e["name"] for e in inner] == ["upload", "open", "Neg: a", "close", "download"]
    edges = [region["ts"], *(t for e in inner for t in (e["ts"], e["ts"] + e["dur"]))]
    assert [*edges, region["ts"] + region["dur"]] == sorted([*edges, region["ts"] + region["dur"]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runs": 0}, "runs must be"),
        ({"inputs": {"z": [1.0]}}, "no input 'z'"),
        ({"inputs": {"x": np.ones(3)}}, "must be float32"),
        ({"inputs": [1.0]}, "a dict by name"),
        ({"simulate": True}, "has none"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(byoc.ByocError, match=message):
        byoc.profile(parse(NEGATED), **options)
