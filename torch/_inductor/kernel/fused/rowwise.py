"""What the kernels that multiply a few rows share: norms, products and activations."""

from __future__ import annotations

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from .launching import launch, prefetch, wait_for_inputs


if TYPE_CHECKING:
    from torch import Tensor


def normalize(
    x: Tensor, kind: str, weight: Tensor | None, bias: Tensor | None, offset: float, eps: float,
    out: Tensor,
) -> Tensor:  # fmt: skip
    """Write the norm of each row to ``out``, in a launch of its own."""
    rows, depth = x.shape
    block = min(triton.next_power_of_2(depth), 8192)
    launch(
        _normalize,
        [rows],
        x,
        weight,
        bias,
        out,
        x.stride(0),
        eps,
        depth,
        kind,
        offset,
        block,
        num_warps=8,
    )
    return out


@triton.jit
def activate(y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        y = y * tl.sigmoid(y)
    elif ACTIVATION == "gelu":
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        y = y * tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    elif ACTIVATION == "quick_gelu":
        y = y * tl.sigmoid(1.702 * y)
    elif ACTIVATION == "relu":
        y = tl.where(y < 0, 0.0, y)
    elif ACTIVATION == "relu_squared":
        y = tl.where(y < 0, 0.0, y * y)
    return y


@triton.jit
def row_statistics(
    x: tl.tensor, is_row: tl.tensor,
    K: tl.constexpr, NORM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return what the norm subtracts from each row, and the mean square of what is left."""
    k = tl.arange(0, BLOCK_K)[None, :]
    mean = tl.zeros((BLOCK_M, 1), tl.float32)
    if NORM == "layer":
        sums = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
        for start in range(0, K, BLOCK_K):
            sums += tl.load(x + start + k, is_row & (start + k < K), 0.0).to(tl.float32)
        mean = tl.sum(sums, 1, keep_dims=True) / K
    squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for start in range(0, K, BLOCK_K):
        inside = is_row & (start + k < K)
        centred = tl.where(
            inside, tl.load(x + start + k, inside, 0.0).to(tl.float32) - mean, 0.0
        )
        squares += centred * centred
    return mean, tl.sum(squares, 1, keep_dims=True) / K


@triton.jit
def scale_and_shift(
    values: tl.tensor, weight: tl.tensor, bias: tl.tensor, k: tl.tensor, inside: tl.tensor,
    OFFSET: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if weight is not None:
        values *= tl.load(weight + k, inside, 0.0).to(tl.float32) + OFFSET
    if bias is not None:
        values += tl.load(bias + k, inside, 0.0).to(tl.float32)
    return values


@triton.jit
def _normalize(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, x_stride: tl.tensor,
    eps: tl.tensor,
    K: tl.constexpr, NORM: tl.constexpr, OFFSET: tl.constexpr, BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Normalize one row, for a matmul whose programs would each have to do too many."""
    if DEPENDENT:
        if weight is not None:
            prefetch(weight, K)
        wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    x += row * x_stride
    mean, variance = row_statistics(x, tl.full((1, 1), 1, tl.int1), K, NORM, 1, BLOCK_K)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        values = (tl.load(x + k, k < K).to(tl.float32) - mean) * tl.rsqrt(
            variance + eps
        )
        tl.store(
            out + row * K + k,
            scale_and_shift(values, weight, bias, k, k < K, OFFSET),
            k < K,
        )


@triton.jit
def accumulate(
    total: tl.tensor, values: tl.tensor, tile: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Add ``values @ tile.T``. One row keeps a sum for each element of the tile until the end."""
    if values.shape[0] == 1:
        total += tile.to(tl.float32) * values
    else:
        total = tl.dot(values.to(DTYPE), tl.trans(tile.to(DTYPE)), total)
    return total
