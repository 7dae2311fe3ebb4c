"""The ops, candidates and shapes of the regret benchmark."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor


@dataclass(frozen=True)
class Family:
    body: Callable[..., Any]
    candidates: list[tuple[Callable[..., Any], dict[str, int]]]
    around: Callable[..., Any]  # the model code: calls its first argument on the others
    shapes: dict[str, list[tuple[int, ...]]]


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def split_k(a: Tensor, b: Tensor, splits: int) -> Tensor:
    a, b = a.unflatten(1, (splits, -1)), b.unflatten(0, (splits, -1))
    return torch.bmm(a.transpose(0, 1), b).sum(0)


def rms_norm(x: Tensor, w: Tensor) -> Tensor:
    return F.rms_norm(x, w.shape, w, 1e-6)


def norm_in_parts(x: Tensor, w: Tensor, parts: int) -> Tensor:
    squares = x.float().square().unflatten(-1, (parts, -1)).sum(-1).sum(-1, keepdim=True)
    return (x * torch.rsqrt(squares / x.shape[-1] + 1e-6) * w).to(x.dtype)


def norm_by_dot(x: Tensor, w: Tensor) -> Tensor:
    squares = torch.bmm(x[:, None, :], x[:, :, None])[:, 0].float()
    return (x * torch.rsqrt(squares / x.shape[-1] + 1e-6) * w).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, w), total


def add_norm_in_parts(x: Tensor, residual: Tensor, w: Tensor, parts: int) -> tuple[Tensor, Tensor]:
    total = x + residual
    return norm_in_parts(total, w, parts), total


def silu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def silu_by_tanh(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    return (gate * (torch.tanh(gate / 2) + 1) / 2 * up).to(x.dtype)


def silu_by_glu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.glu(torch.cat([gate * up, gate], -1))


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def rotary_by_roll(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * torch.cat([cos, cos], -1) + x.roll(cos.shape[-1], -1) * torch.cat([-sin, sin], -1)


def rotary_by_flip(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs, signs = x.unflatten(-1, (2, -1)), torch.arange(-1, 2, 2, device=x.device)[:, None]
    return (pairs * cos[..., None, :] + pairs.flip(-2) * sin[..., None, :] * signs).flatten(-2)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


@triton.jit
def softmax_kernel(x, out, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0) * COLUMNS + tl.arange(0, BLOCK)
    largest, total = -float("inf"), 0.0
    for start in range(0, COLUMNS, BLOCK):
        values = tl.load(x + row + start).to(tl.float32)
        new_largest = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(values - new_largest))
        largest = new_largest
    for start in range(0, COLUMNS, BLOCK):
        values = tl.load(x + row + start).to(tl.float32)
        tl.store(out + row + start, tl.exp(values - largest) / total)


def softmax_in_triton(x: Tensor, block: int) -> Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(softmax_kernel)[(x.shape[0],)](x, out, x.shape[1], block)
    return out


ROWS = (1, 32, 1024, 8192)
MATMULS = [(32, 32768, 32), (16, 16384, 128), (64, 131072, 64), (256, 8192, 256)]
MATMULS += [(1, 8192, 2048), (2048, 4096, 1024)]

FAMILIES = {
    "split-K matmul": Family(
        matmul,
        [(split_k, {"splits": n}) for n in (4, 16, 64, 128)],
        lambda op, a, b: op(a, b).relu() * 2,
        {f"{m} x {k} x {n}": [(m, k), (k, n)] for m, k, n in MATMULS},
    ),
    "RMSNorm": Family(
        rms_norm,
        [(rms_norm, {}), (norm_in_parts, {"parts": 16}), (norm_by_dot, {})],
        lambda op, x, w: op(x * 1.5, w) + 1,
        {f"{n} x 4096": [(n, 4096), (4096,)] for n in ROWS},
    ),
    "add + RMSNorm": Family(
        add_rms_norm,
        [(add_rms_norm, {}), *((add_norm_in_parts, {"parts": n}) for n in (4, 64))],
        lambda op, x, residual, w: op(x * 1.5, residual, w),
        {f"{n} x 4096": [(n, 4096), (n, 4096), (4096,)] for n in ROWS},
    ),
    "SiLU-and-mul": Family(
        silu_and_mul,
        [(silu_and_mul, {}), (silu_by_tanh, {}), (silu_by_glu, {})],
        lambda op, x: op(x) * 0.5,
        {f"{n} x 16384": [(n, 16384)] for n in ROWS},
    ),
    "rotary embedding": Family(
        rotary,
        [(rotary, {}), (rotary_by_roll, {}), (rotary_by_flip, {})],
        lambda op, x, cos, sin: op(x, cos, sin) * 0.125,
        {f"{n} x 32 x 128": [(n, 32, 128), (n, 1, 64), (n, 1, 64)] for n in ROWS},
    ),
    "softmax, in Triton": Family(
        softmax,
        [(softmax, {}), *((softmax_in_triton, {"block": n}) for n in (512, 2048, 8192))],
        lambda op, x: op(x),
        {f"{n} x 8192": [(n, 8192)] for n in ROWS},
    ),
}


@functools.cache
def op_of(family: str, namespace: str) -> Any:
    body = FAMILIES[family].body
    op = torch.library.custom_op(f"{namespace}::{body.__name__}", body, mutates_args=())
    op.register_fake(body)
    return op
