"""Device time of a step through transformers' Trainer, beside stock's best and Liger.

Weights are bfloat16, and nothing but the Trainer's arguments turns a compiler on. Without a GPU the
models are narrow, which shows that the script works and no more.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import random
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import common
from startup import ON_GPU, SMALL
from training import (
    CHECKPOINTS,
    device_seconds,
    MODE,
    MODELS,
    OURS,
    peak_above_start,
    prepare,
    SAVING,
    Setup,
    SPEED,
)

import torch


DEVICE = "cuda" if ON_GPU else "cpu"
BATCHES = "unpadded", "padded", "packed"
WAYS = SPEED | {way: SAVING[way] for way in (CHECKPOINTS, "Liger") if way in SAVING}


@dataclasses.dataclass(frozen=True)
class Job:
    model: str
    has_lora: bool
    batches: str
    rows: int
    length: int
    layers: int | None


def sample(job: Job, seed: int) -> dict[str, list[int]]:
    """Padded rows are half to all of the length. Packed ones hold documents of 64 to 1,024 tokens."""
    draw, length = random.Random(seed), job.length
    if job.batches == "random" or (job.batches == "padded" and seed % job.rows):
        length = draw.randint(length // (2 if job.batches == "padded" else 16), length)
    tokens = [draw.randrange(3, 100) for _ in range(length)]
    if job.batches != "packed":
        return {"input_ids": tokens, "labels": tokens, "attention_mask": [1] * length}
    sizes = (draw.randint(64, 1024) if ON_GPU else draw.randint(2, 8) for _ in tokens)
    positions = [position for size in sizes for position in range(size)][:length]
    return {"input_ids": tokens, "labels": tokens, "position_ids": positions}


def collate(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    return {
        name: pad(
            [torch.tensor(row[name]) for row in rows],
            padding_value=-100 * (name == "labels"),
        )
        for name in rows[0]
    }


def trainer_for(
    job: Job, setup: Setup, around: Callable[..., Any], **arguments: Any
) -> Any:
    """``around`` gets each forward and backward, as a function to call."""
    import transformers

    torch.manual_seed(0)
    sizes = (
        MODELS[job.model]
        | ({} if ON_GPU else SMALL)
        | ({"num_hidden_layers": job.layers} if job.layers else {})
    )
    with torch.device(DEVICE):
        config = transformers.AutoConfig.for_model(**sizes)
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16
        )
    prepare(model, setup)
    if job.has_lora:
        import peft

        model = peft.get_peft_model(
            model,
            peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        )
    turns_on = (
        {}
        if setup.each_layer or setup.liger
        else {"torch_compile_mode": setup.mode or "default"}
    )
    settings = transformers.TrainingArguments(
        tempfile.mkdtemp(), bf16=True, use_cpu=not ON_GPU, report_to=[], save_strategy="no", disable_tqdm=True,
        per_device_train_batch_size=job.rows, per_device_eval_batch_size=job.rows, remove_unused_columns=False,
        **turns_on | arguments,
    )  # fmt: skip
    count = job.rows * settings.max_steps * settings.gradient_accumulation_steps
    rows = [sample(job, seed) for seed in range(count + 4 * job.rows)]
    trainer = transformers.Trainer(model, settings, collate, rows[:count], rows[count:])
    trainer.remove_callback(transformers.PrinterCallback)
    step = trainer.training_step
    trainer.training_step = lambda *args: around(functools.partial(step, *args))
    return trainer


def time_a_step(job: Job, setup: Setup) -> None:
    def around(run: Callable[[], torch.Tensor]) -> None:
        def step() -> float:
            loss = run()
            trainer.model.zero_grad()
            return float(loss)

        about = {"loss": step(), "above": peak_above_start(step, DEVICE)}
        torch.cuda.empty_cache()
        common.serve(about, {"device": functools.partial(device_seconds, step)})
        sys.exit()

    (trainer := trainer_for(job, setup, around, max_steps=1)).train()


def train_for_long(job: Job, setup: Setup, steps: int) -> None:
    peaks, losses = [], []

    def compiles() -> int:
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    def around(run: Callable[[], torch.Tensor]) -> torch.Tensor:
        before = compiles()
        peak = peak_above_start(lambda: losses.append(run()), DEVICE)
        peaks.extend([peak] * (compiles() == before))
        return losses[-1]

    how = {
        "eval_strategy": "steps",
        "eval_steps": steps // 6,
        "gradient_accumulation_steps": 2,
    }
    is_eager = {"torch_compile_mode": None} if setup.mode is None else {}
    trainer_for(job, setup, around, max_steps=steps // 2, **how | is_eager).train()
    common.reply(
        {"peak": max(peaks[1:]), "losses": [*map(float, losses)], "graphs": compiles()}
    )


def start(job: Job, setup: Setup, *steps: int) -> Any:
    given = json.dumps([dataclasses.asdict(job), dataclasses.asdict(setup), *steps])
    return common.start(
        "--child", given, stock=setup.mode is None, TORCHINDUCTOR_COMPILE_THREADS="4"
    )


def compare(job: Job) -> list[str]:
    def measure(ways: dict[str, Setup]) -> dict[str, Any]:
        about, best = common.measure_in_turns(
            {way: start(job, ways[way]) for way in ways}, rounds=3
        )
        return {way: about[way] | best[way] for way in ways}

    results = measure(WAYS)
    results |= measure({"limited": Setup(MODE, results[CHECKPOINTS]["above"])})
    losses = [result["loss"] for result in results.values()]
    assert max(losses) < 1.02 * min(losses), results
    times = {way: result["device"] * 1e3 for way, result in results.items()}
    best = min(times[way] for way in SPEED if way != OURS)
    return [
        f"{job.model}, {'LoRA' if job.has_lora else 'all weights'}, {job.batches}",
        f"{best:.1f}",
        f"{times['Liger']:.1f}" if "Liger" in times else "",
        f"{times[OURS]:.1f} ({times[OURS] / best:.2f})",
        f"{times[CHECKPOINTS]:.1f}",
        f"{times['limited']:.1f} ({times['limited'] / times[CHECKPOINTS]:.2f})",
    ]


def endure(job: Job, steps: int) -> None:
    eager = common.answer(start(job, Setup(), steps))
    limit = eager["peak"] // 2
    ours = common.answer(start(job, Setup(MODE, limit), steps))
    gap = max(
        abs(a / b - 1) for a, b in zip(ours["losses"], eager["losses"], strict=True)
    )
    print(
        f"{steps} steps of {job.model} with random lengths, accumulation and evaluation, under half of "
        f"eager's peak: {ours['graphs']} compiles, at most {ours['peak'] / limit:.3f} of the limit in "
        f"the other steps, and losses within {gap:.2%} of eager's.\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["Llama", "Qwen3"], help=", ".join(MODELS)
    )
    parser.add_argument("--batches", nargs="*", default=BATCHES, choices=BATCHES)
    parser.add_argument(
        "--size",
        nargs=2,
        type=int,
        default=(4, 1024 if ON_GPU else 32),
        metavar=("ROWS", "LENGTH"),
    )
    parser.add_argument("--layers", type=int)
    parser.add_argument("--steps", type=int, default=300, help="of the long run")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        job, setup, *steps = options.child
        return (train_for_long if steps else time_a_step)(
            Job(**job), Setup(**setup), *steps
        )
    print(f"{common.hardware()}\n")
    for model in options.models:
        jobs = [
            Job(model, x, y, *options.size, options.layers)
            for x in (False, True)
            for y in options.batches
        ]
        header = (
            "stock's best",
            "Liger",
            "ours (/ best)",
            "checkpoints",
            "ours at that peak (/ those)",
        )
        common.table(["milliseconds", *header], [*map(compare, jobs)])
        if options.steps:
            endure(
                Job(model, False, "random", *options.size, options.layers),
                options.steps,
            )


if __name__ == "__main__":
    main()
