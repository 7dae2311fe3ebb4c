"""Lowers a call of a tuned op: once for all equal calls, choose; for each call, inline."""

from __future__ import annotations

import dataclasses
import logging
import math
import weakref
from dataclasses import dataclass
from typing import Any, TYPE_CHECKING

import sympy

import torch
import torch.utils._pytree as pytree
from torch._higher_order_ops.regions.graphs import may_overlap
from torch._library.fake_class_registry import FakeScriptObject
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from .. import config, decisions, premises
from ..cudagraph_partition import splits
from ..op_arguments import bind
from ..virtualized import V
from . import behaviour, candidates, launch_configs, sizes
from .call import Call, INPUT_TYPES, tensors_in
from .errors import warn
from .marks import CHOSEN
from .opaque import can_be_copied
from .probes import Neighbourhood
from .size_dispatch import lower_by_size, picks_at_run_time
from .sizes import Point
from .tuner import Choice, Tuner


if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch.fx import Node

    from .options import Registration
    from .tracing import Implementation


log = logging.getLogger(__name__)

_EMPTY = "it has nothing to compute"


@dataclass(frozen=True)
class _Plan:
    size: sympy.Expr
    branches: list[tuple[float, Implementation]]
    records: list[decisions.Record]


_plans: weakref.WeakKeyDictionary[Any, dict[object, _Plan | None]] = (
    weakref.WeakKeyDictionary()
)


def lower_call(registration: Registration, args: Any, kwargs: Any) -> Any:
    """Return the IR for the current node, or NotImplemented to lower it as usual."""
    node, op = V.graph.current_node, registration.op
    arguments = bind(op, args, kwargs)
    values = map_arg((node.args, node.kwargs), lambda source: source.meta.get("val"))
    # A mutating node may keep the value of the functional one that it was made from.
    call = Call(
        op, bind(op, *values), node.meta.get("val") if op._schema.returns else None
    )
    plan = kept_out = None
    if cause := obstacle(node.all_input_nodes, [node], call):
        log.info("Not tuning %s, because %s", op, cause)
        if cause != _EMPTY:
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
        plan = _plan_for(registration, call, node, bool(kept_out))
    if plan is None:
        node.meta[CHOSEN] = None
        return NotImplemented

    for record in plan.records:
        record["calls"] += 1
    launch_configs.mark(Neighbourhood.around(call, node, ()).members)
    start = len(V.graph.operations)
    outputs = lower_by_size(plan.size, plan.branches, call.select_inputs(arguments))
    if kept_out:
        splits.keep_out(V.graph.operations[start:], kept_out)
    return call.with_outputs(outputs)


def obstacle(inputs: Sequence[Node], nodes: Sequence[Node], call: Call) -> str | None:
    """Return why ``nodes``, which read ``inputs`` and make up the call, cannot be tuned."""
    sources = [source.meta.get("val") for source in inputs]
    written = [call.inputs[position] for position in call.mutated]
    if not all(isinstance(value, INPUT_TYPES) for value in sources):
        return (
            "an argument is neither a tensor, a size, an opaque object nor a constant"
        )
    if not all(
        can_be_copied(value) for value in sources if isinstance(value, FakeScriptObject)
    ):
        return (
            "an opaque argument cannot be deep-copied, and a trial run might change it"
        )
    if any(node.meta.get("unbacked_bindings") for node in nodes):
        return "the size of its result depends on data"
    if len(call.outputs) != sum(
        leaf is not None for leaf in pytree.tree_leaves(call.result)
    ):
        return "it returns something other than tensors"
    if any(result.alias_info for result in call.op._schema.returns):
        return "it returns one of its arguments, or a view"
    if any(
        tensor.layout != torch.strided
        for tensor in tensors_in([call.inputs, call.outputs])
    ):
        return "it works on sparse tensors"
    if all(
        statically_known_true(tensor.numel() == 0)
        for tensor in [*call.outputs, *written]
    ):
        return _EMPTY
    for position in call.mutated:
        others = tensors_in(call.inputs[:position] + call.inputs[position + 1 :])
        if any(may_overlap(call.inputs[position], other) for other in others):
            return "an argument that it writes to overlaps another"
    return None


def _plan_for(
    registration: Registration, call: Call, node: Node, kept_out: bool
) -> _Plan | None:
    layouts = pytree.tree_map_only(
        torch.Tensor, lambda x: (x.dtype, x.device, x.shape, x.stride()), call.arguments
    )
    replayed = splits.is_captured(node) and not kept_out
    key = id(registration), repr(layouts), kept_out, replayed, config.max_autotune
    plans = _plans.setdefault(decisions.root_graph(), {})
    if key not in plans:
        plans[key] = None
        # An op is kept out of CUDA graphs when its body reads state, which a trace would fix.
        opaque = kept_out or splits.may_split(call.op)
        subject = call.op.name(), not opaque
        premises.note_question(behaviour.of_registered_op, subject, call.arguments)
        if configs := candidates.configs_for(registration, call):
            entrants = candidates.from_configs(
                registration.name, call, configs, not opaque
            )
            first = configs[0].decomposition
            plans[key] = _plan(
                Tuner(
                    registration,
                    call,
                    entrants,
                    None if kept_out else node,
                    first,
                    replayed,
                )
            )
    return plans[key]


def _plan(tuner: Tuner) -> _Plan:
    size, ranges = sympy.Integer(0), [(math.inf, Point())]
    if dispatch := sizes.dispatch_of(tuner.registration, picks_at_run_time()):
        size = sizes.dispatched_size(tuner.call, dispatch, tuner.first_function)
        ranges = sizes.ranges(tuner.call, size, dispatch)
    plan = _Plan(size, [], [])
    for end, point in ranges:
        choice = tuner.choose(point)
        plan.records.append(record_choice(tuner, point, choice))
        same = plan.branches and plan.branches[-1][1] is choice.implementation
        if same and not config.test_configs.force_no_impl_grouping:
            plan.branches.pop()
        plan.branches.append((end, choice.implementation))
    return plan


def record_choice(
    tuner: Tuner, point: Point, choice: Choice, calls: int = 0
) -> decisions.Record:
    outcomes: Sequence[Any] = choice.outcomes
    return decisions.record(
        "tuning",
        name=tuner.registration.name,
        op=tuner.call.op.name(),
        arguments=point.describe(tuner.call),
        calls=calls,
        basis=choice.basis,
        winner=choice.implementation.name,
        candidates=list(map(dataclasses.asdict, outcomes)),
    )
