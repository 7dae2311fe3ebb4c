"""Tunes custom ops from a graph pass, for engines whose own passes come before lowering."""

from __future__ import annotations

import dataclasses
from typing import Any, TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.graphs import index_of, value_of
from torch.fx.node import map_arg

from .. import config, decisions, premises
from ..cudagraph_partition import splits
from ..op_arguments import bind
from ..virtualized import V
from . import behaviour, candidates, sizes
from .call import Call, tensors_in
from .lowering import obstacle, record_choice
from .marks import CHOSEN, registration_for
from .patterns.rewrite import copy_winner, host_graph, misreads_storage
from .patterns.tuning import as_matched
from .tuner import Choice, Tuner


if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch.fx import Graph, Node

    from .candidates import Candidate
    from .options import Registration


def tune_custom_ops(graph: Graph, size: int | None = None) -> None:
    """Replace the calls of tuned ops in a post-grad graph by their winners' ATen ops.

    Later passes then see those. An op that writes to an argument, has ``split_points`` or may
    split CUDA graphs stays, and is tuned when it is lowered.

    Args:
        graph: as ``post_grad_custom_pre_pass`` or ``post_grad_custom_post_pass`` gets it.
        size: the value at which dynamic sizes are timed for the rest of this compile, such as the
            end of the range that it serves. By default that is the value they were traced with.
    """
    sizes.time_dynamic_sizes_at(size)
    tuned = [(node, registration_for(node.target)) for node in graph.nodes]
    host, choices = host_graph(is_inference=True), {}  # type: ignore[var-annotated]
    # The candidates' compiles must not enter the pass that is calling this.
    no_passes = config.patch(
        post_grad_custom_pre_pass=None, post_grad_custom_post_pass=None
    )
    with V.set_graph_handler(host), no_passes:
        for node, registration in tuned:
            if registration and not (
                registration.dispatch or splits.may_split(node.target)
            ):
                _tune(node, registration, choices)
    decisions.publish_for(host)


def _tune(
    node: Node,
    registration: Registration,
    choices: dict[object, tuple[Choice, decisions.Record]],
) -> None:
    op = registration.op
    found = Call(
        op, bind(op, *map_arg((node.args, node.kwargs), value_of)), value_of(node)
    )
    is_flat = torch.is_tensor(found.result) or all(
        map(torch.is_tensor, found.result or ())
    )
    if found.mutated or not is_flat or obstacle(node.all_input_nodes, [node], found):
        return
    with V.fake_mode:
        call = found.with_layouts_of(found.inputs)
    shapes = repr([getattr(x, "shape", None) for x in call.inputs])
    if (key := (op, sizes.Point().describe(call), shapes)) not in choices:
        if not (configs := candidates.configs_for(registration, call)):
            return
        premises.note_question(
            behaviour.of_registered_op, (op.name(), True), call.arguments
        )
        entrants = candidates.from_configs(
            registration.name, call, configs, trace_body=True
        )
        entrants = [_with_declared_layouts(entrant, call) for entrant in entrants]
        first, replayed = configs[0].decomposition, splits.is_captured(node)
        tuner = Tuner(registration, call, entrants, node, first, replayed)
        choice = tuner.choose(sizes.Point())
        choices[key] = choice, record_choice(tuner, sizes.Point(), choice)
    choice, record = choices[key]
    winner, inputs = (
        choice.implementation,
        call.select_inputs(bind(op, node.args, node.kwargs)),
    )
    if winner.name == candidates.THE_OP:
        node.meta[CHOSEN] = None
    elif winner.is_opaque or misreads_storage(winner.simplified, inputs):
        return
    else:
        results, _ = copy_winner(winner.simplified, inputs, node, winner.config_patches)
        if torch.is_tensor(call.result):
            node.replace_all_uses_with(results[0])
        for item in list(node.users):
            item.replace_all_uses_with(results[index_of(item)])
            node.graph.erase_node(item)
        node.graph.erase_node(node)
    record["calls"] += 1


def _with_declared_layouts(entrant: Candidate, call: Call) -> Candidate:
    """Make the candidate's trace return the op's strides, as lowering would."""
    if (run := entrant.run) is None:
        return entrant

    def adapted(inputs: Sequence[Any]) -> list[torch.Tensor]:
        if len(outputs := tensors_in(run(inputs))) != len(call.outputs):
            return outputs  # which tracing reports
        return [
            as_matched(x, y, inputs) for x, y in zip(outputs, call.outputs, strict=True)
        ]

    return dataclasses.replace(entrant, run=adapted)
