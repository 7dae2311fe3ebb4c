"""What it takes to run an op on made-up values, apart from the program."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch._ops import OpOverload

_measurable: set[OpOverload] = set()


def allow_measuring(op: OpOverload) -> None:
    """Declare that a custom op has no effects, and takes any floats and integers that are zero."""
    _measurable.add(op)


def is_measurable(op: object) -> bool:
    return op in _measurable


@contextlib.contextmanager
def private_random_state(device: torch.device, seed: int = 0) -> Iterator[None]:
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng(
        devices=[] if on_cpu else [device],
        device_type="cuda" if on_cpu else device.type,
    ):
        torch.default_generator.manual_seed(seed)
        if not on_cpu:
            torch.get_device_module(device).manual_seed(seed)
        yield
