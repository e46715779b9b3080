"""Export the models that real_models.py runs, with each of PyTorch's two exporters.

    python benchmarks/real_exports.py [NAME ...]

It needs what zoo.py needs, and writes to the same folder.
"""

import sys
from dataclasses import dataclass, field
from functools import partial

import torch
import transformers
import zoo


@dataclass
class Graph:
    """A function of a model's, example inputs, and the names of their open axes."""

    model: torch.nn.Module
    forward: object
    inputs: dict
    outputs: list
    open_axes: dict = field(default_factory=dict)


class Wrapper(torch.nn.Module):
    def __init__(self, graph):
        super().__init__()
        self.model, self.function = graph.model, graph.forward

    def forward(self, *inputs):
        return tuple(self.function(*inputs))


def wav2vec2():
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    inputs, open_axes = {"audio": torch.randn(1, 48000)}, {"audio": {1: "samples"}}
    return Graph(model, lambda audio: [model(audio).logits], inputs, ["logits"], open_axes)


def backbone_names():
    """Map the weights of timm's ResNet to those of transformers', which needs no torchvision."""
    for old, new in (("conv", "convolution"), ("bn", "normalization")):
        yield rf"model\.{old}1\.", f"model.embedder.embedder.{new}."
        for stage in range(4):
            old_block, block = rf"layer{stage + 1}\.(\d+)\.", rf"encoder.stages.{stage}.layers.\1."
            yield rf"{old_block}downsample\.{int(old == 'bn')}\.", f"{block}shortcut.{new}."
            for layer in range(3):
                yield rf"{old_block}{old}{layer + 1}\.", f"{block}layer.{layer}.{new}."


def detr():
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    model, loaded = transformers.DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50",
        config=transformers.DetrConfig(backbone_config=backbone, num_labels=91),
        key_mapping=dict(backbone_names()),
        output_loading_info=True,
    )
    assert not loaded["missing_keys"], loaded["missing_keys"]
    inputs = {"pixels": torch.randn(1, 3, 480, 640), "mask": torch.ones(1, 480, 640).long()}
    inputs["mask"][:, :, 560:] = 0
    return Graph(model, lambda *given: model(*given)[:2], inputs, ["logits", "boxes"])


def whisper_encoder():
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return Graph(model, lambda mel: model(mel)[:1], {"mel": torch.randn(1, 80, 3000)}, ["states"])


def t5(**options):
    return transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small", **options)


def cache_names(kind, config):
    return [f"{kind}.{i}.{part}" for i in range(config.num_layers) for part in ("key", "value")]


def t5_encoder():
    """Make the encoder, which gives the keys and values that the decoder's layers attend to."""
    model = t5(attn_implementation="eager")  # the newer exporter fails on its default here

    def forward(tokens):
        states = model.encoder(tokens)[0]
        for block in model.decoder.block:
            attention = block.layer[1].EncDecAttention
            for project in (attention.k, attention.v):
                yield project(states).unflatten(2, (attention.n_heads, -1)).transpose(1, 2)

    inputs = {"tokens": torch.randint(100, 20000, (1, 32))}
    names = cache_names("source", model.config)
    return Graph(model, forward, inputs, names, {"tokens": {1: "length"}})


def t5_decoder():
    """Make one step of the decoder, from the last token and both caches."""
    model = t5()
    config, count = model.config, 2 * model.config.num_layers

    def filled(tensors):
        cache = transformers.DynamicCache()
        for layer in range(config.num_layers):
            cache.update(*tensors[2 * layer : 2 * layer + 2], layer)
        return cache

    def forward(token, *tensors):
        own, source = filled(tensors[:count]), filled(tensors[count:])
        cache = transformers.EncoderDecoderCache(own, source)
        states = torch.zeros(1, tensors[count].shape[2], config.d_model)  # only its shape is read
        yield model(decoder_input_ids=token, encoder_outputs=(states,), past_key_values=cache)[0]
        for layer in own.layers:
            yield from (layer.keys, layer.values)

    inputs, open_axes = {"token": torch.tensor([[5]])}, {}
    for kind, axis, length in (("past", "decoded", 7), ("source", "length", 32)):
        for name in cache_names(kind, config):
            inputs[name] = torch.randn(1, config.num_heads, length, config.d_kv)
            open_axes[name] = {2: axis}
    return Graph(model, forward, inputs, ["logits", *cache_names("present", config)], open_axes)


GRAPHS = {make.__name__: make for make in (wav2vec2, detr, t5_encoder, t5_decoder, whisper_encoder)}


def export(make, exporter, path):
    torch.manual_seed(0)
    graph = make()
    if exporter == "script":
        options = {"dynamo": False, "dynamic_axes": graph.open_axes}
    else:
        shapes = tuple(graph.open_axes.get(name, {}) for name in graph.inputs)
        options = {"dynamic_shapes": (shapes,) if graph.open_axes else None}
    names = {"input_names": list(graph.inputs), "output_names": graph.outputs}
    example = tuple(graph.inputs.values())
    torch.onnx.export(Wrapper(graph).eval(), example, path, verbose=False, **names, **options)
    return {name: x.numpy() for name, x in graph.inputs.items()}


if __name__ == "__main__":
    for name, make in zoo.chosen(GRAPHS, sys.argv[1:]):
        for exporter in zoo.EXPORTERS:
            zoo.export_missing(f"{name}_{exporter}", partial(export, make, exporter))
