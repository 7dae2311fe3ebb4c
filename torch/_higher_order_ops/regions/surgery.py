"""Rewrites of region calls, for Dynamo's graphs and for ATen graphs alike."""

from __future__ import annotations

import copy
import operator
from typing import Any, cast, TYPE_CHECKING

from torch.fx import CodeGen, GraphModule, Node
from torch.fx._analysis.splicing import adopt, drop_if_unused, replace_node
from torch.fx._analysis.values import (
    attribute_of,
    index_of,
    inputs_of,
    owner_of,
    value_key,
    value_of,
)

from .graphs import operands_of


if TYPE_CHECKING:
    from collections.abc import Sequence


def take_result(call: Node, index: int, like: Node) -> Node:
    """Add a node for one result of the call, at the graph's insertion point."""
    result = call.graph.call_function(operator.getitem, (call, index))
    kept = (
        "stack_trace",
        "partitioner_tag",
        "recompute",
        "ac_graph_id",
        "nn_module_stack",
    )
    result.meta = {key: call.meta[key] for key in kept if key in call.meta}
    result.meta[value_key(call)] = value_of(like)
    return result


def set_outputs(
    body: GraphModule, calls: Sequence[Node], outputs: Sequence[Any]
) -> None:
    body.graph.output_node().args = (tuple(outputs),)
    body.recompile()
    for call in calls:
        call.meta[value_key(call)] = tuple(map(value_of, outputs))


def copy_body(
    body: GraphModule, module_type: type[GraphModule] = GraphModule
) -> GraphModule:
    """Return a module with a graph of its own. It shares the body's subgraphs and constants."""
    graph = copy.copy(body.graph)
    graph._codegen = CodeGen()  # a deep copy of a pytree spec warns
    graph = copy.deepcopy(graph)
    graph._codegen = body.graph._codegen
    duplicate = module_type(body, graph)
    duplicate.meta.update(body.meta)
    return duplicate


def splice(call: Node, replacement: GraphModule) -> None:
    """Replace a call by the nodes of a graph with the body's signature, such as the body."""
    gm, body_node = owner_of(call), cast("Node", call.args[0])
    env = dict(zip(inputs_of(replacement), operands_of(call), strict=True))
    with gm.graph.inserting_before(call):
        for node in replacement.graph.find_nodes(op="get_attr"):
            name = adopt(gm, f"{body_node.target}_{node.target}", attribute_of(node))
            env[node] = gm.graph.get_attr(name)
            env[node].meta.update(node.meta)
        results: Any = gm.graph.graph_copy(replacement.graph, env)
    for user in list(call.users):
        replace_node(user, results[index_of(user)])
    gm.graph.erase_node(call)
    drop_if_unused(body_node)


def retarget(call: Node, body: GraphModule, identifier: str) -> None:
    """Make a call run another body with the same signature."""
    old = cast("Node", call.args[0])
    with call.graph.inserting_before(call):
        new = call.graph.get_attr(adopt(owner_of(call), identifier, body))
    call.args = new, identifier, *operands_of(call)
    drop_if_unused(old)
