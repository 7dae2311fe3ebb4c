"""Starts a process without tracing what an earlier one has compiled: ``store_frames``.

Note [Stored frames]
~~~~~~~~~~~~~~~~~~~~
A guard compares addresses, which mean nothing in another process. So an entry holds no guard's value. It
holds each guard's source and kind, and a *description* of what that kind checks there: a class by its name
and its methods' code, a function by its code, a constant by its value (``descriptions``).

A new process describes its own objects at the same sources. If all agree, these objects would have been
traced alike, and Dynamo's own builder makes the guards anew, on them (``entries``). No guard is dropped,
so later calls are as safe as after a compile. A guard of an unknown kind, or on an object that has no
description, means that the frame is not stored.

What Dynamo reads without a guard is covered apart: settings and the rank by the entry's key, source files
and environment variables by their digests, and functions under ``assume_constant_result`` by calling them
again.
"""

from __future__ import annotations

import functools
import inspect
from contextvars import ContextVar
from typing import Any, TYPE_CHECKING

from .. import config


if TYPE_CHECKING:
    from collections.abc import Callable

    from .store import Compile

_current: ContextVar[Compile | None] = ContextVar("stored_compile", default=None)


def storing_frames(compile_frame: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the function that turns a frame into guarded code."""
    signature = inspect.signature(compile_frame)

    @functools.wraps(compile_frame)
    def call(*args: Any, **kwargs: Any) -> Any:
        kwargs["skip"] = kwargs.get("skip", 0) + 1  # in the stacks that are logged
        if not config.store_frames:  # type: ignore[attr-defined]
            return compile_frame(*args, **kwargs)
        from .store import Compile

        own = Compile(signature.bind(*args, **kwargs).arguments)
        token = _current.set(own)
        try:
            return own.recall_or_run(lambda: compile_frame(*args, **kwargs))
        finally:
            _current.reset(token)

    return call


def note_compiled(output: Any, bytecode: Any) -> None:
    """Call this when the frame's guards have been built."""
    if (own := _current.get()) is not None:
        own.store(output, bytecode)


def note_constant(
    name: str, function: Any, args: Any, kwargs: Any, result: Any
) -> None:
    if (own := _current.get()) is not None:
        own.constants.append((name, function, args, kwargs, result))
