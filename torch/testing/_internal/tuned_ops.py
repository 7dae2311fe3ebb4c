"""Ops and candidates with a known order of speed, for the tests of autotuning."""

from __future__ import annotations

import contextlib
import functools
import time
import warnings
from collections import Counter
from typing import Any, TYPE_CHECKING

import torch
from torch import Tensor
from torch._inductor import decisions
from torch._inductor.kernel.custom_op import (
    CustomOpConfig,
    register_custom_op_autotuning,
)
from torch._inductor.op_tuning.errors import TuningWarning

from .compile_controls import assert_matches_eager, define_op


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from torch._library.custom_ops import CustomOpDef


THE_OP = "the op itself"
ran: Counter[str] = Counter()


@torch.library.custom_op("test::stall", mutates_args=())
def stall(x: Tensor, label: str, slow: bool) -> Tensor:
    """An opaque copy that notes its runs. If slow, it loses by a wide margin."""
    ran[label] += 1
    if slow and x.is_cuda:
        torch.cuda._sleep(20_000_000)
    elif slow:
        time.sleep(0.05)
    return x.clone()


stall.register_fake(lambda x, label, slow: torch.empty_like(x))


def slow_op(fn: Callable[..., Any], mutates: Sequence[str] = ()) -> CustomOpDef:
    @functools.wraps(fn)
    def body(*args: Any, **kwargs: Any) -> Any:
        stall(
            next(a for a in (*args, *kwargs.values()) if isinstance(a, Tensor)),
            "op",
            True,
        )
        return fn(*args, **kwargs)

    return define_op(body, mutates, fake=fn)


def tune(op: Any, *candidates: Any, **options: Any) -> Any:
    configs = [
        c if isinstance(c, CustomOpConfig) else CustomOpConfig(c) for c in candidates
    ]
    register_custom_op_autotuning(op, configs, **options)
    return op


def tuned(fn: Callable[..., Any], *args: Any, **options: Any) -> list[decisions.Record]:
    """Check the compiled function against eager, and return the tuning records."""
    settings: dict[str, Any] = {"dynamic": False, **options}
    with decisions.collect() as records:
        assert_matches_eager(lambda *a: fn(*a), *args, **settings)
    return [record for record in records if record["kind"] == "tuning"]


def winners(fn: Callable[..., Any], *args: Any, **options: Any) -> list[str]:
    return [record["winner"] for record in tuned(fn, *args, **options)]


def verdicts(record: decisions.Record) -> dict[str, str]:
    return {row["name"]: row["verdict"] for row in record["candidates"]}


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TuningWarning)
        yield


def rms(x: Tensor, w: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * w


def rms_slowly(x: Tensor, w: Tensor) -> Tensor:
    return rms(stall(x, "slowly", True), w)


def double(x: Tensor) -> Tensor:
    return x * 2


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def split_k(a: Tensor, b: Tensor, splits: int) -> Tensor:
    a, b = a.unflatten(1, (splits, -1)), b.unflatten(0, (splits, -1))
    return torch.bmm(a.transpose(0, 1), b).sum(0)


def norm_inputs(device: str = "cpu", rows: int = 8) -> tuple[Tensor, Tensor]:
    return torch.randn(rows, 64, device=device), torch.randn(64, device=device)
