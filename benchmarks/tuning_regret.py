"""How much slower a tuned op is than its best candidate, for our tuner and for stock's.

The oracle uses no tuner: it compiles each candidate in the op's place. Each process times its tuned
function in turn with oracles of its own, and has the GPU to itself while it tunes and times.
"""

from __future__ import annotations

import functools
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

import common
from filelock import FileLock
from tuning_cases import FAMILIES, op_of

import torch
from torch._inductor.kernel import custom_op
from torch._inductor.runtime.triton_heuristics import CachingAutotuner


MODES = {"replayed": True, "launched": False}
TUNERS = ("ours", "stock")
CALLS = 20  # in a sample, or in a CUDA graph

Run = Callable[[], object]


def candidate(family: str, op: Callable[..., Any], args: list[torch.Tensor]) -> Run:
    """Without guards, of which an oracle would have more than a tuned op."""
    around = FAMILIES[family].around

    def model(*args: Any) -> Any:
        return around(op, *args)

    # Compiled code is found by the code object.
    model.__code__ = model.__code__.replace()
    options: dict[str, Any] = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    compiled = torch.compile(model, fullgraph=True, dynamic=False, options=options)
    compiled(*args)
    return functools.partial(compiled, *args)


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
    return [
        typical * statistics.median(s[i] / level for level, s in taken)
        for i in sorted(order)
    ]


def with_bound(fn: Callable[..., Any], params: dict[str, int]) -> Callable[..., Any]:
    """Stock passes a config's parameters to the op too, which does not take them."""

    def candidate(*args: Any) -> Any:
        return fn(*args, **params)

    candidate.__name__ = "_".join([fn.__name__, *map(str, params.values())])
    return candidate


def tune_and_time(
    family: str, args: list[torch.Tensor], oracles: list[Run]
) -> dict[str, Any]:
    """Return, for each mode, the seconds of the best oracle and of the tuned function."""
    runs, times = [*oracles, candidate(family, op_of(family, "tuned"), args)], {}
    for mode, replayed in MODES.items():
        *others, tuned = medians(
            [sampler(run, replayed) for run in runs], 9 if replayed else 31
        )
        times[mode] = min(others), tuned
    return times


def child(family: str, lock: str) -> None:
    candidates = [with_bound(*pair) for pair in FAMILIES[family].candidates]
    configs = list(map(custom_op.CustomOpConfig, candidates))
    custom_op.register_custom_op_autotuning(op_of(family, "tuned"), configs)
    pick_launch, samplers = CachingAutotuner.autotune_to_one_config, {}

    def pick_alone(*args: Any, **kwargs: Any) -> None:
        with FileLock(lock):  # the processes compile their oracles side by side
            pick_launch(*args, **kwargs)

    with mock.patch.object(CachingAutotuner, "autotune_to_one_config", pick_alone):
        for shape, sizes in FAMILIES[family].shapes.items():
            args = [
                torch.randn(size, device="cuda", dtype=torch.bfloat16) for size in sizes
            ]
            oracles = [
                candidate(family, op, args)
                for op in [*candidates, op_of(family, "plain")]
            ]
            samplers[shape] = functools.partial(tune_and_time, family, args, oracles)
    common.serve(None, samplers)  # type: ignore[arg-type]


def report() -> None:
    with tempfile.TemporaryDirectory() as directory:
        children = {
            (who, family): common.start(
                family, f"{directory}/lock", stock=who == "stock"
            )
            for who in TUNERS
            for family in FAMILIES
        }
        times: Any = common.measure_in_turns(children, rounds=1)[1]
    rows, regrets = [], {mode: {who: [] for who in TUNERS} for mode in MODES}  # type: ignore[var-annotated]
    for family, shape in (
        (name, shape) for name in FAMILIES for shape in FAMILIES[name].shapes
    ):
        rows.append([family, shape])
        for mode in MODES:
            rows[-1].append(f"{times['stock', family][shape][mode][0] * 1e6:.1f}")
            for who in TUNERS:
                best, tuned = times[who, family][shape][mode]
                regrets[mode][who].append(tuned / best)
                rows[-1].append(f"{tuned / best:.2f}")
    for name, summary in ("geometric mean", statistics.geometric_mean), ("worst", max):
        rows.append([name, ""])
        for mode in MODES:
            rows[-1] += ["", *(f"{summary(regrets[mode][who]):.2f}" for who in TUNERS)]
    print(f"{common.hardware()}\n")
    columns = [text for mode in MODES for text in (f"{mode}: best, us", *TUNERS)]
    common.table(["op", "shape", *columns], rows)


if __name__ == "__main__":
    child(*sys.argv[1:]) if sys.argv[1:] else report()
