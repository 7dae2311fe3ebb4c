"""Builds the Triton kernels of a built-in's configurations side by side, before any of them runs."""

from __future__ import annotations

import contextlib
import contextvars
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TYPE_CHECKING

from ...async_compile import get_compile_threads


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator


only_builds = contextvars.ContextVar("only_builds", default=False)


class _Builders(ThreadPoolExecutor):
    def submit(self, build: Callable[[], Any]) -> Future[Any]:  # type: ignore[override]
        from triton.runtime import driver

        def build_with_launcher() -> Any:
            kernel = build()
            # The C compiler makes one for each signature, which the first launch would wait for.
            driver.active.launcher_cls(kernel.src, kernel.metadata)
            return kernel

        return super().submit(build_with_launcher)


@contextlib.contextmanager
def building_ahead(launch: Callable[[], object]) -> Iterator[None]:
    """Start a build for each built-in kernel that ``launch`` would run, and wait for all at the end.

    A kernel that fails to build fails again when it is launched, which drops its candidate.
    """
    import triton

    own = contextvars.copy_context()  # so that the caller's launches stay ordinary ones
    own.run(only_builds.set, True)
    with _Builders(get_compile_threads()) as pool:
        mode = own.run(triton.AsyncCompileMode(pool, ignore_errors=True).__enter__)
        try:
            own.run(launch)
            yield
        finally:
            own.run(mode.__exit__, None, None, None)
