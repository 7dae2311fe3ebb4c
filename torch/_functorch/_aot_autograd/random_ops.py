"""Keeps a memory budget from having backward draw other random numbers than forward did.

PyTorch replays the generator only for ops under a checkpoint. A budget may recompute any op.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import config
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph_module import _get_attr
from torch.utils.checkpoint import CheckpointPolicy


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..partitioners import NodeInfo

    ChooseSavedValues = Callable[..., list[Node]]

_RECOMPUTE = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE


def is_random(node: Node) -> bool:
    """Return whether running the node again would give other results, or advance a generator."""
    op = node.target
    if isinstance(op, HigherOrderOperator):
        owner: Any = node.graph.owning_module
        names = (str(n.target) for n in node.all_input_nodes if n.op == "get_attr")
        attributes = (_get_attr(owner, name) for name in names)
        graphs = (x.graph for x in attributes if isinstance(x, GraphModule))
        return "rng_state" in op.name() or any(
            is_random(inner) for graph in graphs for inner in graph.nodes
        )
    if not isinstance(op, OpOverload):
        return False
    if op.name().startswith("prims::inductor_seed"):
        return True
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    # Attention is tagged as random whether or not it drops anything.
    parameters = [argument.name for argument in op._schema.arguments]
    given = dict(zip(parameters, node.args, strict=False), **node.kwargs)
    return "dropout_p" not in parameters or bool(given.get("dropout_p"))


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
            if _is_region_call(node) or is_random(node) or _is_saved_under_limit(node)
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
