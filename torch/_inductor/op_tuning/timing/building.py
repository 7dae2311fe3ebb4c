"""Builds the Triton kernels of a built-in's configurations side by side, before any of them runs."""

from __future__ import annotations

import contextlib
import contextvars
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from ...async_compile import get_compile_threads


if TYPE_CHECKING:
    from collections.abc import Iterator


only_builds = contextvars.ContextVar("only_builds", default=False)


@contextlib.contextmanager
def building_ahead() -> Iterator[None]:
    """Make the built-ins' launches start a build instead, and wait for all builds at the end.

    A kernel that fails to build fails again when it is launched, which drops its candidate.
    """
    import triton

    token = only_builds.set(True)
    try:
        with ThreadPoolExecutor(get_compile_threads()) as pool:
            with triton.AsyncCompileMode(pool, ignore_errors=True):
                yield
    finally:
        only_builds.reset(token)
