"""The cross-entropy of rows of logits, which are overwritten with their gradient."""

from __future__ import annotations

import triton
import triton.language as tl

import torch
from torch import Tensor


_BLOCK = 8192


@triton.jit
def _capped(
    raw: tl.tensor, scale: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr
) -> tl.tensor:
    """Return the logits that the loss sees, and their slope."""
    x = raw.to(tl.float32) * scale
    slope = scale
    if CAPPED:
        bounded = 2 * tl.sigmoid(2 * x) - 1
        x = cap * bounded
        slope = scale * cap * (1 - bounded * bounded)
    return x, slope


@triton.jit
def _cross_entropy_rows(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    stride: tl.tensor,
    width: tl.constexpr,
    ignore_index: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    target = tl.load(targets + row)
    counts = target != ignore_index
    is_valid = (target >= 0) & (target < width)
    wanted, _ = _capped(
        tl.load(logits + target, mask=is_valid, other=0), scale, cap, CAPPED
    )
    top, total = -3e38, 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        raw = tl.load(logits + columns, mask=columns < width, other=0)
        x = tl.where(
            columns < width, _capped(raw, scale, cap, CAPPED)[0], float("-inf")
        )
        new_top = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
        top = new_top
    log_total = tl.log(total)
    tl.store(losses + row, tl.where(counts, (top - wanted) + log_total, 0))
    tl.debug_barrier()  # every thread has read the target's logit
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        raw = tl.load(logits + columns, mask=columns < width, other=0)
        x, slope = _capped(raw, scale, cap, CAPPED)
        gradient = (
            tl.exp((x - top) - log_total) - (columns == target).to(tl.float32)
        ) * slope
        tl.store(logits + columns, tl.where(counts, gradient, 0), mask=columns < width)


def cross_entropy_rows(
    logits: Tensor,
    targets: Tensor,
    losses: Tensor,
    ignore_index: int,
    scale: float,
    cap: float | None,
) -> None:
    """The rows of ``logits`` are dense, and so are ``targets`` and ``losses``."""
    sizes = logits.stride(0), logits.shape[1]
    with torch.cuda.device_of(logits):
        _cross_entropy_rows[(len(logits),)](
            *(logits, targets, losses, *sizes, ignore_index, scale, cap or 1.0),
            CAPPED=cap is not None,
            BLOCK=min(_BLOCK, triton.next_power_of_2(logits.shape[1])),
            num_warps=16,
        )
