"""Checks the Inductor settings that a user gives to a region or a candidate."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any


def checked_configs(configs: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Return a private copy of Inductor settings, after checking that their keys exist."""
    if configs is None:
        return None
    if not isinstance(configs, Mapping):
        raise TypeError(
            f"Inductor settings must be a dict, got {type(configs).__name__}"
        )
    from torch._inductor import config

    known = config._config  # type: ignore[attr-defined]
    for key in configs:
        if key not in known:
            (nearest,) = difflib.get_close_matches(str(key), known, n=1, cutoff=0)
            raise ValueError(
                f"Invalid inductor config key {key!r}. Did you mean {nearest!r}?"
            )
    return copy_containers(dict(configs))


def copy_containers(value: Any) -> Any:
    """Return a deep copy that keeps passes and other objects themselves, as their owner expects."""
    if isinstance(value, dict):
        return {key: copy_containers(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(copy_containers, value))
    return value
