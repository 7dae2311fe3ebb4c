"""Decides for each call of a region whether to trace it. See Note [Reusing a trace]."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, TYPE_CHECKING

import torch

from ... import config, exc
from ...utils import counters
from ...variables.higher_order_ops import are_same_graph_modules
from ..changing_numbers import has_changed, pins_a_number
from ..frame import frame_regions, Region, state_of
from . import recording
from .causes import Cause, MustTrace
from .emission import TracedCall
from .guards import TracedGuards
from .matching import Match
from .observer import Observer
from .outcome import Outcome
from .surroundings import surroundings, tallies


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch._guards import Guard
    from torch.fx import Node, Proxy

    from ...symbolic_convert import InstructionTranslator
    from ...variables.base import VariableTracker

log = torch._logging.getArtifactLogger(__name__, "hierarchical_compile")

# A region's trace is fit for reuse only if the regions inside it were traced too. With more of
# them than this, reusing those saves more.
_MOST_INNER_CALLS = 8


class _Call:
    def __init__(self, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.arguments = [*args, *kwargs.values()]
        code = getattr(vars(args[0].realize()).get("fn"), "__code__", None)
        names = code.co_varnames[: code.co_argcount] if code else ()
        positional = [*names, *(f"argument {i}" for i in range(len(names), len(args)))]
        self.names = ["the function", *positional[: len(args) - 1], *kwargs]
        self.surroundings = surroundings(tx) | {
            "the set of arguments": (len(args), list(kwargs))
        }


class _Trace:
    def __init__(
        self, tx: Any, call: _Call, observer: Observer, result: Any, earlier: set[Guard]
    ):
        self.call, self.seen, output = call, observer.seen, tx.output
        node = _last_call(tx)
        self.outcome = Outcome(self.seen, call.arguments, result, node)
        if self.outcome.stores and output.current_tracer is not output.root_tracer:
            raise MustTrace(
                Cause.RESULT, "it changes an object under a checkpoint or a region"
            )
        self.traced = TracedCall(self.seen, node, self.outcome.handed_out)
        for guard in output.guards:
            source = guard.originating_source
            if (
                guard not in observer.first_guards
                and source in output.input_source_to_var
            ):
                self.seen.use(output.input_source_to_var[source])
        self.guards = TracedGuards(output, earlier, self.traced.body)


@dataclasses.dataclass
class _Reuse:
    trace: _Trace
    match: Match
    guards: list[Guard]
    operands: list[Proxy]


@dataclasses.dataclass
class _History:
    """The calls of one region in one graph."""

    region: Region
    traces: list[_Trace] = dataclasses.field(default_factory=list)
    refusal: MustTrace | None = None  # why the last trace was not kept
    calls: int = 0
    # One for each trace.
    causes: list[MustTrace | None] = dataclasses.field(default_factory=list)


class _Histories(dict[int, _History]):
    """By the identity of a region."""


def _last_call(tx: Any) -> Node:
    graph = tx.output.current_tracer.graph
    return graph.find_nodes(
        op="call_function", target=torch.ops.higher_order.invoke_subgraph
    )[-1]


def reuse_or_trace(
    trace_region: Callable[[], VariableTracker],
    tx: InstructionTranslator,
    args: Sequence[VariableTracker],
    kwargs: dict[str, VariableTracker],
) -> VariableTracker:
    function, outer = vars(args[0].realize()).get("fn"), recording.observer
    is_keyed = getattr(function, "__marked_compile_region_reuse_hash_fn__", None)
    if outer is not None:
        outer.inner_calls += 1
        if is_keyed or outer.inner_calls > _MOST_INNER_CALLS:
            outer.refusal = outer.refusal or MustTrace(
                Cause.PLACE, "it holds reused regions"
            )
    if tx.output.export or is_keyed:
        return trace_region()
    region = frame_regions(tx).enclosing[-1]
    history = state_of(tx.output, _Histories).setdefault(
        region.identity, _History(region)
    )
    history.calls += 1
    call = plan = cause = None
    try:
        if outer is not None and outer.refusal is None:
            raise MustTrace(Cause.PLACE, "the region around it is being traced")
        call = _Call(tx, args, kwargs)
        plan = _plan(tx, call, history)
    except MustTrace as difference:
        cause = difference
    if plan and not config.verify_region_reuse:
        return _emit(tx, plan)
    if plan:
        return _verify(tx, plan, region, call, trace_region)
    if history.causes and cause:
        log.debug("A trace of %s is not reused, because %s", region.name, cause)
    history.causes.append(cause if history.causes else None)
    if call is None:
        return trace_region()
    result, trace = _observe(tx, call, trace_region)
    history.refusal = trace if isinstance(trace, MustTrace) else None
    if isinstance(trace, _Trace):
        history.traces.append(trace)
        del history.traces[
            : -getattr(function, "__marked_compile_region_max_reuse_entries__", 8)
        ]
    return result


def _plan(tx: InstructionTranslator, call: _Call, history: _History) -> _Reuse | None:
    """Find a trace that fits. Otherwise raise the difference from the one that came closest."""
    differences = []
    for trace in reversed(history.traces):
        match = Match(tx, trace.seen)
        try:
            for name, value in call.surroundings.items():
                if trace.call.surroundings[name] != value:
                    raise MustTrace(Cause.MODE, f"{name} differs")
            match.run(trace.call.arguments, call.arguments, call.names)
            for number in trace.guards.dynamic:
                if match.roots.covers(number.source):
                    match.equate(number.fake, match.roots.move(number.source))
            guards = trace.guards.moved(match.heap, match.roots, match.free_sources())
            for guard in filter(pins_a_number, guards):
                source = guard.originating_source
                if has_changed(tx, guard, match.heap.value(source)):
                    raise MustTrace(
                        Cause.NUMBER, f"{source.name} changes between calls"
                    )
            trace.outcome.prepare(match)
            operands = trace.traced.operands(match)
            match.guard_equalities()
            return _Reuse(trace, match, guards, operands)
        except MustTrace as difference:
            differences.append((match.progress, difference))
    if (
        cause := history.refusal
        or max(differences, key=lambda x: x[0], default=(0, None))[1]
    ):
        raise cause
    return None


def _observe(
    tx: InstructionTranslator, call: _Call, trace_region: Callable[[], VariableTracker]
) -> tuple[VariableTracker, _Trace | MustTrace]:
    guards, counts = set(tx.output.guards), tallies(tx)
    try:
        observer = Observer(tx, call.arguments)
    except MustTrace as refusal:
        return trace_region(), refusal
    with recording.observed_by(observer):
        result = trace_region()
    try:
        if observer.refusal:
            raise observer.refusal
        if (
            tallies(tx) != counts
            or not surroundings(tx).items() <= call.surroundings.items()
        ):
            raise MustTrace(Cause.OPERATION, "it changes the state of the compiler")
        return result, _Trace(tx, call, observer, result, guards)
    except MustTrace as refusal:
        return result, refusal


def _emit(tx: InstructionTranslator, plan: _Reuse) -> VariableTracker:
    trace = plan.trace
    trace.guards.install(tx.output, plan.match.roots, plan.guards)
    counters["compile_regions"]["reused_traces"] += 1
    body = trace.traced.body_for(plan.match)
    return trace.outcome.repeat(plan.match, trace.traced.emit(tx, body, plan.operands))


def _verify(
    tx: Any,
    plan: _Reuse,
    region: Region,
    call: Any,
    trace_region: Callable[[], VariableTracker],
) -> VariableTracker:
    """Trace a call that could be reused, and raise unless that gives what reuse would have."""
    old, body = plan.trace, plan.trace.traced.body_for(plan.match)
    expected = {
        "graph": True,
        "operands": [operand.node for operand in plan.operands],
        "results or stores": old.outcome.describe(plan.match),
    }
    result, new = _observe(tx, call, trace_region)
    if isinstance(new, MustTrace):
        difference = f"it cannot be reused: {new}"
    else:
        is_same = are_same_graph_modules(
            region.name, body, new.traced.body, tx.fake_mode
        )
        found = (
            is_same or body is new.traced.body,
            new.traced.nodes,
            new.outcome.describe(),
        )
        parts = [
            name for name, x in zip(expected, found, strict=True) if expected[name] != x
        ]
        difference = parts and f"it differs in its {parts[0]}"  # type: ignore[assignment]
    if difference:
        raise exc.TorchDynamoException(
            f"A call of the region {region.name} would have reused a trace, but when it is traced "
            f"{difference}. This is a bug in the compiler. Please report it."
        )
    counters["compile_regions"]["verified_traces"] += 1
    return result


def reported_traces(output: Any) -> contextlib.AbstractContextManager[None]:
    """Put the traces of the graph's regions in the record of decisions, while it is compiled."""
    if not state_of(output, _Histories):
        return contextlib.nullcontext()
    from torch._inductor import decisions

    records = []
    for history in state_of(output, _Histories).values():
        causes = [
            {"cause": str(cause), "source": cause.line, "advice": cause.cause.value}
            for cause in history.causes
            if cause is not None
        ]
        counts = {"calls": history.calls, "traced": len(history.causes)}
        records.append(
            {"kind": "traces", "name": history.region.name, **counts, "causes": causes}
        )
    return decisions.offering_traces(records)
