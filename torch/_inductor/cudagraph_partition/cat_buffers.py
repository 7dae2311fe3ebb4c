"""Buffers that several partitions write pieces of."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

from torch.utils._ordered_set import OrderedSet

from .. import ir


if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence


def cat_buffers(
    partitions: Sequence[Sequence[Any]], nodes: Mapping[str, Any]
) -> list[tuple[OrderedSet[str], OrderedSet[str]]]:
    """For each partition, the cat results that it allocates and those that it must be handed."""
    allocated: OrderedSet[str] = OrderedSet()
    result = []
    for partition in partitions:
        touched: OrderedSet[str] = OrderedSet()
        pending = [
            buffer.get_name() for node in partition for buffer in node.get_outputs()
        ]
        while pending:
            buffer = nodes.get(name := pending.pop())
            if isinstance(buffer, ir.ConcatKernel):
                touched.add(name)
            if isinstance(
                layout := getattr(buffer, "layout", None), ir.NonOwningLayout
            ):
                pending.append(layout.view.get_name())
        result.append((touched - allocated, touched & allocated))
        allocated |= touched
    return result
