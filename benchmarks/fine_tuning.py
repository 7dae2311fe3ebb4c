"""Device time of a step through transformers' Trainer, beside stock's best and Liger.

Weights are bfloat16, and nothing but the Trainer's arguments turns a compiler on. Without a GPU the
models are narrow, which shows that the script works and no more.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import itertools
import json
import random
import sys
import tempfile
from collections import ChainMap
from collections.abc import Callable
from typing import Any, NamedTuple

import common
from startup import ON_GPU
from training import (
    build,
    CHECKPOINTS,
    device_seconds,
    MODE,
    MODELS,
    one_first_step_at_a_time,
    OURS,
    peak_above_start,
    prepare,
    SAVING,
    Setup,
    SPEED,
    WHOLE,
)

import torch


DEVICE = "cuda" if ON_GPU else "cpu"
BATCHES = "unpadded", "padded", "packed"
WAYS = SPEED | {way: SAVING[way] for way in (CHECKPOINTS, "Liger") if way in SAVING}


LIMITED = "limited"
# These take minutes to compile, and would keep the others waiting on the card.
_SLOW = WHOLE, CHECKPOINTS
# Of eager's peak, in the long run. A narrow model's is mostly gradients.
_SHARE = 0.5 if ON_GPU else 0.9
_OF_CHECKPOINTS = 1 if ON_GPU else 1.05
_STEP = 24 << 30  # the most that a step holds


class Job(NamedTuple):
    model: str
    has_lora: bool
    batches: str  # one kind, or several that a process takes in turn
    rows: int
    length: int
    layers: int | None

    def each(self) -> list[Job]:
        return [self._replace(batches=kind) for kind in self.batches.split()]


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
    model = build(job.model, job.layers, DEVICE)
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


def time_steps(job: Job, setup: Setup, lock_path: str) -> None:
    def around(run: functools.partial[torch.Tensor]) -> None:
        def step_on(own: Job) -> Callable[[], float]:
            batch = collate([sample(own, seed) for seed in range(own.rows)])
            (batch,), count = trainer.get_batch_samples(iter([batch]), 1, DEVICE)

            def step() -> float:
                loss = run.func(run.args[0], batch, count)
                trainer.model.zero_grad()
                return float(loss)

            return step

        steps = {own.batches: step_on(own) for own in job.each()}
        with one_first_step_at_a_time(lock_path, setup):
            about = {
                kind: {"loss": step(), "above": peak_above_start(step, DEVICE)}
                for kind, step in steps.items()
            }
        common.serve(
            about,
            {
                kind: functools.partial(device_seconds, step)
                for kind, step in steps.items()
            },
        )
        sys.exit()

    (trainer := trainer_for(job.each()[0], setup, around, max_steps=1)).train()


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
    trainer = trainer_for(job, setup, around, max_steps=steps // 2, **how | is_eager)
    predict = trainer.prediction_step

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        results = []
        peaks.append(
            peak_above_start(lambda: results.append(predict(*args, **kwargs)), DEVICE)
        )
        return results[0]

    trainer.prediction_step = evaluate
    trainer.train()
    about = {"peak": max(peaks[1:]), "losses": [*map(float, losses)]}
    common.serve({job.batches: about | {"graphs": compiles()}}, {})


Key = tuple[Job, str]


def measure(groups: list[dict[Key, Setup]], steps: int, cache: str) -> dict[Key, Any]:
    """The ways of a group are timed in turn. No compile is timed, so they share caches."""
    setups = ChainMap(*groups)

    @functools.cache
    def need(job: Job) -> int:
        weights = 2 * build(job.model, job.layers, "meta").num_parameters()
        # A long run has Adam's state and its own steps, since it cannot wait for its turn.
        return 4 * weights + _STEP if job.batches == "random" else weights + (2 << 30)

    with tempfile.NamedTemporaryFile() as lock:

        def launch(key: Key) -> Any:
            given = [
                key[0]._asdict(),
                dataclasses.asdict(setups[key]),
                lock.name,
                steps,
            ]
            return common.start(
                *("--child", json.dumps(given)),
                stock=setups[key].mode is None,
                cache=f"{cache}/{setups[key].mode or 'stock'}",
                TORCHINDUCTOR_COMPILE_THREADS="2",
            )

        needs = [{key: need(key[0]) for key in group} for group in setups.maps]
        # One first step may be paused while another step is timed.
        about, best = common.measure_groups(needs, launch, 16, 2 * _STEP, rounds=3)
    return {
        (own, way): about[job, way][own.batches]
        | {"device": best[job, way].get(own.batches)}
        for job, way in about
        for own in job.each()
    }


def compare(jobs: list[Job], long: list[Job], endless: list[Job], steps: int) -> None:
    def by_graph(job: Job) -> list[Job]:
        """Stock traces the same graph for batches with and without padding."""
        masked = " ".join(x for x in job.batches.split() if x != "packed")
        kinds = masked, "packed" * ("packed" in job.batches)
        return [job._replace(batches=x) for x in kinds if x]

    cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    slowest_first = sorted(jobs, key=lambda job: not job.has_lora)
    results = measure(
        [
            *(
                {(own, x): WAYS[x]}
                for job in slowest_first
                for x in _SLOW
                for own in by_graph(job)
            ),
            *({(job, x): WAYS[x] for x in WAYS if x not in _SLOW} for job in jobs),
            *({(job, OURS): WAYS[OURS]} for job in long),
            *({(job, "eager"): Setup()} for job in endless),
        ],
        steps,
        cache.name,
    )
    limits = {job: int(results[job, "eager"]["peak"] * _SHARE) for job in endless}
    limits |= {
        job: int(
            _OF_CHECKPOINTS * min(results[x, CHECKPOINTS]["above"] for x in job.each())
        )
        for job in jobs
    }
    limited = [{(job, LIMITED): Setup(MODE, limit)} for job, limit in limits.items()]
    results |= measure(limited, steps, cache.name)
    jobs, long = ([x for job in own for x in job.each()] for own in (jobs, long))
    header = (
        "stock's best",
        "Liger",
        "ours (/ best)",
        "checkpoints",
        "ours at that peak (/ those)",
    )
    common.table(["milliseconds", *header], [row_of(job, results) for job in jobs])
    rows: dict[str, list[str]] = {}
    for job in long:
        own, plain = (
            results[x, OURS]["device"] for x in (job, job._replace(batches=BATCHES[0]))
        )
        title = f"{job.model}, {job.rows} x {job.length}"
        rows.setdefault(title, [title]).append(f"{own * 1e3:.1f} ({own / plain:.2f})")
    common.table(["ours, ms (/ unpadded)", *BATCHES], list(rows.values()))
    for job in endless:
        ours, eager = results[job, LIMITED], results[job, "eager"]
        pairs = zip(ours["losses"], eager["losses"], strict=True)
        print(
            f"{steps} steps of {job.model} with random lengths, accumulation and evaluation, under {_SHARE:.0%} of "
            f"eager's peak: {ours['graphs']} compiles, at most {ours['peak'] / limits[job]:.3f} of the limit in "
            f"the other steps and in evaluation, and losses within "
            f"{max(abs(a / b - 1) for a, b in pairs):.2%} of eager's.\n"
        )


def row_of(job: Job, results: dict[Key, Any]) -> list[str]:
    own = {way: result for (other, way), result in results.items() if other == job}
    losses = [result["loss"] for result in own.values()]
    assert max(losses) < 1.02 * min(losses), own
    assert own[LIMITED]["above"] <= _OF_CHECKPOINTS * own[CHECKPOINTS]["above"], own
    times = {way: result["device"] * 1e3 for way, result in own.items()}
    best = min(times[way] for way in SPEED if way != OURS)
    return [
        f"{job.model}, {'LoRA' if job.has_lora else 'all weights'}, {job.batches}",
        f"{best:.1f}",
        f"{times['Liger']:.1f}" if "Liger" in times else "",
        f"{times[OURS]:.1f} ({times[OURS] / best:.2f})",
        f"{times[CHECKPOINTS]:.1f}",
        f"{times[LIMITED]:.1f} ({times[LIMITED] / times[CHECKPOINTS]:.2f})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["Llama", "Qwen3"], help=", ".join(MODELS)
    )
    parser.add_argument("--batches", nargs="*", default=BATCHES, choices=BATCHES)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--steps", type=int, default=300, help="of the long run")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        job, setup, lock_path, steps = options.child
        if job["batches"] == "random":
            return train_for_long(Job(**job), Setup(**setup), steps)
        return time_steps(Job(**job), Setup(**setup), lock_path)
    print(f"{common.hardware()}\n")

    def jobs(loras: list[bool], batches: Any, rows: int = 4) -> list[Job]:
        length = (1024 if rows == 4 else 4096) // (1 if ON_GPU else 32)
        kinds = itertools.product(
            options.models, loras, [" ".join(batches)] if batches else []
        )
        return [Job(*kind, rows, length, options.layers) for kind in kinds]

    compare(
        jobs([False, True], options.batches),
        jobs([False], BATCHES, rows=2),
        jobs([False], ["random"] * bool(options.steps)),
        options.steps,
    )


if __name__ == "__main__":
    main()
