"""What oneDNN takes: float32 products with their epilogues, pools, normalisations, arithmetic."""

from collections.abc import Callable, Sequence

from byoc.backend import Backend, Reject, Rule, Verdict
from byoc.codegen import to_json
from byoc.generated import Generated
from byoc_dnnl.library import ACTIVATIONS, BINARY, POOLS, SOFTMAX, why_missing
from core_ir.graph import IRModule
from core_ir.pattern import Match, Pattern, const, either, maybe, op, optional, value

_MAX_RANK = 5


class DnnlBackend(Backend):
    """Convolutions, matrix products, pooling, normalisations and arithmetic, on oneDNN."""

    name = "dnnl"

    @classmethod
    def unavailable(cls) -> str | None:
        return why_missing()

    def rules(self) -> Sequence[Rule]:
        x, w, bias = value("x"), value("w"), optional(value("bias"))
        product = maybe("Add", op("MatMul", x, w), const("bias", rank=1))
        return [
            _rule("convolution", _with_epilogue(op("Conv", x, w, bias)), _residual_fits),
            _rule("matmul", _with_epilogue(product), _matmul_fits),
            _rule("inner_product", _with_epilogue(op("Gemm", x, w, bias)), _gemm_fits),
            _rule("pool", either(*(op(name, x) for name in POOLS)), _windows_fit),
            _rule("softmax", either(*(op(name, x) for name in SOFTMAX))),
            _rule("layer_norm", op("LayerNormalization", x, value("scale"), bias), _affine_fits),
            _rule(
                "binary", either(*(op(name, x, value("y")) for name in BINARY)), _only_y_broadcasts
            ),
            _rule("activation", _activated(x)),
        ]

    def codegen(self, module: IRModule) -> Generated:
        return to_json(module, runtime="dnnl")


def _activated(x: Pattern) -> Pattern:
    """The pattern of any activation that oneDNN has, applied to `x`."""
    clip = op("Clip", x, optional(const("low")), optional(const("high")))
    return either(*(op(name, x) for name in ACTIVATIONS), clip)


def _with_epilogue(product: Pattern) -> Pattern:
    total = maybe("Add", product, value("residual"))
    return either(_activated(total), total)


def _rule(name: str, pattern: Pattern, check: Callable[[Match], Verdict] = lambda _: True) -> Rule:
    return Rule(name, pattern, lambda match: _types_fit(match) and check(match))


def _types_fit(match: Match) -> Verdict:
    for tensor in (*match.inputs.values(), match.root.output):
        if tensor.dtype != "float32":
            return Reject(f"it takes float32, not {tensor.dtype}")
        if not tensor.type.is_static or tensor.type.size == 0 or tensor.rank > _MAX_RANK:
            return Reject(f"{tensor.type} is symbolic, empty or of a rank over {_MAX_RANK}")
    return match.root.output.rank > 0 or Reject("its result is a scalar")


def _residual_fits(match: Match) -> Verdict:
    if "residual" not in match or match["residual"].shape == match.nodes[0].output.shape:
        return True
    return Reject("the addend and the product differ in shape")


def _matmul_fits(match: Match) -> Verdict:
    are_matrices = min(match["x"].rank, match["w"].rank) >= 2
    return _addends_fit(match) if are_matrices else Reject("an operand is a vector")


def _addends_fit(match: Match) -> Verdict:
    """Whether the bias is one value for each column, and the residual has the product's shape."""
    row = match.nodes[0].output.shape[-1:]
    if "bias" not in match or match["bias"].shape in (row, (1, *row)):
        return _residual_fits(match)
    return Reject(f"the bias is {match['bias'].type}, not one value for each column")


def _gemm_fits(match: Match) -> Verdict:
    attrs = match.nodes[0].attrs
    is_unscaled = attrs["alpha"] == 1 and (attrs["beta"] == 1 or "bias" not in match)
    return _addends_fit(match) if is_unscaled else Reject("alpha or beta is not 1")


def _windows_fit(match: Match) -> Verdict:
    attrs = match.root.attrs
    if match["x"].rank < 3:
        return Reject("it has no spatial axis")
    if "kernel_shape" not in attrs:
        return True
    if any(dilation != 1 for dilation in attrs["dilations"]):
        return Reject("the window is dilated")
    if any(pad >= taps for pad, taps in zip(attrs["pads"], attrs["kernel_shape"] * 2, strict=True)):
        return Reject("a window may lie wholly in the padding")
    if attrs["ceil_mode"] and attrs.get("count_include_pad"):
        return Reject("it counts the padding, but not what ceil_mode adds to it")
    return True


def _affine_fits(match: Match) -> Verdict:
    normalised = match["x"].shape[match.root.attrs["axis"] :]
    fits = all(operand.shape == normalised for operand in match.root.operands[1:])
    return fits or Reject("the scale or the bias does not have the shape of the normalised axes")


def _only_y_broadcasts(match: Match) -> Verdict:
    return match["x"].shape == match.root.output.shape or Reject("the first operand is broadcast")
