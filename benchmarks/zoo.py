"""Export the benchmark models, each as NAME.onnx with its inputs in NAME.npz.

    python benchmarks/zoo.py [NAME ...]

Exporting needs torch, transformers and onnxscript, which are best kept in a venv of their own.
The files go to $BYOC_ZOO, by default ~/.cache/byoc-zoo.
"""

import os
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("BYOC_ZOO") or Path.home() / ".cache" / "byoc-zoo")
EXPORTERS = ("dynamo", "script")


def exported(name):
    """Give the path of a model that has been exported, and its inputs."""
    inputs = FOLDER / f"{name}.npz"
    if not inputs.exists():
        sys.exit(f"{FOLDER} has no model called {name}: run benchmarks/zoo.py, or set BYOC_ZOO")
    return inputs.with_suffix(".onnx"), dict(np.load(inputs))


def picture(batch=1, side=224):
    pixels = np.random.default_rng(0).normal(size=(batch, 3, side, side))
    return {"pixel_values": pixels.astype("f")}


def text(length, batch=1):
    return {"input_ids": np.random.default_rng(0).integers(1000, 20000, (batch, length))}


def trace(module, feeds, path, **options):
    """Export the first output of a transformers model."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = module

        def forward(self, tensor):
            return self.inner(tensor, **options)[0]

    ((name, array),) = feeds.items()
    example = (torch.from_numpy(array),)
    names = {"input_names": [name], "output_names": ["output"]}
    torch.onnx.export(Wrapper().eval(), example, path, verbose=False, **names)
    return feeds


def classifier(repository, path, **sizes):
    from transformers import AutoModelForImageClassification

    module = AutoModelForImageClassification.from_pretrained(repository)
    return trace(module, picture(**sizes), path)


def seeded(architecture, feeds, path, **settings):
    """Export a transformers model with the weights that training would start from."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **settings)
    return trace(transformers.AutoModel.from_config(config), feeds, path)


def quantised(source, path):
    """Export another model of the zoo in QDQ form, as onnxruntime's quantiser writes it."""
    from onnxruntime import quantization

    export_missing(source, MODELS[source])
    original, feeds = exported(source)
    samples = iter([feeds])

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        original, path, Calibration(), per_channel=True, activation_type=unsigned
    )
    return feeds


def mobilenet(path):
    """Export a seeded MobileNetV2. A few batches set its batch norms, or values would vanish."""
    import torch
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    torch.manual_seed(0)
    module = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1000, tf_padding=False))
    with torch.no_grad():
        for batch in torch.randn(4, 4, 3, 224, 224):
            module.train()(batch)
    return trace(module, picture(), path)


def distilgpt2(path):
    from transformers import AutoModelForCausalLM

    module = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return trace(module, text(64), path, use_cache=False)


def minilm(length, path, batch=1, file="model"):
    """Fetch the publisher's own file. The input is two segments, and a last quarter of padding."""
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"), path)
    quarter = np.tile(np.arange(length) * 4 // length, (batch, 1))
    flags = {"attention_mask": 1 - quarter // 3, "token_type_ids": quarter // 2}
    return text(length, batch) | flags


MODELS = {
    "resnet50": partial(classifier, "microsoft/resnet-50"),
    "mobilenetv2": mobilenet,
    "vit": partial(classifier, "google/vit-base-patch16-224"),
    "minilm": partial(minilm, 128),
    "minilm_short": partial(minilm, 16),
    "distilgpt2": distilgpt2,
}
_SMALL_LLAMA = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 6}
_SMALL_LLAMA |= {"num_attention_heads": 9, "num_key_value_heads": 3, "use_cache": False}
OTHERS = {
    "minilm_int8": partial(minilm, 128, file="model_quantized"),
    "resnet50_int8": partial(quantised, "resnet50"),
    "resnet50_4x160": partial(classifier, "microsoft/resnet-50", batch=4, side=160),
    "minilm_8x50": partial(minilm, 50, batch=8),
    "minilm_512": partial(minilm, 512),
    "convnext": partial(seeded, "convnext", picture()),
    "llama": partial(seeded, "llama", text(37), **_SMALL_LLAMA),
}
"""Other types, sizes and architectures, to show that the kernels' rules are not made for six."""


def export_missing(name, write):
    """Unless a model is in the zoo, save it by `write(path)`, which returns its inputs."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    inputs = FOLDER / f"{name}.npz"
    if not inputs.exists():  # written last, so it marks a whole export
        np.savez(inputs, **write(inputs.with_suffix(".onnx")))
    print(inputs.with_suffix(".onnx"))


def chosen(recipes, names):
    """Pick the recipes with these names, or all if there are no names."""
    if unknown := [name for name in names if name not in recipes]:
        sys.exit(f"there is no model called {unknown[0]}: the choices are {', '.join(recipes)}")
    return [(name, recipes[name]) for name in names or recipes]


if __name__ == "__main__":
    for name, recipe in chosen(MODELS | OTHERS, sys.argv[1:]):
        export_missing(name, recipe)
