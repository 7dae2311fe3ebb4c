"""Compares shapes without adding guards."""

from __future__ import annotations

import math
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .values import value_of


if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch.fx import Node

Size = int | torch.SymInt


def same_size(a: Size, b: Size) -> bool:
    """Return whether two sizes are equal for all inputs. This adds no guard."""
    return statically_known_true(a == b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def shape_of(node: Node) -> list[Size]:
    """Return the shape, with a plain int for each size that is known."""
    return [
        int(size.node.expr)
        if isinstance(size, torch.SymInt) and size.node.expr.is_number
        else size
        for size in value_of(node).shape
    ]


def numel(node: Node) -> Size:
    return math.prod(shape_of(node))


def same_numel(a: Node, b: Node) -> bool:
    return same_size(numel(a), numel(b))


def empty_like(value: Any) -> Any:
    """Return the value with new tensors, which have its layouts and need no gradient."""

    def empty(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

    return pytree.tree_map_only(torch.Tensor, empty, value)
