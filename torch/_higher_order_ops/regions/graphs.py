"""Read-only questions about region calls, for Dynamo's graphs and for ATen graphs alike."""

from __future__ import annotations

from typing import cast, TYPE_CHECKING

import torch
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule, Node
from torch.fx.graph_module import _get_attr


if TYPE_CHECKING:
    from collections.abc import Iterator


def operands_of(call: Node) -> list[Node]:
    return cast("list[Node]", list(call.args[2:]))


def identifier_of(call: Node) -> str:
    """Return the name under which the stages cache what they make of the call's body."""
    return cast("str", call.args[1])


def direct_calls(gm: GraphModule) -> list[Node]:
    return gm.graph.find_nodes(
        op="call_function", target=torch.ops.higher_order.invoke_subgraph
    )


def body_of(owner: GraphModule, node: Node) -> GraphModule | None:
    """Return the body that a node calls, also through ``auto_functionalized`` or an effect."""
    hop = torch.ops.higher_order.invoke_subgraph
    if node.op != "call_function" or not isinstance(node.target, HigherOrderOperator):
        return None
    if node.target is hop or any(argument is hop for argument in node.args[:2]):
        for source in node.all_input_nodes:
            if source.op == "get_attr":
                body = _get_attr(owner, cast("str", source.target))
                if isinstance(body, GraphModule):
                    return body
    return None


def calls_in(gm: GraphModule) -> Iterator[tuple[Node, GraphModule]]:
    """Yield the region calls of one graph, with their bodies."""
    for node in list(gm.graph.nodes):
        if (body := body_of(gm, node)) is not None:
            yield node, body


def calls_by_body(gm: GraphModule) -> dict[GraphModule, list[Node]]:
    """Return every direct region call under ``gm``. A body comes after the bodies that it calls."""
    calls: dict[GraphModule, list[Node]] = {}
    seen = set()

    def visit(module: GraphModule) -> None:
        for node in module.graph.find_nodes(op="get_attr"):
            child = _get_attr(module, node.target)
            if isinstance(child, GraphModule):
                if child not in seen:
                    seen.add(child)
                    visit(child)
                for user in node.users:
                    if user.target is torch.ops.higher_order.invoke_subgraph:
                        calls.setdefault(child, []).append(user)

    visit(gm)
    return calls
