"""Checks of how a pointwise op broadcasts its operands."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch.fx._analysis.layouts import numel, same_numel, same_shape, shape_of
from torch.fx._analysis.values import value_of

from ..expressions import Captured, MatchedOp, Op


if TYPE_CHECKING:
    from torch.fx import Node

    from ...pattern_matcher import PatternExpr


aten = torch.ops.aten


def when(condition: object, **captured: Any) -> Captured:
    return captured if condition else None


def is_plain(op: MatchedOp) -> bool:
    """Return whether the op has no ``alpha`` or rounding mode, and works on floats."""
    is_float = all(value_of(x).is_floating_point() for x in op.operands)
    return (
        is_float
        and op.arguments.get("alpha", 1) == 1
        and not op.arguments.get("rounding_mode")
    )


def elementwise(op: MatchedOp) -> Captured:
    """Accept an op whose operands are not broadcast."""
    return when(is_plain(op) and all(same_numel(x, op.node) for x in op.operands))


def is_per_column(operand: Node, result: Node) -> bool:
    width = shape_of(result)[-1:]
    return same_shape(shape_of(operand)[-1:], width) and same_shape(
        [numel(operand)], width
    )


def by_row(op: MatchedOp) -> bool:
    """Return whether the first operand is whole, and the second has one value for each row."""
    shape = shape_of(op.node)
    return (
        is_plain(op)
        and same_shape(shape_of(op.operands[0]), shape)
        and same_shape(shape_of(op.operands[1]), [*shape[:-1], 1])
    )


def by_column(op: MatchedOp) -> bool:
    """Return whether the first operand is whole, and the second has one value for each column."""
    return (
        is_plain(op)
        and same_numel(op.operands[0], op.node)
        and is_per_column(op.operands[1], op.node)
    )


def with_number(target: Any, x: PatternExpr, name: str) -> Op:
    """Match ``target(x, number)``, and capture the number."""

    def check(op: MatchedOp) -> Captured:
        number = op.arguments["other"]
        if is_plain(op) and isinstance(number, (int, float)):
            return {name: float(number)}
        return None

    return Op(target, x, check=check)
