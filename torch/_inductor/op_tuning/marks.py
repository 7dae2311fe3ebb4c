"""How the tuner tells the lowering of a node what was decided, and when not to tune it."""

from __future__ import annotations

import contextlib
from contextvars import ContextVar
from typing import Any, TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Iterator

    from .call import Call
    from .options import Registration

# In a node's meta: the implementation to lower it with, or None for the op's usual lowering.
CHOSEN = "op_tuning_choice"
# In a node's meta: the Inductor settings of the candidate that it came from.
SETTINGS = "op_tuning_settings"

being_inlined: ContextVar[tuple[Call, ...]] = ContextVar("being_inlined", default=())


def registration_for(op: Any) -> Registration | None:
    from ..lowering import user_lowerings

    return getattr(user_lowerings.get(op), "registration", None)


@contextlib.contextmanager
def not_tuning(call: Call) -> Iterator[None]:
    """Suspend tuning, so that a candidate that calls its own op gets the op itself."""
    token = being_inlined.set((*being_inlined.get(), call))
    try:
        yield
    finally:
        being_inlined.reset(token)
