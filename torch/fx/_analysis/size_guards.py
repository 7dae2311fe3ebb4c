"""Tells a backend whether a guard on a dynamic size would ever be checked."""

from __future__ import annotations

import contextlib
from contextvars import ContextVar
from typing import Any, TYPE_CHECKING

from .errors import report_if_internal


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator


_UNKNOWN = object()
_filter: ContextVar[Any] = ContextVar("guard_filter", default=_UNKNOWN)


@contextlib.contextmanager
def filtering_guards(guard_filter: Callable[..., Any] | None) -> Iterator[None]:
    """Surround the compile of a frame."""
    token = _filter.set(guard_filter)
    try:
        yield
    finally:
        _filter.reset(token)


def size_guards_are_checked() -> bool:
    """False under a filter that drops them, and for a graph that is compiled without a frame."""
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.source import ShapeEnvSource
    from torch._dynamo.types import GuardFilterEntry
    from torch._guards import Guard

    if (keeps := _filter.get()) is None or keeps is _UNKNOWN:
        return keeps is None
    guard = Guard(ShapeEnvSource(), GuardBuilder.SHAPE_ENV)  # type: ignore[arg-type]
    try:
        return all(
            keeps([GuardFilterEntry("", False, None, "SHAPE_ENV", (), False, guard)])
        )
    except Exception as error:
        report_if_internal(error)
        return False
