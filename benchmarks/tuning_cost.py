"""What tuning adds to a cold compile, for our tuner and stock's, with many generated configs."""

from __future__ import annotations

import functools
import sys
from typing import Any

import common

import torch
from torch import Tensor
from torch._inductor.kernel.custom_op import (
    CustomOpConfig,
    register_custom_op_autotuning,
)
from torch._inductor.utils import get_k_splits


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = (
    [(256, 16384, 1024), (256, 65536, 1024)] if DEVICE == "cuda" else [(16, 1024, 16)]
)
OPTIONS: dict[str, Any] = {"max_autotune": True, "benchmark_fusion": True}


@torch.library.custom_op("cost::layer", mutates_args=())
def layer(a: Tensor, b: Tensor, bias: Tensor, parts: int = 2) -> Tensor:
    left, right = a.unflatten(1, (parts, -1)), b.unflatten(0, (parts, -1))
    return (torch.bmm(left.transpose(0, 1), right).sum(0) + bias).relu() * 2


@layer.register_fake
def _(a: Tensor, b: Tensor, bias: Tensor, parts: int = 2) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1])


def configs_for(tensors: dict[str, Tensor]) -> list[CustomOpConfig]:
    (m, k), n = tensors["a"].shape, tensors["b"].shape[1]
    return [CustomOpConfig(parts=int(parts)) for parts in get_k_splits(m, n, k)]


def child() -> None:
    register_custom_op_autotuning(layer, config_generator=configs_for)
    compiled = torch.compile(lambda *args: layer(*args), dynamic=False, options=OPTIONS)
    rows = []
    for m, k, n in SHAPES:
        sizes = (m, k), (k, n), (n,)
        args = [
            torch.randn(size, device=DEVICE, dtype=torch.float16) / 16 for size in sizes
        ]
        rows.append(common.wall_seconds(functools.partial(compiled, *args), 1))
        torch.testing.assert_close(compiled(*args), layer(*args), rtol=2e-2, atol=2e-2)
    common.reply(rows)


if __name__ == "__main__":
    if sys.argv[1:]:
        child()
    else:
        children = [common.start("child", stock=stock) for stock in (True, False)]
        rows = [
            [
                " x ".join(map(str, shape)),
                f"{stock:.1f}",
                f"{ours:.1f}",
                f"{ours / stock:.2f}",
            ]
            for shape, stock, ours in zip(
                SHAPES, *map(common.answer, children), strict=True
            )
        ]
        print(f"{common.hardware()}\n")
        common.table(["matmul", "stock, s", "ours, s", "ours / stock"], rows)
