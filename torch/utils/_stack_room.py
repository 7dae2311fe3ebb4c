"""Spares deep Python code the system calls with which CPython grows and shrinks its stack."""

from collections.abc import Callable
from typing import Any, TypeVar


_F = TypeVar("_F", bound=Callable[..., Any])

# Half a MiB, which is never touched. Its chunk is rounded up to twice that.
_SLOTS = 1 << 16


def with_stack_room(fn: _F) -> _F:
    """Give a function a frame so large that its chunk has room for the frames of all that it calls."""
    fn.__code__ = fn.__code__.replace(co_stacksize=_SLOTS)
    return fn
