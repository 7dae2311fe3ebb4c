"""Attention for one new token, with its norms, rotation, cache write and mask.

The cache is read from the first position that the mask shows to the last, ``block_t`` at a time.
With ``splits``, several programs share that range, and a second kernel merges what they found.
With ``grouped``, a program serves all the query heads of one key head on the tensor cores.
Without, it serves one head, which is quicker while the card is far from full.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

import torch
from torch import Tensor

from .launching import dense_rows, launch, prefetch, wait_for_inputs


# A position whose mask is below the first of these gets no weight beside one above the second.
_HIDDEN, _SHOWN = tl.constexpr(-6e4), tl.constexpr(-3e4)
_LONGEST_SCAN = 8192


@triton.jit
def _shown_range(
    mask: tl.tensor, length: tl.tensor, SCAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first position that can get any weight, and the one after the last."""
    lows, highs = tl.full((SCAN,), length, tl.int32), tl.zeros((SCAN,), tl.int32)
    start = 0
    while start < length:
        t = start + tl.arange(0, SCAN)
        bias = tl.load(mask + t, t < length, float("-inf")).to(tl.float32)
        # A value that is neither hidden nor shown, such as NaN, turns the skipping off.
        lows = tl.minimum(
            lows, tl.where(bias < _HIDDEN, length, tl.where(bias > _SHOWN, t, -1))
        )
        highs = tl.maximum(highs, tl.where(bias < _HIDDEN, 0, t + 1))
        start += SCAN
    # One maximum over -lows and highs would do, but ptxas 12.8 drops that negation for sm_90.
    low, high = tl.min(lows), tl.max(highs)
    skips = (low >= 0) & (low < length)
    return tl.where(skips, low, 0), tl.where(skips, high, length)


@triton.jit
def _load_heads(
    heads: tl.tensor, is_head: tl.tensor, weight: tl.tensor, d: tl.tensor, partner: tl.tensor,
    D: tl.constexpr, ROTATES: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return each element, the one that it is rotated with, and the norm's weights for both."""
    own = tl.load(heads + d, is_head & (d < D), 0.0).to(tl.float32)
    other, own_weight, other_weight = own, own, own
    if ROTATES:
        other = tl.load(heads + partner, is_head & (d < D), 0.0).to(tl.float32)
    if weight is not None:
        own_weight = tl.load(weight + d, d < D, 0.0).to(tl.float32)
        other_weight = tl.load(weight + partner, d < D, 0.0).to(tl.float32)
    return own, other, own_weight, other_weight


@triton.jit
def _norm_and_rotate(
    loaded: tl.tuple, cos: tl.tensor, sin: tl.tensor, eps: tl.tensor,
    D: tl.constexpr, NORMS: tl.constexpr, NORM_OFFSET: tl.constexpr, ROTATES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    own, other, own_weight, other_weight = loaded
    squares = own * own
    if NORMS:
        own, other = (
            own * (own_weight + NORM_OFFSET),
            other * (other_weight + NORM_OFFSET),
        )
    if ROTATES:
        own = own * cos + other * sin
    if NORMS:
        own *= tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / D + eps)
    return own


@triton.jit
def _own_share(
    low: tl.tensor, high: tl.tensor, SPLITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if SPLITS > 1:
        share = tl.cdiv(high - low, SPLITS)
        low += tl.program_id(1) * share
        high = tl.minimum(high, low + share)
    return low, high


@triton.jit
def _scores(products: tl.tensor, scale: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    scores = products * scale
    if CAP is not None:
        scores = CAP * (2 * tl.sigmoid(2 / CAP * scores) - 1)
    return scores


@triton.jit
def _finite(peak: tl.tensor) -> tl.tensor:
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit
def _divide(
    weighted: tl.tensor, total: tl.tensor, EMPTY_IS_ZERO: tl.constexpr
) -> tl.tensor:
    return weighted / (tl.where(total == 0, 1.0, total) if EMPTY_IS_ZERO else total)


@triton.jit
def _decode_attention(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, keys: tl.tensor, values: tl.tensor,
    position: tl.tensor, mask: tl.tensor, cosines: tl.tensor, sines: tl.tensor,
    query_weight: tl.tensor, key_weight: tl.tensor, out: tl.tensor, partial: tl.tensor,
    length: tl.tensor, scale: tl.tensor, eps: tl.tensor, query_strides: tl.tuple,
    key_strides: tl.tuple, value_strides: tl.tuple, keys_strides: tl.tuple,
    values_strides: tl.tuple, mask_strides: tl.tuple, cos_stride: tl.tensor, sin_stride: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, NORM_OFFSET: tl.constexpr,
    ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr, ROTATES_QUERY: tl.constexpr,
    ROTATES_KEY: tl.constexpr, CAP: tl.constexpr, EMPTY_IS_ZERO: tl.constexpr,
    MASK_PER_HEAD: tl.constexpr, SCAN: tl.constexpr, SPLITS: tl.constexpr, BLOCK_G: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = keys.dtype.element_ty
    # The scores of one head are a column, as the positions are in the cache. A group's are rows.
    AXIS: tl.constexpr = 0 if BLOCK_G == 1 else 1
    batch, split = tl.program_id(2).to(tl.int64), tl.program_id(1)
    first_head = tl.program_id(0).to(tl.int64) * (1 if BLOCK_G == 1 else GROUP)
    kv_head = first_head // GROUP
    g, d = tl.arange(0, BLOCK_G)[:, None], tl.arange(0, BLOCK_D)[None, :]
    head, is_head = first_head + g, g < GROUP
    keys += batch * keys_strides[0] + kv_head * keys_strides[1]
    values += batch * values_strides[0] + kv_head * values_strides[1]
    key_stride, value_stride = keys_strides[2], values_strides[2]
    leads_group = first_head % GROUP == 0

    if DEPENDENT:
        if leads_group and key_stride == D and value_stride == D:
            end = length
            if position is not None:
                # The position may not be ready. This guess at it stays out of the L1 cache.
                end = tl.minimum(
                    end, tl.load(position, cache_modifier=".cg").to(tl.int32) + 1
                )
            start, end = _own_share(0, tl.maximum(end, 0), SPLITS)
            count = tl.minimum(tl.maximum(end - start, 0), 4 * BLOCK_T)
            prefetch(keys + start * D, count * D)
            prefetch(values + start * D, count * D)
        if query_weight is not None:
            prefetch(query_weight, D)
        if key_weight is not None:
            prefetch(key_weight, D)
        wait_for_inputs()

    # All loads come before the first reduction, so that they are under way together.
    cos, sin, partner = 1.0, 0.0, d
    if ROTARY > 0:
        leads = d % 2 == 0 if INTERLEAVED else d < ROTARY // 2
        gap: tl.constexpr = 1 if INTERLEAVED else ROTARY // 2
        partner = tl.where(d < ROTARY, tl.where(leads, d + gap, d - gap), d)
        cos = tl.load(cosines + batch * cos_stride + d, d < ROTARY, 1.0).to(tl.float32)
        sin = tl.load(sines + batch * sin_stride + d, d < ROTARY, 0.0).to(tl.float32)
        sin = tl.where(leads, -sin, sin)
    query += batch * query_strides[0] + head * query_strides[1]
    q = _load_heads(query, is_head, query_weight, d, partner, D, ROTATES_QUERY)
    if position is not None:
        slot = tl.load(position).to(tl.int64)
        key += batch * key_strides[0] + kv_head * key_strides[1]
        k = _load_heads(key, d >= 0, key_weight, d, partner, D, ROTATES_KEY)
        value += batch * value_strides[0] + kv_head * value_strides[1]
        v = tl.load(value + d, d < D, 0.0).to(DTYPE)
    if mask is not None:
        mask += batch * mask_strides[0]
        if MASK_PER_HEAD:
            mask += (
                first_head if BLOCK_G == 1 else tl.where(is_head, head, 0)
            ) * mask_strides[1]
    low, high = 0, length
    if SCAN > 0:
        low, high = _shown_range(mask, length, SCAN)
    if position is not None:
        slot = tl.where(slot < 0, slot + length, slot)
        high -= (slot == high - 1).to(tl.int32)
    low, high = _own_share(low, high, SPLITS)
    q = _norm_and_rotate(
        q, cos, sin, eps, D, query_weight is not None, NORM_OFFSET, ROTATES_QUERY
    )
    if BLOCK_G == 1:
        # This changes no value. Without it, Triton moves q among threads after broadcasting it.
        q = tl.gather(q, d, 1)

    peak = tl.full((BLOCK_G, 1), float("-inf"), tl.float32)
    total, weighted = (
        tl.zeros((BLOCK_G, 1), tl.float32),
        tl.zeros((BLOCK_G, BLOCK_D), tl.float32),
    )
    while low < high:
        t = low + tl.arange(0, BLOCK_T)
        reads = t < high
        if position is not None:
            reads &= t != slot.to(tl.int32)  # another program may be writing it
        bias = tl.where(tl.expand_dims(reads, 1 - AXIS), 0.0, float("-inf"))
        if mask is not None:
            at_mask = mask + tl.expand_dims(t, 1 - AXIS)
            bias = tl.load(at_mask, tl.expand_dims(reads, 1 - AXIS), float("-inf")).to(
                tl.float32
            )
        inside, at = reads[:, None] & (d < D), t[:, None].to(tl.int64)
        value_tile = tl.load(values + at * value_stride + d, inside, 0.0)
        if BLOCK_G == 1:
            key_tile = tl.load(keys + at * key_stride + d, inside, 0.0)
            products = tl.sum(key_tile.to(tl.float32) * q, 1, keep_dims=True)
        else:
            column = tl.arange(0, BLOCK_D)[:, None]
            at_keys = keys + t[None, :].to(tl.int64) * key_stride + column
            products = tl.dot(
                q.to(DTYPE), tl.load(at_keys, reads[None, :] & (column < D), 0.0)
            )
        scores = _scores(products, scale, CAP) + bias
        new_peak = tl.maximum(peak, tl.max(scores, AXIS, keep_dims=True))
        fade, weights = (
            tl.exp(peak - _finite(new_peak)),
            tl.exp(scores - _finite(new_peak)),
        )
        peak, total = new_peak, total * fade + tl.sum(weights, AXIS, keep_dims=True)
        if BLOCK_G == 1:
            terms = weights * value_tile.to(tl.float32)
            weighted = weighted * fade + tl.sum(terms, 0, keep_dims=True)
        else:
            weighted = tl.dot(weights.to(DTYPE), value_tile, weighted * fade)
        low += BLOCK_T

    if position is not None:
        # The new token goes to the first program, from its registers.
        fits = (slot >= 0) & (slot < length)
        tl.device_assert(fits, "the position is outside the KV cache")
        takes = fits & (split == 0)
        own_bias = tl.where(takes, 0.0, float("-inf"))
        if mask is not None:
            own_bias += tl.load(mask + tl.where(fits, slot, 0)).to(tl.float32)
        k = _norm_and_rotate(
            k, cos, sin, eps, D, key_weight is not None, NORM_OFFSET, ROTATES_KEY
        )
        writes = d < tl.where(takes & leads_group, D, 0)
        tl.store(keys + slot * key_stride + d, k, writes)
        tl.store(values + slot * value_stride + d, v, writes)
        score = _scores(tl.sum(q * k, 1, keep_dims=True), scale, CAP) + own_bias
        last_peak = tl.maximum(peak, score)
        old_share, share = (
            tl.exp(peak - _finite(last_peak)),
            tl.exp(score - _finite(last_peak)),
        )
        peak, total = last_peak, total * old_share + share
        weighted = weighted * old_share + share * v.to(tl.float32)
    row = batch * KV_HEADS * GROUP + head
    if SPLITS == 1:
        tl.store(
            out + row * D + d,
            _divide(weighted, total, EMPTY_IS_ZERO),
            is_head & (d < D),
        )
    else:
        partial += (row * SPLITS + split) * (BLOCK_D + 4)
        tl.store(partial + d, weighted, is_head)
        tl.store(partial + BLOCK_D, peak, is_head)
        tl.store(partial + BLOCK_D + 1, total, is_head)


@triton.jit
def _merge_splits(
    partial: tl.tensor, out: tl.tensor,
    D: tl.constexpr, EMPTY_IS_ZERO: tl.constexpr, SPLITS: tl.constexpr, BLOCK_D: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    if DEPENDENT:
        wait_for_inputs()
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)
    partial += (row * SPLITS + tl.arange(0, SPLITS)[:, None]) * (BLOCK_D + 4)
    weighted = tl.load(partial + d[None, :])
    peaks, totals = tl.load(partial + BLOCK_D), tl.load(partial + BLOCK_D + 1)
    fade = tl.exp(peaks - _finite(tl.max(peaks)))
    merged = _divide(tl.sum(weighted * fade, 0), tl.sum(totals * fade), EMPTY_IS_ZERO)
    tl.store(out + row * D + d, merged, d < D)


def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    key: Tensor | None = None,
    value: Tensor | None = None,
    position: Tensor | None = None,
    mask: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    norm_offset: float = 0.0,
    eps: float = 0.0,
    interleaved: bool = False,
    rotates_query: bool = False,
    rotates_key: bool = False,
    cap: float | None = None,
    empty_is_zero: bool = True,
    grouped: bool = False,
    block_t: int = 64,
    splits: int = 1,
    warps: int = 4,
) -> Tensor:
    """Write ``key`` and ``value`` to the caches at ``position``, if given, and attend to them.

    ``query`` is [batch, heads, D], ``key`` and ``value`` are [batch, KV heads, D], and the caches
    are [batch, KV heads, length, D] with dense rows. ``mask`` is added to the scores, and is
    [batch or 1, heads or 1, length]. ``cos`` and ``sin`` are [batch or 1, R], and rotate the first
    R elements of a head. A weight turns on an RMS norm, before the rotation. A row that is masked
    with -inf throughout gives zeros if ``empty_is_zero``, and NaN otherwise. ``splits`` is a power
    of two.
    """
    batch, kv_heads, length, size = keys.shape
    if values.shape != keys.shape or (mask is not None and mask.shape[-1] != length):
        shapes = [list(x.shape) for x in (keys, values, mask) if x is not None]
        raise ValueError(
            f"Attention needs keys, values and a mask of one length, but got {shapes}"
        )
    heads, block_d = query.shape[1], max(16, triton.next_power_of_2(size))
    query, key, value, mask, cos, sin, query_weight, key_weight = map(
        dense_rows, (query, key, value, mask, cos, sin, query_weight, key_weight)
    )
    out, partial = _output(query, keys), None
    if splits > 1:
        partial = out.new_empty(
            (batch, heads, splits, block_d + 4), dtype=torch.float32
        )
    mask_per_head = _strides(mask)[1] != 0
    scans = mask is not None and length > block_t and not (mask_per_head and grouped)
    launch(
        _decode_attention, [kv_heads if grouped else heads, splits, batch],
        query, key, value, keys, values, position, mask, cos, sin, query_weight, key_weight,
        out, partial, length, scale, eps,
        *map(_strides, (query, key, value, keys, values, mask)), _strides(cos)[0], _strides(sin)[0],
        kv_heads, heads // kv_heads, size, norm_offset,
        0 if cos is None else cos.shape[-1], interleaved, rotates_query, rotates_key,
        cap, empty_is_zero, mask_per_head,
        min(triton.next_power_of_2(length), _LONGEST_SCAN) if scans else 0, splits,
        max(16, triton.next_power_of_2(heads // kv_heads)) if grouped else 1, block_t, block_d,
        num_warps=warps, debug=True, sanitize_overflow=False,
    )  # fmt: skip
    if partial is not None:
        launch(
            _merge_splits,
            [batch * heads],
            partial,
            out,
            size,
            empty_is_zero,
            splits,
            block_d,
        )
    return out


def _output(query: Tensor, keys: Tensor, *_: Any) -> Tensor:
    return keys.new_empty(query.shape)


def _strides(tensor: Tensor | None) -> tuple[int, ...]:
    """Return all strides but the last, with 0 for a dimension that is broadcast."""
    if tensor is None:
        return 0, 0
    return tuple(
        tensor.stride(dim) * (tensor.shape[dim] > 1) for dim in range(tensor.ndim - 1)
    )


attend = torch.library.custom_op("inductor::decode_attention", _attend, mutates_args=())
write_and_attend = torch.library.custom_op(
    "inductor::decode_attention_", _attend, mutates_args=("keys", "values")
)
attend.register_fake(_output)
write_and_attend.register_fake(_output)
