"""Which patterns are tuned."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch._higher_order_ops.regions.info import own_settings

from ... import config
from ...fingerprint import cache_key_part

if TYPE_CHECKING:
    from torch.fx import GraphModule

    from ...decisions import Record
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

    def __enter__(self) -> PatternHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def register(pattern: Pattern, options: Registration) -> PatternHandle:
    _handles.append(handle := PatternHandle(pattern, options))
    return handle


def registered() -> list[PatternHandle]:
    return list(_handles)


def _wants_builtins(gm: GraphModule | None) -> bool:
    bodies = gm.modules() if isinstance(gm, torch.nn.Module) else ()
    settings = map(own_settings, bodies)
    return config.builtin_candidates or any(own.get("builtin_candidates") for own in settings)


def cache_key(gm: GraphModule | None) -> list[Any]:
    """Return the users' registrations, by content. The built-in ones are part of torch's source."""
    parts = [cache_key_part(f"the pattern {handle.options.name}", handle) for handle in _handles]
    if _wants_builtins(gm):
        from ...kernel.candidates import define_ops

        define_ops()
    elif not parts:
        return []
    from ..store import Store

    return [*parts, Store.current().revision()]


def tune_patterns(gm: GraphModule, is_inference: bool) -> list[Record]:
    """Replace matched code by faster candidates, and return the records of the choices."""
    if not (_handles or _wants_builtins(gm)):
        return []
    from .rewrite import Rewriter

    return Rewriter(is_inference).run(gm)
