"""Lets freezing fold what a region computes from weights alone.

A body serves layers with different weights, so it cannot hold the results. That work moves to each
caller, where the weights are constants.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.graphs import calls_by_body, operands_of
from torch.fx._analysis.effects import is_pure_op
from torch.fx._analysis.values import attribute_of, inputs_of, storages, value_of
from torch.utils._ordered_set import OrderedSet

from ..constant_folding import ConstantFolder
from .operands import drop_unused_inputs, make_input


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch.fx import GraphModule, Node


def hoist_work_on_weights(gm: GraphModule) -> None:
    attributes = gm.graph.find_nodes(op="get_attr")
    frozen = OrderedSet(
        node for node in attributes if isinstance(attribute_of(node), torch.Tensor)
    )
    _hoist_into(gm, frozen, calls_by_body(gm))


def _hoist_into(
    gm: GraphModule, frozen: OrderedSet[Node], callers: dict[GraphModule, list[Node]]
) -> None:
    constant = _computed_from(gm, frozen)
    for body, calls in callers.items():
        if all(call.graph is gm.graph for call in calls):
            columns = zip(inputs_of(body), *map(operands_of, calls), strict=True)
            weights = OrderedSet(
                node for node, *operands in columns if constant.issuperset(operands)
            )
            if weights:
                _hoist_into(body, weights, callers)
                _hoist_out_of(body, calls, weights)
    gm.recompile()


def _computed_from(gm: GraphModule, sources: OrderedSet[Node]) -> OrderedSet[Node]:
    """Return the sources, and the nodes that constant folding could compute from them."""
    found, folder = OrderedSet(sources), ConstantFolder(gm)
    for node in gm.graph.nodes:
        op = node.target
        is_pure = op is operator.getitem or (
            is_pure_op(op)
            and not (node.is_impure() or folder.is_impure(node))
            and not node.meta.get("unbacked_bindings")
        )
        if is_pure and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def _hoist_out_of(
    body: GraphModule, calls: Sequence[Node], weights: OrderedSet[Node]
) -> None:
    constant, from_weights = _computed_from(body, weights), OrderedSet(weights)
    for node in body.graph.nodes:
        if node in constant and from_weights.intersection(node.all_input_nodes):
            from_weights.add(node)
    # A view of a weight costs nothing, and a result must be new in each call.
    staying = storages(
        [*map(value_of, [*weights, *body.graph.output_node().all_input_nodes])]
    )
    moved = [
        node
        for node in body.graph.nodes
        if node in from_weights and not constant.issuperset(node.users)
        if isinstance(value_of(node), torch.Tensor)
        and not storages(value_of(node)) & staying
    ]
    copiers = [_copier(call, body) for call in calls]
    for node, operands in [(node, [copy(node) for copy in copiers]) for node in moved]:
        make_input(node, calls, operands)
    for node in reversed(body.graph.nodes):
        if node in constant and node.op != "placeholder" and not node.users:
            body.graph.erase_node(node)
    if moved:
        drop_unused_inputs(body, calls)
        body.recompile()


def _copier(call: Node, body: GraphModule) -> Callable[[Node], Node]:
    """Return a function that computes a node of the body in front of the call."""
    copies = dict(zip(inputs_of(body), operands_of(call), strict=True))

    def copy(node: Node) -> Node:
        if node not in copies:
            with call.graph.inserting_before(call):
                copies[node] = call.graph.node_copy(node, copy)
        return copies[node]

    return copy
