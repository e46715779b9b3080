"""The device pass as text in, text out, and what a user's `on_device` does to a build."""

import random

import numpy as np
import pytest

import byoc
from byoc.placement.devices import plan_devices
from core_ir.builder import Builder
from core_ir.errors import ModelError, UnsupportedError
from core_ir.evaluate import evaluate
from core_ir.graph import IRModule, Value
from core_ir.text import parse, to_text
from core_ir.types import DType, TensorType
from core_ir.verify import verify
from support.backends import backend, build, layout, only, reasons
from support.passes import main
from support.recording_device import recording

pytestmark = pytest.mark.filterwarnings("ignore:the target .* has no code")

DEVICES = {"host": "cpu", "a": "npu", "b": "npu", "g": "gpu"}
F = "float32[2]"


def regions(text, devices=None):
    """An addition for each target that the text calls, as `a(%x, %y)`."""
    used = [target for target in DEVICES if f"= {target}(" in text]
    for target in used:
        text = text.replace(f"= {target}(", f'= call(callee="{target}", ')
    lines = [
        line + "".join(f" on {target}" for target in used if f'callee="{target}"' in line)
        for line in text.splitlines()
    ]
    for target in used:
        t = f"{F} on_device {devices[target]}" if devices else F
        lines.insert(0, f"func {target}(%p: {t}, %q: {t}) on {target} {{")
        lines.insert(1, "%r = Add(%p, %q)\nreturn %r }")
    module = parse("const @w: float32[2] = [1, 2]\n" + "\n".join(lines))
    return IRModule(dict(sorted(module.functions.items(), key=lambda item: item[0] != "main")))


def assert_planned(before, after):
    module, expected = regions(before), regions(after, DEVICES)
    verify(module)
    planned = plan_devices(module, DEVICES)
    verify(planned)
    assert to_text(IRModule(planned.functions)) == to_text(expected)
    assert to_text(plan_devices(planned, DEVICES)) == to_text(planned)
    for condition in (True, False):
        given = {"x": np.array([3, -5], np.float32), "c": np.array(condition)}
        feeds = {param.name: given[param.name] for param in module.main.params}
        np.testing.assert_array_equal(evaluate(planned, feeds), evaluate(module, feeds))


def test_a_value_is_copied_once_to_each_device_and_a_constant_never():
    assert_planned(
        main(
            f"%x: {F}",
            """%w = on_device(@w, device="gpu")
            %s = a(%x, %w)
            %t = b(%s, %x)
            %u = g(%t, %t)
            %v = host(%t, %u)
            %y = b(%v, %s)""",
            "%y, %t, %x, @w",
        ),
        main(
            f"%x: {F}",
            """%x~1 = device_copy(%x, device="npu")
            %s = a(%x~1, @w)
            %t = b(%s, %x~1)
            %t~1 = device_copy(%t, device="cpu")
            %t~2 = device_copy(%t~1, device="gpu")
            %u = g(%t~2, %t~2)
            %u~1 = device_copy(%u, device="cpu")
            %v = host(%t~1, %u~1)
            %v~1 = device_copy(%v, device="npu")
            %y = b(%v~1, %s)
            %y~1 = device_copy(%y, device="cpu")""",
            "%y~1, %t~1, %x, @w",
        ),
    )


def test_a_carried_value_stays_on_its_device_and_a_fixed_one_is_copied_before_the_loop():
    npu = f"{F} on_device npu"
    assert_planned(
        main(
            f"%x: {F}, %c: bool[]",
            f"""%y: {F}, %rows: float32[n, 2] = while(%c, %x, %x, carried=1, binds=[n])
              body trip(%h: {F}, %x: {F}) {{
                %s = a(%h, %x)
                %row = host(%s, %x)
                return bool(false), %s, %row
              }}""",
        ),
        main(
            f"%x: {F}, %c: bool[]",
            f"""%x~1 = device_copy(%x, device="npu")
            %y: {npu}, %rows: float32[n, 2] = while(%c, %x~1, %x~1, %x, carried=1, binds=[n])
              body trip(%h: {npu}, %x: {npu}, %x~1: {F}) {{
                %s = a(%h, %x)
                %s~1 = device_copy(%s, device="cpu")
                %row = host(%s~1, %x~1)
                return bool(false), %s, %row
              }}
            %y~1 = device_copy(%y, device="cpu")""",
            "%y~1",
        ),
    )


def test_a_result_leaves_its_device_only_if_the_branches_disagree():
    npu = f"{F} on_device npu"
    assert_planned(
        main(
            f"%x: {F}, %c: bool[]",
            f"""%s = a(%x, %x)
            %p: {F}, %q: {F} = if(%c, %s, %x)
              body then(%s: {F}, %x: {F}) {{ return %s, %s }}
              body else(%s: {F}, %x: {F}) {{ return @w, %x }}
            %y = host(%p, %q)""",
        ),
        main(
            f"%x: {F}, %c: bool[]",
            f"""%x~1 = device_copy(%x, device="npu")
            %s = a(%x~1, %x~1)
            %s~1 = device_copy(%s, device="cpu")
            %p: {npu}, %q: {F} = if(%c, %s, %s~1, %x)
              body then(%s: {npu}, %s~1: {F}, %x: {F}) {{ return %s, %s~1 }}
              body else(%s: {npu}, %s~1: {F}, %x: {F}) {{ return @w, %x }}
            %p~1 = device_copy(%p, device="cpu")
            %y = host(%p~1, %q)""",
        ),
    )


def test_a_request_that_a_region_contradicts_names_both():
    module = regions(main(f"%x: {F}", '%s = a(%x, %x)\n%y = on_device(%s, device="gpu")'))
    with pytest.raises(
        ModelError, match="of 'y' wants 's' on gpu, but call of 's' gives it on npu"
    ):
        plan_devices(module, DEVICES)


CHAIN = '%a = Neg(%x)\n%b = Abs(%a)\n%kept = on_device(%b, device="{}")\n%y = Neg(%kept)'


def built(model, targets, **options):
    with recording("npu", "gpu"):
        source = parse(model) if isinstance(model, str) else model
        return byoc.partition_and_build(source, targets, **options)


@pytest.mark.parametrize(("device", "target"), [("cpu", "llvm"), ("gpu", "gpu")])
def test_on_device_decides_who_computes_a_value(device, target):
    artifact = built(main(f"%x: {F}", CHAIN.format(device)), ["npu", "gpu"])
    assert layout(artifact) == [("npu", ["Neg"]), (target, ["Abs"]), ("npu", ["Neg"])]
    assert reasons(artifact)["npu", "b"] == f"on_device 'kept' wants 'b' on {device}"


def test_equal_nodes_may_be_put_on_different_devices():
    nodes = '%a = Neg(%x)\n%b = Neg(%x)\n%y = on_device(%a, device="npu")\n'
    text = main(f"%x: {F}", nodes + '%z = on_device(%b, device="cpu")', "%y, %z")
    assert layout(built(text, ["npu"])) == [("npu", ["Neg"]), ("llvm", ["Neg"])]


def test_on_device_through_the_builder_moves_an_input():
    b, x = Builder(), Value("x", TensorType(DType.FLOAT32, (2,)))
    y = b.add("Tanh", b.on_device(x, "npu"))
    report = built(IRModule({"main": b.function("main", [x], [y])}), ["npu"]).report
    assert [(c.source, c.target, c.bytes) for c in report.copies] == [
        ("cpu", "npu", 8),
        ("npu", "cpu", 8),
    ]


@pytest.mark.parametrize(
    ("nodes", "options", "error", "message"),
    [
        (
            CHAIN.format("npu").replace("Neg(%kept)", 'on_device(%kept, device="cpu")'),
            {},
            ModelError,
            "'kept' wants 'b' on npu, but on_device 'y' wants 'b' on cpu",
        ),
        (
            CHAIN.format("npu"),
            {"pin": {"b": "llvm"}},
            byoc.ByocError,
            "cannot pin 'b' to 'llvm': on_device 'kept' wants 'b' on npu",
        ),
        (
            CHAIN.format("npu").replace("Abs", "Tanh"),
            {},
            UnsupportedError,
            r"(?s)Tanh at 'b'.*npu: no rule.*llvm: on_device 'kept' wants 'b' on npu",
        ),
        ('%y = on_device(%x, device="tpu")', {}, byoc.ByocError, "'y' wants 'x' on tpu.*cpu, npu"),
        (
            '%d = device_copy(%x, device="npu")\n%y = device_copy(%d, device="cpu")',
            {},
            ModelError,
            "a build plans its own copies",
        ),
    ],
)
def test_a_request_that_cannot_be_honoured_is_refused(nodes, options, error, message):
    with pytest.raises(error, match=message):
        built(main(f"%x: {F}", nodes), ["npu"], **options)


def test_arithmetic_on_sizes_stays_on_the_host():
    text = main(
        f"%x: {F}, %s: int64[1]",
        """%twice = Add(%s, %s)
        bind_sizes(%twice, binds=[n])
        %y = Tile(%x, repeats=[n])
        %z = Neg(%s)""",
        "%y, %z",
    )
    artifact = build(text, backend("greedy", device="npu"))
    assert sorted(layout(artifact)) == [("greedy", ["Tile", "Neg"]), ("host", ["Add"])]
    assert "stays on the host" in reasons(artifact)["greedy", "twice"]


def test_a_backend_for_fixed_sizes_is_offered_no_other():
    text = main(f"%x: float32[n], %z: {F}", "%y = Neg(%x)\n%v = Neg(%z)", "%y, %v")
    artifact = build(text, backend("fixed", only("Neg"), takes_symbolic_sizes=False))
    assert [(region.target, region.nodes) for region in artifact.report.regions] == [
        ("host", ["y"]),
        ("fixed", ["v"]),
    ]
    assert "depends on the size n" in reasons(artifact)["fixed", "y"]


def random_nodes(rng, values, depth):
    """Lines that add to `values`, and in which %c steers."""
    lines = []
    for _ in range(rng.randint(1, 4)):
        a, b, new = *rng.choices(values, k=2), f"%v{rng.getrandbits(32)}"
        kind = rng.choice(["Add", "Neg", "Abs", "Tanh", *(["if", "while"] if depth else [])])
        inner = ["%p", "%q", "@w"]
        if kind == "if":
            lines.append(f"{new}: {F} = if(%c, {a}, {b}, %c)")
            for name in "then", "else":
                body = random_nodes(rng, scope := list(inner), depth - 1)
                head = f"body {name}(%p: {F}, %q: {F}, %c: bool[])"
                lines.append(f"{head} {{\n{body}\nreturn {rng.choice(scope[-3:])} }}")
        elif kind == "while":
            body = random_nodes(rng, inner, depth - 1)
            lines.append(f"%k{new[1:]}: int64[], {new}: {F} = ")
            lines.append(f"while(bool(true), int64(0), {a}, {b}, %c, carried=2)")
            lines.append(f"body trip(%i: int64[], %p: {F}, %q: {F}, %c: bool[]) {{\n{body}")
            lines.append("%j = Add(%i, int64(1))\n%go = Less(%j, int64(2))")
            lines.append(f"return %go, %j, {rng.choice(inner[-3:])} }}")
        else:
            lines.append(f"{new} = {kind}({a}{f', {b}' if kind == 'Add' else ''})")
        values.append(new)
    return "\n".join(lines)


@pytest.mark.parametrize("seed", range(20))
def test_random_control_flow_runs_across_two_devices(seed):
    values = ["%x", "%x", "@w"]
    nodes = random_nodes(random.Random(seed), values, depth=2)
    header = "const @w: float32[2] = [1, -2]"
    module = parse(main(f"%x: {F}, %c: bool[]", nodes, ", ".join(values[3:]), header))
    with recording("npu", "gpu"):
        artifact = byoc.partition_and_build(module, [byoc.Target("gpu", ops=["Abs"]), "npu"])
        with byoc.load(artifact, threads=1) as model:
            for condition in (True, False):
                feeds = {"x": np.array([0.5, -3], np.float32), "c": np.array(condition)}
                np.testing.assert_allclose(model.run(feeds), evaluate(module, feeds), atol=1e-5)
