"""A region's example values as they were when it was traced.

A body shares these fakes with its caller, who may go on to change their shape or their need for a
gradient in place.
"""

from __future__ import annotations

import torch
from torch._higher_order_ops.region_graphs import value_of
from torch.fx import GraphModule, Node

_INPUT = "nested_region_traced_input"
_TRACKED = "nested_region_traced_requires_grad"


def remember(body: GraphModule) -> None:
    for node in body.graph.nodes:
        if torch.is_tensor(value := value_of(node)):
            node.meta[_TRACKED] = value.requires_grad
            if node.op == "placeholder":
                node.meta[_INPUT] = value.detach().requires_grad_(value.requires_grad)


def traced_traits(placeholder: Node) -> object:
    return _traits(placeholder.meta[_INPUT]) if _INPUT in placeholder.meta else None


def recall(body: GraphModule) -> set[Node]:
    """Gives the inputs their values back, and returns the nodes that needed a gradient."""
    changed = {}
    for node in body.graph.find_nodes(op="placeholder"):
        traced = node.meta.pop(_INPUT, None)
        if traced is not None and _traits(traced) != _traits(value_of(node)):
            changed[id(value_of(node))] = traced
    tracked = set()
    for node in body.graph.nodes:
        if id(value_of(node)) in changed:  # an in-place op has the very value of its operand
            node.meta["example_value"] = changed[id(value_of(node))]
        if node.meta.pop(_TRACKED, getattr(value_of(node), "requires_grad", False)):
            tracked.add(node)
    return tracked


def _traits(value: torch.Tensor) -> object:
    layout = (value.stride(), value.storage_offset()) if value.layout == torch.strided else None
    return value.requires_grad, str((value.shape, layout))  # as text, which adds no guard
