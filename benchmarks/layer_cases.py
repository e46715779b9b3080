"""Common layers in ONNX's text syntax, with seeded inputs and weights, for `layers.py`.

An input is written as `float[b=1,64,h=56,w=56] x`. A named size is the one that may be left open.
"""

import re
from dataclasses import dataclass

import numpy as np
import onnx
from networks import seeded

IMAGE = "float[b=1,64,h=56,w=56] x"
SMALL_IMAGE = "float[b=1,256,h=20,w=20] x"
PHOTO = "float[b=1,3,h=224,w=224] x"
BYTES = "uint8[b=1,64,h=56,w=56] x"
TOKENS = "float[b=1,t=256,768] x"
SOUND = "float[b=1,128,t=2000] x"
MATRIX = "float[m=1024,n=1024] x"
VECTOR = "float[n=200000] x"
_TYPES = {"float": "f4", "float16": "f2", "double": "f8", "bool": "?"}
_INPUT = re.compile(r"(\w+)\[(.*?)\] (\w+)")
_INDICES = 50
"""Seeded int32 and int64 inputs lie below this."""


@dataclass(frozen=True)
class Layer:
    inputs: str
    body: str
    constants: dict
    """A tuple is the shape of seeded float weights."""

    def model(self, is_open):
        inputs = re.sub(r"(\w+)=(\d+)", r"\1" if is_open else r"\2", self.inputs)
        header = '<ir_version: 10, opset_import: ["": 23]>'
        model = onnx.parser.parse_model(f"{header} g ({inputs}) => (y) {{ {self.body} }}")
        for name, value in self.constants.items():
            array = seeded(name, value, 0.1) if isinstance(value, tuple) else np.asarray(value)
            array = array.astype("f4") if array.dtype == float else array
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return onnx.shape_inference.infer_shapes(model)

    def feeds(self):
        return {
            name: noise(name, [int(size.split("=")[-1]) for size in sizes.split(",")], dtype)
            for dtype, sizes, name in _INPUT.findall(self.inputs)
        }


def noise(name, shape, dtype):
    dtype, normal = np.dtype(_TYPES.get(dtype, dtype)), seeded(name, shape)
    if dtype.kind in "fb":
        return normal > 0 if dtype.kind == "b" else normal.astype(dtype)
    levels = (normal * 20).astype(np.int64)
    return (levels % _INDICES if dtype.itemsize > 1 else levels + 128 * (dtype.kind == "u")).astype(
        dtype
    )


LAYERS = {}


def layer(name, inputs, body, /, **constants):
    LAYERS[name] = Layer(inputs, body, constants)


def window(size, stride=1, rank=2):
    pads = [(size - 1) // 2] * 2 * rank
    return f"kernel_shape={[size] * rank}, strides={[stride] * rank}, pads={pads}"


# Elementwise
ACTIVATIONS = "Relu LeakyRelu Elu Selu Celu Sigmoid Tanh Softplus Softsign Mish Gelu HardSwish"
FUNCTIONS = "Erf Exp Sin Cos Tan Atan Sinh Cosh Asinh Round Sign"
for op in (*ACTIVATIONS.split(), *FUNCTIONS.split()):
    layer(op.lower(), VECTOR, f"y = {op}(x)")
for op in ("Log", "Sqrt", "Reciprocal", "Acosh"):
    layer(op.lower(), VECTOR, f"a = Abs(x)  p = Add(a, one)  y = {op}(p)", one=1.0)
for op in ("Asin", "Acos", "Atanh"):
    layer(op.lower(), VECTOR, f"s = Softsign(x)  y = {op}(s)")
layer("pow", VECTOR, "a = Abs(x)  y = Pow(a, p)", p=0.3)
layer("cube", VECTOR, "y = Pow(x, p)", p=3.0)
layer("fmod", VECTOR, "y = Mod<fmod=1>(x, p)", p=0.3)
layer("integer_division", "int64[n=200000] x", "y = Div(x, d)", d=7)
layer("half_sigmoid", "float16[n=200000] x", "y = Sigmoid(x)")
layer("double_exp", "double[n=200000] x", "y = Exp(x)")
layer("prelu", IMAGE, "y = PRelu(x, s)", s=(64, 1, 1))
layer("masked_fill", f"{MATRIX}, bool[n=1024] keep", "y = Where(keep, x, low)", low=-1e4)
layer("outer_sum", "float[m=1000,1] x, float[1,n=300] z", "y = Add(x, z)")
layer("scale_of_three", "float[n=100000,3] x", "y = Mul(x, s)", s=(3,))
layer("swiglu", TOKENS, "a, c = Split<axis=2, num_outputs=2>(x) s = Sigmoid(a) y = Mul(s, c)")
layer(
    "photo_to_floats",
    "uint8[b=1,h=480,w=640,3] x",
    "f = Cast<to=1>(x)  t = Transpose<perm=[0,3,1,2]>(f)  y = Sub(t, m)",
    m=(3, 1, 1),
)

# Moving elements
layer("transpose", MATRIX, "y = Transpose(x)")
layer("to_channels_last", IMAGE, "y = Transpose<perm=[0,2,3,1]>(x)")
layer("to_channels_first", "float[b=1,h=56,w=56,64] x", "y = Transpose<perm=[0,3,1,2]>(x)")
layer("photo_to_channels_last", PHOTO, "y = Transpose<perm=[0,2,3,1]>(x)")
layer("transpose_bytes", BYTES, "y = Transpose<perm=[0,2,3,1]>(x)")
layer("channel_shuffle", "float[b=1,2,58,h=28,w=28] x", "y = Transpose<perm=[0,2,1,3,4]>(x)")
layer("detection_head", "float[b=1,3,85,h=40,w=40] x", "y = Transpose<perm=[0,1,3,4,2]>(x)")
layer("split_heads", "float[b=1,t=256,12,64] x", "y = Transpose<perm=[0,2,1,3]>(x)")
layer("pixel_shuffle", IMAGE, 'y = DepthToSpace<blocksize=2, mode="CRD">(x)')
layer("space_to_depth", IMAGE, "y = SpaceToDepth<blocksize=2>(x)")
for mode in ("constant", "reflect", "edge", "wrap"):
    layer(f"pad_{mode}", IMAGE, f'y = Pad<mode="{mode}">(x, p)', p=[0, 0, 2, 2] * 2)
layer("pad_sound", SOUND, 'y = Pad<mode="reflect">(x, p)', p=[0, 0, 6, 0, 0, 0])
layer("pad_wave", "float[b=1,n=160000] x", 'y = Pad<mode="reflect">(x, p)', p=[0, 200] * 2)
layer(
    "every_other", IMAGE, "y = Slice(x, s, e, a, two)", s=[0, 0], e=[999] * 2, a=[2, 3], two=[2, 2]
)
layer("flip", IMAGE, "y = Slice(x, s, e, s, s)", s=[-1], e=[-9999])
layer("concat_channels", IMAGE, "r = Relu(x)  y = Concat<axis=1>(x, r)")
layer("concat_last", "float[n=50000,2] x", "r = Relu(x)  y = Concat<axis=1>(x, r)")
layer("tile", "float[m=100,n=100] x", "y = Tile(x, r)", r=[4, 8])
layer("embedding", "int64[b=4,t=128] x", "y = Gather(w, x)", w=(100, 768))
layer("gather_columns", f"{MATRIX}, int64[k=300] i", "y = Gather<axis=1>(x, i)")
layer("gather_elements", f"{MATRIX}, int64[m=1024,k=100] i", "y = GatherElements<axis=1>(x, i)")
layer("gather_nd", f"{IMAGE}, int64[b=1,k=300,2] i", "y = GatherND<batch_dims=1>(x, i)")
layer(
    "scatter_add",
    "float[n=1000,64] x, int64[k=4000,64] i, float[k=4000,64] u",
    'y = ScatterElements<reduction="add">(x, i, u)',
)
layer("scatter_rows", f"{MATRIX}, float[2,n=1024] u", "y = ScatterND(x, i, u)", i=[[3], [7]])
layer("one_hot", "int64[n=2000] x", "y = OneHot(x, d, v)", d=_INDICES, v=[0.0, 1.0])
layer("triangle", MATRIX, "y = Trilu(x)")

# Reductions and normalisations
for op in ("Sum", "Max", "L2", "LogSumExp"):
    for name, axes in (("rows", [0]), ("columns", [1]), ("all", [0, 1])):
        layer(f"{op.lower()}_of_{name}", MATRIX, f"y = Reduce{op}(x, a)", a=axes)
layer("mean_of_channels", IMAGE, "y = ReduceMean(x, a)", a=[1])
layer("mean_of_tokens", TOKENS, "y = ReduceMean(x, a)", a=[1])
layer("sum_of_three", "float[n=100000,3] x", "y = ReduceSum(x, a)", a=[1])
layer("mean_of_points", "float[n=100000,3] x", "y = ReduceMean(x, a)", a=[0])
layer("sum_of_narrow_rows", "float[n=20000,48] x", "y = ReduceSum(x, a)", a=[0])
layer("sum_of_frames", "float[t=8,64,h=56,w=56] x", "y = ReduceSum(x, a)", a=[0])
layer("argmax_of_logits", "float[b=4,32000] x", "y = ArgMax<axis=1>(x)")
layer("argmax_of_channels", IMAGE, "y = ArgMax<axis=1>(x)")
layer("top_k", "float[b=4,32000] x", "y, i = TopK(x, k)", k=[40])
layer("sort", "float[n=8400] x", "y, i = TopK(x, k)", k=[300])
layer("cumsum", MATRIX, "y = CumSum(x, a)", a=1)
layer("cumsum_of_rows", MATRIX, "y = CumSum(x, a)", a=0)
layer("non_zero", "bool[m=300,n=300] x", "y = NonZero(x)")
layer("softmax", MATRIX, "y = Softmax(x)")
layer("softmax_of_channels", IMAGE, "y = Softmax<axis=1>(x)")
layer("softmax_of_two", "float[n=50000,2] x", "y = Softmax(x)")
layer("log_softmax", "float[b=4,32000] x", "y = LogSoftmax(x)")
layer("layer_norm", TOKENS, "y = LayerNormalization(x, g, g)", g=(768,))
layer("rms_norm", TOKENS, "y = RMSNormalization(x, g)", g=(768,))
layer("batch_norm", IMAGE, "y = BatchNormalization(x, g, g, g, v)", g=(64,), v=[2.0] * 64)
layer("instance_norm", IMAGE, "y = InstanceNormalization(x, g, g)", g=(64,))
layer("group_norm", IMAGE, "y = GroupNormalization<num_groups=8>(x, g, g)", g=(64,))
layer("l2_norm", TOKENS, "y = LpNormalization(x)")
layer("lrn", IMAGE, "y = LRN<size=5>(x)")

# Pools and resampling, alone and between two convolutions, where channels lie last
WINDOWS = {
    "max_pool_2": f"MaxPool<{window(2, 2)}>(x)",
    "max_pool_3": f"MaxPool<{window(3, 2)}>(x)",
    "max_pool_9": f"MaxPool<{window(9)}>(x)",
    "average_pool_2": f"AveragePool<{window(2, 2)}>(x)",
    "average_pool_3": f"AveragePool<{window(3)}>(x)",
    "global_average_pool": "GlobalAveragePool(x)",
    "depthwise_3": f"Conv<{window(3)}, group=64>(x, d3)",
    "depthwise_5_strided": f"Conv<{window(5, 2)}, group=64>(x, d5)",
    "resize_nearest": "Resize(x, , twice)",
    "resize_linear": 'Resize<mode="linear">(x, , twice)',
    "resize_cubic": 'Resize<mode="cubic">(x, , twice)',
}
OPERANDS = {"d3": (64, 1, 3, 3), "d5": (64, 1, 5, 5), "twice": [1.0, 1.0, 2.0, 2.0], "g": (64,)}
for name, call in WINDOWS.items():
    layer(name, IMAGE, f"y = {call}", **OPERANDS)
for name, call in {
    **WINDOWS,
    "instance_norm": "InstanceNormalization(x, g, g)",
    "group_norm": "GroupNormalization<num_groups=8>(x, g, g)",
    "reflection": 'Pad<mode="reflect">(x, p)',
}.items():
    body = f"c = Conv(x, w)  m = {call.replace('(x', '(c')}  y = Conv(m, w)"
    layer(f"inner_{name}", IMAGE, body, w=(64, 64, 1, 1), p=[0, 0, 1, 1] * 2, **OPERANDS)
layer(
    "inner_group_norm_from_pytorch",
    IMAGE,
    """c = Conv(x, w)  r = Reshape(c, groups)  n = InstanceNormalization(r, g, g)
    s = Shape(c)  u = Reshape(n, s)  y = Conv(u, w)""",
    w=(64, 64, 1, 1),
    groups=[0, 32, -1],
    g=(32,),
)
layer("max_pool_3d", "float[b=1,32,d=16,h=28,w=28] x", f"y = MaxPool<{window(3, 2, 3)}>(x)")
layer(
    "average_pool_5_strided", SMALL_IMAGE, "y = AveragePool<kernel_shape=[5,5], strides=[5,5]>(x)"
)
layer("moving_average", SOUND, f"y = AveragePool<{window(25, 1, 1)}>(x)")
layer("max_pool_1d", SOUND, f"y = MaxPool<{window(3, 2, 1)}>(x)")
layer("shrink_photo", PHOTO, 'y = Resize<mode="linear">(x, , , s)', s=[1, 3, 160, 160])
layer("grid_sample", f"{IMAGE}, float[b=1,h=56,w=56,2] g", "y = GridSample(x, g)")

# Products and convolutions
layer("dense", TOKENS, "y = MatMul(x, w)", w=(768, 768))
layer("dense_one_row", "float[b=1,1024] x", "y = Gemm<transB=1>(x, w)", w=(1000, 1024))
layer("dense_three_rows", "float[b=3,1024] x", "y = MatMul(x, w)", w=(1024, 1000))
layer("dense_to_one", TOKENS, "y = MatMul(x, w)", w=(768, 1))
layer("weights_first", "float[256,n=300] x", "y = MatMul(w, x)", w=(256, 256))
layer("matrix_by_vector", f"{MATRIX}, float[n=1024] v", "y = MatMul(x, v)")
layer("vector_by_matrix", f"{MATRIX}, float[m=1024] v", "y = MatMul(v, x)")
layer("gram_matrix", "float[m=64,n=3000] x", "y = Gemm<transB=1>(x, x)")
layer("small_matrices", "float[b=5000,4,4] x", "y = MatMul(x, x)")
for name, queries, keys in (("", 384, 384), ("_one_query", 1, 1024), ("_four_queries", 4, 1024)):
    past = f"float[b=1,8,n={keys},64]"
    inputs = f"float[b=1,8,m={queries},64] q, {past} k, {past} v"
    layer(f"attention{name}", inputs, "y = Attention(q, k, v)")
layer(
    "attention_grouped_one_query",
    "float[b=1,16,m=1,64] q, float[b=1,4,n=1024,64] k, float[b=1,4,n=1024,64] v",
    "y = Attention(q, k, v)",
)
layer("attention_causal", "float[b=1,8,t=512,64] q", "y = Attention<is_causal=1>(q, q, q)")
layer("conv_stem", PHOTO, f"y = Conv<{window(7, 2)}>(x, w)", w=(64, 3, 7, 7))
layer("conv_patches", PHOTO, "y = Conv<strides=[16,16]>(x, w)", w=(192, 3, 16, 16))
layer("conv_1", SMALL_IMAGE, "y = Conv(x, w)", w=(256, 256, 1, 1))
layer("conv_3", IMAGE, f"y = Conv<{window(3)}>(x, w)", w=(64, 64, 3, 3))
layer("conv_3_strided", IMAGE, f"y = Conv<{window(3, 2)}>(x, w)", w=(128, 64, 3, 3))
layer("conv_dilated", IMAGE, "y = Conv<dilations=[2,2], pads=[2,2,2,2]>(x, w)", w=(32, 64, 3, 3))
layer("conv_grouped", IMAGE, f"y = Conv<{window(3)}, group=16>(x, w)", w=(64, 4, 3, 3))
layer("conv_to_three", IMAGE, f"y = Conv<{window(3)}>(x, w)", w=(3, 64, 3, 3))
layer("conv_to_one", IMAGE, f"y = Conv<{window(3)}>(x, w)", w=(1, 64, 3, 3))
layer("blur", PHOTO, f"y = Conv<{window(5)}, group=3>(x, w)", w=(3, 1, 5, 5))
layer("conv_1d", SOUND, f"y = Conv<{window(3, 1, 1)}>(x, w)", w=(128, 128, 3))
layer("depthwise_1d", SOUND, f"y = Conv<{window(31, 1, 1)}, group=128>(x, w)", w=(128, 1, 31))
layer("conv_3d", "float[b=1,16,d=8,h=24,w=24] x", "y = Conv(x, w)", w=(32, 16, 3, 3, 3))
layer("deconv_2", IMAGE, "y = ConvTranspose<strides=[2,2]>(x, w)", w=(64, 32, 2, 2))
layer("deconv_4", IMAGE, f"y = ConvTranspose<{window(4, 2)}>(x, w)", w=(64, 32, 4, 4))
layer("deconv_1d", SOUND, "y = ConvTranspose<strides=[8], pads=[4,4]>(x, w)", w=(128, 16, 16))
for op, gates in (("LSTM", 4), ("GRU", 3)):
    weights = {"w": (1, gates * 128, 80), "r": (1, gates * 128, 128)}
    for name, batch in (("", 1), ("_batch", 8)):
        body = f"y = {op}<hidden_size=128>(x, w, r)"
        layer(op.lower() + name, f"float[t=100,b={batch},80] x", body, **weights)

# Spectra
for length in (4096, 1000, 1031):
    layer(f"dft_{length}", f"float[b=4,n={length},1] x", "y = DFT<onesided=1>(x)")
for length in (512, 400):
    layer(f"stft_{length}", "float[b=1,n=48000,1] x", "y = STFT(x, hop, w)", hop=160, w=(length,))

# Integers
LEVELS = {"s": 0.05, "t": 4.0, "z": np.uint8(128), "wz": np.uint8(120), "zero": np.int8(0)}
for name, shape, attrs in (("conv", (64, 64, 3, 3), ""), ("depthwise", (64, 1, 3, 3), ",group=64")):
    for suffix, dtype, zero in (("", "int8", "zero"), ("_zero_point", "uint8", "wz")):
        body = f"y = QLinearConv<{window(3)}{attrs}>(x, s, z, w, s, {zero}, t, z)"
        layer(f"quantised_{name}{suffix}", BYTES, body, w=noise("w", shape, dtype) // 2, **LEVELS)
layer(
    "dynamically_quantised_depthwise",
    IMAGE,
    f"q, _, at = DynamicQuantizeLinear(x)  y = ConvInteger<{window(3)}, group=64>(q, w, at, wz)",
    w=noise("w", (64, 1, 3, 3), "uint8"),
    **LEVELS,
)
layer(
    "dequantised_conv",
    "uint8[b=1,256,h=7,w=7] x",
    f"a = DequantizeLinear(x, s, z)  d = DequantizeLinear(w, s)  y = Conv<{window(3)}>(a, d)",
    w=noise("w", (256, 256, 3, 3), "int8"),
    **LEVELS,
)
BYTE_WEIGHTS = {"w": noise("w", (768, 768), "int8") // 2, **LEVELS}
layer("quantise", IMAGE, "y = QuantizeLinear(x, s, z)", **LEVELS)
layer("quantised_max_pool", BYTES, f"y = MaxPool<{window(3, 2)}>(x)")
layer(
    "dynamically_quantised",
    TOKENS,
    "q, scale, at = DynamicQuantizeLinear(x)  y = MatMulInteger(q, w, at)",
    **BYTE_WEIGHTS,
)
for name, rows in (("", 128), ("_one_row", 1)):
    product = "d = DequantizeLinear(w, s)  y = MatMul(a, d)"
    layer(f"byte_weights{name}", f"float[m={rows},768] a", product, **BYTE_WEIGHTS)
    body = f"a = DequantizeLinear(x, s, z)  {product}"
    layer(f"dequantised_product{name}", f"uint8[m={rows},768] x", body, **BYTE_WEIGHTS)
