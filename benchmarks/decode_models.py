"""A decode step of unmodified transformers models, under stock's best setting and our one line.

Each model has seeded weights and a static cache. All settings of a row compile side by side, from
empty caches, and are then timed in turn.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import math
import re
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from common import hardware, measure_in_turns, serve, start, table, wall_seconds

import torch
from torch import Tensor


STEPS, CHECKED_TOKENS, ROOM = 30, 100, 384
_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "vocab_size",
)


def _shape(kind: str, *sizes: int, **more: object) -> dict[str, Any]:
    return {"model_type": kind, **dict(zip(_KEYS, sizes, strict=True)), **more}


_TIED = {"tie_word_embeddings": True}
SHAPES = {
    "Qwen3-0.6B": _shape(
        "qwen3",
        1024,
        3072,
        28,
        16,
        151936,
        num_key_value_heads=8,
        head_dim=128,
        **_TIED,
    ),
    "Llama-3.2-1B": _shape(
        "llama", 2048, 8192, 16, 32, 128256, num_key_value_heads=8, **_TIED
    ),
    "Llama-3.1-8B": _shape("llama", 4096, 14336, 32, 32, 128256, num_key_value_heads=8),
    "Gemma-3-1B": _shape(
        "gemma3_text",
        1152,
        6912,
        26,
        4,
        262144,
        num_key_value_heads=1,
        head_dim=256,
        sliding_window=512,
    ),
    "Phi-3-mini": _shape("phi3", 3072, 8192, 32, 32, 32064),
    "Pythia-1.4B": _shape("gpt_neox", 2048, 8192, 24, 16, 50304),
}
SETTINGS: dict[str, dict[str, Any]] = {
    "coordinate descent": {
        "options": {"triton.cudagraphs": True, "coordinate_descent_tuning": True}
    },
    "max-autotune": {"mode": "max-autotune"},
    "ours": {"mode": "regional-autotune"},
}


@dataclass(frozen=True)
class Row:
    model: str
    batch: int = 1
    context: int = 128
    by_hand: str | None = None  # its name in the hand-written script, if that has it

    @property
    def stock_settings(self) -> list[str]:
        # For one row, max-autotune makes the same reductions as coordinate descent does.
        return ["coordinate descent", *["max-autotune"] * (self.batch > 1)]


ROWS = {
    "qwen": Row("Qwen3-0.6B", by_hand="qwen06b"),
    "llama": Row("Llama-3.2-1B", by_hand="llama1b"),
    "llama8b": Row("Llama-3.1-8B", by_hand="llama8b"),
    "gemma": Row("Gemma-3-1B"),
    "phi": Row("Phi-3-mini"),
    "pythia": Row("Pythia-1.4B"),
    "batch4": Row("Llama-3.2-1B", batch=4),
    "batch16": Row("Llama-3.2-1B", batch=16),
    "long": Row("Llama-3.2-1B", context=4096),
}
GENERATED = "qwen", "llama"


def build(row: Row) -> tuple[Any, Tensor]:
    import transformers

    warnings.simplefilter("ignore", FutureWarning)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SHAPES[row.model])
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16
        ).eval()
        return model, torch.randint(3, 30000, (row.batch, row.context + CHECKED_TOKENS))


class Decoder:
    """A model with a cache that holds the prompt."""

    def __init__(self, model: Any, tokens: Tensor, context: int) -> None:
        import transformers

        self.tokens, self.context = tokens, context
        self.cache = cache = transformers.StaticCache(
            model.config, max_cache_len=context + ROOM
        )
        model(tokens[:, :context], past_key_values=cache, logits_to_keep=1)
        self.run = lambda t, p: model(t, position_ids=p, past_key_values=cache).logits

    def inputs(self, index: int) -> tuple[Tensor, Tensor]:
        token = self.tokens[:, self.context + index, None].contiguous().clone()
        return token, torch.full_like(token, self.context + index)

    def step(self, *inputs: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return self.run(*inputs)

    def rewind(self, tensors: bool = True) -> None:
        for layer in self.cache.layers:
            if tensors:
                layer.cumulative_length.fill_(self.context)
            if layer.is_sliding:
                layer.cumulative_length_int = self.context

    def logits(self) -> Tensor:
        self.rewind()
        steps = [
            self.step(*self.inputs(index)).clone() for index in range(CHECKED_TOKENS)
        ]
        return torch.cat([steps[0], steps[-1]], 1).float()


@contextlib.contextmanager
def in_float32(model: torch.nn.Module) -> Iterator[None]:
    """Convert each module's weights only while it runs, since the GPU is shared."""
    weights = {parameter: parameter.data for parameter in model.parameters()}

    def convert(module: torch.nn.Module, _: object, *result: object) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = (
                weights[parameter] if result else weights[parameter].float()
            )

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(convert))
            hooks.enter_context(module.register_forward_hook(convert))
        yield


def error_over_eagers(model: Any, decoder: Decoder) -> float:
    """Return the worse of the first and the last token's errors against float32, over eager's."""
    got, eager = (
        decoder.logits(),
        Decoder(model, decoder.tokens, decoder.context).logits(),
    )
    ends = torch.tensor([decoder.context, decoder.tokens.shape[1] - 1], device="cuda")
    with in_float32(model):
        want = model(decoder.tokens, use_cache=False, logits_to_keep=ends).logits
    ours, eagers = ((logits - want).norm(dim=(0, 2)) for logits in (got, eager))
    return float((ours / eagers).max())


def device_seconds(step: Callable[[], object]) -> float:
    """Time steps that are all queued before the first starts."""
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(50_000_000)
    begin.record()
    for _ in range(8):
        step()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / 8e3


def first_call(setting: str, call: Callable[[], object]) -> dict[str, Any]:
    collecting: Any = contextlib.nullcontext([])
    if setting == "ours":
        from torch._inductor import decisions

        collecting = decisions.collect()
    with collecting as records:
        seconds = wall_seconds(call, 1)
    tuned = sum(record.get("basis", "").startswith("tuned") for record in records)
    return {
        "first": seconds,
        "tuned": tuned,
        "decisions": [decisions.describe(r) for r in records],
    }


def measure_steps(row: Row, setting: str) -> None:
    model, tokens = build(row)
    decoder = Decoder(model, tokens, row.context)
    decoder.run = torch.compile(
        decoder.run, fullgraph=True, dynamic=False, **SETTINGS[setting]
    )
    inputs = decoder.inputs(0)
    # Stock would compile again for each value of a sliding cache's int, so that is held still.
    holds_still = setting != "ours" and any(
        layer.is_sliding for layer in decoder.cache.layers
    )

    def step() -> None:
        if holds_still:
            decoder.rewind(tensors=False)
        decoder.step(*inputs)

    about = first_call(setting, step)
    for _ in range(3):
        step()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    step()
    about["peak"] = torch.cuda.max_memory_allocated()
    if setting == "ours":
        with torch.compiler.set_stance("fail_on_recompile"):
            about["error"] = error_over_eagers(model, decoder)
        torch.cuda.empty_cache()

    def from_the_prompt(sample: Callable[[], float]) -> Callable[[], float]:
        return lambda: (decoder.rewind(), sample())[1]  # type: ignore[func-returns-value]

    samplers = {
        "wall": lambda: wall_seconds(step, STEPS),
        "device": lambda: device_seconds(step),
    }
    serve(about, {name: from_the_prompt(sample) for name, sample in samplers.items()})


def measure_generate(row: Row, setting: str) -> None:
    import transformers

    model, tokens = build(row)
    prompt, config = (
        tokens[:, : row.context],
        transformers.CompileConfig(**{"mode": None, **SETTINGS[setting]}),
    )

    def generate() -> None:
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=ROOM,
            max_new_tokens=ROOM,
            do_sample=False,
            pad_token_id=0,
            cache_implementation="static",
            compile_config=config,
        )

    serve(
        first_call(setting, generate),
        {"wall": lambda: wall_seconds(generate, 1) / ROOM},
    )


def run_by_hand(script: str | None, rows: Sequence[Row]) -> dict[str | None, float]:
    names = [row.by_hand for row in rows if row.by_hand]
    if not (script and names):
        return {}
    output = subprocess.run(
        [sys.executable, script, *names], stdout=subprocess.PIPE, text=True, check=True
    )
    found = re.findall(
        r"by hand (\S+) dependent launch True .*step ([\d.]+)ms", output.stdout
    )
    return {name: float(milliseconds) / 1e3 for name, milliseconds in found}


def run_jobs(jobs: Sequence[tuple[str, str, str]], store: str) -> dict[Any, Any]:
    """Run (job, row, setting) triples side by side, and return all that each says and measures."""
    children = {
        (job, row, setting): start(
            *("--child", job, row, setting),
            stock=setting != "ours",
            TORCHINDUCTOR_COMPILE_THREADS="4",
            TORCHINDUCTOR_CUSTOM_OP_TUNING_DIR=f"{store}/{row}-{job.replace('again', 'step')}",
        )
        for job, row, setting in jobs
    }
    about, best = measure_in_turns(children, rounds=4)
    for key in children:
        print(
            *about[key].pop("decisions"),
            (key, about[key], best[key]),
            sep="\n",
            file=sys.stderr,
        )
    return {key: about[key] | best[key] for key in children}


def report(
    names: Sequence[str], results: dict[Any, Any], by_hand: dict[str | None, float]
) -> None:
    speeds, costs, gains = [], [], []
    for name in names:
        row, ours = ROWS[name], results["step", name, "ours"]
        setting = min(
            row.stock_settings,
            key=lambda setting: results["step", name, setting]["wall"],
        )
        stock, hand = results["step", name, setting], by_hand.get(row.by_hand)
        title = f"{row.model}, batch {row.batch}, context {row.context}"
        gains += [stock["wall"] / ours["wall"]] * (row.by_hand is None)
        times = (
            f"{x['wall'] * 1e3:.2f} ({x['device'] * 1e3:.2f})" for x in (stock, ours)
        )
        beside_hand = (
            [f"{hand * 1e3:.2f}", f"{ours['wall'] / hand:.2f}"] if hand else ["", ""]
        )
        speeds.append(
            [
                title,
                setting,
                *times,
                f"{stock['wall'] / ours['wall']:.2f}",
                *beside_hand,
            ]
        )
        firsts = (f"{x['first']:.0f}" for x in (stock, ours))
        costs.append(
            [
                title,
                *firsts,
                f"{ours['peak'] / stock['peak']:.3f}",
                f"{ours['error']:.2f}",
            ]
        )
    print(hardware(), end="\n\n")
    times = "stock, ms (device)", "ours, ms (device)"
    table(
        [
            "shape of",
            "stock's best",
            *times,
            "stock / ours",
            "by hand, ms",
            "ours / by hand",
        ],
        speeds,
    )
    if gains:
        mean = statistics.geometric_mean(gains)
        print(
            f"Geometric mean of stock / ours, without the hand-written rows: {mean:.2f}.\n"
        )
    table(
        [
            "shape of",
            "stock compiles, s",
            "ours, s",
            "peak memory / stock's",
            "error / eager's",
        ],
        costs,
    )
    if again := results.get(("again", names[0], "ours")):
        print(
            f"A second process tunes {again['tuned']} calls of {ROWS[names[0]].model}.\n"
        )
    rates = []
    for name in filter(GENERATED.__contains__, names):
        stock, ours = (
            results["generate", name, s]["wall"] for s in ("coordinate descent", "ours")
        )
        rest = 1 - results["step", name, "ours"]["device"] / ours
        rates.append(
            [
                ROWS[name].model,
                math.floor(1 / stock),
                math.floor(1 / ours),
                f"{rest:.0%}",
            ]
        )
    if rates:
        table(
            [
                "`generate`",
                "stock, tokens/s",
                "ours",
                "of our time, outside the step's kernels",
            ],
            rates,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}")
    parser.add_argument(
        "--by-hand", metavar="SCRIPT", help="times hand-written kernels"
    )
    parser.add_argument(
        "--at-once", type=int, default=13, help="processes that share the GPU"
    )
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        job, name, setting = options.child
        with torch.no_grad():
            return (measure_generate if job == "generate" else measure_steps)(
                ROWS[name], setting
            )
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"there is no row {unknown.pop()}")
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU.")
    names = options.rows or list(ROWS)
    waves: list[list[tuple[str, str, str]]] = [[]]
    for name in names:
        jobs = [("step", name, s) for s in (*ROWS[name].stock_settings, "ours")]
        jobs += [
            ("generate", name, s)
            for s in ("coordinate descent", "ours")
            if name in GENERATED
        ]
        if waves[-1] and len(waves[-1]) + len(jobs) > options.at_once:
            waves.append([])
        waves[-1] += jobs
    if ("step", names[0], "ours") in waves[-1]:
        waves.append([])
    waves[-1].append(("again", names[0], "ours"))
    with tempfile.TemporaryDirectory() as store:
        results = {
            key: value for wave in waves for key, value in run_jobs(wave, store).items()
        }
    report(names, results, run_by_hand(options.by_hand, [ROWS[name] for name in names]))


if __name__ == "__main__":
    main()
