"""Device time and memory of a training step: stock's ways, and ours at the memory of each.

Arguments name the models, and ``--layers`` makes them shallower. Without a GPU they are narrow,
which shows that the script works and no more.
"""

from __future__ import annotations

import argparse
import dataclasses
import fcntl
import functools
import importlib.util
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import common
from decode_models import SHAPES
from startup import ON_GPU, SMALL

import torch
from torch.utils.checkpoint import create_selective_checkpoint_contexts


MODE = "regional-autotune-no-cudagraphs"
MODELS = {
    "Llama": SHAPES["Llama-3.2-1B"] | {"num_hidden_layers": 32},
    "Qwen3": SHAPES["Qwen3-0.6B"],
    "Gemma3": SHAPES["Gemma-3-1B"] | {"vocab_size": 32000},
}
SPEED_ONLY = {"Gemma3"}
WHOLE, EACH, CHECKPOINTS, OURS = "whole model", "each layer", "checkpoints", "no limit"
SMALLEST = "smallest limit"
aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class Setup:
    mode: str | None = None  # None is stock
    limit: int | None = None  # 1 stands for the smallest that can be met
    each_layer: bool = False
    checkpoints: str | None = None
    budget: float = 1.0
    liger: bool = False  # its kernels in an eager model, which is how they are used


SPEED = {WHOLE: Setup(), EACH: Setup(each_layer=True), OURS: Setup(MODE)}
SAVING = {
    CHECKPOINTS: Setup(checkpoints="full"),
    "selective checkpoints": Setup(checkpoints="selective"),
    **{f"budget {budget}": Setup(budget=budget) for budget in (0.7, 0.3)},
}
if ON_GPU and importlib.util.find_spec("liger_kernel"):
    SAVING["Liger"] = Setup(liger=True)
    SAVING["Liger with checkpoints"] = Setup(liger=True, checkpoints="full")


def build(name: str, layers: int | None, device: str) -> Any:
    import transformers

    depth = {"num_hidden_layers": layers} if layers else {}
    sizes = MODELS[name] | ({} if ON_GPU else SMALL) | depth
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**sizes), dtype=torch.bfloat16
        )


def prepare(model: Any, setup: Setup) -> None:
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = bool(
        setup.checkpoints
    )
    if setup.checkpoints == "full":
        model.gradient_checkpointing_enable()
    elif setup.checkpoints:
        attention = (
            f"_scaled_dot_product_{k}_attention"
            for k in ("cudnn", "flash", "efficient")
        )
        saved = [aten.mm.default, *(getattr(aten, name).default for name in attention)]
        contexts = functools.partial(create_selective_checkpoint_contexts, saved)
        options = {"use_reentrant": False, "context_fn": contexts}
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options)
    if setup.liger:
        kernels = importlib.import_module("liger_kernel.transformers")
        apply = getattr(kernels, f"apply_liger_kernel_to_{model.config.model_type}")
        apply(model=model)
    for layer in model.model.layers if setup.each_layer else ():
        layer.compile()
    torch._functorch.config.activation_memory_budget = setup.budget
    torch._functorch.config.force_non_lazy_backward_lowering = True  # type: ignore[attr-defined]
    if setup.limit:
        torch._functorch.config.memory_limit = setup.limit  # type: ignore[attr-defined]


@contextmanager
def one_first_step_at_a_time(lock_path: str, setup: Setup) -> Iterator[list[float]]:
    """The card cannot hold the first steps of all at once, so only their compiles overlap.

    Yields a list with the time at which each compile ended. A wait moves those and the start, its
    first item, forward.
    """
    times = [time.perf_counter()]
    with open(lock_path) as lock:

        def wait(how: int) -> None:
            paused = time.perf_counter()
            torch.cuda.empty_cache()
            fcntl.flock(lock, how)
            times[:] = [x + time.perf_counter() - paused for x in times]

        @torch._dynamo.on_compile_start
        def make_room(event: Any) -> None:
            if event.callback_trigger.name == "DYNAMO":
                wait(fcntl.LOCK_UN)

        @torch._dynamo.on_compile_end
        def wait_for_room(_: object) -> None:
            times.append(time.perf_counter())
            wait(fcntl.LOCK_EX)

        wait(fcntl.LOCK_EX if setup.liger else fcntl.LOCK_UN)
        yield times
        torch._dynamo.callback_handler.clear()
        torch.cuda.empty_cache()


def child(name: str, layers: int | None, setup: Setup, lock_path: str) -> None:
    import torch._inductor.compile_fx

    torch.manual_seed(0)
    model = build(name, layers, device := "cuda" if ON_GPU else "cpu")
    shape = 4, 1024 if ON_GPU else 8
    tokens = torch.randint(model.config.vocab_size, shape, device=device)
    prepare(model, setup)
    about: dict[str, Any] = {"limit": setup.limit}

    def loss() -> torch.Tensor:
        return model(tokens, labels=tokens, use_cache=False).loss

    compiled = (
        loss
        if setup.each_layer or setup.liger
        else torch.compile(loss, fullgraph=True, mode=setup.mode)
    )

    def step() -> None:
        (result := compiled()).backward()
        about["loss"] = result.item()
        gradients = (model.model.embed_tokens.weight.grad, model.model.norm.weight.grad)
        about["gradient"] = sum(float(x.norm()) for x in gradients)
        model.zero_grad()

    if setup.limit == 1:
        try:
            step()
        except torch._dynamo.exc.BackendCompilerFailed as error:
            about["limit"] = error.inner_exception.smallest  # type: ignore[attr-defined]
        torch.compiler.reset()
        prepare(model, dataclasses.replace(setup, limit=about["limit"]))
    with one_first_step_at_a_time(lock_path, setup) as times:
        with (
            torch._inductor.decisions.collect()
            if setup.mode
            else nullcontext([]) as records
        ):
            step()
        start, *ends = *times, time.perf_counter()
        about |= {"compile": ends[0] - start, "first": ends[-1] - start}
        assert "regional" not in (setup.mode or "") or any(
            record["kind"] == "region" for record in records
        ), records
        print(f"{name}, {setup}: compiled", file=sys.stderr, flush=True)
        about["above"] = peak_above_start(step, device)
    common.serve(about, {"device": functools.partial(device_seconds, step)})


def peak_above_start(step: Any, device: str) -> int:
    if device == "cpu":
        with torch.autograd.profiler.profile(
            profile_memory=True, use_kineto=True
        ) as profile:
            step()
        events = sorted(
            profile.kineto_results.events(), key=lambda event: event.start_ns()
        )
        return max(
            itertools.accumulate(x.nbytes() for x in events if x.name() == "[memory]")
        )
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - start


def device_seconds(step: Any) -> float:
    if not ON_GPU:
        return common.wall_seconds(step, 1)
    step()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA]
    ) as profile:
        common.wall_seconds(step, 1)
    torch.cuda.empty_cache()
    events = profile.profiler.kineto_results.events()  # type: ignore[union-attr]
    on_device = (x for x in events if x.device_type() == torch.autograd.DeviceType.CUDA)
    return sum(event.duration_ns() for event in on_device) / 1e9


Results = dict[str, dict[str, Any]]


def measure(
    setups: Mapping[str, Mapping[str, Setup]], layers: int | None
) -> dict[str, Results]:
    """Take the setups of each model, and return their results."""
    with tempfile.NamedTemporaryFile() as lock:
        children = {
            (model, way): common.start(
                json.dumps([model, layers, dataclasses.asdict(setup), lock.name]),
                stock=setup.mode is None,
                script=__file__,
                TORCHINDUCTOR_COMPILE_THREADS="2",
            )
            for model in setups
            for way, setup in setups[model].items()
        }
        about, best = common.measure_in_turns(children, rounds=3)
    results = {
        m: {way: about[m, way] | best[m, way] for way in setups[m]} for m in setups
    }
    print(json.dumps(results), file=sys.stderr, flush=True)
    return results


def under_limits(first: Results) -> dict[str, Setup]:
    if CHECKPOINTS not in first:
        return {}
    peaks = {way: first[way]["above"] for way in SAVING}
    least = first[SMALLEST]["limit"]
    return {way: Setup(MODE, peak) for way, peak in peaks.items() if peak > least}


def compare(models: Sequence[str], layers: int | None) -> None:
    every = SPEED | SAVING | {SMALLEST: Setup(MODE, 1)}
    first = measure({m: SPEED if m in SPEED_ONLY else every for m in models}, layers)
    ours = measure({model: under_limits(first[model]) for model in models}, layers)
    for model in models:
        report(model, first[model], ours[model])


def report(name: str, first: Results, ours: Results) -> None:
    def agrees(result: Mapping[str, Any]) -> bool:
        return all(
            abs(result[key] / first[WHOLE][key] - 1) < 0.02
            for key in ("loss", "gradient")
        )

    own_results = first[OURS], first.get(SMALLEST, first[OURS]), *ours.values()
    assert all(map(agrees, own_results)), (own_results, first[WHOLE])

    def cells(result: Mapping[str, Any]) -> list[str]:
        return [f"{result['above'] / 2**30:.2f}", f"{result['device'] * 1e3:.1f}"]

    rows = []
    for way, stock in first.items():
        if way in (OURS, SMALLEST):
            continue
        if way in ours:
            limit, own = "stock's peak", ours[way]
        elif way in SAVING:
            limit, own = "smallest", first[SMALLEST]
        else:
            limit, own = "none", first[OURS]
        ratio = f"{own['device'] / stock['device']:.3f}"
        label = way if agrees(stock) else f"{way} (wrong result)"
        rows.append([label, *cells(stock), limit, *cells(own), ratio])
    if ours:
        least = first[SMALLEST]
        share = least["limit"] / first[CHECKPOINTS]["above"]
        rows.append(
            ["", "", "", f"smallest: {share:.2f} of checkpoints'", *cells(least), ""]
        )
    header = [
        "stock, GiB",
        "stock, ms",
        "our limit",
        "ours, GiB",
        "ours, ms",
        "ours / stock",
    ]
    common.table([name, *header], rows)
    if ours:
        used = max(x["above"] / x["limit"] for x in (least, *ours.values()))
        print(f"Peak over limit: at most {used:.4f}.\n", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("["):
        name, layers, setup, lock_path = json.loads(sys.argv[1])
        child(name, layers, Setup(**setup), lock_path)
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument(
            "models", nargs="*", default=list(MODELS), help=", ".join(MODELS)
        )
        parser.add_argument("--layers", type=int)
        arguments = parser.parse_args()
        print(f"{common.hardware()}\n")
        is_roomy = (
            ON_GPU and torch.cuda.get_device_properties().total_memory > 130 * 2**30
        )
        for models in (
            [arguments.models] if is_roomy else [[name] for name in arguments.models]
        ):
            compare(models, arguments.layers)
