"""Time and memory inside ``Scheduler.graph_partition`` as a graph grows, beside stock torch.

Every fourth node is a split op, and one size is dynamic. Arguments: the numbers of nodes.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import resource
import sys
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import common

import torch
from torch import Tensor
from torch._inductor import config, scheduler


Op = Callable[[Tensor, Tensor], Tensor]

# From the op, the last two values and the node's own weight to the next two values.
SHAPES: dict[str, Callable[[Op, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]] = {
    "chain": lambda op, a, b, w: (op(a, a), b),
    "diamonds": lambda op, a, b, w: (op(a, b), a),
    "views": lambda op, a, b, w: (op(a.t()[:, :].t(), b.unsqueeze(0)[0]), a),
    "own weights": lambda op, a, b, w: (op(a, w), b),
}


def define(name: str) -> Any:
    def add(x: Tensor, y: Tensor) -> Tensor:
        return x + y

    op = torch.library.custom_op(f"scaling::{name}", add, mutates_args=())
    op.register_fake(lambda x, y: torch.empty_like(x))
    return op


def peak_bytes(run: Callable[[], object]) -> int:
    """In a fork, which leaves this process's caches cold."""
    context = multiprocessing.get_context("fork")
    peak: Any = context.Value("q")

    def trace() -> None:
        tracemalloc.start()
        with contextlib.suppress(RecursionError):  # the parent reports it
            run()
        peak.value = tracemalloc.get_traced_memory()[1]

    child = context.Process(target=trace)
    child.start()
    child.join()
    return peak.value


def user_seconds() -> float:
    """After a fork, the kernel's time is mostly for pages that were shared."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_utime


def measure(shape: str, nodes: int) -> str:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    keep, cut, step = define("keep"), define("cut"), SHAPES[shape]
    steps = nodes // 5 if shape == "views" else nodes  # each comes with its views
    weights = [torch.nn.Parameter(torch.zeros(8, device=device)) for _ in range(nodes)]

    def model(x: Tensor) -> Tensor:
        a = b = x
        for index in range(steps):
            a, b = step(cut if index % 4 == 3 else keep, a, b, weights[index])
        return a

    partition, spent = scheduler.Scheduler.graph_partition, []

    def timed(self: scheduler.Scheduler) -> Any:
        peak = peak_bytes(lambda: partition(self))
        start, oldest = user_seconds(), gc.get_stats()[-1]
        result = partition(self)
        note = " with a full collection" * (gc.get_stats()[-1] != oldest)
        spent.append(f"{user_seconds() - start:.2f} s{note}, {peak / 1e6:.1f} MB")
        print(f"{shape}, {nodes} nodes: {spent[-1]}", file=sys.stderr)
        return result

    x = torch.zeros(8, 8, device=device)
    torch._dynamo.mark_dynamic(x, 0)
    settings = {
        "custom_should_partition_ops": ["scaling::cut"],
        "triton.cudagraphs": True,
        "graph_partition": True,
        "fx_graph_cache": False,
        "compile_threads": 1,
    }
    start = time.perf_counter()
    with (
        mock.patch.object(scheduler.Scheduler, "graph_partition", timed),
        mock.patch.object(scheduler.BaseSchedulerNode, "is_gpu", lambda self: True),
        config.patch(settings),
        torch.no_grad(),
    ):
        try:
            torch.compile(model, fullgraph=True)(x)
        except Exception as error:
            return type(getattr(error, "inner_exception", error)).__name__
    (cost,) = spent
    return f"{cost} (of {time.perf_counter() - start:.0f} s)"


def report(sizes: list[str]) -> None:
    columns = [
        (stock, size)
        for stock in (False, True)
        for size in sizes[: 1 if stock else None]
    ]

    def cell(shape: str, stock: bool, size: str) -> str:
        return common.answer(common.start("measure", shape, size, stock=stock))

    # Two threads of one core slow each other.
    with ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1)) as pool:
        cells = {s: [pool.submit(cell, s, *own) for own in columns] for s in SHAPES}
    print(f"{common.hardware()}\n")
    common.table(
        ["partitioning (of the whole compile)"]
        + [f"{'stock' if stock else 'ours'}, {size} nodes" for stock, size in columns],
        [[shape, *(x.result() for x in row)] for shape, row in cells.items()],
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["measure", shape, nodes]:
            common.reply(measure(shape, int(nodes)))
        case sizes:
            report(sizes or ["1000", "10000"])
