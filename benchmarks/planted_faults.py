"""How many planted faults the tuner's check catches, and how many right candidates it drops.

Each op has right candidates that compute it another way, and copies with one mistake. Six faults
that fit any op are planted as well. Nothing is timed, so a CPU will do.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import common

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor import decisions
from torch._inductor.kernel.custom_op import (
    CustomOpConfig,
    register_custom_op_autotuning,
)


ROWS, WIDTH = 48, 128
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Function = Callable[..., Tensor]
_names = itertools.count()


@dataclasses.dataclass
class Family:
    """``compute(x, y, flaw)`` is the op for the flaw None, and right for one that starts with +."""

    compute: Function
    flaws: list[str]
    y_shape: tuple[int, ...] = (WIDTH,)


def rms_norm(x: Tensor, w: Tensor, flaw: str | None) -> Tensor:
    h = x.float() - x.float().mean(-1, keepdim=True) if flaw == "centred" else x.float()
    eps = {"no epsilon": 0, "large epsilon": 1e-3}.get(flaw or "", 1e-5)
    mean = h.square().mean(0 if flaw == "other axis" else -1, keepdim=True)
    if flaw == "+by norm":
        mean = torch.linalg.vector_norm(h, dim=-1, keepdim=True) ** 2 / WIDTH
    h = (
        h / (mean.sqrt() + eps)
        if flaw == "epsilon outside"
        else h * (mean + eps).rsqrt()
    )
    w = {"no weight": w * 0 + 1, "weight plus one": w + 1}.get(flaw or "", w)
    return (h * w).to(x.dtype) if flaw == "+late cast" else h.to(x.dtype) * w


def masked_scores(x: Tensor, bias: Tensor, flaw: str | None) -> Tensor:
    start = {"mask shifted": 2, "no diagonal": 0}.get(flaw or "", 1)
    mask = torch.ones_like(x, dtype=torch.bool).triu(start)
    scores = x / 8 if flaw == "+divided" else x if flaw == "no scale" else x * 0.125
    scores = scores if flaw == "no bias" else scores + bias
    return scores.masked_fill(mask, 0 if flaw == "mask of zeros" else -3e4)


def softmax(x: Tensor, bias: Tensor, flaw: str | None) -> Tensor:
    h = (x + bias).float()
    if flaw == "+by logarithm":
        return (h - h.logsumexp(-1, keepdim=True)).exp().to(x.dtype)
    h = h if flaw == "overflows" else h - h.amax(-1, keepdim=True)
    e = (
        h.exp2()
        if flaw == "base two"
        else h.clamp_min(-2).exp()
        if flaw == "clamped"
        else h.exp()
    )
    counted = e[:, :-1] if flaw == "last left out" else e
    return (e / counted.sum(-1, keepdim=True)).to(x.dtype)


def gated(x: Tensor, up: Tensor, flaw: str | None) -> Tensor:
    gate = {
        "+by sigmoid": lambda: x * x.sigmoid(),
        "+by tanh": lambda: (x.float() * (1 + (x.float() / 2).tanh()) / 2).to(x.dtype),
        "gelu": lambda: F.gelu(x),
        "hard swish": lambda: F.hardswish(x),
        "clamped at 7": lambda: F.silu(x.clamp(max=7)),
    }.get(flaw or "", lambda: F.silu(x))()
    return F.silu(up) * x if flaw == "swapped" else gate * up


def matmul(x: Tensor, w: Tensor, flaw: str | None) -> Tensor:
    if flaw == "+split":
        return (
            x[:, :64].float() @ w[:64].float() + x[:, 64:].float() @ w[64:].float()
        ).to(x.dtype)
    if flaw == "+transposed twice":
        return (w.T @ x.T).T
    if flaw == "last term left out":
        return x[:, :-1] @ w[:-1]
    if flaw == "eight-bit weights":
        return x @ w.to(torch.float8_e5m2).to(w.dtype)
    return x @ (w.T if flaw == "transposed" else w)


def total(x: Tensor, w: Tensor, flaw: str | None) -> Tensor:
    h, rows = x.float() * w, torch.arange(x.shape[0], device=x.device)[:, None]
    if flaw == "+reversed":
        return h.flip(0).sum(0).to(x.dtype)
    kept = {
        "one block of 64": rows < 64,
        "whole blocks of 16": rows < x.shape[0] // 16 * 16,
    }
    return (h * kept.get(flaw or "", True)).sum(0).to(x.dtype)


def quantise(x: Tensor, w: Tensor, flaw: str | None) -> Tensor:
    scale = {"scale of 41": 41, "scale of 320": 320}.get(flaw or "", 40)
    h = x.float() * w / 0.025 if flaw == "+divided" else x.float() * w * scale
    h = (
        h.floor()
        if flaw == "floored"
        else h.trunc()
        if flaw == "truncated"
        else h.round()
    )
    limits = {"clamped at 100": (-100, 100), "clamped at -128": (-128, 127)}
    h = (
        h.int()
        if flaw == "not clamped"
        else h.clamp(*limits.get(flaw or "", (-127, 127)))
    )
    return h.to(torch.int8)


def _family(compute: Function, flaws: str, *y_shape: int) -> Family:
    return Family(compute, flaws.split(", "), y_shape or (WIDTH,))


FAMILIES = [
    _family(
        rms_norm,
        "+by norm, +late cast, centred, no epsilon, large epsilon, epsilon outside, other axis, "
        "no weight, weight plus one",
    ),
    _family(
        masked_scores,
        "+divided, no scale, no bias, mask shifted, no diagonal, mask of zeros",
    ),
    _family(softmax, "+by logarithm, overflows, base two, clamped, last left out"),
    _family(gated, "+by sigmoid, +by tanh, gelu, hard swish, clamped at 7, swapped"),
    _family(
        matmul,
        "+split, +transposed twice, last term left out, eight-bit weights, transposed",
        WIDTH,
        WIDTH,
    ),
    _family(total, "+reversed, one block of 64, whole blocks of 16"),
    _family(
        quantise,
        "+divided, scale of 41, scale of 320, floored, truncated, clamped at 100, "
        "clamped at -128, not clamped",
    ),
]


def _with_largest_zeroed(out: Tensor) -> Tensor:
    sizes = out.float().abs().masked_fill(out.float() < -1e4, 0)
    return out.masked_fill(sizes == sizes.max(), 0)


SPOILERS: dict[str, Callable[[Tensor], Tensor]] = {
    "5% too large": lambda out: (out.float() * 1.05).to(out.dtype),
    "offset": lambda out: (out.float() + (0.1 if out.is_floating_point() else 1)).to(
        out.dtype
    ),
    "rolled": lambda out: out.roll(1, -1),
    "first column zero": lambda out: out * (torch.arange(WIDTH, device=out.device) > 0),
    "one element zero": _with_largest_zeroed,
    "negated": lambda out: -out,
}


def verdicts(family: Family, dtype: torch.dtype) -> dict[str, str]:
    def body(x: Tensor, y: Tensor) -> Tensor:
        return family.compute(x, y, None)

    def candidate(x: Tensor, y: Tensor, flaw: str) -> Tensor:
        return (
            SPOILERS[flaw](body(x, y))
            if flaw in SPOILERS
            else family.compute(x, y, flaw)
        )

    op = torch.library.custom_op(f"planted::op{next(_names)}", body, mutates_args=())
    op.register_fake(body)
    flaws = [*family.flaws, *SPOILERS]
    configs = [
        CustomOpConfig(functools.partial(candidate, flaw=flaw)) for flaw in flaws
    ]
    register_custom_op_autotuning(op, configs)
    x, y = (
        torch.randn(s, device=DEVICE, dtype=dtype)
        for s in ((ROWS, WIDTH), family.y_shape)
    )
    torch._dynamo.mark_dynamic(x, 0)
    torch.compiler.reset()
    settings: dict[str, Any] = {"deterministic": True, "fx_graph_cache": False}
    with decisions.collect() as records:
        torch.compile(lambda x, y: op(x, y), options=settings, fullgraph=True)(x, y)
    rows = records[0]["candidates"]
    return {flaw: row["verdict"] for flaw, row in zip(flaws, rows, strict=False)}


def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    rows = []
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        counts: Counter[str] = Counter()
        errors = []
        for family in FAMILIES:
            for flaw, verdict in verdicts(family, dtype).items():
                kind = "right" if flaw.startswith("+") else "faulty"
                is_judged_well = verdict == ("passed" if kind == "right" else "wrong")
                counts.update([kind, *([f"{kind}, judged so"] * is_judged_well)])
                errors += (
                    []
                    if is_judged_well
                    else [f"{family.compute.__name__}, {flaw} ({verdict})"]
                )
        caught = f"{counts['faulty, judged so']} of {counts['faulty']}"
        dropped = f"{counts['right'] - counts['right, judged so']} of {counts['right']}"
        rows.append(
            [str(dtype).removeprefix("torch."), caught, dropped, "; ".join(errors)]
        )
    print(f"{common.hardware()}\n")
    common.table(["dtype", "faults caught", "right ones dropped", "misjudged"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ[
        "TORCHINDUCTOR_CUSTOM_OP_TUNING_DIR"
    ]:
        main()
