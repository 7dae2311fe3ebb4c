"""Direct replay in a long-lived server: its memory after many sizes, and a soak with reloads."""

from __future__ import annotations

import gc
import random
import resource
import sys
from typing import Any
from unittest import mock

import common

import torch
from torch import nn, Tensor


SIZES, SOAK_STEPS, RELOAD_EVERY = 200, 100_000, 2_500
gain = [1.0]


@torch.library.custom_op("soak::amplify", mutates_args=())
def amplify(x: Tensor) -> Tensor:
    return x * gain[0]


amplify.register_fake(torch.empty_like)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 16 * width), nn.Linear(16 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(amplify(self.up(x).sin()).tanh())


def build(width: int, depth: int, is_direct: bool) -> tuple[Any, Any]:
    model = nn.Sequential(*(Block(width) for _ in range(depth))).cuda()
    settings = {
        "triton.cudagraphs": True,
        "triton.cudagraph_direct_replay": is_direct,
        "custom_should_partition_ops": ["soak::amplify"],
    }
    compiled = torch.compile(model, options=settings, fullgraph=True)

    def step(x: Tensor) -> Tensor:
        torch._dynamo.mark_dynamic(x, 0)
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(x)

    return model, step


def reserved_mib() -> float:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() / 2**20


def many_sizes(is_direct: bool) -> float:
    model, step = build(512, 2, is_direct)
    start = reserved_mib()
    for rows in random.Random(0).sample(range(2, 2049), SIZES):
        x = torch.randn(rows, 512, device="cuda")
        for _ in range(3):
            torch.testing.assert_close(step(x), model(x), rtol=1e-3, atol=1e-3)
    return reserved_mib() - start


def soak() -> list[list[str]]:
    (model, step), rng, rows = build(64, 1, True), random.Random(0), []
    inputs = [torch.randn(n, 64, device="cuda") for n in (2, 3, 5, 8, 16, 33, 64, 128)]
    replay, replays, worst = (
        torch.cuda.CUDAGraph.replay,
        0,
        torch.zeros((), device="cuda"),
    )

    def counted(graph: torch.cuda.CUDAGraph) -> None:
        nonlocal replays
        replays += 1
        replay(graph)

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", counted):
        for done in range(0, SOAK_STEPS, RELOAD_EVERY):
            model[0].load_state_dict(Block(64).cuda().state_dict(), assign=True)
            cases = []
            for gain[0] in (0.5, 1.0, 2.0):
                cases += [(gain[0], x, model(x)) for x in inputs]
            for gain[0], x, want in rng.choices(cases, k=RELOAD_EVERY):
                worst = torch.maximum(worst, torch.dist(step(x), want, torch.inf))
            if (steps := done + RELOAD_EVERY) % (SOAK_STEPS // 4) == 0:
                assert worst < 1e-3, worst
                host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
                graphs = sum(type(x) is torch.cuda.CUDAGraph for x in gc.get_objects())
                held = f"{reserved_mib():.0f}", f"{host:.0f}", str(graphs)
                rows.append(
                    [
                        f"{steps:,}",
                        f"{replays / (2 * steps):.1%}",
                        f"{worst:.0e}",
                        *held,
                    ]
                )
    return rows


if __name__ == "__main__":
    if sys.argv[1:]:
        with torch.no_grad():
            common.reply(
                soak() if sys.argv[1] == "soak" else many_sizes(sys.argv[1] == "direct")
            )
    else:
        children = [common.start(job) for job in ("trees", "direct", "soak")]
        trees, direct, rows = map(common.answer, children)
        print(f"{common.hardware()}\n")
        common.table(
            ["sizes", "CUDA graph trees, MiB", "direct replay, MiB", "direct / trees"],
            [[SIZES, f"{trees:.0f}", f"{direct:.0f}", f"{direct / trees:.2f}"]],
        )
        header = [
            "steps",
            "replayed",
            "worst error",
            "GPU, MiB",
            "host peak, MiB",
            "CUDA graphs",
        ]
        common.table(header, rows)
