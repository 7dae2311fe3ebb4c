"""The bytes that CUDA's caching allocator counts for a request."""

from __future__ import annotations

import functools
from typing import NamedTuple, TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Callable


_MIB = 2**20
_LARGE_SEGMENT = 20 * _MIB


class Allocator(NamedTuple):
    # The steps from one power of two to the next, for sizes from 1 MiB on, 2 MiB on and so forth.
    divisions: tuple[int, ...] = (0,)
    max_split_size: int = -1

    @staticmethod
    def current() -> Allocator:
        if (
            not torch.cuda.is_initialized()
            or torch.cuda.get_allocator_backend() != "native"
        ):
            return Allocator()
        settings = torch.cuda.memory._snapshot()["allocator_settings"]
        return Allocator(
            tuple(settings["roundup_power2_divisions"].values()),
            settings["max_split_size"],
        )

    def block(self, size: int) -> int:
        """The allocator adds a block's rest if that is at most 1 MiB.

        For a new segment that rest is known. For a reused one it is not, so 1% is allowed.
        """
        power = max(size.bit_length() - 1, 0)
        divisions = self.divisions[min(max(power - 20, 0), len(self.divisions) - 1)]
        size += -size % (
            (1 << power) // divisions if 1 < divisions < size / 512 else 512
        )
        if size <= _MIB:
            return size
        if (
            0 < self.max_split_size <= size
        ):  # it takes any block that is not much larger, whole
            return size + _LARGE_SEGMENT
        is_alone = size >= _LARGE_SEGMENT // 2
        rest = (
            -size % (2 * _MIB)
            if is_alone
            else _LARGE_SEGMENT % size // (_LARGE_SEGMENT // size)
        )
        return size + max(rest if rest <= _MIB else 0, min(size // 100, _MIB))


def block_on(device: torch.device) -> Callable[[int], int]:
    """Return the function from a request's bytes to those that this device counts."""
    is_cuda = device.type == "cuda"
    return functools.lru_cache(Allocator.current().block) if is_cuda else int
