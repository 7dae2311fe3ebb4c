"""Holds the observer of the region that is being traced."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Iterator

    from .observer import Observer

# A global, since the interpreter reads it for every instruction.
observer: Observer | None = None


@contextlib.contextmanager
def observed_by(inner: Observer | None) -> Iterator[None]:
    global observer
    outer, observer = observer, inner
    try:
        yield
    finally:
        observer = outer
