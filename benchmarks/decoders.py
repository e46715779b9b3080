"""Language models: a prompt and its next tokens beside onnxruntime, and what a large one costs.

    python benchmarks/decoders.py [MODEL.onnx ...]

A model is a decoder with a cache, as optimum or onnxruntime-genai exports it. With none, it seeds
one of a billion 4-bit weights, and measures its build and its workspace too. byoc keeps the cache
as state. onnxruntime writes one bound cache in place if the model has GroupQueryAttention.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
import onnx
from onnx import helper, numpy_helper

import byoc

STATE = {"past_key_values.*": "present.*"}
TOKENS, TURNS = 24, 3
COLUMNS = ["model", "threads", "context", "token, ms", "onnxruntime", "prompt, ms", "onnxruntime"]


def seed_decoder(path, layers=16, width=2048, hidden=8192, heads=32, groups=8, words=32_000):
    """Write a Llama with 4-bit weights, as onnxruntime-genai would."""
    random, nodes, weights, depth = np.random.default_rng(0), [], [], width // heads

    def add(op, *inputs, outputs=None, **attrs):
        names = [x if isinstance(x, str) else f"w{len(nodes)}.{n}" for n, x in enumerate(inputs)]
        pairs = zip(inputs, names, strict=True)
        weights.extend(numpy_helper.from_array(x, name) for x, name in pairs if x is not name)
        domain = "" if onnx.defs.has(op) else "com.microsoft"
        outputs = outputs or [f"v{len(nodes)}"]
        nodes.append(helper.make_node(op, names, outputs, domain=domain, **attrs))
        return outputs[0]

    def quantised(rows, columns):
        levels = random.integers(256, size=(columns, rows // 32, 16), dtype=np.uint8)
        return levels, random.uniform(-0.3, 0.3, levels.shape[:2]).astype("f4") / np.sqrt(
            rows, dtype="f4"
        )

    def product(x, rows, columns, **named):
        options = {"K": rows, "N": columns, "block_size": 32, "accuracy_level": 4}
        return add("MatMulNBits", x, *quantised(rows, columns), **options, **named)

    def normalised(x):
        return add("RMSNormalization", x, np.ones(width, "f4"))

    levels, scales = quantised(width, words)
    x = add("GatherBlockQuantized", levels.reshape(words, -1), "input_ids", scales, block_size=32)
    used = add("ReduceSum", "attention_mask", np.int64([1]), keepdims=0)
    total = add("Gather", add("Shape", "attention_mask"), np.array(1))
    lengths = [
        add("Cast", n, to=onnx.TensorProto.INT32) for n in (add("Sub", used, np.array(1)), total)
    ]
    angles = np.outer(np.arange(20_000), 1e4 ** -np.linspace(0, 1, depth // 2)).astype("f4")
    tables = [add("Identity", table) for table in (np.cos(angles), np.sin(angles))]
    caches = [[f"{layer}.{kind}" for kind in ("key", "value")] for layer in range(layers)]
    for layer, names in enumerate(caches):
        packed = product(normalised(x), width, (heads + 2 * groups) * depth)
        operands = packed, "", "", *(f"past_key_values.{name}" for name in names), *lengths, *tables
        outputs = [f"mixed{layer}", *(f"present.{name}" for name in names)]
        options = {"num_heads": heads, "kv_num_heads": groups, "do_rotary": 1, "scale": depth**-0.5}
        x = add(
            "Add",
            x,
            product(
                add("GroupQueryAttention", *operands, outputs=outputs, **options), width, width
            ),
        )
        n = normalised(x)
        gate, up = (product(n, width, hidden) for _ in range(2))
        x = add("Add", x, product(add("Mul", add("QuickGelu", gate, alpha=1.0), up), hidden, width))
    product(normalised(x), width, words, outputs=["logits"])

    info, names = helper.make_tensor_value_info, [name for pair in caches for name in pair]
    inputs = [
        info(name, onnx.TensorProto.INT64, [1, size])
        for name, size in [("input_ids", "new"), ("attention_mask", "total")]
    ]
    inputs += [
        info(f"past_key_values.{n}", onnx.TensorProto.FLOAT, [1, groups, "past", depth])
        for n in names
    ]
    outputs = [
        info(name, onnx.TensorProto.FLOAT, None)
        for name in ("logits", *(f"present.{n}" for n in names))
    ]
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "llama", inputs, outputs, weights),
        ir_version=10,
        opset_imports=opsets,
    )
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")


def feeds_of(names, start, end):
    feeds = {
        "input_ids": np.arange(start, end)[None] * 37 % 5000 + 100,
        "attention_mask": np.ones((1, end), np.int64),
        "position_ids": np.arange(start, end)[None],
    }
    return {name: array for name, array in feeds.items() if name in names}


def byoc_steps(model):
    state = model.new_state()
    return lambda feeds: model.run(feeds, state=state)[0]


class OnnxruntimeSteps:
    def __init__(self, path, threads, model):
        self.session = harness.onnxruntime_runner(path, {}, threads).func.__self__
        ops = {node.op_type for node in onnx.load(path, load_external_data=False).graph.node}
        self.is_in_place = "GroupQueryAttention" in ops
        self.shapes = {name: array.shape for name, array in dict(model.new_state()).items()}

    def __call__(self, longest):
        from onnxruntime import OrtValue

        length = longest if self.is_in_place else 0
        cache = {
            n: OrtValue.ortvalue_from_numpy(np.zeros((*s[:2], length, s[3]), "f4"))
            for n, s in self.shapes.items()
        }

        def step(feeds):
            binding = self.session.io_binding()
            for name, array in feeds.items():
                binding.bind_cpu_input(name, array)
            binding.bind_output("logits")
            for name, value in cache.items():
                binding.bind_ortvalue_input(name, value)
                present = name.replace("past_key_values", "present")
                if self.is_in_place:
                    binding.bind_ortvalue_output(present, value)
                else:
                    binding.bind_output(present)
            self.session.run_with_iobinding(binding)
            logits, *presents = binding.get_outputs()
            if not self.is_in_place:
                cache.update(zip(list(cache), presents, strict=True))
            return logits.numpy()

        return step


def generate(step, names, context):
    """Give the seconds of a prompt and of a token, and the last logits."""
    time.sleep(harness.SETTLE_SECONDS)
    seconds = []
    for start, end in [(0, context), *((n, n + 1) for n in range(context, context + TOKENS))]:
        feeds, began = feeds_of(names, start, end), time.perf_counter()
        logits = step(feeds)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:]), seconds[0], logits


def rows(path, artifact, threads, contexts):
    with byoc.load(artifact, threads=threads) as model:
        names, peer = {spec.name for spec in model.inputs}, OnnxruntimeSteps(path, threads, model)
        for context in contexts:
            ours, theirs = [], []
            for _ in range(TURNS):
                *times, got = generate(byoc_steps(model), names, context)
                *peers, wanted = generate(peer(context + TOKENS), names, context)
                ours, theirs = [*ours, times], [*theirs, peers]
            # One activation that rounds the other way moves single logits far.
            if not (error := np.abs(got - wanted).mean() / wanted.std()) < 0.3:
                raise SystemExit(f"{path}: the logits are wrong, by {error:.2f} of their spread")
            ms = np.median([ours, theirs], axis=1).T.ravel() * 1e3
            yield (
                path.parent.name,
                threads,
                context,
                *(f"{t:.1f}" for t in ms[:2]),
                *(f"{t:.0f}" for t in ms[2:]),
            )


def build_costs(path, saved):
    began = time.perf_counter()
    byoc.partition_and_build(path, state=STATE, fallback=None, cache=False).save(saved)
    return time.perf_counter() - began, harness.memory_bytes("VmHWM")


def attention_bytes(length):
    """The workspace of one small layer, in a prompt of this length."""
    with tempfile.TemporaryDirectory() as folder:
        seed_decoder(path := Path(folder, "model.onnx"), 1, 256, 256, 4, 2, 32)
        shapes = dict.fromkeys(["input_ids", "attention_mask"], (1, length))
        shapes |= dict.fromkeys(["past_key_values.0.key", "past_key_values.0.value"], (1, 2, 0, 64))
        return byoc.partition_and_build(path, shapes=shapes, fallback=None).report.workspace_bytes


def measure_seeded(folder):
    """Print the costs of a large model. Give its path and its artifact's."""
    (folder := folder / "seeded").mkdir()
    path, saved = folder / "model.onnx", folder / "model.byoc"
    harness.in_new_process(seed_decoder, path)
    size = sum(file.stat().st_size for file in folder.iterdir())
    seconds, peak = harness.in_new_process(build_costs, path, saved)
    print(f"A file of {size / 1e6:.0f} MB gives an artifact of {saved.stat().st_size / 1e6:.0f}.")
    print(f"The build takes {seconds:.0f} s and {peak / 1e6:.0f} MB.")
    for length in (2_000, 20_000):
        print(f"For {length} tokens, a small layer takes {attention_bytes(length) / 1e6:.1f} MB.")
    return path, saved


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--contexts", type=int, nargs="+", default=[32, 1024])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        built = (
            (p, byoc.partition_and_build(p, state=STATE, fallback=None)) for p in arguments.models
        )
        built = built if arguments.models else [measure_seeded(Path(folder))]
        harness.print_row(*COLUMNS, is_header=True)
        for path, artifact in built:
            for threads in arguments.threads:
                for row in rows(path, artifact, threads, arguments.contexts):
                    harness.print_row(*row)


if __name__ == "__main__":
    main()
