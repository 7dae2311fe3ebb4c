"""A region's fake values as they were when it was traced.

A body shares these fakes with its caller, who may go on to change their shape or their need for a
gradient in place.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.info import region_info, TracedValues, update_info
from torch.fx._analysis.values import inputs_of, value_of


if TYPE_CHECKING:
    from torch.fx import GraphModule, Node


def snapshot_values(body: GraphModule) -> TracedValues:
    tensors = {
        node: value_of(node)
        for node in body.graph.nodes
        if torch.is_tensor(value_of(node))
    }
    inputs = {
        node.name: value.detach().requires_grad_(value.requires_grad)
        for node, value in tensors.items()
        if node.op == "placeholder"
    }
    return TracedValues(
        inputs, {node.name: x.requires_grad for node, x in tensors.items()}
    )


def traced_input_metadata(body: GraphModule) -> list[object]:
    """Return what must be equal in two bodies' snapshots, for them to be the same body."""
    traced = region_info(body).traced_values
    return [*map(_metadata, traced.inputs.values())] if traced else []


def restore_values(body: GraphModule) -> set[Node]:
    """Give the inputs their traced values back, and return the nodes that needed a gradient."""
    traced = region_info(body).traced_values
    if traced is None:
        raise AssertionError("expected traced to be set")
    update_info(body, traced_values=None)
    changed = {}
    for node in inputs_of(body):
        before = traced.inputs.get(node.name)
        if before is not None and _metadata(before) != _metadata(value_of(node)):
            changed[id(value_of(node))] = before
    for node in body.graph.nodes:
        # An in-place op has the very value of its operand.
        if id(value_of(node)) in changed:
            node.meta["example_value"] = changed[id(value_of(node))]
    return {
        node
        for node in body.graph.nodes
        if traced.requires_grad.get(
            node.name, getattr(value_of(node), "requires_grad", False)
        )
    }


def _metadata(value: torch.Tensor) -> object:
    layout = (
        (value.stride(), value.storage_offset())
        if value.layout == torch.strided
        else None
    )
    # As text, the sizes add no guard.
    return value.requires_grad, str((value.shape, layout))
