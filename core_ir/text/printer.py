"""From a module to its text."""

import base64
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from core_ir.builder import Builder
from core_ir.graph import MAIN, ON_DEVICE, Constant, Function, IRModule, Node, Value
from core_ir.text.literals import attribute_text, element_texts, name_text
from core_ir.types import HOST

_MOST_LITERALS = 16
"""A constant with more elements is written in base64."""


def to_text(module: IRModule, *, elide_constants: bool = False) -> str:
    """Text that `parse` turns into an equal module, unless large constants were elided."""
    constants = {**module.constants, **{c.name: c for c in module.defaults.values()}}
    header = [
        f"const @{name_text(name)}: {constant.type} = {_contents(constant, elide_constants)}"
        for name, constant in constants.items()
        if _as_literal(constant) is None
    ]
    if module.baked:
        header.append(f"baked {', '.join(f'@{name_text(n)}' for n in sorted(module.baked))}")
    if module.output_names:
        header.append(f"outputs {', '.join(map(name_text, module.output_names))}")
    header += [f"state {name_text(a)} = {name_text(b)}" for a, b in module.states.items()]
    functions = [
        _FunctionPrinter(module.defaults if f.name == MAIN else {}).lines("func", f)
        for f in module.functions.values()
    ]
    return "\n\n".join(filter(None, map("\n".join, [header, *functions]))) + "\n"


def _contents(constant: Constant, elide: bool) -> str:
    """A constant's elements as text: a list, one repeated element, base64, or "elided"."""
    data = constant.data
    is_small = data.size <= _MOST_LITERALS
    if elide and not is_small:
        return "elided"
    raw = data.tobytes()
    if is_small and (texts := element_texts(data)) is not None:
        return f"[{', '.join(texts)}]" if data.ndim else texts[0]
    is_uniform = raw == raw[: data.itemsize] * data.size
    if is_uniform and (texts := element_texts(data.flat[:1])):
        return texts[0]
    return f"base64 {_encoded(raw)}"


def _encoded(data: bytes) -> str:
    return f'"{base64.b64encode(data).decode()}"'


def _as_literal(constant: Constant) -> str | None:
    """The spelling `float32(0.5)`, for a scalar that is named after its contents."""
    data, dtype = constant.data, constant.dtype
    is_literal = data.ndim == 0 and constant.name == Builder().scalar(data.item(), dtype).name
    return f"{dtype}({texts[0]})" if is_literal and (texts := element_texts(data)) else None


class _FunctionPrinter:
    def __init__(self, defaults: Mapping[str, Constant]) -> None:
        self._defaults = defaults
        self._labels: dict[Value, str] = {}
        self._namesakes: Counter[str] = Counter()

    def lines(self, keyword: str, function: Function) -> Iterator[str]:
        params = ", ".join(map(self._param, function.params))
        yield f"{keyword} {name_text(function.name)}({params}){_placement(function.target)} {{"
        for node in function.nodes:
            yield f"  {self._node(node)}"
            for body in node.bodies:
                yield from (f"    {line}" for line in _FunctionPrinter({}).lines("body", body))
        yield f"  return {', '.join(self._uses(function.results))}".rstrip()
        yield "}"

    def _param(self, param: Value) -> str:
        default = self._defaults.get(param.name)
        return self._definition(param) + (f" = {self._use(default)}" if default else "")

    def _node(self, node: Node) -> str:
        attrs = [f"{name_text(name)}={attribute_text(value)}" for name, value in node.attrs.items()]
        call = f"{name_text(node.op)}({', '.join([*self._uses(node.inputs), *attrs])})"
        heads = f"{', '.join(map(self._definition, node.outputs))} = " if node.outputs else ""
        text = heads + call + _placement(node.target)
        if node.origins:
            origins = (f"{name_text(o.op)} {json.dumps(o.node)}" for o in node.origins)
            text += f" from {', '.join(origins)}"
        if node.foreign:
            text += f" opaque {json.dumps(node.foreign.reason)} {_encoded(node.foreign.proto)}"
        return text

    def _definition(self, value: Value) -> str:
        device = "" if value.device == HOST else f" {ON_DEVICE} {name_text(value.device)}"
        return f"{self._use(value)}: {value.type}{device}"

    def _uses(self, values: Iterable[Value | None]) -> list[str]:
        return [self._use(value) if value else "_" for value in values]

    def _use(self, value: Value) -> str:
        if isinstance(value, Constant):
            return _as_literal(value) or f"@{name_text(value.name)}"
        if value not in self._labels:
            earlier = self._namesakes[value.name]
            self._namesakes[value.name] += 1
            self._labels[value] = f"%{name_text(value.name)}" + (f"~{earlier}" if earlier else "")
        return self._labels[value]


def _placement(target: str | None) -> str:
    return "" if target is None else f" on {name_text(target)}"
