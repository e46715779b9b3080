"""The checks of `gpu.py`. Each takes a bench and a precision, and gives its largest error."""

import runpy
import tempfile
from functools import partial

import numpy as np
import onnx.parser
from harness import largest_error
from networks import as_onnx, convolved, dense, depthwise, encoder, resnet, seeded

import byoc
from byoc.frontend import import_onnx
from core_ir.evaluate import evaluate

WORDS = 50
ATTENDING = """<ir_version: 11, opset_import: ["" : 23]>
main (float[1,10,new,{0}] x, float[1,2,old,{0}] past_k, float[1,2,old,{0}] past_v)
    => (float[] y, float[] next_k, float[] next_v) <int64[3] heads = {{6, 2, 2}}> {{
    q, k, v = Split <axis = 1> (x, heads)
    y, next_k, next_v = Attention <is_causal = 1> (q, k, v, "", past_k, past_v)
}}"""


def ids(*shape):
    return np.random.default_rng(0).integers(0, WORDS, shape)


def small_encoder(length, heads, width):
    sizes = {"layers": 1, "heads": heads, "width": width, "hidden": 2 * width, "words": WORDS}
    return partial(encoder, length=length, **sizes), ids(2, length)


def small_resnet(width):
    return partial(resnet, blocks=(1, 1), width=width, classes=8), seeded("x", (1, 3, 19, 23))


def gated_layer(rows, depth, columns):
    def network(ops, x):
        y = dense(ops, x, "layer", depth, columns)
        return ops.node("Mul", y, ops.node("Sigmoid", y))

    return network, seeded("x", (rows, depth))


def convolution(shape, filters):
    network = partial(convolved, name="conv", inputs=shape[1], outputs=filters, size=3)
    return network, seeded("x", shape)


def depthwise_layer(channels):
    return partial(depthwise, channels=channels), seeded("x", (2, channels, 11, 13))


def squared(ops, x):
    return ops.matmul(x, ops.node("Transpose", x))


def generated_kernels():
    """Make a network of a grouped convolution, a transposition, and long and short rows."""

    def network(ops, x):
        x = ops.node("Conv", x, ops.weight("w", (300, 2, 3, 3), 0.3), group=150)
        x = ops.node("Softmax", ops.node("Transpose", x, perm=(0, 2, 3, 1)))
        return ops.node("Concat", ops.node("Softmax", x, axis=1), x, axis=3)

    return network, seeded("x", (2, 300, 7, 11))


def against_evaluator(network, x, bench, precision, **options):
    """Check three runs on different data: one launches, one makes a graph, one replays it."""
    feeds = [{"x": np.roll(x, n)} for n in range(3)]
    return _error_over(as_onnx(network, x), feeds, bench, precision=precision, **options)


def at_open_sizes(network, names, shapes, bench, precision):
    """Check each of these shapes three times, in one build whose input has named sizes."""
    feeds = [{"x": seeded("x", shape)} for shape in shapes]
    model = as_onnx(network, feeds[0]["x"], names)
    return _error_over(model, feeds * 3, bench, precision=precision)


def with_a_cache(depth, bench, precision):
    """Check causal attention of grouped heads, over a state that grows on the GPU."""
    model, pairs = onnx.parser.parse_model(ATTENDING.format(depth)), []
    module, past = import_onnx(model), [np.zeros((1, 2, 0, depth), np.float32)] * 2
    with bench.load(model, precision=precision, state={"past_*": "next_*"}) as loaded:
        state = loaded.new_state()
        for step, length in enumerate([37, 1, 1] if bench.is_tiny else [37, 1, 700, 1, 1, 3]):
            feeds = {"x": seeded(f"x{step}", (1, 10, length, depth))}
            expected, *past = evaluate(module, feeds | {"past_k": past[0], "past_v": past[1]})
            pairs.append((*loaded.run(feeds, state=state), expected))
    return largest_error(*zip(*pairs, strict=True))


def after_a_wrong_index(bench, precision):
    """Check that a kernel reports an index out of range, and that the next run is right."""
    network, x = small_encoder(16, 2, 32)
    with bench.load(as_onnx(network, x), precision=precision) as loaded:
        expected = loaded.run({"x": x})
        try:
            loaded.run({"x": x + WORDS})
        except byoc.ByocError as error:
            if "out of range" not in str(error):
                raise
            return largest_error(loaded.run({"x": x}), expected)
    return np.inf


def on_another_stream(bench, precision):
    """Check PyTorch's tensors as input and output, while its stream has yet to write the input."""
    torch, (network, x) = bench.torch, gated_layer(300, 72, 40)
    with bench.load(as_onnx(network, x), precision=precision) as loaded:
        expected, values = loaded.run({"x": x}), torch.from_numpy(x).cuda()
        late, y = torch.zeros_like(values), torch.empty(300, 40, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            loaded.run({"x": late.copy_(values)}, out=[y])
        return largest_error([y.cpu().numpy()], expected)


def in_a_library(bench, precision):
    """Check an exported library, whose device is C."""
    network, x = small_encoder(16, 2, 32)
    model = as_onnx(network, x)
    with tempfile.TemporaryDirectory() as folder:
        byoc.export_lib(bench.build(model, precision=precision), folder)
        with runpy.run_path(f"{folder}/model.py")["Model"]() as library:
            results = [library.run({"x": x})[0] for _ in range(3)]
    return largest_error(results, evaluate(import_onnx(model), {"x": x}) * 3)


def _error_over(model, all_feeds, bench, **options):
    module = import_onnx(model)
    with bench.load(model, **options) as loaded:
        pairs = [(loaded.run(feeds)[0], evaluate(module, feeds)[0]) for feeds in all_feeds]
    return largest_error(*zip(*pairs, strict=True))


def in_each_precision(bench):
    """List each precision's checks, which reach every template, alignment, tile and epilogue."""
    networks = {
        "encoder": small_encoder(16, 2, 32),
        "residual network": small_resnet(8),
        "depthwise convolution": depthwise_layer(24),
        "product, in slices": gated_layer(5, 2056, 24),
        "convolution, in slices": convolution((1, 264, 3, 5), 8),
    }
    if not bench.is_tiny:
        networks |= {
            "encoder, odd sizes": small_encoder(13, 3, 21),
            "residual network, odd sizes": small_resnet(5),
            "depthwise, odd channels": depthwise_layer(7),
            "product, middle tile": gated_layer(16999, 72, 136),
            "product, large tile": gated_layer(16999, 72, 264),
            "convolution, middle tile": convolution((1, 8, 127, 135), 136),
            "convolution, large tile": convolution((1, 8, 127, 135), 264),
        }
    checks = {name: partial(against_evaluator, *case) for name, case in networks.items()}
    checks["aligned or not, as it comes"] = partial(
        at_open_sizes, squared, ("m", "k"), [(8, 64), (8, 63), (7, 64)]
    )
    depths = [24] if bench.is_tiny else [64, 128]
    return checks | {f"attention, heads of {n}": partial(with_a_cache, n) for n in depths}


def in_one_precision(bench):
    encoder_with = partial(against_evaluator, *small_encoder(16, 2, 32))
    images, rows = [(1, 3, 19, 23), (3, 3, 8, 33)], [(2, 40_000), (2, 20_003), (2, 5)]
    checks = {
        "generated kernels": partial(against_evaluator, *generated_kernels()),
        "open sizes": partial(at_open_sizes, small_resnet(8)[0], ("n", 3, "h", "w"), images),
        "long rows, in vectors": partial(
            at_open_sizes, lambda ops, x: ops.softmax(x), (2, "n"), rows
        ),
        "an index out of range": after_a_wrong_index,
        "code for sm_80": partial(encoder_with, arch="sm_80"),
    }
    if not bench.is_tiny:
        checks |= {"tuned tiles": partial(encoder_with, tune=True), "a library": in_a_library}
        checks |= {"PyTorch's tensors": on_another_stream} if bench.torch else {}
    return checks
