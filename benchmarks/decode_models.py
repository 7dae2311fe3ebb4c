"""A decode step of unmodified transformers models, under stock's best setting and our one line.

Each model has seeded weights and a static cache. As many settings as fit on the card compile side by
side, from empty caches. A row's are timed in turn, while all others are paused.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from common import hardware, measure_groups, serve, start, table, wall_seconds

import torch
from torch import Tensor


STEPS, CHECKED_TOKENS, ROOM = 30, 100, 384
_BESIDE_WEIGHTS = 3 << 30
_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "vocab_size",
)


def _shape(kind: str, *sizes: int, **more: object) -> dict[str, Any]:
    return {"model_type": kind, **dict(zip(_KEYS, sizes, strict=True)), **more}


_TIED, _GROUPED = {"tie_word_embeddings": True}, {"num_key_value_heads": 8}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_MIXTURE = {"num_key_value_heads": 4, "head_dim": 128, **_EXPERTS}
SHAPES = {
    "Qwen3-0.6B": _shape("qwen3", 1024, 3072, 28, 16, 151936, head_dim=128, **_GROUPED, **_TIED),
    "Llama-3.2-1B": _shape("llama", 2048, 8192, 16, 32, 128256, **_GROUPED, **_TIED),
    "Llama-3.1-8B": _shape("llama", 4096, 14336, 32, 32, 128256, **_GROUPED),
    "Gemma-3-1B": _shape(
        "gemma3_text", 1152, 6912, 26, 4, 262144, num_key_value_heads=1, head_dim=256, sliding_window=512
    ),
    "Phi-3-mini": _shape("phi3", 3072, 8192, 32, 32, 32064),
    "Pythia-1.4B": _shape("gpt_neox", 2048, 8192, 24, 16, 50304),
    "Qwen3-30B-A3B": _shape("qwen3_moe", 2048, 6144, 48, 32, 151936, **_MIXTURE),
    "8 layers of Qwen3-30B-A3B": _shape("qwen3_moe", 2048, 6144, 8, 32, 151936, **_MIXTURE),
    "gpt-oss-20b": _shape(
        "gpt_oss", 2880, 2880, 24, 64, 201088, num_local_experts=32, num_experts_per_tok=4, **_GROUPED
    ),
}  # fmt: skip
_DESCENT = {"options": {"triton.cudagraphs": True, "coordinate_descent_tuning": True}}
SETTINGS: dict[str, dict[str, Any]] = {
    "coordinate descent": _DESCENT,
    "gathered experts": _DESCENT,
    "no patterns": {"options": _DESCENT["options"] | {"pattern_matcher": False}},
    "max-autotune": {"mode": "max-autotune"},
    "ours": {"mode": "regional-autotune"},
}
# torchao's settings for the layers' weights
FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    "int8": ("Int8WeightOnlyConfig", {}),
    "fp8": ("Float8WeightOnlyConfig", {}),
    "int4": ("Int4WeightOnlyConfig", {"group_size": 128, "int4_packing_format": "tile_packed_to_4d"}),
}  # fmt: skip


@dataclass(frozen=True)
class Row:
    model: str
    batch: int = 1
    context: int = 128
    weights: str | None = None
    tokens: int = 1  # new ones in a step

    @property
    def title(self) -> str:
        words = [
            self.model,
            self.weights,
            f"batch {self.batch}",
            f"context {self.context}",
        ]
        return ", ".join(filter(None, words)) + f", {self.tokens} tokens" * (
            self.tokens > 1
        )

    @property
    def config(self) -> Any:
        import transformers

        return transformers.AutoConfig.for_model(**SHAPES[self.model])

    @property
    def stock_settings(self) -> list[str]:
        if self.weights == "int8" and self.batch > 1:
            # A pattern would pick _weight_int8pack_mm, whose time grows with each row.
            return ["no patterns"]
        # For one row, max-autotune makes the same reductions as coordinate descent does.
        others = {
            "max-autotune": self.batch * self.tokens > 1,
            "gathered experts": "num_experts_per_tok" in SHAPES[self.model],
        }
        return ["coordinate descent", *filter(others.get, others)]


_LLAMA, _LARGE, _MOE = map(
    Row, ["Llama-3.2-1B", "Llama-3.1-8B", "8 layers of Qwen3-30B-A3B"]
)
ROWS = {
    "qwen": Row("Qwen3-0.6B"),
    "llama": _LLAMA,
    "llama8b": _LARGE,
    "gemma": Row("Gemma-3-1B"),
    "phi": Row("Phi-3-mini"),
    "pythia": Row("Pythia-1.4B"),
    **{f"batch{n}": replace(_LLAMA, batch=n) for n in (4, 16)},
    "long": replace(_LLAMA, context=4096),
    "drafts": replace(_LARGE, tokens=4),
    **{f"llama8b-{x}": replace(_LARGE, weights=x) for x in FORMATS},
    **{f"llama-{x}": replace(_LLAMA, weights=x) for x in ("int8", "int4")},
    **{
        f"batch{n}-{x}": replace(_LLAMA, batch=n, weights=x)
        for n in (4, 16)
        for x in FORMATS
    },
    "moe": _MOE,
    **{f"moe-batch{n}": replace(_MOE, batch=n) for n in (4, 16)},
    "moe-whole": Row("Qwen3-30B-A3B"),
    "gpt-oss": Row("gpt-oss-20b"),
}
BY_HAND = "qwen", "llama", "llama8b", "llama-int8", "llama8b-int8", "llama8b-fp8", "moe"


def build(row: Row, device: str = "cuda") -> tuple[Any, Tensor]:
    import transformers

    warnings.simplefilter("ignore", FutureWarning)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            row.config, dtype=torch.bfloat16
        ).eval()
        tokens = torch.randint(3, 30000, (row.batch, row.context + CHECKED_TOKENS))
    if row.weights:
        from torchao import quantization

        name, arguments = FORMATS[row.weights]
        quantization.quantize_(
            model.model.layers, getattr(quantization, name)(**arguments)
        )
        torch.cuda.empty_cache()
    return model, tokens


def side_by_side(row: Row, jobs: Sequence[Any]) -> list[dict[Any, int]]:
    """Return a row's jobs with their bytes: in one group, or apart if they would fill the card."""
    need = 2 * build(Row(row.model), "meta")[0].num_parameters() + _BESIDE_WEIGHTS
    if len(jobs) * need > 0.6 * torch.cuda.get_device_properties().total_memory:
        return [{job: need} for job in jobs]
    return [dict.fromkeys(jobs, need)]


class Decoder:
    """A model with a cache that holds the prompt."""

    def __init__(self, model: Any, tokens: Tensor, row: Row) -> None:
        import transformers

        self.model, self.tokens, self.row = model, tokens, row
        self.cache = cache = transformers.StaticCache(
            model.config, max_cache_len=row.context + ROOM
        )
        self.run = lambda t, p: model(t, position_ids=p, past_key_values=cache).logits
        self.prefill()

    def prefill(self) -> None:
        self.cache.reset()
        prompt = self.tokens[:, : self.row.context]
        self.model(prompt, past_key_values=self.cache, logits_to_keep=1)

    def inputs(self, offset: int) -> tuple[Tensor, Tensor]:
        places = (
            torch.arange(self.row.tokens, device=self.tokens.device)
            + self.row.context
            + offset
        )
        return self.tokens[:, places], places.repeat(self.row.batch, 1)

    def step(self, *inputs: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return self.run(*inputs)

    def rewind(self, tensors: bool = True) -> None:
        for layer in self.cache.layers:
            if tensors:
                layer.cumulative_length.fill_(self.row.context)
            if layer.is_sliding:
                layer.cumulative_length_int = self.row.context

    def logits(self) -> Tensor:
        self.prefill()
        offsets = range(0, CHECKED_TOKENS, self.row.tokens)
        steps = [self.step(*self.inputs(offset)).clone() for offset in offsets]
        return torch.stack([steps[0][:, 0], steps[-1][:, -1]], 1).float()


@contextlib.contextmanager
def in_float32(model: torch.nn.Module, row: Row) -> Iterator[None]:
    """Convert each module's weights only while it runs, since the GPU is shared."""
    stored = {module: dict(module._parameters) for module in model.modules()}

    def dense(weight: Any) -> Tensor:
        if type(weight) is torch.nn.Parameter:
            return weight.float()
        if row.weights != "int4":
            return weight.dequantize(torch.float32)
        identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
        return torch.nn.functional.linear(identity, weight).t().float()

    def convert(module: Any, _: object, *result: object) -> None:
        for name, weight in stored[module].items():
            module._parameters[name] = (
                weight if result or weight is None else dense(weight)
            )
        torch.cuda.synchronize()  # queued work would go on while the process is paused

    with contextlib.ExitStack() as hooks:
        for module in stored:
            hooks.enter_context(module.register_forward_pre_hook(convert))
            hooks.enter_context(module.register_forward_hook(convert))
        yield


def error_over_eagers(decoder: Decoder) -> float:
    """Return the worse of the first and the last token's errors against float32, over eager's."""
    model, tokens, row = decoder.model, decoder.tokens, decoder.row
    got, eager = decoder.logits(), Decoder(model, tokens, row).logits()
    ends = tokens.new_tensor([row.context, tokens.shape[1] - 1])
    with in_float32(model, row):
        want = model(tokens, use_cache=False, logits_to_keep=ends).logits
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
        call()
    tuned = sum(record.get("basis", "").startswith("tuned") for record in records)
    return {"tuned": tuned, "decisions": [decisions.describe(r) for r in records]}


def measure_steps(row: Row, setting: str) -> None:
    model, tokens = build(row)
    decoder = Decoder(model, tokens, row)
    if setting == "gathered experts":
        model.set_experts_implementation("batched_mm")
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
            about["error"] = error_over_eagers(decoder)
        torch.cuda.empty_cache()

    def from_the_prompt(sample: Callable[[], float]) -> Callable[[], float]:
        return lambda: (decoder.rewind(), sample())[1]  # type: ignore[func-returns-value]

    samplers = {
        "wall": lambda: wall_seconds(step, STEPS),
        "device": lambda: device_seconds(step),
    }
    serve(about, {name: from_the_prompt(sample) for name, sample in samplers.items()})


def measure_by_hand(row: Row) -> None:
    import by_hand

    torch.manual_seed(0)
    like = torch.empty(0, dtype=torch.bfloat16, device="cuda")
    step = by_hand.Step(row.config, row.weights, row.context, row.context + ROOM, like)
    step.tune()
    error, graph = step.error(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    serve({"error": error}, {"wall": lambda: wall_seconds(graph.replay, STEPS)})


def run_jobs(groups: list[dict[Any, int]], store: str, at_once: int) -> dict[Any, Any]:
    """Run (job, row, setting) triples, and return all that each says and measures."""

    def launch(key: tuple[str, str, str]) -> Any:
        return start(
            *("--child", *key),
            stock=key[2] != "ours",
            TORCHINDUCTOR_COMPILE_THREADS="4",
            TORCHINDUCTOR_CUSTOM_OP_TUNING_DIR=f"{store}/{key[1]}",
        )

    about, best = measure_groups(groups, launch, at_once, rounds=4)
    return {key: about[key] | best[key] for key in about}


def report(names: Sequence[str], results: dict[Any, Any]) -> None:
    speeds, gains, peaks, errors = [], [], [], []
    walls = {ROWS[name]: results["step", name, "ours"]["wall"] for name in names}
    for name in names:
        row, ours = ROWS[name], results["step", name, "ours"]
        setting = min(
            row.stock_settings, key=lambda x: results["step", name, x]["wall"]
        )
        stock = results["step", name, setting]
        hand = results.get(("step", name, "by hand"), {}).get("wall")
        plain = replace(row, weights=None, tokens=1)
        gains.append(stock["wall"] / ours["wall"])
        speeds.append(
            [
                row.title,
                setting,
                *(
                    f"{x['wall'] * 1e3:.2f} ({x['device'] * 1e3:.2f})"
                    for x in (stock, ours)
                ),
                f"{gains[-1]:.2f}",
                *(
                    [f"{hand * 1e3:.2f}", f"{ours['wall'] / hand:.2f}"]
                    if hand
                    else ["", ""]
                ),
                f"{ours['wall'] / walls[plain]:.2f}"
                if plain in walls.keys() - {row}
                else "",
            ]
        )
        peaks.append(ours["peak"] / stock["peak"])
        errors.append(ours["error"])
    print(hardware(), end="\n\n")
    times = "stock, ms (device)", "ours, ms (device)", "stock / ours"
    beside = "by hand, ms", "ours / by hand", "ours / one token in bfloat16"
    table(["shape of", "stock's best", *times, *beside], speeds)
    print(
        f"Geometric mean of stock / ours: {statistics.geometric_mean(gains):.2f}. Our peak memory is at "
        f"most {max(peaks):.3f} of stock's, and our error at most {max(errors):.2f} of eager's.\n"
    )
    if again := results.get(("again", names[0], "ours")):
        print(
            f"A second process tunes {again['tuned']} calls of {ROWS[names[0]].model}.\n"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}")
    parser.add_argument(
        "--at-once", type=int, default=16, help="processes that share the GPU"
    )
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        _, name, setting = options.child
        with torch.no_grad():
            if setting == "by hand":
                return measure_by_hand(ROWS[name])
            return measure_steps(ROWS[name], setting)
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"there is no row {unknown.pop()}")
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU.")
    names = options.rows or list(ROWS)
    groups = []
    for name in names:
        settings = *ROWS[name].stock_settings, "ours", *["by hand"] * (name in BY_HAND)
        groups += side_by_side(ROWS[name], [("step", name, x) for x in settings])
    groups.sort(key=lambda group: -sum(group.values()))
    with tempfile.TemporaryDirectory() as store:
        results = run_jobs(groups, store, options.at_once)
        results |= run_jobs([{("again", names[0], "ours"): 0}], store, 1)
    report(names, results)


if __name__ == "__main__":
    main()
