"""Dependent launch: a kernel starts while the one before it runs, and fetches its weights early.

Note [Dependent launch]
From compute capability 9.0 on, a kernel that is launched with ``launch_pdl`` may start as soon as
the one before it allows. Until ``wait_for_inputs`` returns, earlier writes may still be under way.
So nothing that a kernel reads before that call may reach its results: it only asks for data to be
brought into the L2 cache, which every write passes through. That is right even if the kernel
before has just written the weights.

The kernels are launched from custom ops, not through Inductor's code for users' Triton kernels.
That code takes these instructions for writes to every argument, and most releases drop the option.
"""

from __future__ import annotations

import functools
from typing import Any, TYPE_CHECKING

import triton
import triton.language as tl

import torch


if TYPE_CHECKING:
    from collections.abc import Iterable


@functools.cache
def has_dependent_launch(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def launch(
    kernel: Any, grid: Iterable[int], first: torch.Tensor, *args: Any, **named: Any
) -> None:
    """Launch a kernel on the device of its first argument, as a dependent one if possible."""
    dependent = has_dependent_launch(first.device)
    if dependent:
        named["launch_pdl"] = True
    with torch.cuda.device_of(first):
        kernel[tuple(grid)](first, *args, **named, DEPENDENT=dependent)


def dense_rows(tensor: torch.Tensor | None) -> Any:
    """Return the tensor with a stride of 1 in its last dimension."""
    return tensor if tensor is None or tensor.stride(-1) == 1 else tensor.contiguous()


@triton.jit
def wait_for_inputs() -> None:
    """Wait until all earlier kernels have finished, and then let the next one start."""
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(start: tl.tensor, count: tl.tensor) -> None:
    """Ask for ``count`` elements from ``start`` on to be brought into the L2 cache."""
    # The instruction takes whole 16-byte units, so the range shrinks to those that it covers.
    first = (start.to(tl.int64) + 15) & -16
    size = (((start + count).to(tl.int64) & -16) - first).to(tl.int32)
    tl.inline_asm_elementwise(
        """{
        .reg .pred wanted; .reg .b32 thread;
        mov.u32 thread, %tid.x;
        setp.eq.u32 wanted, thread, 0;
        setp.gt.and.s32 wanted, $2, 0, wanted;
        @wanted cp.async.bulk.prefetch.L2.global [$1], $2;
        mov.u32 $0, 0;
        }""",
        "=r,l,r",
        [first, size],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
