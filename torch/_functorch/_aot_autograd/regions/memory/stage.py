"""The hook that puts AOTAutograd's second stage under ``memory_limit``."""

from __future__ import annotations

import functools
from typing import Any, TYPE_CHECKING

from .limit import limit_in_bytes


if TYPE_CHECKING:
    from collections.abc import Callable

    from ...schemas import AOTState


def within_memory_limit(stage: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stage)
    def run(aot_state: AOTState, *args: Any, **kwargs: Any) -> Any:
        is_training = aot_state.needs_autograd and not aot_state.aot_config.pre_dispatch
        if not is_training or (limit := limit_in_bytes()) is None:
            return stage(aot_state, *args, **kwargs)
        from .search import Search  # loads Inductor

        return Search(limit, stage, aot_state, *args, **kwargs).run()

    return run
