"""Matmuls of 1 to 16 rows, with the norm before them and the pointwise work after them.

Such a matmul takes as long as reading its weights. Each program reads ``block_n`` columns of one
weight, or of the two weights of a gate, so the weights stay where they are. Each program also
normalizes the input for itself, which costs less than a kernel of its own.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import triton
import triton.language as tl

import torch
from torch import Tensor

from .launching import dense_rows, launch, prefetch, wait_for_inputs


if TYPE_CHECKING:
    from collections.abc import Sequence


MAX_ROWS = 16
MAX_WEIGHTS = 3

# Only the programs that start before the previous kernel ends gain from fetching early, and more
# than a few megabytes get in the way of that kernel's own reads.
_EARLY_PROGRAMS, _EARLY_BYTES = 1024, 8 << 20


@triton.jit
def _activate(y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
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
def _row_statistics(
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
def _scale_and_shift(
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
    row = tl.program_id(0)
    x += row * x_stride
    mean, variance = _row_statistics(
        x, tl.full((1, 1), 1, tl.int1), K, NORM, 1, BLOCK_K
    )
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        values = (tl.load(x + k, k < K).to(tl.float32) - mean) * tl.rsqrt(
            variance + eps
        )
        tl.store(
            out + row * K + k,
            _scale_and_shift(values, weight, bias, k, k < K, OFFSET),
            k < K,
        )


@triton.jit
def _accumulate(
    total: tl.tensor, values: tl.tensor, tile: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Add ``values @ tile.T``. One row keeps a sum for each element of the tile until the end."""
    if values.shape[0] == 1:
        total += tile.to(tl.float32) * values
    else:
        total = tl.dot(values.to(DTYPE), tl.trans(tile), total)
    return total


@triton.jit
def _sliced_product(
    x: tl.tensor, weight: tl.tensor, rows: tl.tensor, columns: tl.tensor, x_stride: tl.tensor,
    K: tl.constexpr, STRIDE_K: tl.constexpr, STRIDE_N: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SLICES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return a tile of ``x @ weight``, working on several slices of K at once.

    A narrow tile is one long chain of dependent instructions. So the slices are stacked, as more
    rows and more columns, and the blocks on the diagonal of their product are summed.
    """
    m, n = (
        tl.arange(0, SLICES * BLOCK_M)[:, None],
        tl.arange(0, SLICES * BLOCK_N)[None, :],
    )
    x_k = m // BLOCK_M * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    weight_k = n // BLOCK_N * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
    x += m % BLOCK_M * x_stride + x_k
    weight += n % BLOCK_N * STRIDE_N + weight_k * STRIDE_K
    total = tl.zeros((SLICES * BLOCK_M, SLICES * BLOCK_N), tl.float32)
    for start in range(0, K, SLICES * BLOCK_K):
        values = tl.load(x + start, (m % BLOCK_M < rows) & (start + x_k < K), 0.0)
        at_tile = weight + tl.cast(start, tl.int64) * STRIDE_K
        tile = tl.load(at_tile, (n % BLOCK_N < columns) & (start + weight_k < K), 0.0)
        total = tl.dot(values.to(tile.dtype), tile, total)
    diagonal = tl.where(m // BLOCK_M == n // BLOCK_N, total, 0.0)
    return tl.sum(
        tl.sum(tl.reshape(diagonal, (SLICES, BLOCK_M, SLICES, BLOCK_N)), 2), 0
    )


@triton.jit
def _skinny_linear(
    x: tl.tensor, norm_weight: tl.tensor, norm_bias: tl.tensor, residual: tl.tensor,
    weight0: tl.tensor, weight1: tl.tensor, weight2: tl.tensor, bias0: tl.tensor, bias1: tl.tensor,
    bias2: tl.tensor, out0: tl.tensor, out1: tl.tensor, out2: tl.tensor, rows: tl.tensor,
    x_stride: tl.tensor, residual_stride: tl.tensor, eps: tl.tensor, multiplier: tl.tensor,
    K: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, STRIDE_K: tl.constexpr,
    STRIDE_N: tl.constexpr, NORM: tl.constexpr, NORM_OFFSET: tl.constexpr, ACTIVATION: tl.constexpr,
    GATED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr, EARLY_PROGRAMS: tl.constexpr, EARLY_COUNT: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = weight0.dtype.element_ty
    BLOCKS0: tl.constexpr = (N0 + BLOCK_N - 1) // BLOCK_N
    BLOCKS1: tl.constexpr = (N1 + BLOCK_N - 1) // BLOCK_N
    block, width = tl.program_id(0), N0
    weight, bias, out = weight0, bias0, out0
    if N1 > 0:
        if block >= BLOCKS0:
            block, width, weight, out = block - BLOCKS0, N1, weight1, out1
            if bias0 is not None:
                bias = bias1
    if N2 > 0:
        if tl.program_id(0) >= BLOCKS0 + BLOCKS1:
            block, width, weight, out = block - BLOCKS1, N2, weight2, out2
            if bias0 is not None:
                bias = bias2
    first = block * BLOCK_N
    offset = first.to(tl.int64) * STRIDE_N

    m = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n, k = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
    is_row, is_column = m < rows, first + n < width
    if N0 % BLOCK_N == 0 and N1 % BLOCK_N == 0 and N2 % BLOCK_N == 0:
        is_column = n >= 0
    in_tile = n[:, None] * STRIDE_N + k * STRIDE_K
    if DEPENDENT:
        if STRIDE_K == 1 and tl.program_id(0) < EARLY_PROGRAMS:
            count = tl.minimum(
                (tl.minimum(width - first, BLOCK_N) - 1) * STRIDE_N + K, EARLY_COUNT
            )
            prefetch(weight + offset, count)
            if GATED:
                prefetch(weight1 + offset, count)
        if norm_weight is not None:
            prefetch(norm_weight, tl.where(tl.program_id(0) == 0, K, 0))
        wait_for_inputs()

    if residual is not None:
        at = residual + m * residual_stride + first + n[None, :]
        skipped = tl.load(at, is_row & is_column[None, :], 0.0)
    total = tl.zeros(
        (BLOCK_N, BLOCK_K) if BLOCK_M == 1 else (BLOCK_M, BLOCK_N), tl.float32
    )
    if SLICES > 1:
        done = tl.program_id(1) * BLOCK_M
        total = _sliced_product(
            x + done * x_stride, weight + offset, rows - done, width - first, x_stride,
            K, STRIDE_K, STRIDE_N, BLOCK_M, BLOCK_N, BLOCK_K, SLICES,
        )  # fmt: skip
    x += m * x_stride
    # An RMS norm scales whole rows, so it can be applied to the results, which saves a pass. Not
    # if the unscaled values have to pass through float16.
    SCALES_LAST: tl.constexpr = (
        NORM == "rms" and norm_bias is None and (BLOCK_M == 1 or tl.float16 != DTYPE)
    )
    if NORM is not None and not SCALES_LAST:
        mean, variance = _row_statistics(x, is_row, K, NORM, BLOCK_M, BLOCK_K)
    squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    gated_total = tl.zeros_like(total)
    for start in range(0, K if SLICES == 1 else 0, BLOCK_K):
        inside = k >= 0 if K % BLOCK_K == 0 else start + k < K
        at_tile = offset + tl.cast(start, tl.int64) * STRIDE_K
        tile = tl.load(weight + at_tile + in_tile, is_column[:, None] & inside, 0.0)
        if GATED:
            gated_tile = tl.load(
                weight1 + at_tile + in_tile, is_column[:, None] & inside, 0.0
            )
        values = tl.load(x + start + k, is_row & inside, 0.0).to(tl.float32)
        if SCALES_LAST:
            squares += values * values
        elif NORM is not None:
            values = tl.where(inside, (values - mean) * tl.rsqrt(variance + eps), 0.0)
        values = _scale_and_shift(
            values, norm_weight, norm_bias, start + k, inside, NORM_OFFSET
        )
        total = _accumulate(total, values, tile, DTYPE)
        if GATED:
            gated_total = _accumulate(gated_total, values, gated_tile, DTYPE)

    y = tl.sum(total, 1)[None, :] if BLOCK_M == 1 else total
    scale = (
        tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / K + eps) if SCALES_LAST else 1.0
    )
    y *= scale
    if bias0 is not None:
        y += tl.load(bias + first + n, is_column, 0.0).to(tl.float32)[None, :]
    y = _activate(y, ACTIVATION)
    if GATED:
        factor = (
            tl.sum(gated_total, 1)[None, :] if BLOCK_M == 1 else gated_total
        ) * scale
        if bias1 is not None:
            factor += tl.load(bias1 + first + n, is_column, 0.0).to(tl.float32)[None, :]
        y *= factor
    y *= multiplier
    if residual is not None:
        y += skipped.to(tl.float32)
    tl.store(out + m * width + first + n[None, :], y, is_row & is_column[None, :])


@torch.library.custom_op("inductor::skinny_linear", mutates_args=())
def skinny_linear(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    gated: bool,
    dtype: torch.dtype,
    norm: str | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    norm_offset: float = 0.0,
    eps: float = 0.0,
    activation: str | None = None,
    multiplier: float = 1.0,
    residual: Tensor | None = None,
    block_n: int = 16,
    block_k: int = 64,
    warps: int = 4,
    stages: int = 1,
    norm_apart: bool = False,
    slices: int = 1,
) -> list[Tensor]:
    """Return ``activation(norm(x) @ weight + bias) * multiplier + residual`` for each weight.

    With ``gated`` there are two weights and one result: the second's product multiplies the
    first's activation. ``norm`` is "rms" or "layer", and scales by ``norm_weight + norm_offset``.

    The caller sees to it that ``x`` is [rows, K], that the weights are [K, N] with equal dtypes and
    strides, and that all or none of them have a bias. If ``block_n * slices`` is 16 or more, a
    program takes 16 rows on the tensor cores, and otherwise one. More rows are right, but slow.
    With ``norm_apart`` or ``slices``, a kernel of its own normalizes. A gate is never sliced.
    """
    outputs = _outputs(x, weights, biases, gated, dtype)
    x, residual, norm_weight, norm_bias = map(
        dense_rows, (x, residual, norm_weight, norm_bias)
    )
    rows, depth = x.shape
    slices = 1 if gated else slices
    if norm and (norm_apart or slices > 1):
        normed = weights[0].new_empty(x.shape)
        block = min(triton.next_power_of_2(depth), 8192)
        launch(
            _normalize, [rows], x, norm_weight, norm_bias, normed, x.stride(0), eps,
            depth, norm, norm_offset, block, num_warps=8,
        )  # fmt: skip
        x, norm, norm_weight, norm_bias = normed, None, None, None
    widths = [output.shape[1] for output in outputs]
    programs = sum(triton.cdiv(width, block_n) for width in widths)
    early_count = (
        _EARLY_BYTES
        // weights[0].itemsize
        // (1 + gated)
        // min(programs, _EARLY_PROGRAMS)
    )
    block_m = 1 if block_n * slices < 16 else MAX_ROWS
    launch(
        _skinny_linear, [programs, triton.cdiv(rows, block_m)], x, norm_weight, norm_bias, residual,
        *_padded(weights), *_padded([*map(dense_rows, biases)]), *_padded(outputs),
        rows, x.stride(0), 0 if residual is None else residual.stride(0), eps, multiplier,
        depth, *_padded(widths, 0), *weights[0].stride(), norm, norm_offset, activation, gated,
        block_m, block_n, block_k, slices,
        _EARLY_PROGRAMS, early_count, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return outputs


def _outputs(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    gated: bool,
    dtype: torch.dtype,
    *_: Any,
) -> list[Tensor]:
    kept = weights[:1] if gated else weights
    return [x.new_empty((x.shape[0], weight.shape[1]), dtype=dtype) for weight in kept]


skinny_linear.register_fake(_outputs)


def _padded(values: Sequence[Any], filler: Any = None) -> list[Any]:
    return [*values, *[filler] * (MAX_WEIGHTS - len(values))]
