"""Keeps a memory budget from having backward draw other random numbers than forward did.

PyTorch replays the generator only for ops under a checkpoint. A budget may recompute any op.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import TYPE_CHECKING

import torch
from torch._functorch import config
from torch.fx._analysis.effects import draws
from torch.utils.checkpoint import CheckpointPolicy


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch.fx import Graph, Node

    from ..partitioners import NodeInfo

    ChooseSavedValues = Callable[..., list[Node]]

_RECOMPUTE = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE


def results_of(node: Node) -> list[Node]:
    """Return the nodes by which a node's values can be saved."""
    if not isinstance(node.meta.get("val"), (tuple, list)):
        return [node]
    items = (user for user in node.users if user.target is operator.getitem)
    return [item for item in items if item.meta.get("val") is not None]


def never_recompute(node: Node) -> None:
    for tagged in (node, *results_of(node)):
        tagged.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def sparing_random_ops_and_regions(choose: ChooseSavedValues) -> ChooseSavedValues:
    """Decorate the partitioner's choice of saved values, to take some out of a budget's reach.

    A region has applied its own budget, or this same one, to what it saves. So its results are
    saved, and count as the graph's inputs do: the budget is a share of the rest.
    """

    @functools.wraps(choose)
    def run(
        joint_graph: Graph, node_info: NodeInfo, memory_budget: float = 1
    ) -> list[Node]:
        spared = [
            node
            for node in (joint_graph.nodes if memory_budget < 1 else ())
            if node_info.is_required_fw(node)
            and node.meta.get("recompute") not in _RECOMPUTE
            if _is_region_call(node) or draws(node) or _is_saved_under_limit(node)
        ]
        if not spared:
            return choose(joint_graph, node_info, memory_budget)
        for node in spared:
            never_recompute(node)
        settled = [
            result
            for call in filter(_is_region_call, spared)
            for result in results_of(call)
            if any(
                u.op != "output" and not node_info.is_required_fw(u)
                for u in result.users
            )
        ]
        node_info = dataclasses.replace(node_info, inputs=[*node_info.inputs, *settled])
        # Under a tight budget it picks a whole tuple, or nothing. Unread values are dropped.
        chosen = *choose(joint_graph, node_info, memory_budget), *spared
        return list(
            dict.fromkeys(result for node in chosen for result in results_of(node))
        )

    return run


def _is_saved_under_limit(node: Node) -> bool:
    """A budget of 0 ignores these tags, which a checkpoint's policy or the memory plan has set."""
    is_tagged = node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE
    return is_tagged and getattr(config, "memory_limit", None) is not None


def _is_region_call(node: Node) -> bool:
    return node.target is torch.ops.higher_order.invoke_subgraph
