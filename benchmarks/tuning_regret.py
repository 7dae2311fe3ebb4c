"""How much slower the autotuner's pick is than the best candidate, beside stock's pick.

The oracle compiles each candidate in the op's place, on its own, and times the whole function.
Our tuned function is timed in turn with those. Stock's pick is judged by the oracle's time for it.
"""

from __future__ import annotations

import functools
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import common
import torch
from torch._inductor.kernel import custom_op
from tuning_cases import FAMILIES, op_of

PAIRS = [(family, shape) for family in FAMILIES for shape in FAMILIES[family].shapes]
MODES = {"CUDA graphs": "reduce-overhead", "no CUDA graphs": None}
WARMERS = 13
CALLS = 20  # in a sample, or in a CUDA graph

Run = Callable[[], object]


def inputs(family: str, shape: str) -> list[torch.Tensor]:
    shapes = FAMILIES[family].shapes[shape]
    return [torch.randn(s, device="cuda", dtype=torch.bfloat16) for s in shapes]


def compiled(family: str, op: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    around = FAMILIES[family].around
    return torch.compile(lambda *args: around(op, *args), fullgraph=True, dynamic=False, **options)


def entrant(family: str, op: Callable[..., Any], args: list[torch.Tensor]) -> Run:
    """Without guards, of which an oracle would have more than a tuned op."""
    fn = compiled(family, op, options={"guard_filter_fn": lambda guards: [False] * len(guards)})
    inner = fn.__wrapped__  # type: ignore[attr-defined]
    inner.__code__ = inner.__code__.replace()  # compiled code is found by the code object
    fn(*args)
    return functools.partial(fn, *args)


def entrants(family: str, shape: str) -> tuple[list[Run], dict[str, Run]]:
    """An oracle for each candidate and for the op itself; and the op as tuned for each mode."""
    from torch._inductor.op_tuning import launch_configs

    torch.compiler.reset()
    args = inputs(family, shape)
    candidates = [functools.partial(fn, **params) for fn, params in FAMILIES[family].candidates]
    # With launch configurations left to Inductor's own benchmark, the oracles would be slower.
    with mock.patch.object(
        launch_configs, "kernel_meta", lambda: {launch_configs.BACK_TO_BACK: True}
    ):
        oracles = [entrant(family, op, args) for op in [*candidates, op_of(family, "plain")]]
    tuned = {}
    for mode in MODES:  # this finds the stored result; the sampler makes the CUDA graph
        op, _ = register(family, benchmark_with_cudagraphs=MODES[mode] is not None)
        tuned[mode] = entrant(family, op, args)
    return oracles, tuned


def sampler(run: Run, replayed: bool) -> Callable[[], float]:
    if not replayed:
        return lambda: common.wall_seconds(run, CALLS)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            run()
    graph.replay()
    replays = max(2, min(100, int(2e-3 / common.wall_seconds(graph.replay, 3))))
    return lambda: common.wall_seconds(graph.replay, replays) / CALLS


def medians(samplers: list[Callable[[], float]], rounds: int) -> list[float]:
    """The host's speed drifts, so each sample is taken relative to its round."""
    order, taken = list(range(len(samplers))), []
    for _ in range(rounds):
        random.shuffle(order)
        samples = {index: samplers[index]() for index in order}
        taken.append((statistics.geometric_mean(samples.values()), samples))
    typical = statistics.median(level for level, _ in taken)
    return [typical * statistics.median(s[i] / level for level, s in taken) for i in sorted(order)]


def time_entrants(family: str, shape: str) -> dict[str, list[float]]:
    """For each mode: the oracles, the best of them once more, and the tuned op."""
    (oracles, tuned), times = entrants(family, shape), {}
    for mode in MODES:
        replayed = MODES[mode] is not None
        samplers = [sampler(run, replayed) for run in oracles]
        first = medians(samplers, 3 if replayed else 15)
        best = oracles[first.index(min(first))]
        samplers += [sampler(run, replayed) for run in (best, tuned[mode])]
        times[mode] = medians(samplers, 11 if replayed else 81)
    return times


def with_bound(fn: Callable[..., Any], params: dict[str, int]) -> Callable[..., Any]:
    """Stock passes a config's parameters to the op too, which does not take them."""

    def candidate(*args: Any) -> Any:
        return fn(*args, **params)

    candidate.__name__ = "_".join([fn.__name__, *map(str, params.values())])
    return candidate


def register(family: str, **options: Any) -> tuple[Any, list[Callable[..., Any]]]:
    op = op_of(family, "tuned")
    functions = [with_bound(fn, params) for fn, params in FAMILIES[family].candidates]
    configs = list(map(custom_op.CustomOpConfig, functions))
    custom_op.register_custom_op_autotuning(op, configs, **options)
    return op, functions


def pick(family: str, shape: str, mode: str | None) -> tuple[int | None, float]:
    """The winner's position among the oracles, and the seconds spent tuning."""
    op, functions = register(family)
    chosen: list[Any] = []
    spent = [0.0]

    def watch(module: Any, name: str, clock: bool) -> Any:
        original = getattr(module, name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            chosen.append(original(*args, **kwargs))
            spent[0] += (time.perf_counter() - start) * clock
            return chosen[-1]

        return mock.patch.object(module, name, watched)

    torch.compiler.reset()
    run = functools.partial(compiled(family, op, mode=mode), *inputs(family, shape))
    if hasattr(custom_op, "autotune_select_algorithm"):
        with watch(custom_op, "autotune_custom_op", True):
            with watch(custom_op, "autotune_select_algorithm", False):
                try:
                    run()
                except Exception as error:
                    print(f"stock, {family}: {str(error)[:200]}", file=sys.stderr)
                    return None, 0.0
        won = getattr(chosen[0][1], "decomposition", None)
        return [*functions, None].index(won), spent[0]

    from torch._inductor.op_tuning import lowering

    with watch(lowering, "_plan", True):
        run()
    (record,) = chosen[0].records
    return [row["name"] for row in record["candidates"]].index(record["winner"]), spent[0]


def pick_all(modes: list[str]) -> dict[str, list[tuple[int | None, float]]]:
    torch.compile(lambda x: x.sin().sum())(torch.ones(8, device="cuda"))  # starts the workers
    time.sleep(5)
    return {mode: [pick(*pair, MODES[mode]) for pair in PAIRS] for mode in modes}


def summary(values: list[float]) -> str:
    return f"{statistics.geometric_mean(values):.3f} / {max(values):.3f}"


def report() -> None:
    with tempfile.TemporaryDirectory() as shared:
        results: dict[str, Any] = {"TORCHINDUCTOR_CUSTOM_OP_TUNING_DIR": f"{shared}/tuning"}
        ours = common.answer(common.start("pick", *MODES, **results))
        settings: dict[str, Any] = results | {
            "TORCHINDUCTOR_CACHE_DIR": shared,
            "TRITON_CACHE_DIR": f"{shared}/triton",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "TORCHINDUCTOR_CUSTOM_OP_TUNING_STORED_ONLY": "1",
        }
        for warmer in [common.start("warm", str(i), **settings) for i in range(WARMERS)]:
            common.answer(warmer)
        # Launch configurations that were picked while the warmers shared the GPU are noise.
        for picked_config in Path(shared).rglob("*.best_config"):
            picked_config.unlink()
        timings = common.answer(common.start("time", **settings))
    # Stock times its candidates the same way with and without CUDA graphs.
    (stock,) = common.answer(common.start("pick", "CUDA graphs", stock=True)).values()

    print(f"{common.hardware()}\n")
    rows, regrets = [], {(mode, who): [] for mode in MODES for who in ("ours", "stock", "noise")}  # type: ignore[var-annotated]
    for index, pair in enumerate(PAIRS):
        row = [*pair]
        for mode in MODES:
            *oracles, again, tuned = timings[index][mode]
            best, picked = min(oracles), stock[index][0]
            theirs = None if picked is None else oracles[picked]
            times = {"ours": tuned, "stock": theirs, "noise": again}
            row.append(f"{best * 1e6:.1f}")
            for who, seconds in times.items():
                if seconds is not None:  # beating the oracle makes up for no miss
                    regrets[mode, who].append(max(1.0, seconds / best))
                if who != "noise":
                    row.append("fails" if seconds is None else f"{seconds / best:.2f}")
        rows.append(row)
    columns = [text for mode in MODES for text in (f"{mode}: best, us", "ours", "stock")]
    common.table(["op", "shape", *columns], rows)
    common.table(
        ["pick / oracle: geometric mean / worst", "ours", "stock", "oracle against itself"],
        [
            [mode, *(summary(regrets[mode, who]) for who in ("ours", "stock", "noise"))]
            for mode in MODES
        ],
    )
    both = [
        (a[1], b[1]) for a, b in zip(ours["CUDA graphs"], stock, strict=True) if b[0] is not None
    ]
    mine, theirs = map(sum, zip(*both, strict=True))
    print(
        f"Tuning the {len(both)} pairs that stock can tune, with cold caches: "
        f"{mine:.1f} s, stock {theirs:.1f} s ({mine / theirs:.2f} times)."
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["warm", share]:
            common.reply([len(entrants(*pair)) for pair in PAIRS[int(share) :: WARMERS]])
        case ["time"]:
            common.reply([time_entrants(*pair) for pair in PAIRS])
        case ["pick", *modes]:
            common.reply(pick_all(modes))
        case _:
            report()
