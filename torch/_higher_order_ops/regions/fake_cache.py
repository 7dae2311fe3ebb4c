"""Lets the calls of a region share one run on fake tensors, although their sizes have other symbols."""

from __future__ import annotations

import torch
from torch._subclasses._fake_tensor_utils import _PySymInputStub
from torch.fx.experimental.sym_node import SymNode


def with_replacements(part: object) -> object:
    """Return this part of a key of the fake tensors' cache, in the symbols that guards have left.

    Each layer's cache has a symbol for its length, and a key keeps it after all are known to be equal.
    """
    if not isinstance(part, _PySymInputStub) or not isinstance(
        size := part.value, torch.SymInt
    ):
        return part
    node = size.node
    if not node.has_hint() or node.expr == node._expr:
        return part
    same = SymNode(node.expr, node.shape_env, int, node.hint, fx_node=node.fx_node)
    return _PySymInputStub(torch.SymInt(same))
