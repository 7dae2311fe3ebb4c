"""The hooks that put AOTAutograd's second stage, and what it compiles, under ``memory_limit``."""

from __future__ import annotations

import functools
from contextvars import ContextVar
from typing import Any, TYPE_CHECKING

from ..utils import make_boxed_func, simple_wraps
from .limit import limit_in_bytes


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..schemas import AOTState, ViewAndMutationMeta
    from .steps import Graph

# Collects the graphs of one of Dynamo's compiles.
planned_graphs: ContextVar[list[Graph]] = ContextVar("planned_graphs")


def within_memory_limit(stage: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stage)
    def run(aot_state: AOTState, *args: Any, **kwargs: Any) -> Any:
        settings = aot_state.aot_config
        if (
            settings.pre_dispatch
            or settings.is_export
            or (limit := limit_in_bytes()) is None
        ):
            return stage(aot_state, *args, **kwargs)
        from torch._inductor import config

        from .search import Search  # loads Inductor

        search = Search(limit, stage, aot_state, *args, **kwargs)
        # This fusion guards on thresholds, and each range of sizes would need plans of its own.
        unfused = {"triton.mix_order_reduction": False} if search.sizes.values else {}
        with config.patch(unfused):
            return search.run()

    return run


def as_part_of_a_step(
    compiled: Any, metadata: ViewAndMutationMeta
) -> Callable[..., Any]:
    """Wrap a graph that was just compiled, or loaded from the cache, and publish its plan."""
    if (need := metadata.memory_plan) is None:  # type: ignore[attr-defined]
        return compiled
    from torch._inductor import decisions

    from .steps import Graph

    decisions.publish([need.record])
    is_boxed = getattr(compiled, "_boxed_call", False)
    graph = Graph(need, compiled if is_boxed else make_boxed_func(compiled))
    planned_graphs.get([]).append(graph)

    @simple_wraps(graph.compiled)
    def run(args: list[Any]) -> Any:
        limit = limit_in_bytes()
        return graph.compiled(args) if limit is None else graph(args, limit)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
