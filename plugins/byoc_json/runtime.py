"""Runs each kernel node with its op's NumPy reference."""

from collections.abc import Callable
from typing import Any

from core_ir.provisional import evaluate_op
from core_ir.types import Array
from json_runtime import JsonRuntime, KernelNode


class ReferenceRuntime(JsonRuntime):
    reentrant = True

    def kernel(self, node: KernelNode) -> Callable[..., Any]:
        return _evaluate


def _evaluate(node: KernelNode, *operands: Array | None) -> list[Array]:
    return evaluate_op(node.name, operands, node.attrs)
