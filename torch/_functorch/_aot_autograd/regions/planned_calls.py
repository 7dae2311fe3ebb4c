"""Gives each region call in a joint graph the budget that a plan has for it."""

from __future__ import annotations

import dataclasses
from typing import Any, TYPE_CHECKING

from torch._higher_order_ops.regions.graphs import identifier_of, operands_of
from torch._higher_order_ops.regions.surgery import copy_body
from torch.fx import GraphModule, Node
from torch.fx._analysis.values import graphs_in
from torch.fx._lazy_graph_module import _LazyGraphModule

from .saved_values import paired_calls


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence


_KEY = "planned_call"

Halves = tuple[GraphModule, GraphModule]


@dataclasses.dataclass
class PlannedCall:
    """In the meta of a call's forward and backward nodes, until the caller is partitioned."""

    number: int
    body: str  # equal for the calls that share a partition when they share a budget
    budget: float | None
    operands: tuple[str, ...]
    # Gives the body's halves for any budget, unless its user has chosen. They must not be changed.
    partition: Callable[[float | None], Halves] | None
    halves: Halves | None = None  # set for the first call of each partition


def planned_call(call: Node) -> PlannedCall | None:
    return call.meta.get(_KEY)


def plan_calls(
    joint: GraphModule, budgets: Sequence[float | None], earlier: Sequence[PlannedCall]
) -> list[PlannedCall]:
    """Label the calls that have a backward, in forward's order. No budgets means the usual ones.

    ``earlier`` has the calls of another copy of the graph, whose partitions are used again.
    """
    partitions = {call.body: call.partition for call in earlier if call.partition}
    pairs = sorted(
        (forward, backward) for backward, forward in paired_calls(joint).items()
    )
    planned = []
    for number, (forward, backward) in enumerate(pairs):
        budget = budgets[number] if budgets else None
        body, operands = identifier_of(backward), tuple(map(str, operands_of(forward)))
        planned.append(
            PlannedCall(number, body, budget, operands, partitions.get(body))
        )
        forward.meta[_KEY] = backward.meta[_KEY] = planned[-1]
        if budget is not None:  # calls share a partition by their backward's identifier
            backward.update_arg(1, f"{body}budget{round(budget * 100)}")
    return planned


def forget_plans(*graphs: GraphModule) -> None:
    for node in (node for gm in graphs for node in gm.graph.nodes):
        node.meta.pop(_KEY, None)


def copy_with_subgraphs(gm: GraphModule) -> GraphModule:
    """Return a copy that passes may change at any depth. Constants are shared."""
    copies: dict[Any, GraphModule] = {
        x: copy_body(x, _LazyGraphModule) for x in graphs_in(gm)
    }
    for duplicate in copies.values():
        for name, child in list(duplicate._modules.items()):
            duplicate._modules[name] = copies.get(child, child)
    return copies[gm]
