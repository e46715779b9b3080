"""Claiming whatever onnxruntime can run. It and onnx are imported only once they are needed."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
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
        """Let onnxruntime optimise the graph and copy the weights: quicker, in more memory."""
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
        modules = []
        constants: dict[str, Array] = {}
        for region in module.regions:
            spec, weights = self._export(region)
            symbols = {region.name: len(region.params) + len(region.results)}
            modules.append(RuntimeModule("ort", spec.to_bytes(), symbols, tuple(weights)))
            constants |= weights
        return Generated(modules, constants)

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
        from byoc_ort.runtime import Session

        if key not in self._verdicts:
            try:
                Session(*self._export(function), threads=1)
                self._verdicts[key] = True
            except UnsupportedError as error:
                self._verdicts[key] = Reject(str(error))
        return self._verdicts[key]

    @cached_property
    def _verdicts(self) -> dict[Hashable, Verdict]:
        return {}

    def _export(self, function: Function) -> tuple[SessionSpec, dict[str, Array]]:
        from byoc.provisional import hidden_sizes, to_onnx
        from byoc_ort.runtime import SessionSpec

        model, weights = to_onnx(function, embed_up_to=1)
        library = self.options.custom_ops and str(Path(self.options.custom_ops).resolve())
        data = model.SerializeToString(deterministic=True)
        sizes = [function.sizes.index(size) for size in hidden_sizes(function)]
        return SessionSpec(data, self.options.repack, library, sizes), weights


def _may_trap(node: Node) -> bool:
    """Whether a node may divide the least integer by -1."""
    if node.op not in ("Div", "Mod") or node.output.dtype not in ("int32", "int64"):
        return False
    divisor = node.operands[1]
    return not isinstance(divisor, Constant) or -1 in divisor.data
