"""Seconds to the first step under the modes, cold and warm, against stock's ways.

Without a GPU the models are narrow, which shows that the script works and no more.
"""

from __future__ import annotations

import functools
import itertools
import json
import resource
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import common
from decode_models import SHAPES

import torch


ON_GPU = torch.cuda.is_available()
SMALL = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "vocab_size": 256,
}
LLAMA = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 5632}
LLAMA |= {"num_attention_heads": 32, "num_hidden_layers": 32}
MODELS = {"train": LLAMA, "decode": SHAPES["Qwen3-0.6B"]}
# The first way of each job is its baseline.
WAYS = {
    "train": ["each layer", "whole model", "regional", "regional, stored"],
    "decode": [
        "whole model",
        "reduce-overhead",
        "regional",
        "regional-autotune, stored",
    ],
}
DEPTHS = [(32, {}), (80, {}), *[(80, SMALL)] * ON_GPU, (800, SMALL)]


def training_step(
    model: Any, way: str
) -> tuple[Callable[[], torch.Tensor], torch.Tensor]:
    tokens = torch.randint(256, (4, 1024 if ON_GPU else 8), device=model.device)

    def loss() -> torch.Tensor:
        return model(tokens, labels=tokens, use_cache=False).loss

    with torch.no_grad():
        expected = loss()

    def step() -> torch.Tensor:
        model.zero_grad()
        (result := compiled(loss, model, way)()).backward()
        return result.detach()

    return step, expected


def decoding_step(
    model: Any, way: str, length: int = 512
) -> tuple[Callable[[], torch.Tensor], torch.Tensor]:
    import transformers

    torch.set_grad_enabled(False)
    prompt = torch.randint(256, (1, 128), device=model.eval().device)
    cache, control = (
        transformers.StaticCache(model.config, max_cache_len=length) for _ in range(2)
    )
    for filled in (cache, control):
        model(prompt, past_key_values=filled)
    inputs = model, prompt[:, -1:].clone(), torch.full_like(prompt[:, -1:], 128)
    return lambda: compiled(logits, model, way)(*inputs, cache), logits(
        *inputs, control
    )


def logits(
    model: Any, token: torch.Tensor, position: torch.Tensor, cache: Any
) -> torch.Tensor:
    return model(token, position_ids=position, past_key_values=cache).logits


@functools.cache
def compiled(fn: Any, model: Any, way: str) -> Any:
    """The first step calls this, since the ways differ in what they import before they run."""
    if way == "each layer":
        for layer in model.model.layers:
            layer.compile()
        return fn
    mode = None if way == "whole model" else way.removesuffix(", stored")
    return torch.compile(fn, fullgraph=True, mode=mode)


def child(job: str, way: str, sizes: dict[str, Any], is_cold: bool) -> None:
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        **MODELS[job] | ({} if ON_GPU else SMALL) | sizes
    )
    with torch.device("cuda" if ON_GPU else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16
        )
    step, expected = (training_step if job == "train" else decoding_step)(model, way)
    common.reply("ready")
    sys.stdin.read()
    before, figures = peak_host_gib(), {}
    figures["first"] = checked_seconds(step, expected)
    figures["step"] = min(common.wall_seconds(step, 3) for _ in range(8))
    figures["memory"] = peak_host_gib() - before
    if job == "decode" and is_cold:
        figures["longer"] = checked_seconds(*decoding_step(model, way, 768))
    common.reply(figures)


def checked_seconds(step: Callable[[], torch.Tensor], expected: torch.Tensor) -> float:
    results = []
    seconds = common.wall_seconds(lambda: results.append(step().float().clone()), 1)
    assert (results[0] - expected).norm() < 0.05 * expected.float().norm()
    return seconds


def peak_host_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def starts(
    job: str, ways: list[str], sizes: dict[str, Any], count: int
) -> dict[str, list[dict[str, float]]]:
    """All processes build their models. Then each runs alone, on the caches of its way."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:

        def start(way: str, is_cold: bool) -> Any:
            return common.start(
                json.dumps([job, way, sizes, is_cold]),
                stock="regional" not in way,
                cache=f"{caches}/{ways.index(way)}",
                TORCHDYNAMO_STORE_FRAMES=str(int("stored" in way)),
            )

        children = {way: [start(way, n == 0) for n in range(count)] for way in ways}
        for process in itertools.chain(*children.values()):
            process.stdout.readline()
        return {way: [*map(common.answer, own)] for way, own in children.items()}


def compare(job: str) -> None:
    results = starts(job, WAYS[job], {}, 2)
    whole, rows = min(run["step"] for run in results["whole model"]), []
    for way, runs in results.items():
        pairs = zip(runs, results[WAYS[job][0]], strict=True)
        firsts = [f"{a['first']:.1f} ({a['first'] / b['first']:.2f})" for a, b in pairs]
        firsts += [f"{runs[0]['longer']:.1f}"] if job == "decode" else []
        step = min(run["step"] for run in runs)
        who = "ours" if "regional" in way else "stock"
        rows.append([way, who, *firsts, f"{step * 1e3:.2f} ({step / whole:.3f})"])
    firsts = ["cold, s (/ first row)", "warm, s (/ first row)"]
    firsts += ["cold, then a longer cache, s"] * (job == "decode")
    common.table([job, "torch", *firsts, "step, ms (/ whole model)"], rows)


def depth() -> None:
    rows = []
    for layers, sizes in DEPTHS:
        deep = sizes | {"num_hidden_layers": layers}
        (run,) = starts("train", ["regional"], deep, 1)["regional"]
        hidden = (MODELS["train"] | ({} if ON_GPU else SMALL) | sizes)["hidden_size"]
        rows.append([hidden, layers, f"{run['first']:.1f}", f"{run['memory']:.2f}"])
    common.table(["hidden size", "layers", "cold, s", "host memory added, GiB"], rows)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("["):
        child(*json.loads(sys.argv[1]))
    else:
        print(f"{common.hardware()}\n")
        for part in sys.argv[1:] or [*WAYS, "depth"]:
            depth() if part == "depth" else compare(part)
