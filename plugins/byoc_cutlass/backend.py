"""The `cutlass` backend: it takes products with their epilogues, and all that can stay on a GPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from byoc.backend import Backend, EachOp, Reject, Rule, Verdict
from byoc.generated import Generated
from byoc_cutlass.instances import EpilogueActivation, Precision
from byoc_cutlass.modules import LARGEST_INT, Arch
from byoc_cutlass.nvrtc import why_missing
from byoc_cutlass.problems import LARGEST_HEAD
from core_ir.dim import proves_at_most
from core_ir.graph import IRModule, Node
from core_ir.loops.ir import Kernel
from core_ir.pattern import Match, Pattern, const, either, maybe, op, optional, value

ATTENTIONS = ("Attention", "GroupQueryAttention")
_FLOATS = ("float32", "float16")
_LARGEST_FILTER = 32
"""CUTLASS keeps one bit of a 32-bit mask for each row and each column of a filter."""
_ACTIVATIONS = {
    "Relu": EpilogueActivation.CLIP,
    "Clip": EpilogueActivation.CLIP,
    "HardSwish": EpilogueActivation.HARD_SWISH,
    "Gelu": EpilogueActivation.GELU_ERF,
    "Swish": EpilogueActivation.SILU,
    "Sigmoid": EpilogueActivation.SILU,
}
_MATMUL = op("MatMul", value("a"), value("b"), name="product", dtype=_FLOATS)
_SCALED = maybe("Mul", _MATMUL, const("scale"))
_CONV = op(
    "Conv",
    *(value("x"), value("w"), optional(value("bias"))),
    name="product",
    dtype=_FLOATS,
    rank=4,
)
_HEADS = value("q"), value("k"), value("v"), optional(value("mask"))
_ATTENTION = either(
    op("Attention", *_HEADS, name="product", dtype=_FLOATS),
    op("GroupQueryAttention", *_HEADS, optional(value("lengths")), name="product", dtype=_FLOATS),
)


class CutlassBackend(Backend):
    """NVIDIA GPUs: CUTLASS for products and convolutions, and generated CUDA for the rest."""

    name = "cutlass"
    device = "cuda"
    takes_symbolic_sizes = True

    @dataclass(frozen=True)
    class Options:
        arch: Arch = "sm_80"
        precision: Precision = "fp32"
        tune: bool = False

    options: Options

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        self.precision = self.options.precision

    @classmethod
    def unavailable(cls) -> str | None:
        return why_missing()

    def rules(self) -> Sequence[Rule | EachOp]:
        return [*RULES, Rule.each_op(_can_generate)]

    def cache_key(self) -> str | None:
        """Tuned tiles are remembered on their own, and may be measured anew."""
        return None if self.options.tune else ""

    def native_launcher(self) -> Kernel:
        from byoc_cutlass.launcher import launcher

        return launcher()

    def codegen(self, module: IRModule) -> Generated:
        from byoc_cutlass.codegen import generate

        return generate(module, self.options.arch, self.options.precision, self.options.tune)


def _can_generate(node: Node) -> Verdict:
    from byoc.lowering.gpu import why_sequential

    reason = why_sequential(node)
    return Reject(reason) if reason else True


def activation_of(match: Match) -> EpilogueActivation:
    found = (_ACTIVATIONS[node.op] for node in match.nodes if node.op in _ACTIVATIONS)
    return next(found, EpilogueActivation.NONE)


def _with_epilogue(product: Pattern) -> Pattern:
    total = maybe("Add", product, value("residual"))
    return either(
        op("Relu", total),
        op("Clip", total, const("low"), const("high")),
        op("HardSwish", total),
        op("Gelu", total, approximate="none"),
        op("Swish", total, alpha=1.0),
        op("Mul", total, op("Sigmoid", total)),
        total,
    )


def _gemm_fits(match: Match) -> Verdict:
    return _is_one_product(match) and _matrices_fit(match) and _epilogue_fits(match)


def _is_one_product(match: Match) -> Verdict:
    """Reject empty operands, and a SiLU whose two mentions of its operand match different nodes."""
    gated = [node for node in match.nodes if node.op == "Sigmoid"]
    if gated and set(match.root.operands) != {gated[0].output, *gated[0].operands}:
        return Reject("it multiplies by the sigmoid of something else")
    if any(tensor.type.size == 0 for tensor in match.inputs.values()):
        return Reject("an operand is empty")
    return True


def _epilogue_fits(match: Match) -> Verdict:
    shape = match["product"].shape
    if "residual" in match and match["residual"].shape != shape:
        return Reject("the addend and the product differ in shape")
    if "scale" in match and (match["scale"].type.size != 1 or match["scale"].rank > len(shape)):
        return Reject("the scale is not one number")
    if any(math.isnan(match.constant(n).data.item()) for n in ("low", "high") if n in match):
        return Reject("a bound is NaN")
    return True


def _matrices_fit(match: Match) -> Verdict:
    shape = match["product"].shape
    if min(match["a"].rank, match["b"].rank) < 2:
        return Reject("an operand is a vector")
    rows = [(*[1] * axes, shape[-1]) for axes in range(len(shape))]
    if "bias" in match and match["bias"].shape not in rows:
        return Reject(f"the bias is {match['bias'].type}, not one value for each column")
    # Attention adds a mask to its scores, with numbers that float16 cannot hold.
    if match["b"].rank > 2 and ("bias" in match or "residual" in match):
        return Reject("a batch of products takes no addend")
    return True


def _keeps_rows(match: Match) -> Verdict:
    """Whether the result's transposition keeps its rows contiguous, with two batch axes at most."""
    perm = match.root.attrs["perm"]
    if len(perm) > 4:
        return Reject("the batch has more than two axes")
    return perm[-1] == len(perm) - 1 or Reject("the transposition moves the last axis")


def _filters_fit(match: Match) -> Verdict:
    filters, groups = match["w"], match.named_nodes["product"].attrs.get("group", 1)
    if groups != 1 and filters.shape[:2] != (groups, 1):
        return Reject("it has groups, and is not depthwise with one filter for each channel")
    is_small = all(proves_at_most(taps, _LARGEST_FILTER) for taps in filters.shape[2:])
    if not (filters.type.is_static and is_small):
        return Reject(f"the filters are {filters.type}: symbolic, or over {_LARGEST_FILTER} wide")
    return True


def _images_fit(match: Match) -> Verdict:
    """Reject a convolution with a tensor of 2 GiB. Symbolic sizes are checked at run time."""
    for tensor in (match["x"], match["w"], match["product"]):
        if proves_at_most(LARGEST_INT + 1, tensor.type.nbytes):
            return Reject(f"{tensor.type} is 2 GiB or more")
    return True


def attention_fits(node: Node) -> Verdict:
    """Whether the template takes an attention: its heads have fixed sizes, which registers hold."""
    _, k, v, *_ = node.operands
    if node.output.dtype not in _FLOATS or any(x.type.size == 0 for x in node.operands):
        return Reject("an operand is empty, or is float64")
    if not all(isinstance(n, int) and n <= LARGEST_HEAD for n in (k.shape[3], v.shape[3])):
        return Reject(f"the size of a head is symbolic, or over {LARGEST_HEAD}")
    return True


def _attention_fits(match: Match) -> Verdict:
    return attention_fits(match.named_nodes["product"]) and (
        "moved" not in match or _keeps_rows(match)
    )


RULES = (
    Rule("gemm", _with_epilogue(maybe("Add", _SCALED, value("bias"))), _gemm_fits),
    Rule(
        "transposed_gemm",
        op("Transpose", _SCALED, name="moved"),
        lambda m: _gemm_fits(m) and _keeps_rows(m),
    ),
    Rule(
        "convolution",
        _with_epilogue(_CONV),
        lambda m: _is_one_product(m) and _filters_fit(m) and _images_fit(m) and _epilogue_fits(m),
    ),
    Rule(
        "attention", either(op("Transpose", _ATTENTION, name="moved"), _ATTENTION), _attention_fits
    ),
)
