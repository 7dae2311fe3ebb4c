"""Which patterns are tuned."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING
from typing_extensions import Self


if TYPE_CHECKING:
    from ..options import Registration
    from .sites import Pattern

_handles: list[PatternHandle] = []


@dataclass(frozen=True, eq=False)
class PatternHandle:
    """A registered pattern. ``remove()``, or the end of a ``with`` block, unregisters it."""

    pattern: Pattern
    options: Registration  # whose op is filled in for each match

    def remove(self) -> None:
        """Leave graphs that are compiled from now on alone. Calling this again does nothing."""
        if self in _handles:
            _handles.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def register(pattern: Pattern, options: Registration) -> PatternHandle:
    _handles.append(handle := PatternHandle(pattern, options))
    return handle


def registered() -> list[PatternHandle]:
    return list(_handles)
