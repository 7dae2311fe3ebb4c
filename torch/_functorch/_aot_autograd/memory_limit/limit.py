"""What the user sees of ``memory_limit``: its syntax and its error."""

from __future__ import annotations

import math
import re

from torch._functorch import config


_PREFIXES = "kmgt"
_SIZE = re.compile(
    rf"\s*(\d[\d_]*\.?\d*(?:e\d+)?|\.\d+)\s*(?:([{_PREFIXES}])(i?)b|b?)\s*",
    re.IGNORECASE,
)


class MemoryLimitError(RuntimeError):
    """No plan keeps the step within ``memory_limit``. ``smallest`` is the least that one needs."""

    def __init__(self, message: str, smallest: int | None = None) -> None:
        super().__init__(message)
        self.smallest = smallest


def limit_in_bytes() -> int | None:
    value = config.memory_limit  # type: ignore[attr-defined]
    return None if value is None else _in_bytes("memory_limit", value)


def reserve_in_bytes() -> int:
    value = config.memory_limit_reserve  # type: ignore[attr-defined]
    return 0 if value == 0 else _in_bytes("memory_limit_reserve", value)


def _in_bytes(name: str, value: object) -> int:
    size = value
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        number, prefix, is_binary = match.groups()
        power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
        size = float(number) * (1024 if is_binary else 1000) ** power
    if (
        isinstance(size, bool)
        or not isinstance(size, (int, float))
        or not 1 <= size < math.inf
    ):
        raise ValueError(
            f"{name}={value!r} is no size. Give a number of bytes, or a text such as "
            '"8GiB" or "500MB". For a share of the activations, use activation_memory_budget.'
        )
    return int(size)
