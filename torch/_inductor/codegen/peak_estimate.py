"""One estimate of a graph's memory use for all of its partitions."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING, TypeVar

from ..virtualized import V


if TYPE_CHECKING:
    from collections.abc import Callable


_T = TypeVar("_T")


def peak_estimate_for(wrapper: Any, estimate: Callable[[], _T]) -> _T:
    """It covers the whole graph, but a partition reads and updates only its own stretch."""
    if getattr(wrapper, "partition_signatures", None) is None:
        return estimate()
    state = vars(V.graph.scheduler)
    if "partitions_peak_estimate" not in state:
        state["partitions_peak_estimate"] = estimate()
    return state["partitions_peak_estimate"]
