"""The ops, candidates and shapes of the regret benchmark.

Stock must be able to tune them too, so no input is computed next to the call, and no candidate
makes a constant or launches a Triton kernel.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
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
    squares = (
        x.float().square().unflatten(-1, (parts, -1)).sum(-1).sum(-1, keepdim=True)
    )
    return (x * torch.rsqrt(squares / x.shape[-1] + 1e-6) * w).to(x.dtype)


def norm_by_dot(x: Tensor, w: Tensor) -> Tensor:
    squares = torch.bmm(x[:, None, :], x[:, :, None])[:, 0].float()
    return (x * torch.rsqrt(squares / x.shape[-1] + 1e-6) * w).to(x.dtype)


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


def rotary_by_swap(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-b, a], -1) * torch.cat(
        [sin, sin], -1
    )


def rotary_by_stack(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs, signed = x.unflatten(-1, (2, -1)), torch.stack([-sin, sin], -2)
    return (pairs * cos[..., None, :] + pairs.flip(-2) * signed).flatten(-2)


ROWS = (1, 256, 8192)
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
        lambda op, x, w: op(x, w) + 1,
        {f"{n} x 4096": [(n, 4096), (4096,)] for n in ROWS},
    ),
    "SiLU-and-mul": Family(
        silu_and_mul,
        [(silu_and_mul, {}), (silu_by_tanh, {}), (silu_by_glu, {})],
        lambda op, x: op(x) * 0.5,
        {f"{n} x 16384": [(n, 16384)] for n in ROWS},
    ),
    "rotary embedding": Family(
        rotary,
        [(rotary, {}), (rotary_by_swap, {}), (rotary_by_stack, {})],
        lambda op, x, cos, sin: op(x, cos, sin) * 0.125,
        {f"{n} x 32 x 128": [(n, 32, 128), (n, 1, 64), (n, 1, 64)] for n in ROWS},
    ),
}


@functools.cache
def op_of(family: str, namespace: str) -> Any:
    body = FAMILIES[family].body
    op = torch.library.custom_op(f"{namespace}::{body.__name__}", body, mutates_args=())
    op.register_fake(body)
    return op
