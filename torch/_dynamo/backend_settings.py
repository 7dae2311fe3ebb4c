"""The Inductor settings that change how Dynamo traces, as a mode or ``options=`` gives them."""

from __future__ import annotations

import functools
import inspect
from contextvars import ContextVar
from typing import Any, TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager

    from .output_graph import OutputGraph

_later_backend: ContextVar[object] = ContextVar("later_backend", default=None)


def tracing_for_backend(compile_ahead: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function that captures a graph first, and only then gives it to ``backend``."""

    @functools.wraps(compile_ahead)
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(compile_ahead).bind(*args, **kwargs).arguments
        token = _later_backend.set(arguments["backend"])
        try:
            return compile_ahead(*args, **kwargs)
        finally:
            _later_backend.reset(token)

    return call


def backend_setting(output: OutputGraph, name: str) -> bool:
    """Return whether the backend of this compile has the setting on. Only Inductor has any."""
    return bool(_settings(output).get(name))


def backend_settings_in_force(output: OutputGraph) -> AbstractContextManager[None]:
    """Put Inductor's settings in force as they will be when it compiles this graph."""
    from torch._inductor import config

    now = config.get_config_copy()
    return config.patch(
        {k: v for k, v in _settings(output).items() if now.get(k, v) != v}
    )


def is_inductor(output: OutputGraph) -> bool:
    return "fallback_random" in _settings(output)


def _settings(output: OutputGraph) -> dict[str, object]:
    if "backend_settings" not in vars(output):
        backend = _later_backend.get() or output.compiler_fn
        # Under DDP, a method of DDPOptimizer stands before the backend.
        optimizer = getattr(getattr(backend, "__wrapped__", backend), "__self__", None)
        backend = getattr(optimizer, "backend_compile_fn", backend)
        read = getattr(backend, "get_compiler_config", dict)
        vars(output)["backend_settings"] = read() or {}
    return vars(output)["backend_settings"]
