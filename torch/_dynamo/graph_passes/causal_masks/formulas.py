"""States a mask as a formula of a row and a column. See Note [Causal masks]."""

from __future__ import annotations

import operator
from typing import Any, TYPE_CHECKING

import torch
from torch.fx import Node
from torch.fx._analysis.layouts import same_size, shape_of
from torch.fx._analysis.values import value_of

from .blocks import keeps_rows, name_of


if TYPE_CHECKING:
    from collections.abc import Sequence

# A constant, (an operator's name, *formulas), or ("read", the number of a leaf, *its axes).
# The axes are those of the mask, from -4 for the batch to -1 for the column.
Formula = Any

_OPERATORS = "and", "or", "xor", "invert", "eq", "ne", "lt", "le", "gt", "ge", "add", "sub"  # fmt: skip
_COPIES = "expand", "to", "bool", "contiguous", "clone"
_AXES = -4, -3, -2, -1
# The kernel keeps a tile of each leaf in shared memory.
MOST_LEAVES = 8


def formula_of(mask: Node) -> tuple[Formula, list[Node]]:
    """Return the formula and its leaves: vectors if that is possible, or else the mask itself.

    The formula reads a leaf without its dimensions of size 1.
    """
    leaves: dict[Node, int] = {}
    formula = _state(mask, _AXES, leaves)
    if len(leaves) <= MOST_LEAVES and all(
        _axes_of(x)[-2:] != [-2, -1] and value_of(x).device == value_of(mask).device
        for x in leaves
    ):
        return formula, [*leaves]
    return ("read", 0, *_axes_of(mask)), [mask]


def evaluate(
    formula: Formula, leaves: Sequence[torch.Tensor], index: Sequence[torch.Tensor]
) -> Any:
    if not isinstance(formula, tuple):
        return formula
    name, *operands = formula
    if name != "read":
        values = (evaluate(x, leaves, index) for x in operands)
        return getattr(operator, f"__{name}__")(*values)
    leaf, at = leaves[operands[0]], [index[axis] for axis in operands[1:]]
    return torch.ops.aten.index(leaf, at) if at else leaf


def _axes_of(node: Node, axes: Sequence[int] = _AXES) -> list[int]:
    """Return the axes that the node varies along. ``axes`` ends with one for each dimension."""
    shape = shape_of(node)
    return [axes[i] for i in range(-len(shape), 0) if not same_size(shape[i], 1)]


def _state(node: Any, axes: Sequence[int], leaves: dict[Node, int]) -> Formula:
    if not isinstance(node, Node):
        return node
    own = _axes_of(node, axes)
    if own[-2:] == [-2, -1] and keeps_rows(node):
        name, source = name_of(node), node.all_input_nodes[0]
        if name in _OPERATORS and not node.kwargs and _is_exact(node.args):
            return name, *(_state(x, axes, leaves) for x in node.args)
        if name in _COPIES and value_of(source).dtype == value_of(node).dtype:
            return _state(source, axes, leaves)
        if node.target is operator.getitem:  # which only adds dimensions
            moved = dict(zip(_axes_of(source), own, strict=True))
            return _state(source, [moved.get(x, x) for x in _AXES], leaves)
    return "read", leaves.setdefault(node, len(leaves)), *own


def _is_exact(arguments: Sequence[Any]) -> bool:
    """Refuse rounding, and promotion, which has other rules for single elements."""
    kinds = {getattr(x, "dtype", type(x)) for x in map(value_of, arguments)}
    return kinds - {int, bool} in ({torch.bool}, {torch.int32}, {torch.int64})
