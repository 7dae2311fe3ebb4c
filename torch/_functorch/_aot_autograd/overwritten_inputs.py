"""Keeps the old values of an input that forward updates and backward still reads."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef


if TYPE_CHECKING:
    from collections.abc import Iterable


def save_copies_of_overwritten_inputs(
    forward: GraphModule, backward: GraphModule, num_fwd_outputs: int
) -> None:
    """The partitioner may choose to recompute from an input, unaware that it will be overwritten.

    Autograd's version check misses that, because the write comes before the input is saved.
    """
    if not (writes := _writes(forward)):
        return
    overwritten = _storages(write.args[0] for write in writes)
    # What backward updates too must stay the input itself.
    overwritten -= _storages(write.args[0] for write in _writes(backward))
    readers = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    outputs: list[Any] = list(forward.graph.output_node().args[0])  # type: ignore[arg-type]
    for position, saved in enumerate(outputs[num_fwd_outputs:], num_fwd_outputs):
        if _storages([saved]) & overwritten:
            # Views are made ahead of the writes, which end the graph.
            with forward.graph.inserting_before(max(writes[0], saved.next)):
                outputs[position] = copy = _clone(saved)
            if saved.name in readers:
                readers[saved.name].meta["val"] = copy.meta["val"]
    forward.graph.output_node().args = (tuple(outputs),)
    forward.recompile()


def _writes(gm: GraphModule) -> list[Node]:
    return gm.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)


def _storages(nodes: Iterable[object]) -> set[StorageWeakRef]:
    values = (node.meta.get("val") for node in nodes if isinstance(node, Node))
    tensors = (x for x in values if torch.is_tensor(x) and torch._C._has_storage(x))
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}


def _clone(node: Node) -> Node:
    copy = node.graph.call_function(torch.ops.aten.clone.default, (node,))
    value = node.meta["val"]
    with value.fake_mode, torch.no_grad():
        copy.meta["val"] = value.clone()
    return copy
