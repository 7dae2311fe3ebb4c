"""Which patterns are tuned."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING
from typing_extensions import Self

from .. import config


if TYPE_CHECKING:
    from ..op_tuning.options import Registration
    from .declaration import Declaration
    from .traced import TracedPattern


@dataclass(frozen=True, eq=False)
class PatternHandle:
    """A registered pattern. ``remove()``, or the end of a ``with`` block, unregisters it."""

    pattern: TracedPattern
    options: Registration

    def remove(self) -> None:
        """Leave graphs that are compiled from now on alone. Calling this again does nothing."""
        if self in from_users:
            from_users.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


from_users: list[PatternHandle] = []
# By name. ``fused_kernel`` adds to this.
builtins: dict[str, Declaration] = {}


def register(pattern: TracedPattern, options: Registration) -> PatternHandle:
    from_users.append(handle := PatternHandle(pattern, options))
    return handle


def builtins_in_force() -> list[Declaration]:
    if not config.builtin_candidates:
        return []
    disabled = config.disabled_builtin_candidates
    if isinstance(disabled, str) or not all(name in builtins for name in disabled):
        raise ValueError(
            f"disabled_builtin_candidates must be a list of names from {sorted(builtins)}, got {disabled!r}"
        )
    return [builtins[name] for name in sorted(builtins) if name not in disabled]
