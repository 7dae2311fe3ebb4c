"""How much slower the autotuner's pick is than the best candidate, beside stock's pick.

The oracle compiles each candidate in the op's place, on its own, and times the whole function.
"""

from __future__ import annotations

import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import common
import torch
from torch._inductor.kernel import custom_op
from tuning_cases import FAMILIES, op_of

PAIRS = [(family, shape) for family in FAMILIES for shape in FAMILIES[family].shapes]
MODES = {"CUDA graphs": "reduce-overhead", "no CUDA graphs": None}
WARMERS = 8


def inputs(family: str, shape: str) -> list[torch.Tensor]:
    shapes = FAMILIES[family].shapes[shape]
    return [torch.randn(s, device="cuda", dtype=torch.bfloat16) for s in shapes]


def compiled(family: str, op: Callable[..., Any], mode: str | None = None) -> Callable[..., Any]:
    around = FAMILIES[family].around
    return torch.compile(lambda *args: around(op, *args), fullgraph=True, dynamic=False, mode=mode)


def oracles(family: str, args: list[torch.Tensor]) -> Iterator[Callable[[], object]]:
    """One for each candidate, and last for the op itself."""
    torch.compiler.reset()
    candidates = [functools.partial(fn, **params) for fn, params in FAMILIES[family].candidates]
    for candidate in [*candidates, op_of(family)]:
        fn = compiled(family, candidate)
        # Each has a cache of its own, or a call would check the guards of the others first.
        inner = fn.__wrapped__  # type: ignore[attr-defined]
        inner.__code__ = inner.__code__.replace()
        run = functools.partial(fn, *args)
        run()
        yield run


def sampler(run: Callable[[], object], replayed: bool) -> Callable[[], float]:
    calls = 1
    if replayed:
        graph, calls = torch.cuda.CUDAGraph(), 20
        with torch.cuda.graph(graph):
            for _ in range(calls):
                run()
        run = graph.replay
    repeats = max(2, min(100, int(2e-3 / common.wall_seconds(run, 3))))
    return lambda: common.wall_seconds(run, repeats) / calls


def time_oracles() -> list[dict[str, list[list[float]]]]:
    """Two independent measurements of every candidate, for each pair and mode."""
    measured = []
    for family, shape in PAIRS:
        runs = list(oracles(family, inputs(family, shape)))
        times = {}
        for mode in MODES:
            samplers = {i: sampler(run, MODES[mode] is not None) for i, run in enumerate(runs)}
            times[mode] = [list(common.in_turns(samplers, 15).values()) for _ in range(2)]
        measured.append(times)
    return measured


def with_bound(fn: Callable[..., Any], params: dict[str, int]) -> Callable[..., Any]:
    """Stock passes a config's parameters to the op too, which does not take them."""

    def candidate(*args: Any) -> Any:
        return fn(*args, **params)

    candidate.__name__ = "_".join([fn.__name__, *map(str, params.values())])
    return candidate


def pick(family: str, shape: str, mode: str | None) -> tuple[int | None, float]:
    """The winner's position among the oracles, and the seconds spent tuning."""
    candidates, op = FAMILIES[family].candidates, op_of(family)
    functions = [with_bound(fn, params) for fn, params in candidates]
    custom_op.register_custom_op_autotuning(op, list(map(custom_op.CustomOpConfig, functions)))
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
    run = functools.partial(compiled(family, op, mode), *inputs(family, shape))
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
        cache = {"TORCHINDUCTOR_CACHE_DIR": shared, "TRITON_CACHE_DIR": f"{shared}/triton"}
        serial = {**cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        for warmer in [common.start("warm", str(i), stock=False, **serial) for i in range(WARMERS)]:
            common.answer(warmer)
        oracle = common.answer(common.start("oracle", stock=False, **serial))
    ours = common.answer(common.start("pick", *MODES))
    # Stock times its candidates the same way with and without CUDA graphs.
    (stock,) = common.answer(common.start("pick", "CUDA graphs", stock=True)).values()

    print(f"{common.hardware()}\n")
    rows, regrets = [], {(mode, who): [] for mode in MODES for who in ("ours", "stock", "noise")}  # type: ignore[var-annotated]
    for index, pair in enumerate(PAIRS):
        row = [*pair]
        for mode in MODES:
            first, second = oracle[index][mode]
            picks = ours[mode][index][0], stock[index][0], first.index(min(first))
            row.append(f"{min(second) * 1e6:.1f}")
            for who, position in zip(("ours", "stock", "noise"), picks, strict=True):
                if position is not None:
                    regrets[mode, who].append(second[position] / min(second))
                if who != "noise":
                    row.append("fails" if position is None else f"{regrets[mode, who][-1]:.2f}")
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
            pairs = PAIRS[int(share) :: WARMERS]
            common.reply([len(list(oracles(f, inputs(f, shape)))) for f, shape in pairs])
        case ["oracle"]:
            common.reply(time_oracles())
        case ["pick", *modes]:
            common.reply(pick_all(modes))
        case _:
            report()
