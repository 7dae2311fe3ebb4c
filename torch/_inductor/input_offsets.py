"""Turns an offset into an input's storage into one from the pointer that kernels get."""

from __future__ import annotations

from typing import Any

import torch

from . import ir
from .virtualized import V


def offset_from_pointer(buffer: object, offset: Any) -> Any:
    """Return the offset for the lowering of ``as_strided``. Other lowerings give one already."""
    node = V.graph.current_node
    if not (
        isinstance(buffer, ir.InputBuffer)
        and buffer.name in V.graph.graph_input_names
        and getattr(node.target, "overloadpacket", None) is torch.ops.aten.as_strided
    ):
        return offset
    position = V.graph.graph_input_names.index(buffer.name)
    given = node.graph.find_nodes(op="placeholder")[position]
    if "val" not in node.meta or "val" not in given.meta:
        return offset
    distance = node.meta["val"].storage_offset() - given.meta["val"].storage_offset()
    return distance.node.expr if isinstance(distance, torch.SymInt) else distance
