"""One training step of a transformers Llama, compiled in one of several ways.

The other benchmarks of regions start this in child processes, through ``measure``.
"""

from __future__ import annotations

import dataclasses
import json
import math
import subprocess
import sys
from collections.abc import Mapping
from typing import Any
from unittest import mock

import common

import torch


@dataclasses.dataclass(frozen=True)
class Setup:
    layers: int
    how: str = "plain"  # or "regions", "each layer", "MLP regions", "checkpoint"
    stock: bool = False
    hidden: int = 2048
    max_autotune: bool = False
    budget: float | None = (
        None  # for "regions", of the first ``count`` layers; otherwise global
    )
    count: int = 0  # of layers with a budget or a checkpoint
    gradient_checkpointing: bool = False  # transformers' own, around every layer
    # Further arguments of LlamaConfig.
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)


def measure(setups: Mapping[str, Setup], threads: int) -> dict[str, dict[str, Any]]:
    """The cold compile, the step time and the peak memory of each."""
    children: dict[str, subprocess.Popen[str]] = {
        name: common.start(
            json.dumps(dataclasses.asdict(setup)),
            stock=setup.stock,
            TORCHINDUCTOR_COMPILE_THREADS=str(threads),
        )
        for name, setup in setups.items()
    }
    about, best = common.measure_in_turns(children, rounds=8)
    first = {}  # of each model
    for name, setup in setups.items():
        other = first.setdefault((setup.layers, setup.hidden), name)
        for key in ("loss", "gradient"):
            assert abs(about[name][key] / about[other][key] - 1) < 0.02, (
                name,
                other,
                about,
            )
    return {name: about[name] | best[name] for name in setups}


def region(fn: Any, **options: Any) -> Any:
    if not options:
        return torch.compiler.nested_compile_region(fn)
    from torch._higher_order_ops.invoke_subgraph import NestedCompileRegionOptions

    return torch.compiler.nested_compile_region(
        fn, backend_options=NestedCompileRegionOptions(**options)
    )


def compile_as(setup: Setup, model: Any) -> Any:
    layers, settings = model.model.layers, {"max_autotune": setup.max_autotune}
    kind = type(layers[0])

    def give_first_layers(forward: Any) -> None:
        special = type(kind.__name__, (kind,), {"forward": forward})
        for layer in layers[: setup.count]:
            layer.__class__ = special

    if setup.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    if setup.how == "each layer":
        for layer in layers:
            layer.compile()
        return model
    if setup.how == "regions":
        if setup.count:
            give_first_layers(
                region(kind.forward, activation_memory_budget=setup.budget)
            )
        kind.forward = region(kind.forward)
    elif setup.how == "MLP regions":
        mlp = type(layers[0].mlp)
        mlp.forward, settings = region(mlp.forward, inductor_configs=settings), {}
    elif setup.how == "checkpoint":
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        checkpoint, forward = torch.utils.checkpoint.checkpoint, kind.forward
        give_first_layers(
            lambda *a, **kw: checkpoint(forward, *a, use_reentrant=False, **kw)
        )
    elif setup.budget is not None:
        torch._functorch.config.activation_memory_budget = setup.budget
    return torch.compile(model, fullgraph=True, options=settings)


def serve(setup: Setup) -> None:
    import transformers

    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    on_gpu = torch.cuda.is_available()
    sizes = transformers.LlamaConfig(
        hidden_size=setup.hidden,
        intermediate_size=setup.hidden * 11 // 4,
        num_attention_heads=setup.hidden // 64,
        num_hidden_layers=setup.layers,
        use_cache=False,
    )
    sizes.update(dict(setup.sizes))
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(
            sizes, dtype=torch.bfloat16
        )
        tokens = torch.randint(sizes.vocab_size, (4, 1024 if on_gpu else 8))
    # Load the device's libraries.
    (tokens.bfloat16() @ tokens.bfloat16().T).sum().item()
    compiled, results, tuned = compile_as(setup, model), {}, set()

    def step() -> None:
        loss = compiled(tokens, labels=tokens).loss
        loss.backward()
        results.update(
            loss=loss.detach(), gradient=model.model.layers[0].mlp.up_proj.weight.grad
        )
        model.zero_grad()

    select = AlgorithmSelectorCache.__call__

    def watch(
        self: Any, name: str, choices: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if len(choices) > 1:
            tuned.add(" @ ".join("x".join(map(str, x.get_size())) for x in inputs[-2:]))
        return select(self, name, choices, inputs, *args, **kwargs)

    with mock.patch.object(AlgorithmSelectorCache, "__call__", watch):
        about: dict[str, Any] = {
            "compile": common.wall_seconds(step, 1),
            "tuned": sorted(tuned),
        }
    about |= {key: value.float().norm().item() for key, value in results.items()}
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    step()
    about["memory"] = (
        torch.cuda.max_memory_allocated() / 2**30 if on_gpu else float("nan")
    )
    torch.cuda.empty_cache()

    def sample() -> float:
        step()
        seconds = common.wall_seconds(step, 2)
        torch.cuda.empty_cache()  # for the other processes
        return seconds

    def kernel_seconds() -> float:
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CUDA]
        ) as profile:
            common.wall_seconds(step, 1)
        torch.cuda.empty_cache()
        return sum(event.device_time_total for event in profile.key_averages()) / 1e6

    common.serve(
        about,
        {"step": sample, "device": kernel_seconds if on_gpu else lambda: math.nan},
    )


def main(report: Any) -> None:
    if sys.argv[1:]:
        serve(Setup(**json.loads(sys.argv[1])))
    else:
        print(f"{common.hardware()}\n")
        report()
