"""Attention for a few new tokens, from a fused op or spelled out."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx._analysis.layouts import (
    numel,
    same_numel,
    same_shape,
    same_size,
    shape_of,
)
from torch.fx._analysis.values import index_of, value_of

from ...op_tuning.options import Unsupported
from ...pattern_matcher import KeywordArg, PatternExpr
from ..evaluation import real_tensors
from ..expressions import AnyOf, Captured, Chain, MatchedOp, maybe, Op
from ..skeleton import original
from .checks import by_row, is_plain, when, with_number
from .functions import scaling
from .rows import item


aten = torch.ops.aten
_FUSED_ATTENTION = [
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
]
_MATMULS = aten.mm.default, aten.addmm.default, aten.bmm.default
_MOST_OPS_AFTER_SOFTMAX = 5
MAX_TOKENS = 16
SCALES = "scale", "late_scale", "query_scale", "key_scale"
_MANY_TOKENS = Unsupported(
    f"it takes a static number of 1 to {MAX_TOKENS} new tokens for each sequence"
)


def _are_few(tokens: object) -> bool:
    return isinstance(tokens, int) and 1 <= tokens <= MAX_TOKENS


def _fused(query: PatternExpr, keys: PatternExpr, values: PatternExpr) -> PatternExpr:
    """Match a call of ``scaled_dot_product_attention``, whichever kernel it chose."""

    def check(op: MatchedOp) -> Captured:
        shape, scale = shape_of(op.operands[0]), op.arguments["scale"]
        if len(shape) != 4 or not _are_few(shape[2]):
            return _MANY_TOKENS
        if not isinstance(shape[3], int) or isinstance(scale, Node):
            return Unsupported("it needs a static head size and scale")
        if op.arguments["dropout_p"] != 0 or op.arguments["is_causal"]:
            return Unsupported("it takes neither dropout nor is_causal")
        masks = dict(zip(["mask"], op.operands[3:], strict=False))
        scale = shape[3] ** -0.5 if scale is None else scale
        return masks | {
            "scale": scale,
            "token_count": shape[2],
            "operands": op.operands[:3],
            "empty_is_zero": True,
        }

    operands = query, keys, values
    masked = Op(_FUSED_ATTENTION, *operands, KeywordArg("mask_source"), check=check)
    return item(AnyOf(masked, Op(_FUSED_ATTENTION, *operands, check=check)), 0)


def _constant(name: str) -> Op:
    def check(op: MatchedOp) -> Captured:
        value = op.arguments.get("fill_value", op.arguments.get("s"))
        if type(value) not in (int, float):
            return None
        with real_tensors():
            return {
                name: float(
                    torch.tensor(value, dtype=torch.float64).to(value_of(op.node).dtype)
                )
            }

    return Op([aten.full.default, aten.scalar_tensor.default], check=check)


def _scores(query: PatternExpr, keys: PatternExpr) -> tuple[PatternExpr, PatternExpr]:
    """Return expressions for ``query @ keys.mT``, and for that with its scale, bias, mask and fill."""

    def is_transpose(op: MatchedOp) -> Captured:
        rank = len(op.arguments["dims"])
        order = [dim % rank for dim in op.arguments["dims"]]
        return when(
            order == [*range(rank - 2), rank - 1, rank - 2], transposed=op.operands[0]
        )

    def is_product(op: MatchedOp) -> Captured:
        if not _are_few(tokens := shape_of(op.node)[1]):
            return _MANY_TOKENS
        found = {"scores": op.node, "rows": op.operands[-2], "token_count": tokens}
        if op.target is aten.bmm.default:
            return found
        beta, alpha = op.arguments["beta"], op.arguments["alpha"]
        fits = beta == 1 and type(alpha) in (int, float)
        return when(fits, **found, bias=op.operands[0], scale=fits and float(alpha))

    def added(name: str, x: PatternExpr) -> PatternExpr:
        def check(op: MatchedOp) -> Captured:
            fits = (
                is_plain(op)
                and same_numel(op.operands[0], op.node)
                and name not in op.found
            )
            return when(fits, **{name: op.operands[1], f"with_{name}": op.node})

        return AnyOf(
            Op(aten.add.Tensor, x, KeywordArg(f"{name}_source"), check=check), x
        )

    def filled(name: str, *branches: PatternExpr) -> Op:
        def check(op: MatchedOp) -> Captured:
            is_whole = same_numel(op.operands[1 + (name == "hidden")], op.node)
            return when(is_whole, **{name: op.operands[0]}, with_fill=op.node)

        return Op(aten.where.self, KeywordArg("condition"), *branches, check=check)

    def scaled(x: PatternExpr, name: str) -> PatternExpr:
        return maybe(
            lambda y: with_number([aten.mul.Scalar, aten.mul.Tensor], y, name), x
        )

    factors = (
        scaled(query, "query_scale"),
        scaled(Op(aten.permute.default, keys, check=is_transpose), "key_scale"),
    )
    plain = Op(aten.bmm.default, *factors, check=is_product)
    products = AnyOf(
        maybe(scaling, plain),
        Op(aten.baddbmm.default, KeywordArg("addend"), *factors, check=is_product),
    )
    masked = AnyOf(added("mask", products), added("mask", added("bias", products)))
    fill = _constant("fill")
    return plain, AnyOf(
        masked, filled("hidden", fill, masked), filled("shown", masked, fill)
    )


def _spelled_out(
    query: PatternExpr, keys: PatternExpr, values: PatternExpr
) -> PatternExpr:
    """Match ``softmax(scores) @ values``. The softmax may have a further column: each head's sink."""

    def over_positions(op: MatchedOp) -> Captured:
        shape, dim = shape_of(op.operands[0]), op.arguments["dim"]
        is_last = ([dim] if isinstance(dim, int) else list(dim or ())) in (
            [-1],
            [len(shape) - 1],
        )
        return when(
            is_last and op.arguments["keepdim"], **{f"rows_of_{op.node}": shape[-1]}
        )

    def per_row(op: MatchedOp) -> Captured:
        return when(by_row(op))

    def is_late_scale(op: MatchedOp) -> Captured:
        number = op.arguments["other"]
        has_more = any(
            name in op.found for name in ("mask", "bias", "fill", "cap", "sinks")
        )
        if (
            type(number) not in (int, float)
            or number <= 0
            or not is_plain(op)
            or has_more
        ):
            return None
        return {"late_scale": number if op.target is aten.mul.Tensor else 1 / number}

    def has_sinks(op: MatchedOp) -> Captured:
        shape, repeats = shape_of(op.operands[0]), op.found["sink_repeats"]
        own = repeats[0].operands[0] if repeats else op.operands[1]
        if len(shape) != 4 or len(repeats) > 1 or op.arguments["dim"] not in (-1, 3):
            return None
        column = [op.operands[1], *(x.node for x in repeats)]
        fits = all(same_shape(shape_of(x), [*shape[:3], 1]) for x in column)
        fits = fits and same_shape([1, *shape_of(own)][-4:], [1, shape[1], 1, 1])
        return when(fits, with_sinks=op.operands[0], sinks=op.found["sink_source"])

    def drops_sinks(op: MatchedOp) -> Captured:
        before, after = shape_of(op.operands[0]), shape_of(op.node)
        is_first = (op.arguments["start"] or 0, op.arguments["step"]) == (0, 1)
        fits = is_first and same_shape([*before[:-1], before[-1] - 1], after)
        return when(fits and "sinks" in op.found, **{f"rows_of_{op.node}": before[-1]})

    def is_safe(op: MatchedOp) -> Captured:
        empty, _, weights = map(shape_of, op.operands)
        fits = same_shape(empty, [*weights[:-1], 1]) and same_numel(
            op.operands[2], op.node
        )
        return when(fits and op.found["nothing"] == 0, empty_is_zero=True)

    def is_average(op: MatchedOp) -> Captured:
        found, shape = op.found, shape_of(op.found["scores"])
        lengths = (x for name, x in found.items() if name.startswith("rows_of_"))
        fits = all(same_size(x, shape[-1] + ("sinks" in found)) for x in lengths)
        return when(
            fits and same_shape(shape_of(op.operands[0]), shape),
            operands=[found["rows"], found["transposed"], op.operands[1]],
            empty_is_zero="empty_is_zero" in found,
        )

    def shifted(x: PatternExpr) -> Op:
        peak = AnyOf(
            Op(aten.amax.default, x, check=over_positions),
            item(Op(aten.max.dim, x, check=over_positions), 0),
        )
        return Op(aten.sub.Tensor, x, peak, check=per_row)

    def negation(x: PatternExpr) -> Op:
        return Op(aten.logical_not.default, x)

    def is_either_way(op: MatchedOp) -> Captured:
        found = op.found
        is_bare = not any(
            name in found for name in ("mask", "bias", "fill", "cap", "sinks")
        )
        scale = 1 / found["divisor"] if found.get("divisor") else found.get("factor", 0)
        is_same = (
            found["sign"] == 1
            and scale > 0
            and math.isclose(scale, found.get("scale", 1))
        )
        return when(
            is_bare and is_same and all(same_numel(x, op.node) for x in op.operands[1:])
        )

    plain, scores = _scores(query, keys)
    sinks = Chain([aten.expand.default], KeywordArg("sink_source"), "sink_repeats")
    columns = AnyOf(scores, Op(aten.cat.default, scores, sinks, check=has_sinks))
    exponents = shifted(AnyOf(columns, shifted(columns)))
    # Without a mask, Inductor moves the scale behind the subtraction.
    late = Op([aten.mul.Tensor, aten.div.Tensor], exponents, check=is_late_scale)
    # Newer releases do so only for rows that are finite. Both branches are the same function.
    unscaled = shifted(with_number(aten.mul.Tensor, plain, "sign"))
    moved = AnyOf(
        with_number(aten.mul.Tensor, unscaled, "factor"),
        with_number(aten.div.Tensor, unscaled, "divisor"),
    )
    either = Op(
        aten.where.self, KeywordArg("is_finite"), moved, exponents, check=is_either_way
    )
    powers = Op(aten.exp.default, AnyOf(exponents, late, either))
    weights = Op(
        aten.div.Tensor,
        powers,
        Op(aten.sum.dim_IntList, powers, check=over_positions),
        check=per_row,
    )
    # What scaled_dot_product_attention becomes where it has no kernel gives an empty row no weight.
    is_hidden = Op(
        aten.eq.Scalar,
        scores,
        check=lambda op: when(op.arguments["other"] == -math.inf),
    )
    is_empty = negation(Op(aten.any.dim, negation(is_hidden), check=over_positions))
    safe = Op(aten.where.self, is_empty, _constant("nothing"), weights, check=is_safe)
    kept = AnyOf(weights, Op(aten.slice.Tensor, weights, check=drops_sinks), safe)
    return Op(aten.bmm.default, kept, values, check=is_average)


def attention(
    query: PatternExpr, keys: PatternExpr, values: PatternExpr
) -> PatternExpr:
    """Match attention. ``SCALES`` names the factors that it may capture."""
    return AnyOf(_fused(query, keys, values), _spelled_out(query, keys, values))


def ends_attention(node: Node) -> bool:
    """Return whether a skeleton's node is the result of attention of any kind."""
    if node.target is operator.getitem:
        fused = *_FUSED_ATTENTION, torch.ops.higher_order.flex_attention
        return index_of(original(node)) == 0 and node.all_input_nodes[0].target in fused
    if node.target is not aten.bmm.default:
        return False
    sources = node.all_input_nodes[:1]
    for _ in range(_MOST_OPS_AFTER_SOFTMAX):
        powers = (x for x in sources if x.target is aten.exp.default)
        if any(user.target is aten.sum.dim_IntList for x in powers for user in x.users):
            return True
        sources = [
            x
            for own in sources
            if own.target not in _MATMULS
            for x in own.all_input_nodes
        ]
    return False


def has_shapes_of_attention(
    found: dict[str, Any], cache_shape: list[Any], values_shape: list[Any]
) -> bool:
    """Return whether the matched ops split their elements into batch, heads and positions alike."""
    batch, kv_heads, length, size = cache_shape
    sizes, tokens = (kv_heads, size, values_shape[3]), found["token_count"]
    if not all(isinstance(x, int) for x in sizes) or same_size(batch, 0):
        return False
    # The keys and the values may each have a symbol for a dynamic length. The op compares them.
    if not same_shape(values_shape[:2], [batch, kv_heads]):
        return False
    query, keys, values = found["operands"]
    heads = numel(query) // (batch * tokens * size)
    if isinstance(heads, torch.SymInt) and heads.node.expr.is_number:
        heads = int(heads.node.expr)
    if not isinstance(heads, int) or heads == 0 or heads % kv_heads:
        return False
    found["heads"] = heads
    for name, operand, shape in (
        ("keys", keys, cache_shape),
        ("values", values, values_shape),
    ):
        for node in operand, found.get(f"{name}_repeat", operand):
            if not same_shape(shape_of(node)[-2:], shape[-2:]):
                return False
    if "scores" not in found:
        fits = same_shape(shape_of(query), [batch, heads, tokens, size])
        fits = fits and same_shape(shape_of(keys)[:-2], shape_of(values)[:-2])
        return fits and same_size(shape_of(keys)[0], batch)
    whole, flat = [batch, heads, tokens, length], [batch * heads, tokens, length]
    steps = (found.get(f"with_{x}") for x in ("bias", "mask", "fill"))
    return (
        same_shape(shape_of(query), [*flat[:2], size])
        and same_size(numel(keys), batch * heads * length * size)
        and same_size(numel(values), batch * heads * length * values_shape[3])
        and same_shape(shape_of(found["scores"]), flat)
        and all(
            any(same_shape(shape_of(x), y) for y in (whole, flat)) for x in steps if x
        )
        and ("sinks" not in found or same_shape(shape_of(found["with_sinks"]), whole))
    )
