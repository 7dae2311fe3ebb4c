"""Keeps ``shape_padding``, which runs first, from hiding a matmul from the patterns."""

from __future__ import annotations

import contextlib
from contextvars import ContextVar
from typing import TYPE_CHECKING

from . import registry


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from torch import Tensor

    from ..pattern_matcher import Match

# In a matmul's meta: it is padded after all if the matched code around it wins.
POSTPONED = "padding_postponed"

_is_tuning = ContextVar("is_tuning", default=False)


@contextlib.contextmanager
def padding_candidates() -> Iterator[None]:
    """Let matched code be padded as usual once it competes."""
    token = _is_tuning.set(True)
    try:
        yield
    finally:
        _is_tuning.reset(token)


def should_pad(decide: Callable[[], bool], match: Match, left: Tensor) -> bool:
    """Return whether to pad a matmul now, given Inductor's own way to decide."""
    if any(x.kernel.takes_unpadded(left) for x in registry.builtins_in_force()):
        return False
    if not decide():
        return False
    if registry.from_users and not _is_tuning.get():
        from .skeleton import Skeleton

        skeleton = Skeleton((matmul := match.output_node()).graph)
        sites = (
            x for handle in registry.from_users for x in handle.pattern.find(skeleton)
        )
        if any(matmul in site.work for site in sites):
            matmul.meta[POSTPONED] = True
            return False
    return True
