"""Runs a list of graph passes, each timed and observed as Inductor's own are."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

from torch.fx.passes.graph_transform_observer import GraphTransformObserver


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch.fx import GraphModule


def run_passes(gm: GraphModule, passes: Iterable[tuple[Any, object]]) -> None:
    """Run each function, or partial of one, whose condition holds. It goes by its own name."""
    for run, is_enabled in passes:
        if is_enabled:
            name = getattr(run, "func", run).__name__
            GraphTransformObserver(gm, name).apply_gm_pass(run)
