"""The Inductor settings that change how Dynamo traces, as a mode or ``options=`` gives them."""

from __future__ import annotations

import functools
import inspect
from contextvars import ContextVar
from typing import Any, TYPE_CHECKING

from .frame import state_of


if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager

    from ..output_graph import OutputGraph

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


def is_compiled_later() -> bool:
    return _later_backend.get() is not None


def backend_setting(output: OutputGraph, name: str) -> bool:
    """Return whether the backend of this compile has the setting on. Only Inductor has any."""
    return bool(_settings(output).get(name))


def backend_settings_in_force(output: OutputGraph) -> AbstractContextManager[None]:
    """Put Inductor's settings in force as they will be when it compiles this graph."""
    return settings_in_force(_settings(output))


def settings_in_force(settings: dict[str, object]) -> AbstractContextManager[None]:
    from torch._inductor import config

    now = config.get_config_copy()
    return config.patch({k: v for k, v in settings.items() if now.get(k, v) != v})


def is_inductor(output: OutputGraph) -> bool:
    return "fallback_random" in _settings(output)


def splits_for_ddp(output: OutputGraph) -> bool:
    return _behind_ddp(output.compiler_fn) is not output.compiler_fn


def _behind_ddp(backend: Any) -> Any:
    """Under DDP, a method of DDPOptimizer stands before the backend."""
    optimizer = getattr(getattr(backend, "__wrapped__", backend), "__self__", None)
    return getattr(optimizer, "backend_compile_fn", backend)


class _Settings:
    values: dict[str, object] | None = None


def _settings(output: OutputGraph) -> dict[str, object]:
    if (known := state_of(output, _Settings)).values is None:
        backend = _behind_ddp(_later_backend.get() or output.compiler_fn)
        known.values = getattr(backend, "get_compiler_config", dict)() or {}
    return known.values
