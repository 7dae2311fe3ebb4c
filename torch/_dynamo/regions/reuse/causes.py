"""Why a call is traced, and what the user can change about it."""

from __future__ import annotations

import enum


class Cause(enum.Enum):
    """Each value is the advice."""

    DIFFERS = "Make it equal in all calls, or use it outside the region."
    NUMBER = "Use it only as an index, a rate or a factor, or hold it in a tensor."
    TENSOR = "Give each call tensors of one shape, layout, dtype and requires_grad."
    SHARING = "Pass each object in one way, and share it in all calls or in none."
    MODE = "Switch the mode around all of the calls."
    OPERATION = "Move that code out of the region."
    RESULT = "Return and store only tensors and constants, or tuples and lists of them."
    PLACE = "Call the region from plain code, a checkpoint or another region."


class MustTrace(Exception):
    """The text says why an earlier trace cannot stand in for a call."""

    def __init__(self, cause: Cause, text: str, line: str | None = None) -> None:
        super().__init__(text)
        self.cause, self.line = cause, line
