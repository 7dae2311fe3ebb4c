"""Keeps ``shape_padding``, which runs first, from hiding a matmul from the patterns."""

from __future__ import annotations

import contextlib
import functools
from contextvars import ContextVar
from typing import Any, TYPE_CHECKING

from ... import config
from . import registry


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from torch import Tensor
    from torch.fx import Node

    from ...pattern_matcher import Match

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


def leaving_matches_unpadded(should_pad: Callable[..., bool]) -> Callable[..., bool]:
    """Decorate the decision to pad a matmul."""

    @functools.wraps(should_pad)
    def decide(match: Match, mat1: Tensor, *args: Any, **kwargs: Any) -> bool:
        if config.builtin_candidates:
            from ...kernel.candidates import takes_rows_of

            if takes_rows_of(mat1):
                # This is bound by reading the weights, which padding cannot help.
                return False
        if not should_pad(match, mat1, *args, **kwargs):
            return False
        if not _is_tuning.get() and _is_matched(match.output_node()):
            match.output_node().meta[POSTPONED] = True
            return False
        return True

    return decide


def _is_matched(node: Node) -> bool:
    if not (handles := registry.registered()):
        return False
    from .skeleton import Skeleton

    skeleton = Skeleton(node.graph)
    return any(
        node in site.work
        for handle in handles
        for site in handle.pattern.find(skeleton)
    )
