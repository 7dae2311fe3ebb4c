"""Finds the tensor that a matmul's weight is stored in, and the steps that expand it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, cast, TYPE_CHECKING

import torch
from torch._ops import OpOverload
from torch.fx._analysis.layouts import same_numel, shape_of
from torch.fx._analysis.values import value_of

from ...op_tuning.options import Unsupported
from ..expressions import MatchedOp, name_of, STAYS
from ..skeleton import original
from ..spelling import CAST


if TYPE_CHECKING:
    from torch.fx import Node


aten = torch.ops.aten
_SMALLEST_GROUP = 8
# From the matmul backwards: ``(values - zero) * scale``, or ``(values - midpoint) * scale + zero``.
_STEPS = (
    (aten.add.Tensor, "zero"),
    (aten.mul.Tensor, "scale"),
    (aten.sub.Tensor, "zero"),
)


@dataclass
class Weight:
    """A weight of [K, N]. Each of its tensors may have any shape that keeps its elements' order."""

    values: Node
    by_row: bool = False  # whether the values are in the order [N, K]
    # ``scale`` and ``zero``: one number, or one for each column, or for each group of a column.
    tables: dict[str, Node] = field(default_factory=dict)
    # ``midpoint``, ``adds_zero``, and with groups ``group`` and ``groups_by_row``.
    settings: dict[str, Any] = field(default_factory=dict)


def stored_weight(operand: Node, depth: int, width: int) -> Weight | Unsupported:
    """Return the weight behind a skeleton's node.

    One that is computed in any other way is refused. Inductor may fuse that work into its own
    matmul, so a kernel that needs it written out could win its timing and slow the graph down.
    """
    weight = Weight(operand)
    _skip_views(weight, depth, width)
    expanded = weight.values
    for target, name in _STEPS:
        if weight.values.target is target and STAYS not in weight.values.meta:
            if not _take_step(weight, name, depth, width):
                break
            _skip_views(weight, depth, width)
    is_quantized = value_of(original(weight.values)).itemsize == 1
    source = source_of_view(original(weight.values if is_quantized else expanded))
    if isinstance(op := source.target, OpOverload) and op.namespace in (
        "aten",
        "prims",
    ):
        if op not in (aten.mm.default, aten.addmm.default):
            return Unsupported(
                f"its weight is computed in the graph, by {name_of(source)}, and would be written "
                "out. With coordinate_descent_tuning, Inductor fuses that into a matmul of one row"
            )
    return weight


def _skip_views(weight: Weight, depth: int, width: int) -> None:
    """Move the weight's values back over transpositions and exact casts."""
    node = weight.values
    while STAYS not in node.meta:
        order = [width, depth] if weight.by_row else [depth, width]
        if node.target is aten.permute.default and shape_of(original(node)) == order:
            weight.by_row = not weight.by_row
        elif not _widens(node):
            break
        node = cast("Node", node.args[0])
    weight.values = node


def _widens(node: Node) -> bool:
    """Return whether it is a cast that keeps the value of each integer or 8-bit float of a weight."""
    if node.target is not CAST:
        return False
    before, after = (value_of(original(x)).dtype for x in (*node.all_input_nodes, node))
    if after.is_floating_point:
        return after.itemsize > 1 and not before.is_complex
    is_wider = after.is_signed and after.itemsize > before.itemsize
    return is_wider and not (before.is_floating_point or after.is_complex)


def _take_step(weight: Weight, name: str, depth: int, width: int) -> bool:
    node = weight.values
    op, found = MatchedOp.of(node, {}), weight.settings
    # In one byte, a difference wraps around.
    if op.arguments.get("alpha", 1) != 1 or value_of(op.node).itemsize == 1:
        return False
    operands = list(zip(cast("tuple[Node, ...]", node.args), op.operands, strict=True))
    if len(operands) == 1:
        if op.target is not aten.sub.Tensor or type(op.arguments["other"]) not in (
            int,
            float,
        ):
            return False
        weight.values = operands[0][0]
        weight.settings["midpoint"] = float(op.arguments["other"])
        return True
    if op.target is not aten.sub.Tensor and not _is_whole(*operands[0], op.node):
        operands.reverse()
    (values, real), (table, real_table) = operands
    if name in weight.tables or not _is_whole(values, real, op.node):
        return False
    shapes = shape_of(real_table), shape_of(op.node)
    while STAYS not in table.meta and (
        _widens(table) or table.target is aten.expand.default
    ):
        if table.target is aten.expand.default:
            if not same_numel((repeat := MatchedOp.of(table, {})).node, op.node):
                break
            shapes = shape_of(repeat.operands[0]), shape_of(repeat.node)
        table = cast("Node", table.args[0])
    if (group := _group_size(*shapes, depth, width, weight.by_row)) is None:
        return False
    if group < depth:
        grouping = {"group": group, "groups_by_row": weight.by_row}
        if group < _SMALLEST_GROUP or any(
            found.get(k, x) != x for k, x in grouping.items()
        ):
            return False
        weight.settings |= grouping
    if op.target is aten.add.Tensor:
        weight.settings["adds_zero"] = True
    weight.values, weight.tables[name] = values, table
    return True


def _is_whole(node: Node, real: Node, result: Node) -> bool:
    return same_numel(real, result) and node.target is not aten.expand.default


def _group_size(
    table: list[Any], whole: list[Any], depth: int, width: int, by_row: bool
) -> int | None:
    """Return how many neighbours along K share an entry of a table that is broadcast to ``whole``."""
    if not all(isinstance(size, int) for size in (*table, *whole)):
        return None
    if (count := math.prod(table)) == 1:
        return depth
    if count % width or depth % (count // width):
        return None
    group, step = depth // (count // width), 1 if by_row else width
    # The dimensions that are broadcast must be those that count the elements of a group.
    padded = [1] * (len(whole) - len(table)) + table
    strides = [math.prod(whole[dim + 1 :]) for dim in range(len(whole))]
    fits = all(
        step <= stride and stride * size <= step * group
        for own, size, stride in zip(padded, whole, strides, strict=True)
        if own != size
    )
    return group if fits else None


def source_of_view(node: Node) -> Node:
    while node.all_input_nodes and (
        getattr(node.target, "is_view", False) or name_of(node) == "getitem"
    ):
        node = node.all_input_nodes[0]
    return node
