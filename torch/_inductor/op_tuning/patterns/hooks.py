"""What Inductor calls in every compile. The rest is imported once there is a pattern."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.info import own_settings

from ... import config
from ...self_contained import cache_key_part
from .registry import registered


if TYPE_CHECKING:
    from torch.fx import GraphModule

    from ...decisions import Record


def _wants_builtins(gm: GraphModule | None) -> bool:
    bodies = gm.modules() if isinstance(gm, torch.nn.Module) else ()
    settings = map(own_settings, bodies)
    return config.builtin_candidates or any(
        own.get("builtin_candidates") for own in settings
    )


def cache_key(gm: GraphModule | None) -> list[Any]:
    """Return the users' registrations, by content. The built-in ones are part of torch's source."""
    # An outdated winner still computes what the matched code, which is in the key, does.
    parts = [
        cache_key_part(
            f"the pattern {handle.options.name}", handle, affects_results=False
        )
        for handle in registered()
    ]
    if _wants_builtins(gm):
        from ...kernel.candidates import define_ops

        define_ops()
    return parts


def tune_patterns(gm: GraphModule, is_inference: bool) -> list[Record]:
    """Replace matched code by faster candidates, and return the records of the choices."""
    if not (registered() or _wants_builtins(gm)):
        return []
    from .rewrite import Rewriter

    return Rewriter(is_inference).run(gm)
