"""Keeps the old values of an input that forward updates and backward still reads."""

from __future__ import annotations

import torch
from torch._guards import detect_fake_mode
from torch._higher_order_ops.regions.graphs import outputs_of, storages, value_of
from torch.fx import GraphModule, Node


def save_copies_of_overwritten_inputs(
    forward: GraphModule, backward: GraphModule, num_fwd_outputs: int
) -> None:
    """The partitioner may choose to recompute from an input, unaware that it will be overwritten.

    Autograd's version check misses that, because the write comes before the input is saved.
    """
    if not (writes := _writes(forward)):
        return
    overwritten = storages([value_of(write.args[0]) for write in writes])
    # What backward updates too must stay the input itself.
    overwritten -= storages([value_of(write.args[0]) for write in _writes(backward)])
    readers = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    outputs = outputs_of(forward)
    for position, saved in enumerate(outputs[num_fwd_outputs:], num_fwd_outputs):
        if isinstance(saved, Node) and storages(value_of(saved)) & overwritten:
            # Views are made ahead of the writes, which end the graph.
            with forward.graph.inserting_before(max(writes[0], saved.next)):
                outputs[position] = copy = _clone(saved)
            if saved.name in readers:
                readers[saved.name].meta["val"] = value_of(copy)
    forward.graph.output_node().args = (tuple(outputs),)
    forward.recompile()


def _writes(gm: GraphModule) -> list[Node]:
    return gm.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)


def _clone(node: Node) -> Node:
    copy = node.graph.call_function(torch.ops.aten.clone.default, (node,))
    fake_mode = detect_fake_mode([value_of(node)])
    assert fake_mode is not None
    with fake_mode, torch.no_grad():
        copy.meta["val"] = value_of(node).clone()
    return copy
