"""The candidates for what ``linear_pattern`` matches: launches of ``linear_kernel``."""

from __future__ import annotations

import math
from typing import Any

import triton

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ...op_tuning.options import CustomOpConfig, Unsupported
from ...op_tuning.sizes import Point, upper_bound
from . import linear_kernel
from .linear_kernel import MAX_ROWS, MAX_WEIGHTS
from .support import card_limits, runs_on


def skinny_linear(
    x: Tensor,
    weight0: Tensor,
    dtype: torch.dtype,
    *,
    gate_half: int | None = None,
    **rest: Any,
) -> list[Tensor]:
    """Call the kernel on what the pattern captured, each tensor in whatever shape it has."""
    weights = [
        weight0,
        *(rest.pop(f"weight{i}") for i in (1, 2) if f"weight{i}" in rest),
    ]
    biases = [
        rest.pop(f"bias{i}").reshape(-1)
        for i in range(MAX_WEIGHTS)
        if f"bias{i}" in rest
    ]
    if gate_half is not None:
        order = -1 if gate_half else 1
        weights = list(weight0.chunk(2, 1))[::order]
        biases = [half for bias in biases for half in bias.chunk(2)][::order]
    shapes = {
        "norm_weight": [-1],
        "norm_bias": [-1],
        "residual": [-1, weights[0].shape[1]],
    }
    for name in sorted(shapes.keys() & rest.keys()):  # the trace keys the stored result
        rest[name] = rest[name].reshape(shapes[name])
    x, gated = x.reshape(-1, len(weight0)), rest.pop("gated", False)
    return linear_kernel.skinny_linear(x, weights, biases, gated, dtype, **rest)


def _supports(
    x: Tensor, weight0: Tensor, dtype: torch.dtype, **_: Any
) -> bool | Unsupported:
    # The size comes first: no other dtype or layout would help a matmul that is too large.
    rows = x.numel() // len(weight0)
    too_many = Unsupported(f"it takes at most {MAX_ROWS} rows")
    # A dynamic batch that is small now gets a graph of its own, unless it has a declared range.
    if Point()(rows) > MAX_ROWS or MAX_ROWS < upper_bound(rows) < math.inf:
        return too_many
    if not (runs := runs_on(weight0)):
        return runs
    if torch.float64 in (x.dtype, dtype):
        return Unsupported("its norm and its sums are in float32, not float64")
    strides = weight0.stride()
    if not all(isinstance(stride, int) for stride in strides) or min(strides) != 1:
        return Unsupported("it needs a weight with dense rows or columns")
    return True if guard_or_false(rows <= MAX_ROWS) else too_many


def configs(tensors: dict[str, Tensor]) -> list[CustomOpConfig]:
    """Return the few launch configurations that can win at these sizes."""
    weight = tensors["weight0"]
    depth, rows = len(weight), Point()(tensors["x"].numel() // len(weight))
    width = sum(
        int(tensors[key].shape[1]) for key in tensors if key.startswith("weight")
    )
    processors, shared_bytes = card_limits(weight.device)
    if rows > MAX_ROWS or not runs_on(weight):
        return [CustomOpConfig(skinny_linear, supports=_supports)]
    options: list[dict[str, Any]]
    if not weight.is_cuda:  # the interpreter is slow for each program
        options = [{"block_n": 128, "block_k": 128}]
    elif rows == 1 and weight.stride(0) == 1:
        tiles = [(2, 2048, 4), (4, 2048, 8), (2, 1024, 4), (4, 1024, 4)]
        tiles += [(1, 2048, 4)] * (width >= 4 * depth)
        options = [
            {"block_n": n, "block_k": k, "warps": warps} for n, k, warps in tiles
        ]
    else:
        narrow = [(16, 64, 4, 6, 4), (16, 64, 4, 9, 4), (32, 64, 4, 5, 4)]
        narrow += [(16, 128, 2, 6, 1), (32, 128, 4, 5, 1)]
        wide = [(64, 128, 4, 4, 1), (64, 256, 4, 3, 1), (32, 128, 4, 5, 1)]
        options = [
            {
                "block_n": n,
                "block_k": k,
                "warps": warps,
                "stages": stages,
                "slices": slices,
            }
            for n, k, warps, stages, slices in (
                narrow if width < 64 * processors else wide
            )
            # A tile of x, and those of a gate's two weights or of all the slices, for each stage.
            if 2 * (max(2, slices) * n + slices * MAX_ROWS) * k * stages <= shared_bytes
        ]
        if "norm_weight" in tensors and rows > 1:
            options = [
                options[-1],
                *({**option, "norm_apart": True} for option in options),
            ]
    for option in options:
        option["block_k"] = min(
            option["block_k"], max(16, triton.next_power_of_2(depth))
        )
    distinct = {str(option): option for option in options}.values()
    return [
        CustomOpConfig(skinny_linear, supports=_supports, **option)
        for option in distinct
    ]
