"""Reads, all at once, the words of memory that tell whether dicts and tensors have changed.

Asking each of two thousand objects would cost as much as the guards do, mostly in waits for memory.
NumPy's gather has those reads under way together. Where the words are is found by experiment, and a
layout that does not behave as expected turns the shortcut off.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import sys
from typing import Any, TYPE_CHECKING

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..utils import np


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

# Offsets into any object, and into a dict, which gets a new version on each change.
REFERENCES, TYPE, VERSION = 0, 8, 24
_SEARCHED = range(0, 32 * 8, 8)
_INLINE_DIMENSIONS = 5


def reader(addresses: Sequence[int]) -> Callable[[], bytes]:
    """Return a function that reads the words at these addresses."""
    if not addresses:
        return bytes
    low = min(addresses)
    memory: Any = (ctypes.c_uint64 * ((max(addresses) - low) // 8 + 1)).from_address(
        low
    )
    take, at = np.frombuffer(memory, np.uint64).take, (np.array(addresses) - low) // 8
    return lambda: take(at).tobytes()


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


@dataclasses.dataclass(frozen=True)
class TensorLayout:
    implementation: int  # where the Python object points to its TensorImpl
    metadata: range  # of that: sizes, strides, dtype, device and dispatch keys
    autograd: int  # where that points to its AutogradMeta
    gradient: tuple[int, ...]  # of that: requires_grad and grad_fn

    def stages(self, tensors: Sequence[torch.Tensor]) -> list[list[int]]:
        """Return lists of addresses. Each may be read while those before it are unchanged."""
        if any(
            x.ndim > _INLINE_DIMENSIONS or x.layout != torch.strided for x in tensors
        ):
            raise LookupError("its sizes are elsewhere")
        metas = filter(None, (_word(x._cdata + self.autograd) for x in tensors))
        return [
            [id(x) + at for x in tensors for at in (TYPE, self.implementation)],
            [x._cdata + at for x in tensors for at in self.metadata],
            [meta + at for meta in metas for at in self.gradient],
        ]


def _first_changed(address: int, offsets: range, change: Callable[[], Any]) -> int:
    before = [_word(address + at) for at in offsets]
    change()
    return next(
        at
        for at, old in zip(offsets, before, strict=True)
        if _word(address + at) != old
    )


@functools.cache
def tensor_layout() -> TensorLayout | None:
    """None means that nothing may be read. From Python 3.13 on, dicts have no such version."""
    is_known = sys.implementation.name == "cpython" and sys.version_info < (3, 13)
    if np is None or not is_known or sys.maxsize < 2**32 or hasattr(sys, "getobjects"):
        return None
    with _disable_current_modes(), torch.inference_mode(False), torch.enable_grad():
        try:
            return _probe()
        except StopIteration:
            return None


def _probe() -> TensorLayout | None:
    x, trained = (
        torch.zeros(3, 3, dtype=torch.float32, device="cpu") for _ in range(2)
    )
    own, keys = x._cdata, torch._C._dispatch_keys(x).raw_repr()
    pointer = next(at for at in _SEARCHED if _word(id(x) + at) == own)
    # It starts with a class and reference counts, and ends with the keys.
    metadata = range(16, next(at for at in _SEARCHED if _word(own + at) == keys) + 8, 8)
    autograd = _first_changed(own, metadata, x.requires_grad_)
    changes = (
        lambda: x.requires_grad_(False),
        lambda: x.add_(trained.requires_grad_()),
    )
    gradient = tuple(
        _first_changed(_word(own + autograd), _SEARCHED, f) for f in changes
    )
    y = trained.detach()
    for other in y.t(), y[:2].t(), y[:2].t().view(torch.int32):
        _first_changed(y._cdata, metadata, functools.partial(setattr, y, "data", other))
    return TensorLayout(pointer, metadata, autograd, gradient)
