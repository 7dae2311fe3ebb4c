"""Generates tokens with an unmodified model: in eager, at stock's best, and with our loop."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import decisions


PROMPT = "The tiller of a boat is"
OURS = "torch-tiller"
# The arguments of transformers.CompileConfig.
ROWS: dict[str, dict[str, Any] | None] = {
    "eager": None,
    "stock's best": {
        "mode": None,
        "options": {"triton.cudagraphs": True, "coordinate_descent_tuning": True},
    },
    OURS: None,
}
ON_GPU = torch.cuda.is_available()
# The tolerance is relative to the norm of each token's logits.
DEVICE, DTYPE, TOLERANCE = (
    ("cuda", torch.bfloat16, 5e-2) if ON_GPU else ("cpu", torch.float32, 1e-3)
)


@dataclass(frozen=True)
class Result:
    start_up: float
    tokens_a_second: float
    gpu_milliseconds: float | None
    error: float
    report: list[str]


def load(name: str | None, layers: int) -> tuple[Any, Any]:
    """Return the model, and a tokenizer if it is a pretrained one."""
    import transformers

    if name is None:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=8192,
            hidden_size=1024,
            intermediate_size=3072,
            num_hidden_layers=layers,
            num_attention_heads=16,
            num_key_value_heads=4,
            pad_token_id=0,
        )
        return transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE), None
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=DTYPE)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(
            f"Cannot load {name}: {error}\nWithout --model, the demo downloads nothing."
        )


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run().cpu()
    return time.perf_counter() - start


def busy_milliseconds(run: Callable[[], object]) -> float:
    """Return how long the GPU has a kernel running. Dependent launches overlap."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA]
    ) as profile:
        run()
    spans = [
        event.time_range
        for event in profile.events()
        if event.device_type.name == "CUDA"
    ]
    busy = reached = 0.0
    for start, end in sorted((span.start, span.end) for span in spans):
        busy, reached = busy + max(0, end - max(start, reached)), max(reached, end)
    return busy / 1e3


@torch.no_grad()
def measure(row: str, options: argparse.Namespace) -> Result:
    import transformers

    warnings.filterwarnings(
        "ignore", "TensorFloat32 tensor cores|.*Profiler clears events"
    )
    model, tokenizer = load(options.model, options.layers)
    model = model.to(DEVICE).eval()
    prompt = torch.tensor(
        [tokenizer.encode(PROMPT) if tokenizer else range(1, 9)], device=DEVICE
    )
    how: dict[str, Any] = {}
    if row == OURS:
        from torch_tiller.transformers import generate as our_loop

        model.generate = functools.partial(our_loop, model)
    elif settings := ROWS[row]:
        how["cache_implementation"] = "static"
        how["compile_config"] = transformers.CompileConfig(**settings)
        # Otherwise only a model on a GPU is compiled.
        how["compile_config"]._compile_all_devices = True

    def generate(**more: Any) -> Any:
        return model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=options.tokens,
            max_new_tokens=options.tokens,
            do_sample=False,
            **how | more,
        )

    with decisions.collect() as records:
        start_up = seconds(generate)
    best = min(seconds(generate) for _ in range(4))
    busy = busy_milliseconds(generate) / options.tokens if ON_GPU else None
    output = generate(output_logits=True, return_dict_in_generate=True)
    got = torch.stack(output.logits, 1)
    want = (
        model(output.sequences[:, :-1], use_cache=False)
        .logits[:, -options.tokens :]
        .float()
    )
    error = float(((got - want).norm(dim=-1) / want.norm(dim=-1)).max())
    report = [
        summary(record) for record in records if record["kind"] in ("region", "tuning")
    ]
    report += [tokenizer.decode(output.sequences[0])] if tokenizer else []
    return Result(start_up, options.tokens / best, busy, error, report)


def summary(record: decisions.Record) -> str:
    if record["kind"] != "tuning":
        return decisions.describe(record).splitlines()[0]
    rows = {row["name"]: row for row in record["candidates"]}
    before, after = (
        rows[name]["microseconds"] for name in ("the op itself", record["winner"])
    )
    if before is None:
        return f"{record['name']}: Inductor's code, since {record['candidates'][0]['reason']}"
    return (
        f"{record['name']}: {before:.1f} us -> {after:.1f} us with {record['winner']}"
    )


def in_a_cold_process(row: str, options: argparse.Namespace) -> Result:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        for name in (
            "TORCHINDUCTOR_CACHE",
            "TRITON_CACHE",
            "TORCHINDUCTOR_CUSTOM_OP_TUNING",
        ):
            os.environ[f"{name}_DIR"] = os.path.join(caches, name.lower())
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(measure, row, options).result()


def main() -> int:
    parser = argparse.ArgumentParser(prog="torch-tiller demo", description=__doc__)
    parser.add_argument(
        "--model", help="a pretrained language model, by hub name or directory"
    )
    parser.add_argument(
        "--layers", type=int, default=12, help="of the seeded Llama (default 12)"
    )
    parser.add_argument(
        "--tokens", type=int, default=128, help="to generate (default 128)"
    )
    options = parser.parse_args()
    if options.layers < 1 or options.tokens < 1:
        parser.error("--layers and --tokens must be at least 1")
    if importlib.util.find_spec("transformers") is None:
        sys.exit(
            "The demo needs transformers. Install it with: pip install 'transformers>=5.17'"
        )

    print("from torch_tiller.transformers import generate\ngenerate(model, ...)\n")
    where = (
        torch.cuda.get_device_name()
        if ON_GPU
        else "the CPU: no GPU, so CUDA graphs are off"
    )
    print(
        f"{options.model or f'A seeded Llama of {options.layers} layers'}, in {DTYPE}"
    )
    print(f"torch {torch.__version__} on {where}")
    results = {}
    for row in ROWS:
        print(f"{row}: running, from cold caches", flush=True)
        results[row] = in_a_cold_process(row, options)

    print("", *dict.fromkeys(results[OURS].report), "", sep="\n")
    print(
        f"{'':<18}{'tokens/s':>10}{'GPU ms a token':>16}{'start-up s':>12}{'logit error':>13}"
    )
    for row, result in results.items():
        busy = f"{result.gpu_milliseconds:.2f}" if ON_GPU else "-"
        rest = f"{result.start_up:>12.1f}{result.error:>13.1e}"
        print(f"{row:<18}{result.tokens_a_second:>10.0f}{busy:>16}{rest}")
    if wrong := [
        row for row, result in results.items() if not result.error <= TOLERANCE
    ]:
        print(
            f"\nFAILED: the logits differ from eager's: {', '.join(wrong)}",
            file=sys.stderr,
        )
        return 1
    print(f"\nThe logits match eager transformers to within {TOLERANCE:.0e}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
