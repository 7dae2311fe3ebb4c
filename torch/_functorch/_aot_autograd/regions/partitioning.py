"""Splits a region's joint graph into forward and backward, as its options say."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._higher_order_ops.regions.graphs import (
    body_of,
    direct_calls,
    identifier_of,
    operands_of,
)
from torch._higher_order_ops.regions.info import (
    region_info,
    RegionInfo,
    settings_in_force,
    update_info,
)
from torch._higher_order_ops.regions.options import derive, for_backward
from torch._inductor import config
from torch.fx import GraphModule, Node
from torch.fx._analysis.effects import draws
from torch.fx._analysis.values import attribute_of, inputs_of, owner_of

from .planned_calls import copy_with_subgraphs, planned_call
from .repartition import AfterJointPasses, Repartitioner
from .saved_values import (
    recompute_scalars,
    relabel_calls,
    saved_bytes,
    take_sizes_from_forward,
)


Partitioner = Callable[..., tuple[GraphModule, GraphModule]]


def note_static_inputs(joint: GraphModule, positions: Sequence[int]) -> None:
    """Tell each body which of its inputs get a weight or a buffer in every call."""
    static = {
        node for position, node in enumerate(inputs_of(joint)) if position in positions
    }
    operands: dict[str, list[list[Node]]] = {}
    for call in direct_calls(joint):
        operands.setdefault(identifier_of(call), []).append(operands_of(call))
    for call in direct_calls(joint):
        columns = enumerate(zip(*operands[identifier_of(call)], strict=True))
        found = tuple(
            position for position, column in columns if static.issuperset(column)
        )
        update_info(attribute_of(call.all_input_nodes[0]), static_inputs=found)


def partitioner_for(
    call: Node,
    outer: Partitioner,
    partition_inner_regions: Callable[[GraphModule], GraphModule],
) -> tuple[bool, Partitioner]:
    """Return whether the region that ``call`` runs has its own partitioner, and what to use."""
    body = body_of(owner_of(call), call)
    info, outer = region_info(body), getattr(outer, "for_regions", outer)
    own = getattr(info.options, "partitioner", None)
    own_budget = getattr(info.options, "activation_memory_budget", None)

    def partition(
        joint: GraphModule, *args: Any, **kwargs: Any
    ) -> tuple[GraphModule, GraphModule]:
        if (planned := planned_call(call)) is None:
            return with_budget(outer, own_budget, joint, *args, **kwargs)
        # Inner regions follow the budget, so each budget gives another graph.
        usual = outer if direct_calls(joint) else Repartitioner(outer)

        @functools.cache
        def again(budget: float | None) -> tuple[GraphModule, GraphModule]:
            duplicate = copy_with_subgraphs(joint)
            return with_budget(usual, budget, duplicate, *args, **kwargs)

        if own is None and own_budget is None:
            planned.partition = planned.partition or again
            planned.halves = planned.partition(planned.budget)
        else:
            planned.halves = again(own_budget)
        return copy_with_subgraphs(planned.halves[0]), copy_with_subgraphs(
            planned.halves[1]
        )

    def with_budget(
        chosen: Partitioner,
        budget: float | None,
        joint: GraphModule,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[GraphModule, GraphModule]:
        from torch._inductor.compile_fx import partition_fn

        # A saved view would have to be made again outside the region, for every call.
        overrides: dict[str, object] = {"recompute_views": True}
        if budget is not None:
            overrides["activation_memory_budget"] = budget
        with contextlib.ExitStack() as stack:
            stack.enter_context(settings_in_force(body))
            stack.enter_context(torch._functorch.config.patch(overrides))
            static = kwargs["static_lifetime_input_indices"] = list(info.static_inputs)
            note_static_inputs(joint, static)
            relabel_calls(joint)
            _avoid_recomputing_twice(joint, info)
            take_sizes_from_forward(joint)
            joint = partition_inner_regions(joint)
            if own is not None:
                chosen = AfterJointPasses(own)
                is_inductor = getattr(outer, "func", outer) is partition_fn
                if is_inductor or getattr(info.options, "fw_compiler", None):
                    stack.enter_context(config.patch(custom_partitioner_fn=chosen))
                    chosen = partition_fn
            forward, backward = chosen(joint, *args, **kwargs)
        recompute_scalars(forward, backward)
        _label_halves(forward, backward, info)
        update_info(
            forward, saved_bytes=saved_bytes(forward, kwargs["num_fwd_outputs"])
        )
        return forward, backward

    return own is not None, partition


def _avoid_recomputing_twice(joint: GraphModule, info: RegionInfo) -> None:
    """Drop the checkpoint inside a region whose whole forward the caller's backward runs again.

    The caller cannot do that for a region with random ops.
    """
    if info.recomputed_by_caller and not any(map(draws, joint.graph.nodes)):
        for node in joint.graph.nodes:
            node.meta.pop("recompute", None)


def _label_halves(
    forward: GraphModule, backward: GraphModule, info: RegionInfo
) -> None:
    # The partitioner's work is done, and a lambda would keep these graphs out of the caches.
    options = info.options and derive(info.options, partitioner=None)
    for half, own in (forward, options), (backward, options and for_backward(options)):
        update_info(half, identity=info.identity, name=info.name, options=own)
    update_info(forward, recomputed_by_caller=info.recomputed_by_caller)
    update_info(forward, static_inputs=info.static_inputs)
