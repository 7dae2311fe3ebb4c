"""A region's example values as they were when it was traced.

A body shares these fakes with its caller, who may go on to change their shape or their need for a
gradient in place.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._higher_order_ops.region_graphs import value_of
from torch.fx import GraphModule, Node

_TRACED = "nested_region_traced_value"


def remember(body: GraphModule) -> None:
    border = *body.graph.find_nodes(op="placeholder"), *body.graph.output_node().all_input_nodes
    for node in border:
        if torch.is_tensor(value := value_of(node)):
            node.meta[_TRACED] = value.detach().requires_grad_(value.requires_grad)


def traced_traits(node: Node) -> object:
    return _traits(node.meta[_TRACED]) if _TRACED in node.meta else None


def recall(body: GraphModule) -> dict[Node, Any]:
    """Gives the inputs their values back. Returns those of the results, which stay the caller's."""
    traced = {node: node.meta.pop(_TRACED) for node in body.graph.nodes if _TRACED in node.meta}
    changed = {
        id(value_of(node)): value
        for node, value in traced.items()
        if node.op == "placeholder" and _traits(value) != _traits(value_of(node))
    }
    for node in body.graph.nodes:  # an in-place op has the very value of its operand
        if id(value_of(node)) in changed:
            node.meta["example_value"] = changed[id(value_of(node))]
    return traced


def _traits(value: torch.Tensor) -> object:
    layout = (value.stride(), value.storage_offset()) if value.layout == torch.strided else None
    return value.requires_grad, str((value.shape, layout))  # as text, which adds no guard
