"""Records the variables that the interpreter handles while it traces a region."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ...variables.base import VariableTracker

# While a trace is being recorded, all that the interpreter has put on its stack. A global, since
# every push reads it.
touched: list[VariableTracker] | None = None


@contextlib.contextmanager
def recording_variables() -> Iterator[list[VariableTracker]]:
    global touched
    outer, touched = touched, []
    try:
        yield touched
    finally:
        touched = outer
