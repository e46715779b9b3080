"""Reading a model in any of the forms that a build takes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from onnx import ModelProto

from byoc.frontend import import_onnx
from byoc.frontend.files import IR_TEXT, contents_of, format_of, load_model
from byoc.frontend.inputs import read_inputs
from byoc.frontend.queries import NO_BACKENDS, BackendQueries
from byoc.passes import fix_shapes
from core_ir.dim import evaluate, symbols
from core_ir.errors import ModelError, OptionError
from core_ir.graph import DEVICE_COPY, MAIN, ON_DEVICE, IRModule, Value
from core_ir.rewrite import inline_fused, map_functions, rewired
from core_ir.text import parse
from core_ir.verify import verify
from json_runtime.format.program import RANDOM_INPUTS

Source: TypeAlias = str | os.PathLike[str] | ModelProto | IRModule
Shapes: TypeAlias = Mapping[str, Sequence[int]]


def read_model(
    source: Source, shapes: Shapes | None, freeze: bool, queries: BackendQueries = NO_BACKENDS
) -> IRModule:
    """Read a model in any form into an unplaced module, with `shapes` and `freeze` applied."""
    if not isinstance(source, str | os.PathLike | ModelProto | IRModule):
        raise OptionError(
            f"a model is a path, a ModelProto or an IRModule, not {type(source).__name__}"
        )
    if isinstance(source, str | os.PathLike) and format_of(Path(source)) == IR_TEXT:
        source = _parsed(Path(source))
    if not isinstance(source, IRModule):
        return import_onnx(source, shapes, freeze=freeze, queries=queries)
    verify(source)
    module = _unplaced(source)
    module = _frozen(module) if freeze else module
    return fix_shapes(module, shapes) if shapes else module


def with_open_sizes_of_one(path: Path, shapes: Shapes) -> Shapes:
    """Complete `shapes` for every input of a model, taking 1 for each size that stays open."""
    if format_of(path) == IR_TEXT:
        module = read_model(path, shapes, freeze=False)
        params, defaults = module.main.params, set(module.defaults)
    else:
        graph = load_model(path).graph
        defaults = {tensor.name for tensor in graph.initializer}
        inputs = [v for v in graph.input if v.name in shapes or v.name not in defaults]
        params = read_inputs(inputs, {}, shapes).params
    ones = dict.fromkeys(symbols(*(dim for param in params for dim in param.shape)), 1)
    filled = {p.name: [evaluate(dim, ones) for dim in p.shape] for p in params}
    return {name: shape for name, shape in filled.items() if name not in defaults} | dict(shapes)


def _parsed(path: Path) -> IRModule:
    data = contents_of(path)
    try:
        return parse(data.decode("utf-8-sig"))
    except (ModelError, UnicodeDecodeError) as error:
        raise ModelError(f"{path}: {error}") from None


def _unplaced(module: IRModule) -> IRModule:
    if list(module.functions) != [MAIN] or any(node.target for node in module.main.all_nodes):
        raise ModelError(
            f"a model in the IR must be the one function {MAIN!r}, with no node placed yet"
        )
    for node in module.main.all_nodes:
        if node.op == DEVICE_COPY:
            raise ModelError(f"{node.shown}: a build plans its own copies. Ask with {ON_DEVICE}")
    return map_functions(module, inline_fused)


def _frozen(module: IRModule) -> IRModule:
    """Turn the inputs that have defaults into constants, but for those of random ops."""
    kept = {name: value for name, value in module.defaults.items() if name in RANDOM_INPUTS}
    defaults = {name: value for name, value in module.defaults.items() if name not in kept}
    main = fix_shapes(module, {name: value.data.shape for name, value in defaults.items()}).main
    fixed: dict[Value, Value] = {p: defaults[p.name] for p in main.params if p.name in defaults}
    frozen = replace(
        main,
        params=tuple(param for param in main.params if param not in fixed),
        nodes=tuple(rewired(node, fixed) for node in main.nodes),
        results=tuple(fixed.get(result, result) for result in main.results),
    )
    names = module.output_names or tuple(result.name for result in main.results)
    return replace(module, functions={MAIN: frozen}, output_names=names, defaults=kept)
