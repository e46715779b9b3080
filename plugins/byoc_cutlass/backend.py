"""The `cutlass` backend: it takes products with their epilogues, and all that can stay on a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass

from byoc.backend import Backend, EachOp, Reject, Rule, Verdict
from byoc.generated import Generated
from byoc_cutlass.instances import LARGEST_CONV_BYTES, EpilogueActivation, Precision
from byoc_cutlass.launches import Arch
from byoc_cutlass.nvrtc import why_missing
from core_ir.dim import proves_at_most
from core_ir.graph import IRModule, Node
from core_ir.pattern import Match, Pattern, const, either, maybe, op, optional, value

_FLOATS = ("float32", "float16")
_LARGEST_FILTER = 32
"""CUTLASS keeps one bit of a 32-bit mask for each row and each column of a filter."""
_ACTIVATIONS = {
    "Relu": EpilogueActivation.RELU,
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
    group=1,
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
    filters = match["w"]
    is_small = all(proves_at_most(taps, _LARGEST_FILTER) for taps in filters.shape[2:])
    if not (filters.type.is_static and is_small):
        return Reject(f"the filters are {filters.type}: symbolic, or over {_LARGEST_FILTER} wide")
    return True


def _images_fit(match: Match) -> Verdict:
    """Reject a convolution with a tensor of 2 GiB. Symbolic sizes are checked at run time."""
    for tensor in (match["x"], match["w"], match["product"]):
        if proves_at_most(LARGEST_CONV_BYTES + 1, tensor.type.nbytes):
            return Reject(f"{tensor.type} is 2 GiB or more")
    return True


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
)
