"""Decorating the layer class is all that real models need."""

import pytest

import torch
from torch._inductor import decisions
from torch.testing._internal.compile_controls import (
    isolated,  # noqa: F401
    on_each_device,
    strict_regions,  # noqa: F401
)


transformers = pytest.importorskip("transformers")
TOLERANCE = {"rtol": 2e-4, "atol": 2e-4}


def with_regions(model, layer_class):
    layers = [
        module for module in model.modules() if type(module).__name__ == layer_class
    ]
    base = type(layers[0])
    marked = type(
        layer_class,
        (base,),
        {"forward": torch.compiler.nested_compile_region(base.forward)},
    )
    for layer in layers:
        layer.__class__ = marked
    return model


def language_model(kind, layer_class, device, **options):
    sizes = {
        "vocab_size": 32,
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
    }
    config = transformers.AutoConfig.for_model(
        kind, bos_token_id=0, eos_token_id=0, **sizes, **options
    )
    model = with_regions(transformers.AutoModel.from_config(config), layer_class).to(
        device
    )
    return model, torch.randint(32, (2, 8), device=device)


def build(name, device):
    if name == "vit":
        vit = pytest.importorskip("timm.models.vision_transformer").VisionTransformer
        model = vit(
            img_size=16,
            patch_size=8,
            embed_dim=32,
            depth=3,
            num_heads=2,
            num_classes=32,
        )
        model, x = (
            with_regions(model, "Block").to(device),
            torch.randn(2, 3, 16, 16, device=device),
        )
        return model, lambda: model(x)
    layer_class, options = {
        "llama": ("LlamaDecoderLayer", {"intermediate_size": 64}),
        "gpt2": (
            "GPT2Block",
            dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
        ),
        "bert": (
            "BertLayer",
            {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
        ),
    }[name]
    model, ids = language_model(name, layer_class, device, **options)
    return model, lambda: model(ids, use_cache=False).last_hidden_state


def regions(records):
    return [
        (record["calls"], record["bodies"])
        for record in records
        if record["kind"] == "region"
    ]


@on_each_device
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "vit"])
@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def test_one_body_each_way_and_eagers_results(name, training, device):
    model, forward = build(name, device)
    model.train(training)
    weight, results = torch.randn(32, device=device), []
    for run in (forward, torch.compile(forward, fullgraph=True)):
        model.zero_grad()
        with torch.set_grad_enabled(training), decisions.collect() as records:
            output = run()
            if training:
                (output * weight).mean().backward()
        results.append((output, {name: p.grad for name, p in model.named_parameters()}))
    torch.testing.assert_close(*results, **TOLERANCE)
    assert regions(records) == [(3, 1)] * (1 + training)


@on_each_device
@pytest.mark.parametrize("kind", ["static", "dynamic"])
@torch.no_grad()
def test_llama_decodes_with_a_cache(kind, device):
    model, ids = language_model(
        "llama", "LlamaDecoderLayer", device, intermediate_size=64
    )
    results = []
    for run in (model.eval(), torch.compile(model, fullgraph=True)):
        if kind == "static":
            cache = transformers.StaticCache(config=model.config, max_cache_len=16)
        else:
            cache = transformers.DynamicCache(config=model.config)
        model(ids, past_key_values=cache)
        with decisions.collect() as records:
            steps = [
                run(ids[:, i : i + 1].clone(), past_key_values=cache)[0]
                for i in range(3)
            ]
        results.append((steps, [(layer.keys, layer.values) for layer in cache.layers]))
    torch.testing.assert_close(*results, **TOLERANCE)
    assert regions(records) == [(3, 1)] * (1 if kind == "static" else 2)
