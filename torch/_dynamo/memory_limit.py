"""Compiles a frame again when its plan no longer fits ``memory_limit``. See Note [A memory limit].

A frame is planned at most twice for one limit and one set of other guards, beside a first guess. The
plan after one that dynamic sizes outgrew is the one that needs least, and it serves only those sizes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import config
from torch._functorch._aot_autograd.memory_limit.limit import (
    limit_in_bytes,
    MemoryLimitError,
    reserve_in_bytes,
)
from torch._functorch._aot_autograd.memory_limit.stage import planned_graphs

from .exc import RestartAnalysis
from .regions.backend_settings import is_compiled_later, splits_for_ddp
from .source import GlobalStateSource


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import CodeType

    from torch._functorch._aot_autograd.memory_limit.steps import Graph
    from torch._guards import Guard, Source

    from .guards import GuardBuilder
    from .output_graph import OutputGraph

_WORTH_PLANNING_AGAIN = 0.1  # of the limit


@dataclasses.dataclass
class _Frame:
    """Lives as long as the frame's compiled code."""

    # Of the plans that have just refused a call, those that ask the largest reserve of the next.
    refusal: tuple[_Plans, int] | None = None


class _Plans:
    """Those of one compile: one graph's, or under DDP one for each bucket."""

    def __init__(
        self, frame_state: Any, frame_globals: dict[str, Any], limit: int, is_part: bool
    ) -> None:
        from torch._functorch._aot_autograd.memory_limit.steps import FAIR_SHARE

        from .guards import _get_closure_vars

        self.frame: _Frame = frame_state.setdefault("memory_limit", _Frame())
        self.settings = limit, reserve_in_bytes()
        self.graphs: list[Graph] = []
        self.sources: list[list[Source]] = []  # of each graph's open sizes
        self.earlier: _Plans | None
        self.earlier, reserve = self.frame.refusal or (None, 0)
        if self.earlier is None or self.earlier.settings != self.settings:
            self.earlier, reserve = None, int(FAIR_SHARE * limit) * is_part
        self.is_guess = self.earlier is None and reserve > 0
        self.reserve = max(reserve, reserve_in_bytes())
        self.scope = {**_get_closure_vars(), "G": frame_globals}

    @contextlib.contextmanager
    def collecting_graphs(self) -> Iterator[None]:
        token = planned_graphs.set(self.graphs)
        try:
            yield
        finally:
            planned_graphs.reset(token)

    def holds(self, frame_locals: dict[str, Any]) -> bool:
        if (limit := limit_in_bytes()) is None:
            return True
        if (limit, reserve_in_bytes()) != self.settings:
            return False
        if (
            self.earlier is not None
            and self.earlier._wanted_reserve(frame_locals) is None
        ):
            return False  # that one is faster
        reserve = self._wanted_reserve(frame_locals)
        plans, most = self.frame.refusal or (self, 0)
        if reserve is None or reserve >= most or plans.settings != self.settings:
            self.frame.refusal = None if reserve is None else (self, reserve)
        return reserve is None

    def _wanted_reserve(self, frame_locals: dict[str, Any]) -> int | None:
        """Return the reserve for another plan, or None if these serve the call."""
        (limit, least), scope = self.settings, self.scope | {"L": frame_locals}
        beside = max([least, *(graph.beside for graph in self.graphs)])
        for graph, sources in zip(self.graphs, self.sources, strict=False):
            point = tuple(source.get_value(scope, {}, {}) for source in sources)  # type: ignore[arg-type]
            room = limit if graph.need.is_least else limit - max(least, graph.beside)
            if graph.need.at(point, room) > room:
                is_last = point or (
                    self.earlier is not None and not self.earlier.is_guess
                )
                return limit if is_last else beside
        if self.is_guess and any(
            x.has_finished and not x.need.is_usual for x in self.graphs
        ):
            wanted = max(beside, *(graph.meanwhile for graph in self.graphs))
            if wanted < self.reserve - _WORTH_PLANNING_AGAIN * limit:
                return int(wanted)
        return None


def guarding_memory_limit(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the method by which Dynamo hands a graph to the backend."""

    @functools.wraps(compile_graph)
    def call(output: OutputGraph, *args: Any, **kwargs: Any) -> Any:
        if output.export or output.package is not None or is_compiled_later():
            return compile_graph(
                output, *args, **kwargs
            )  # a guard of ours cannot be saved
        if (limit := limit_in_bytes()) is None:
            output.guards.add(_guard(None))
            return compile_graph(output, *args, **kwargs)
        from torch._functorch._aot_autograd.memory_limit.steps import Step
        from torch._inductor.memory_trace.allocator import Allocator

        is_part = (
            output.compile_subgraph_reason.graph_break
            or splits_for_ddp(output)
            or Step.is_under_way()
        )
        plans = _Plans(output.frame_state, output.root_tx.f_globals, limit, is_part)
        settings: dict[str, Any] = {"memory_limit_reserve": plans.reserve}
        if plans.earlier is not None and plans.earlier.reserve >= limit:
            settings["enable_autograd_cache"] = False  # which has the plan that refused
        tag = f"{torch.compiler.config.cache_key_tag}{Allocator.current()}"
        tagged = torch.compiler.config.patch(cache_key_tag=tag)  # type: ignore[attr-defined]
        with plans.collecting_graphs(), config.patch(settings), tagged:
            compiled = compile_graph(output, *args, **kwargs)
        known = output.shape_env.var_to_sources
        plans.sources = [
            [known[x][0] for x in graph.need.places] for graph in plans.graphs
        ]
        if not plans.holds(output.root_tx.f_locals):
            output.root_tx.speculation_log.clear()
            raise RestartAnalysis(restart_reason="the cached plan is for smaller sizes")
        output.guards.add(_guard(plans))
        return compiled

    return call


def MEMORY_LIMIT(builder: GuardBuilder, guard: Guard, plans: _Plans | None) -> None:
    holds: Any = plans.holds if plans else lambda _: config.memory_limit is None  # type: ignore[attr-defined]
    reason = "memory_limit has changed, or needs another plan for this call"
    builder.guard_manager.root.add_epilogue_lambda_guard(holds, [reason], None)


def _guard(plans: _Plans | None) -> Guard:
    return GlobalStateSource().make_guard(functools.partial(MEMORY_LIMIT, plans=plans))


def stored_plans(guard: Any) -> Any:
    """Return what ``restoring_plans`` needs. A plan that follows a refusal cannot stand alone."""
    if (plans := guard.create_fn.keywords["plans"]) is None:
        return None
    return NotImplemented if plans.earlier else (plans.is_guess, plans.sources)


def restoring_plans(
    stored: Any, frame_state: Any, frame_globals: dict[str, Any]
) -> tuple[Guard, Any]:
    """Return the guard for a stored frame, and the context in which to load its graph."""
    if stored is None or (limit := limit_in_bytes()) is None:
        return _guard(None), contextlib.nullcontext()
    plans = _Plans({}, frame_globals, limit, is_part=stored[0])
    plans.frame, plans.sources = (
        frame_state.setdefault("memory_limit", plans.frame),
        stored[1],
    )
    return _guard(plans), plans.collecting_graphs()


def refuse_to_give_up(code: CodeType, setting: str, reason: str | None) -> None:
    if limit_in_bytes() is not None:
        raise MemoryLimitError(
            f"{code.co_name} ({code.co_filename}:{code.co_firstlineno}) has been compiled as often as "
            f"torch._dynamo.config.{setting} allows, and in eager it would not keep to memory_limit. "
            f"Raise that setting, or remove the cause. The last was: {reason}"
        )


def refuse_to_suppress(error: Exception) -> None:
    if isinstance(getattr(error, "inner_exception", error), MemoryLimitError):
        raise error
