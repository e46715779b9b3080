"""Claiming whatever onnxruntime can run. It and onnx are imported only once they are needed."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from byoc.backend import Backend, EachOp, Reject, Rule, Verdict
from byoc.generated import Generated
from core_ir.errors import UnsupportedError
from core_ir.graph import Constant, Function, IRModule, Node
from core_ir.types import Array
from json_runtime import RuntimeModule

if TYPE_CHECKING:
    from onnx import ModelProto, TypeProto
    from onnxruntime import InferenceSession

    from byoc_ort.runtime import SessionSpec

_FAIL_ON_EMPTY = frozenset(
    {"MatMul", "LayerNormalization", "RMSNormalization", "AveragePool", "LpPool", "MaxPool"}
    | {"GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"}
)
"""These open, and fail only when they run."""


class OrtBackend(Backend):
    """Runs regions in onnxruntime, ops that have no definition included."""

    name = "ort"
    takes_symbolic_sizes = True

    @dataclass(frozen=True)
    class Options:
        repack: bool = False
        """Let onnxruntime optimise the graph, for which it copies all weights: more memory."""
        custom_ops: str | None = None
        """The path of a library of custom ops. The artifact loads it from there too."""

    options: Options

    @classmethod
    def unavailable(cls) -> str | None:
        return None if find_spec("onnxruntime") else "onnxruntime is not installed"

    def rules(self) -> Sequence[EachOp]:
        return [Rule.each_op(self._check_node)]

    def check_region(self, region: Function) -> Verdict:
        """Whether onnxruntime opens the region, in whose one opset a kernel may be missing."""
        return self._opens(region, key=region.name)

    def codegen(self, module: IRModule) -> Generated:
        from byoc_ort.dispatch import parts_of
        from byoc_ort.runtime import Session

        modules = []
        constants: dict[str, Array] = {}
        arities = {r.name: len(r.params) + len(r.results) for r in module.regions}
        for part in parts_of(module.regions):
            spec = replace(self._spec(part.model), entries=part.entries)
            Session(spec, part.weights, threads=1, packs=False)  # to fail now, and not at load
            symbols = {symbol: arities[symbol] for symbol in part.entries}
            modules.append(RuntimeModule("ort", spec.to_bytes(), symbols, tuple(part.weights)))
            constants |= part.weights
        return Generated(modules, constants)

    def result_types(
        self, model: ModelProto, feeds: Mapping[str, Array] | None
    ) -> Mapping[str, TypeProto] | None:
        from byoc_ort.inference import inferred_types, observed_types
        from byoc_ort.runtime import Session

        def open_(model: ModelProto) -> InferenceSession:
            return Session(replace(self._spec(model), repack=False), {}, 1, packs=False).current

        try:
            return (
                inferred_types(model, open_)
                if feeds is None
                else observed_types(open_(model), feeds)
            )
        except UnsupportedError:
            return None

    def cache_key(self) -> None:
        """Ask for no caching: exporting a region takes less time than hashing its weights would."""

    def _check_node(self, node: Node) -> Verdict:
        if node.op in _FAIL_ON_EMPTY and node.operands[0].type.size == 0:
            return Reject("onnxruntime's kernel fails on some empty tensors")
        if _may_trap(node):
            return Reject("onnxruntime ends the process if the least integer is divided by -1")
        params = dict.fromkeys(v for v in node.operands if not isinstance(v, Constant))
        types = tuple(value and value.type for value in node.inputs)
        alone = Function("alone", tuple(params), (node,), node.outputs)
        return self._opens(alone, key=(node.op, types, repr(node.attrs), node.foreign))

    def _opens(self, function: Function, key: Hashable) -> Verdict:
        """Whether onnxruntime opens a function's model, the best test of what kernels it has."""
        from byoc.provisional import to_onnx
        from byoc_ort.runtime import Session

        if key not in self._verdicts:
            try:
                model, weights = to_onnx(function, embed_up_to=1)
                Session(self._spec(model), weights, threads=1, packs=False)
                self._verdicts[key] = True
            except UnsupportedError as error:
                self._verdicts[key] = Reject(str(error))
        return self._verdicts[key]

    @cached_property
    def _verdicts(self) -> dict[Hashable, Verdict]:
        return {}

    def _spec(self, model: ModelProto) -> SessionSpec:
        from byoc_ort.runtime import SessionSpec

        library = self.options.custom_ops and str(Path(self.options.custom_ops).resolve())
        return SessionSpec(
            model.SerializeToString(deterministic=True), self.options.repack, library
        )


def _may_trap(node: Node) -> bool:
    """Whether a node may divide the least integer by -1."""
    if node.op not in ("Div", "Mod") or node.output.dtype not in ("int32", "int64"):
        return False
    divisor = node.operands[1]
    return not isinstance(divisor, Constant) or -1 in divisor.data
