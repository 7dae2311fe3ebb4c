"""Copies that look like no-ops, but give their result the storage offset that a write assumes."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true


if TYPE_CHECKING:
    from torch.fx import Node


# These find the memory to update with as_strided, at the offsets that they were traced with.
_WRITES = (
    "auto_functionalized",
    "auto_functionalized_v2",
    "triton_kernel_wrapper_functional",
)


def moves_a_written_tensor(copy: Node, source: Node) -> bool:
    new: Any = copy.meta.get("val")
    old: Any = source.meta.get("val")
    if not all(
        isinstance(x, torch.Tensor) and x.layout == torch.strided for x in (new, old)
    ):
        return False
    if statically_known_true(new.storage_offset() == old.storage_offset()):
        return False
    pending = list(copy.users)
    while pending:
        user = pending.pop()
        if isinstance(user.target, torch._ops.HigherOrderOperator):
            if user.target.name() in _WRITES:
                return True
        elif user.target is torch.ops.aten.as_strided.default:
            return True
        elif getattr(user.target, "is_view", False):
            pending += user.users
    return False
