"""A KV cache, with the write of new tokens to it."""

from __future__ import annotations

from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch.fx._analysis.layouts import numel, same_shape, same_size, shape_of
from torch.fx._analysis.values import value_of

from ...pattern_matcher import KeywordArg, PatternExpr
from ..expressions import AnyOf, Captured, Chain, MatchedOp, maybe, Op
from .checks import when


if TYPE_CHECKING:
    from torch.fx import Node


aten = torch.ops.aten
_IOTA = torch.ops.prims.iota.default


class Write(NamedTuple):
    tokens: int
    positions_first: bool  # the cache is [batch, length, heads, size]
    position_per_row: bool
    by_token: bool  # what is written has tokens before heads


def swaps_heads(op: MatchedOp) -> bool:
    """Return whether a ``permute`` exchanges the middle two of four dimensions."""
    return [dim % 4 for dim in op.arguments["dims"]] == [0, 2, 1, 3]


def _counts_from_zero(op: MatchedOp) -> bool:
    if op.target is aten.full.default:
        return op.arguments["fill_value"] == 0 and same_size(numel(op.node), 1)
    return op.target is _IOTA and (op.arguments["start"], op.arguments["step"]) == (
        0,
        1,
    )


def token_position() -> PatternExpr:
    """Match a tensor of positions, or the first position added to the ``arange`` of the tokens."""

    def is_sum(op: MatchedOp) -> Captured:
        is_outer = any(same_size(numel(x), 1) for x in op.operands)
        return when(
            is_outer
            and not op.node.kwargs
            and value_of(op.operands[1]).dtype == torch.int64
        )

    counting = Op(
        [_IOTA, aten.full.default], check=lambda op: when(_counts_from_zero(op))
    )
    return maybe(
        lambda x: Op(aten.add.Tensor, counting, x, check=is_sum), KeywordArg("position")
    )


def kv_cache(name: str, new: PatternExpr, position: PatternExpr) -> PatternExpr:
    """Match a KV cache: perhaps with tokens written to it, and perhaps with its heads repeated."""

    def written(
        op: MatchedOp,
        index: Node,
        axis: int,
        tokens: Any,
        per_row: bool,
        by_token: bool,
    ) -> Captured:
        shape = shape_of(cache := op.operands[0])
        if len(shape) != 4 or axis not in (1, 2) or not isinstance(tokens, int):
            return None
        count = shape[0] * shape[3 - axis] * tokens * shape[3]
        fits = same_size(numel(op.operands[-1]), count) and not op.arguments.get(
            "accumulate"
        )
        nodes = {f"{name}_written": cache, f"{name}_write": op.node}
        return when(
            fits and value_of(index).dtype in (torch.int32, torch.int64),
            **nodes,
            **{f"{name}_how": Write(tokens, axis == 1, per_row, by_token)},
        )

    def axes(op: MatchedOp) -> list[int]:
        return [axis for axis, x in enumerate(op.arguments["indices"]) if x is not None]

    def at_positions(op: MatchedOp) -> Captured:
        (axis,), index = axes(op), op.operands[1]
        return (
            written(op, index, axis, numel(index), False, axis == 1)
            if len(shape_of(index)) < 2
            else None
        )

    def in_each_row(op: MatchedOp) -> Captured:
        (first, axis), (cache, rows, index, _) = axes(op), op.operands
        batch, shape = shape_of(cache)[0], shape_of(index)
        tokens = shape[-1] if len(shape_of(rows)) == 2 and shape else 1
        whole = [batch, tokens][: len(shape_of(rows))]
        fits = (
            first == 0
            and len(whole) > 0
            and same_shape(shape_of(rows), [batch, 1][: len(whole)])
            and _counts_from_zero(MatchedOp.of(op.found[f"{name}_rows"], {}))
        )
        is_shared = len(shape) <= len(whole) and same_size(numel(index), tokens)
        if fits and (is_shared or same_shape(shape, whole)):
            return written(op, index, axis, tokens, not is_shared, True)
        return None

    def is_scatter(op: MatchedOp) -> Captured:
        (cache, index, source), axis = op.operands, op.arguments["dim"] % 4
        repeats, shape = op.found[f"{name}_repeats"], shape_of(index)
        own = shape_of(repeats[0].operands[0]) if len(repeats) == 1 else []
        whole = [
            shape[dim] if dim == axis else size
            for dim, size in enumerate(shape_of(cache))
        ]
        if len(own) != 4 or not all(
            same_shape(shape_of(x), whole) for x in (index, source, repeats[0].node)
        ):
            return None
        if not same_shape(
            own[1:], [shape[dim] if dim == axis else 1 for dim in (1, 2, 3)]
        ):
            return None
        return written(
            op, index, axis, shape[axis], not same_size(own[0], 1), axis == 1
        )

    def is_transpose(op: MatchedOp) -> Captured:
        fits = swaps_heads(op) and same_shape(
            shape_of(op.operands[0]), shape_of(op.found[f"{name}_written"])
        )
        return when(fits, **{f"{name}_transposed": True})

    def is_repeat(op: MatchedOp) -> Captured:
        before, after = shape_of(op.operands[0]), shape_of(op.node)
        fits = len(before) == len(after) >= 3 and same_size(before[-3], 1)
        fits = fits and same_shape(
            [*before[:-3], *before[-2:]], [*after[:-3], *after[-2:]]
        )
        return when(fits, **{f"{name}_repeat": op.node})

    cache, everywhere = (
        KeywordArg(name),
        Chain([aten.expand.default], position, f"{name}_repeats"),
    )
    write = AnyOf(
        Op(aten.index_put.default, cache, position, new, check=at_positions),
        Op(
            aten.index_put.default,
            cache,
            KeywordArg(f"{name}_rows"),
            position,
            new,
            check=in_each_row,
        ),
        Op(aten.scatter.src, cache, everywhere, new, check=is_scatter),
    )
    whole = AnyOf(write, Op(aten.permute.default, write, check=is_transpose), cache)
    return maybe(lambda x: Op(aten.expand.default, x, check=is_repeat), whole)
