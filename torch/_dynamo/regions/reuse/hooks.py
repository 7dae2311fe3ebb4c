"""The decorators by which Dynamo's own files reuse traces."""

from __future__ import annotations

import functools
from typing import Any, TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from ...output_graph import OutputGraph
    from ...symbolic_convert import InstructionTranslator
    from ...variables.base import VariableTracker
    from ..call import TraceCall


def reusing_traces(trace_call: TraceCall) -> TraceCall:
    """Decorate the method that traces a region's call, below ``inline_if_untraceable``."""

    @functools.wraps(trace_call)
    def call(
        operator: VariableTracker,
        tx: InstructionTranslator,
        args: Sequence[VariableTracker],
        kwargs: dict[str, VariableTracker],
    ) -> VariableTracker:
        # Imported here because it needs Dynamo's variables, which import this file.
        from .traces import reuse_or_trace

        return reuse_or_trace(
            lambda: trace_call(operator, tx, args, kwargs), tx, args, kwargs
        )

    return call


def reporting_traces(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the method by which Dynamo hands a graph to the backend."""

    @functools.wraps(compile_graph)
    def call(output: OutputGraph, *args: Any, **kwargs: Any) -> Any:
        from .traces import reported_traces

        with reported_traces(output):
            return compile_graph(output, *args, **kwargs)

    return call
