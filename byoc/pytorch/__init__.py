"""The backend of `torch.compile`.

Dynamo captures a graph, and AOTAutograd makes it functional: it applies the mutations of inputs and
rebuilds the aliases among outputs. What is left goes through PyTorch's ONNX exporter to a build.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd

from byoc.driver import configure
from byoc.pytorch.decompositions import DECOMPOSITIONS
from byoc.pytorch.graph import CompiledGraph
from core_ir.errors import OptionError, UnsupportedError


def compile_graph(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile a graph for inference. `options` are those of `partition_and_build`."""
    if mode is not None:
        raise OptionError(f"byoc has no mode {mode!r}: pass options= instead")
    configure(**(options := dict(options or {})))
    tensors = [x for x in example_inputs if isinstance(x, torch.Tensor)]
    for tensor in (tensor for tensor in tensors if tensor.device.type != "cpu"):
        raise UnsupportedError(
            f"byoc takes tensors on the CPU, not on {tensor.device}: choose devices with targets="
        )
    functionalise = aot_autograd(
        fw_compiler=partial(CompiledGraph, options=options),
        bw_compiler=lambda *_: _refuse_training,
        decompositions=DECOMPOSITIONS,
    )
    with torch.no_grad():
        compiled = functionalise(graph, example_inputs)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return partial(_WithoutGradient.apply, compiled)
    return compiled  # type: ignore[no-any-return]


def _refuse_training(*_: object) -> NoReturn:
    raise UnsupportedError("byoc compiles for inference, and cannot train: it has no backward pass")


class _WithoutGradient(torch.autograd.Function):  # type: ignore[misc]
    """Runs a graph where autograd is on, so that `backward` fails and does not skip it."""

    @staticmethod
    def forward(_: object, compiled: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
        return tuple(compiled(*arguments))

    backward = staticmethod(_refuse_training)
