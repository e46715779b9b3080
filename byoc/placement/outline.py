"""Moving each run of nodes with one target into a function of its own: a region."""

from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import groupby

from core_ir.graph import CALL, MAIN, Constant, Function, IRModule, Node, Value
from core_ir.rewrite import inline_fused, map_functions, rewired
from core_ir.structure import structure_digest
from core_ir.types import HOST, DType, TensorType


def outline(module: IRModule, apart: str | None = None) -> IRModule:
    """Move each run into a region, and leave a call. Each node of `apart` is a run by itself."""
    regions: dict[str, Function] = {}
    outlined = map_functions(module, lambda function: _with_calls(function, regions, apart))
    return replace(outlined, functions={MAIN: outlined.main, **regions})


def _with_calls(function: Function, regions: dict[str, Function], apart: str | None) -> Function:
    kept: list[Node] = []
    for (target, _), run in groupby(function.nodes, lambda n: (n.target, n.target == apart and n)):
        if target is None:
            kept += run
            continue
        region, call = region_of(tuple(run), function, target)
        regions[region.name] = region
        kept.append(call)
    return replace(function, nodes=tuple(kept))


def region_of(nodes: Sequence[Node], function: Function, target: str) -> tuple[Function, Node]:
    """Make a region of a run of a function's nodes, and the call that can stand in their place.
    The signatures of regions are derived here and nowhere else."""
    inputs, outputs = boundary(nodes, function, function.returned)
    region = extract("", [(replace(value), value) for value in inputs], nodes, outputs)
    region = replace(region, name=f"{target}_{_digest(region)}", target=target)
    attrs = {"callee": region.name}
    return region, Node(CALL, inputs, outputs, attrs, region.origins, target=target)


def model_of(nodes: Sequence[Node], function: Function) -> IRModule:
    """Some of a function's nodes, in their order, as an unplaced model of its own.

    Its inputs are what they read from outside, and its outputs what is read of them. If they
    depend on symbolic sizes, a last input of no elements has those as its other extents.
    """
    inputs, outputs = boundary(nodes, function, function.returned)
    params = [(Value(f"input{i}", value.type), value) for i, value in enumerate(inputs)]
    main = extract(MAIN, params, nodes, outputs)
    if main.sizes:
        carrier = TensorType(DType.BOOL, (0, *(size.dim for size in main.sizes)))
        main = replace(main, params=(*main.params, Value("sizes", carrier)))
    on_host = {v: replace(v, device=HOST) for v in main.results if v.device != HOST}
    main = replace(
        main,
        nodes=tuple(rewired(node, on_host) for node in main.nodes),
        results=tuple(on_host.get(value, value) for value in main.results),
    )
    names = tuple(f"output{i}" for i in range(len(outputs)))
    return map_functions(IRModule({MAIN: main}, names), inline_fused)


def extract(
    name: str,
    params: Sequence[tuple[Value, Value]],
    nodes: Sequence[Node],
    results: Sequence[Value],
) -> Function:
    """Make a function of copies of `nodes`. Each parameter comes with the value it stands for."""

    def key(value: Value) -> Value | str:
        return value.name if isinstance(value, Constant) else value

    copies = {key(outer): param for param, outer in reversed(params)}
    body = []
    for node in nodes:
        inputs = tuple(value and copies.get(key(value), value) for value in node.inputs)
        outputs = tuple(replace(value) for value in node.outputs)
        copies.update(zip(node.outputs, outputs, strict=True))
        body.append(replace(node, inputs=inputs, outputs=outputs, target=None))
    returned = tuple(copies[value] for value in results)
    return Function(name, tuple(param for param, _ in params), tuple(body), returned)


def boundary(
    nodes: Sequence[Node], function: Function, returned: Container[Value]
) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    """Find the inputs of some nodes, constants apart, and their outputs that others need."""
    members = set(nodes)
    inputs = dict.fromkeys(
        value
        for node in nodes
        for value in node.operands
        if not isinstance(value, Constant) and function.producers.get(value) not in members
    )
    outputs = (
        value
        for node in nodes
        for value in node.outputs
        if value in returned or not members.issuperset(function.readers.get(value, ()))
    )
    return tuple(inputs), tuple(outputs)


def _digest(region: Function) -> str:
    """Digest a region for its name. Constants count by name and type, so weights may change."""
    return structure_digest(region, lambda value: (value.name, str(value.type)))[:12]
