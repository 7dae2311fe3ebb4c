"""Rewrites of region calls, for Dynamo's graphs and for ATen graphs alike."""

from __future__ import annotations

import copy
import itertools
import operator
from typing import Any, cast, TYPE_CHECKING

from torch.fx import CodeGen, GraphModule, Node
from torch.fx.node import map_arg

from .graphs import (
    attribute_of,
    index_of,
    inputs_of,
    operands_of,
    owner_of,
    value_key,
    value_of,
)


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


def replace_node(node: Node, value: Any) -> None:
    """Replace and erase a node. Unlike with ``replace_all_uses_with``, a constant will do."""
    for user in list(node.users):
        user.args, user.kwargs = map_arg(
            (user.args, user.kwargs), lambda source: value if source is node else source
        )
    node.graph.erase_node(node)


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


def adopt(gm: GraphModule, stem: str, value: object) -> str:
    """Make the value an attribute of the module, under a name like ``stem``, and return that."""
    names = (
        f"{stem}{f'_{n}' if n else ''}".replace(".", "_") for n in itertools.count()
    )
    name = next(name for name in names if getattr(gm, name, value) is value)
    setattr(gm, name, value)
    return name


def drop_if_unused(attribute: Node) -> None:
    gm = owner_of(attribute)
    if not attribute.users:
        gm.graph.erase_node(attribute)
        if all(
            node.target != attribute.target
            for node in gm.graph.find_nodes(op="get_attr")
        ):
            gm.delete_submodule(cast("str", attribute.target))
