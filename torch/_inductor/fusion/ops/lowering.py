"""Lowers a call of a tuned op as its winner, where that can fuse with its neighbours."""

from __future__ import annotations

import functools
import logging
from typing import Any, TYPE_CHECKING

from torch.compiler._cache_keys import premises
from torch.fx._analysis.arguments import bind
from torch.fx._analysis.values import value_of
from torch.fx.node import map_arg

from ...cudagraph_partition import splits
from ...op_tuning import candidates
from ...op_tuning.call import Call, NOTHING_TO_COMPUTE, why_not_tunable
from ...op_tuning.errors import warn
from ...op_tuning.marks import CHOSEN
from ...op_tuning.problem import Problem
from ...op_tuning.store import behaviour
from ...op_tuning.timing import launch_configs
from ...op_tuning.timing.probes import FusionContext
from ...op_tuning.tuner import tune
from ...virtualized import V
from .size_dispatch import lower_by_size, picks_at_run_time


if TYPE_CHECKING:
    from ...op_tuning.options import Registration


log = logging.getLogger(__name__)


def offered_for_op(
    registration: Registration,
    call: Call,
    stored_name: str | None,
    trace_body: bool = True,
) -> list[candidates.Candidate]:
    """Return an op's candidates, and have them traced again before a cached graph is used."""
    subject = call.op.name(), trace_body
    premises.note_question(behaviour.of_registered_op, subject, call.arguments)
    return candidates.offered(registration, call, stored_name, trace_body)


def lower_call(registration: Registration, args: Any, kwargs: Any) -> Any:
    """Return the IR for the current node, or NotImplemented to lower it as usual."""
    node = V.graph.current_node
    op: Any = node.target
    values = map_arg((node.args, node.kwargs), value_of)
    # A mutating node may keep the value of the functional one that it was made from.
    call = Call(op, bind(op, *values), value_of(node) if op._schema.returns else None)
    decision = kept_out = None
    if cause := why_not_tunable(call, node.all_input_nodes, [node]):
        log.info("Not tuning %s, because %s", op, cause)
        if cause != NOTHING_TO_COMPUTE:
            warn(
                f"{registration.name} is not tuned, because {cause}. The op itself is used."
            )
    else:
        # Graph passes may have changed strides; the op is promised the ones it has in eager.
        eager = call.select_inputs(bind(op, *node.meta.get("eager_input_vals", values)))
        with V.fake_mode:
            call = call.with_layouts_of(eager)
        if splits.captures_graphs():
            kept_out = splits.reason_for_call(op, *call.spread(call.arguments))
        # An op is kept out of CUDA graphs when its body reads state.
        reads_state = bool(kept_out) or splits.may_split(op)
        problem = Problem(
            registration,
            call,
            functools.partial(
                offered_for_op, registration, call, trace_body=not reads_state
            ),
            context=lambda: None if kept_out else node,
            in_cuda_graph=splits.is_captured(node) and not kept_out,
            reads_state=reads_state,
            picks_at_run_time=picks_at_run_time(),
        )
        decision = tune(problem)
    if decision is None:
        node.meta[CHOSEN] = None
        return NotImplemented

    decision.count_call()
    launch_configs.mark(FusionContext.around(call, node, ()).members)
    start, operands = (
        len(V.graph.operations),
        call.select_inputs(bind(op, args, kwargs)),
    )
    outputs = lower_by_size(decision.size, decision.branches, operands)
    if kept_out:
        splits.keep_out(V.graph.operations[start:], kept_out)
    return call.with_outputs(outputs)
