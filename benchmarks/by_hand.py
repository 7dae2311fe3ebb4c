"""A decode step at batch 1 in hand-written Triton: the practical limit that ``decode_models`` compares with.

A dense layer takes five kernels and a mixture's six. Sizes are constants that the tiles divide, norms
have no weights, and the query, key and value weights are one matrix. Qwen3's head norms are left out.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
import triton.testing

import torch
import torch.nn.functional as F
from torch import Tensor


_EPS = tl.constexpr(1e-6)
_CODES = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}


class Matrix(NamedTuple):
    stored: Tensor
    scales: Tensor | None = None  # one for each row

    def dense(self) -> Tensor:
        return self.stored.float() * (
            1 if self.scales is None else self.scales[:, None]
        )


@dataclass
class Layer:
    qkv: Matrix
    output: Matrix
    up: Matrix  # the gate's rows come first
    down: Matrix
    router: Matrix | None
    keys: Tensor
    values: Tensor


class Step:
    """A model with random weights, for a transformers config, and the token at ``position``."""

    def __init__(
        self, config: Any, weights: str | None, position: int, length: int, like: Tensor
    ) -> None:
        def normal(*shape: int) -> Tensor:
            return like.new_empty(shape).normal_(0, shape[-1] ** -0.5)

        def matrix(*shape: int) -> Matrix:
            if weights is None:
                return Matrix(normal(*shape))
            (dtype, largest), dense = _CODES[weights], normal(*shape).float()
            scales = dense.abs().amax(1) / largest
            codes = dense / scales[:, None]
            return Matrix(
                (codes if dtype.is_floating_point else codes.round()).to(dtype), scales
            )

        hidden, size = config.hidden_size, config.head_dim
        self.heads = config.num_attention_heads, *[config.num_key_value_heads] * 2
        self.top = getattr(config, "num_experts_per_tok", 0)
        experts = [config.num_experts] if self.top else []
        inner = config.moe_intermediate_size if self.top else config.intermediate_size
        self.layers = [
            Layer(
                matrix(sum(self.heads) * size, hidden),
                matrix(hidden, self.heads[0] * size),
                matrix(*experts, 2 * inner, hidden),
                matrix(*experts, hidden, inner),
                Matrix(normal(*experts, hidden)) if self.top else None,
                *(normal(self.heads[1], length, size) * 8 for _ in "kv"),
            )
            for _ in range(config.num_hidden_layers)
        ]
        self.head, self.token = (
            Matrix(normal(config.vocab_size, hidden)),
            normal(hidden) * 30,
        )
        self.angles = torch.rand(size // 2, device=like.device).repeat(2)
        self.position = torch.tensor([position], dtype=torch.int32, device=like.device)
        self.tiles: dict[str, Sequence[int]] = {}  # by role
        self.launch: dict[str, bool] = {"DEPENDENT": False}

    def tune(self) -> None:
        """Pick each role's tile by its time over all layers, and turn on dependent launch."""

        def pick(role: str, tiles: Sequence[Any], run: Callable[[], object]) -> None:
            def time(tile: Sequence[int]) -> float:
                self.tiles[role] = tile
                return triton.testing.do_bench_cudagraph(run, rep=3)

            self.tiles[role] = min(tiles, key=time)

        for role in "qkv", "output", "head", *["up", "down"] * (not self.top):
            own = (
                [self.head]
                if role == "head"
                else [getattr(x, role) for x in self.layers]
            )
            x = self.token.new_ones(own[0].stored.shape[1])
            depths = [depth for depth in (512, 1024, 2048) if len(x) % depth == 0]
            tiles = list(itertools.product((2, 4, 8), depths, (2, 4)))
            pick(role, tiles, lambda: [self._linear(role, x, weight) for weight in own])
        if self.top:
            self.tiles["router"] = 2, len(self.token), 4
            tiles = list(itertools.product((4, 8, 16), (2, 4, 8), [256]))
            pick(
                "experts",
                tiles,
                lambda: [self._mix(self.token, x) for x in self.layers],
            )
        if torch.cuda.get_device_capability() >= (9, 0):
            self.launch = {"DEPENDENT": True, "launch_pdl": True}

    def __call__(self) -> Tensor:
        x = self.token
        for layer in self.layers:
            qkv, (_, length, size) = self._linear("qkv", x, layer.qkv), layer.keys.shape
            attended = x.new_empty(self.heads[0] * size)
            _attend[(self.heads[0],)](
                qkv, layer.keys, layer.values, self.angles, self.position, attended,
                *self.heads[:2], size, length, min(length, 128), num_warps=8, **self.launch,
            )  # fmt: skip
            x = self._linear("output", attended, layer.output, x)
            if self.top:
                x = self._mix(x, layer)
            else:
                x = self._linear("down", self._linear("up", x, layer.up), layer.down, x)
        return self._linear("head", x, self.head)

    def _linear(
        self, role: str, x: Tensor, weight: Any, residual: Tensor | None = None
    ) -> Tensor:
        rows, depth, warps = self.tiles.get(role, (4, 32, 4))
        width = len(weight.stored) // (2 if role == "up" else 1)
        out = x.new_empty(width, dtype=torch.float32 if role == "router" else x.dtype)
        _multiply[(width // rows,)](
            x, *weight, residual, out, width, len(x), role not in ("output", "down"), role == "up",
            rows, depth, num_warps=warps, **self.launch,
        )  # fmt: skip
        return out

    def _mix(self, x: Tensor, layer: Layer) -> Tensor:
        up_rows, down_rows, depth = self.tiles.get("experts", (4, 4, 32))
        count, hidden, inner = layer.down.stored.shape
        logits, out = self._linear("router", x, layer.router), torch.empty_like(x)
        gated, chosen = (
            x.new_empty(self.top, inner),
            x.new_empty(self.top, dtype=torch.int32),
        )
        _experts_up[inner // up_rows, self.top](
            x, logits, layer.up.stored, gated, chosen, inner, hidden, count, self.top, up_rows,
            num_warps=8, **self.launch,
        )  # fmt: skip
        _experts_down[(hidden // down_rows,)](
            gated, chosen, layer.down.stored, x, out, hidden, inner, self.top, down_rows, depth,
            num_warps=8, **self.launch,
        )  # fmt: skip
        return out

    def error(self) -> float:
        """Return the logits' relative distance from those of plain torch in float32."""

        def norm(x: Tensor) -> Tensor:
            return F.rms_norm(x, x.shape, eps=_EPS.value)

        def rotate(x: Tensor) -> Tensor:
            first, second = x.chunk(2, -1)
            return (
                x * self.angles.cos()
                + torch.cat([-second, first], -1) * self.angles.sin()
            )

        def mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
            gate, value = (up.float() @ norm(x)).chunk(2)
            return down.float() @ (F.silu(gate) * value)

        x, past = self.token.float(), int(self.position)
        for layer in self.layers:
            qkv = (layer.qkv.dense() @ norm(x)).view(sum(self.heads), 1, -1)
            query, key, value = qkv.split(self.heads)
            keys = torch.cat([layer.keys[:, :past], rotate(key)], 1)
            values = torch.cat([layer.values[:, :past], value], 1)
            attended = F.scaled_dot_product_attention(
                rotate(query)[None], keys[None], values[None], enable_gqa=True
            )
            x = x + layer.output.dense() @ attended.flatten()
            if layer.router is None:
                x = x + mlp(x, layer.up.dense(), layer.down.dense())
            else:
                logits, chosen = (layer.router.dense() @ norm(x)).topk(self.top)
                each = [
                    mlp(x, layer.up.stored[e], layer.down.stored[e]) for e in chosen
                ]
                x = x + logits.softmax(0) @ torch.stack(each)
        want = self.head.dense() @ norm(x)
        return float((self() - want).norm() / want.norm())


@triton.jit
def _wait(DEPENDENT: tl.constexpr) -> None:
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def _load(pointer: tl.tensor) -> tl.tensor:
    value = tl.load(pointer)
    if value.dtype == tl.int8:
        # Put it in a float's own bits: the card converts integers at an eighth of the rate.
        return (value.to(tl.int32) + 0x4B400000).to(
            tl.float32, bitcast=True
        ) - 12582912.0
    else:
        return value.to(tl.float32)


@triton.jit
def _multiply(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, residual: tl.tensor, out: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, NORMS: tl.constexpr, GATED: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    first = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    second, squares = first, tl.zeros((BLOCK_K,), tl.float32)
    _wait(DEPENDENT)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        row, tile = _load(x + k), weight + n[:, None] * K + k[None, :]
        first += _load(tile) * row[None, :]
        if GATED:
            second += _load(tile + N * K) * row[None, :]
        if NORMS:
            squares += row * row
    y, z = tl.sum(first, 1), tl.sum(second, 1)
    if NORMS:
        factor = tl.rsqrt(tl.sum(squares) / K + _EPS)
        y, z = y * factor, z * factor
    if scales is not None:
        y *= tl.load(scales + n)
        if GATED:
            z *= tl.load(scales + N + n)
    if GATED:
        y = y * tl.sigmoid(y) * z
    if residual is not None:
        y += _load(residual + n)
    tl.store(out + n, y)


@triton.jit
def _experts_up(
    x: tl.tensor, logits: tl.tensor, weight: tl.tensor, out: tl.tensor, chosen: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr, TOP: tl.constexpr,
    BLOCK_N: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Each program finds the expert of its rank, and puts that one's share into its result."""
    slot, n = tl.program_id(1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    e, k = tl.arange(0, EXPERTS), tl.arange(0, K)
    _wait(DEPENDENT)
    scores = tl.load(logits + e)
    ties = (scores[None, :] == scores[:, None]) & (e[None, :] < e[:, None])
    rank = tl.sum(((scores[None, :] > scores[:, None]) | ties).to(tl.int32), 1)
    expert = tl.sum(tl.where(rank == slot, e, 0))
    shares = tl.where(rank < TOP, tl.exp(scores - tl.max(scores)), 0.0)
    if tl.program_id(0) == 0:
        tl.store(chosen + slot, expert)
    row = _load(x + k)
    row *= tl.rsqrt(tl.sum(row * row) / K + _EPS)
    tile = weight + expert.to(tl.int64) * 2 * N * K + n[:, None] * K + k[None, :]
    y = tl.sum(_load(tile) * row[None, :], 1)
    z = tl.sum(_load(tile + N * K) * row[None, :], 1)
    share = tl.sum(tl.where(rank == slot, shares, 0.0)) / tl.sum(shares)
    tl.store(out + slot * N + n, y * tl.sigmoid(y) * z * share)


@triton.jit
def _experts_down(
    gated: tl.tensor, chosen: tl.tensor, weight: tl.tensor, residual: tl.tensor, out: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TOP: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.arange(0, TOP)[None, :, None]
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    _wait(DEPENDENT)
    rows = weight + tl.load(chosen + slot).to(tl.int64) * N * K + n[:, None, None] * K
    total = tl.zeros((BLOCK_N, TOP, BLOCK_K), tl.float32)
    for start in tl.static_range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, None, :]
        total += _load(rows + k) * _load(gated + slot * K + k)
    tl.store(out + n, tl.sum(tl.sum(total, 2), 1) + _load(residual + n))


@triton.jit
def _rotated(
    head: tl.tensor, cos: tl.tensor, sin: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    d = tl.arange(0, D)
    partner = _load(head + (d + D // 2) % D)
    return _load(head + d) * cos + partner * tl.where(d < D // 2, -sin, sin)


@triton.jit
def _attend(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, angles: tl.tensor, position: tl.tensor,
    out: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr,
    LENGTH: tl.constexpr, BLOCK_T: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    head, d = tl.program_id(0), tl.arange(0, D)
    kv_head, past, angle = (
        head // (HEADS // KV_HEADS),
        tl.load(position),
        tl.load(angles + d),
    )
    cos, sin = tl.cos(angle), tl.sin(angle)
    keys, values = keys + kv_head * LENGTH * D, values + kv_head * LENGTH * D
    _wait(DEPENDENT)
    query = _rotated(qkv + head * D, cos, sin, D) * D**-0.5
    key = _rotated(qkv + (HEADS + kv_head) * D, cos, sin, D)
    weighted = _load(qkv + (HEADS + KV_HEADS + kv_head) * D + d)
    if head % (HEADS // KV_HEADS) == 0:
        tl.store(keys + past * D + d, key)
        tl.store(values + past * D + d, weighted)
    peak, total, start = tl.sum(query * key), 1.0, 0
    while start < past:
        t = start + tl.arange(0, BLOCK_T)
        at = t[:, None] * D + d[None, :]
        scores = tl.where(t < past, tl.sum(_load(keys + at) * query[None, :], 1), -1e30)
        new_peak = tl.maximum(peak, tl.max(scores))
        shares, fade = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        weighted = weighted * fade + tl.sum(shares[:, None] * _load(values + at), 0)
        peak, total = new_peak, total * fade + tl.sum(shares)
        start += BLOCK_T
    tl.store(out + head * D + d, weighted / total)
