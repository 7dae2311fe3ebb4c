"""The pattern for ``attention_kernel``: attention for one new token."""

from __future__ import annotations

import math
from typing import Any, cast, TYPE_CHECKING

import torch
from torch import Tensor
from torch.fx import Node

from ...op_tuning.patterns.expressions import AnyOf, maybe, Op, Step
from ...op_tuning.patterns.sites import ExpressionPattern, MustStay, Site
from ...op_tuning.patterns.skeleton import (
    numel,
    same_shape,
    same_size,
    shape_of,
    Skeleton,
)
from ...pattern_matcher import KeywordArg, Match, PatternExpr
from . import idioms
from .idioms import Captured, Function, when


if TYPE_CHECKING:
    from torch._ops import OpOverload


aten = torch.ops.aten
_FUSED_ATTENTION = [
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
]


def _joins_columns(step: Step) -> bool:
    return step.arguments["dim"] in (-1, len(shape_of(step.node)) - 1)


def _rotation(
    x: PatternExpr, name: str, cos: PatternExpr, sin: PatternExpr
) -> PatternExpr:
    """Match a rotary embedding of all of each head, or of its first columns."""

    def rotated(values: PatternExpr) -> Op:
        def is_swap(step: Step) -> Captured:
            (low, width), (high, other_width) = (
                step.found[f"{name}_low"],
                step.found[f"{name}_high"],
            )
            interleaved = (low, high) == (range(0, width, 2), range(1, width, 2))
            halves = (low, high) == (range(width // 2), range(width // 2, width))
            joined = 1 if interleaved else width // 2
            fits = all(same_size(shape_of(part)[-1], joined) for part in step.operands)
            fits = (
                fits
                and width == other_width
                and width % 2 == 0
                and _joins_columns(step)
            )
            return when(
                fits and (interleaved or halves), rotary=width, interleaved=interleaved
            )

        def by_token(step: Step) -> Captured:
            shape, table = shape_of(step.node), shape_of(step.operands[1])
            ones = [1] * (len(table) - 2)
            is_shared = idioms.is_per_column(step.operands[1], step.node)
            is_batched = len(table) == len(shape) and same_shape(
                table, [shape[0], *ones, shape[-1]]
            )
            is_whole = same_shape(shape_of(step.operands[0]), shape)
            if not (idioms.is_plain(step) and is_whole and (is_shared or is_batched)):
                return None
            return {"rotary": shape[-1]} if isinstance(shape[-1], int) else None

        def is_sum(step: Step) -> Captured:
            nodes = {f"{name}_rotation": step.node, f"rotates_{name}": True}
            return when(idioms.elementwise(step) is not None, **nodes)

        negated = Op(aten.neg.default, idioms.columns(values, f"{name}_high"))
        swapped = Op(
            aten.cat.default,
            negated,
            idioms.columns(values, f"{name}_low"),
            check=is_swap,
        )
        terms = (
            Op(aten.mul.Tensor, a, b, check=by_token)
            for a, b in ((values, cos), (swapped, sin))
        )
        return Op(aten.add.Tensor, *terms, check=is_sum)

    def is_rejoined(step: Step) -> Captured:
        (first, width), (rest, other_width) = (
            step.found[f"{name}_first"],
            step.found[f"{name}_rest"],
        )
        rotary = step.found["rotary"]
        fits = (first, rest, other_width) == (
            range(rotary),
            range(rotary, width),
            width,
        )
        fits = (
            fits
            and _joins_columns(step)
            and same_size(shape_of(step.operands[0])[-1], rotary)
        )
        return when(fits, **{f"{name}_span": width})

    parts = (
        rotated(idioms.columns(x, f"{name}_first")),
        idioms.columns(x, f"{name}_rest"),
    )
    return AnyOf(rotated(x), Op(aten.cat.default, *parts, check=is_rejoined))


def _cache(name: str, new: PatternExpr, position: PatternExpr) -> PatternExpr:
    """Match a KV cache: perhaps with a token written to it, and perhaps with its heads repeated."""

    def is_write(step: Step) -> Captured:
        cache, index, token = step.operands
        shape, indices = shape_of(cache), step.arguments["indices"]
        fits = len(shape) == 4 and same_shape(
            shape_of(token), [*shape[:2], 1, shape[3]]
        )
        fits = (
            fits
            and list(indices) == [None, None, index]
            and same_shape(shape_of(index), [1])
        )
        fits = fits and index.meta["val"].dtype in (torch.int32, torch.int64)
        nodes = {f"{name}_written": cache, f"{name}_write": step.node}
        return when(fits and not step.arguments["accumulate"], **nodes)

    def is_repeat(step: Step) -> Captured:
        before, after = shape_of(step.operands[0]), shape_of(step.node)
        fits = len(before) == len(after) >= 3 and same_size(before[-3], 1)
        fits = fits and same_shape(
            [*before[:-3], *before[-2:]], [*after[:-3], *after[-2:]]
        )
        return when(fits, **{f"{name}_repeat": step.node})

    cache = KeywordArg(name)
    written = Op(aten.index_put.default, cache, position, new, check=is_write)
    return maybe(
        lambda x: Op(aten.expand.default, x, check=is_repeat), AnyOf(written, cache)
    )


def _position() -> PatternExpr:
    """Match a tensor, perhaps added to the one-element ``arange`` of a single token."""

    def is_zero(step: Step) -> Captured:
        first = step.arguments.get("start", step.arguments.get("fill_value"))
        return when(first == 0 and same_size(numel(step.node), 1))

    def is_sum(step: Step) -> Captured:
        return when(
            not step.node.kwargs and step.operands[1].meta["val"].dtype == torch.int64
        )

    zero = Op([torch.ops.prims.iota.default, aten.full.default], check=is_zero)
    return maybe(
        lambda x: Op(aten.add.Tensor, zero, x, check=is_sum), KeywordArg("position")
    )


def _fused(query: PatternExpr, keys: PatternExpr, values: PatternExpr) -> PatternExpr:
    """Match a call of ``scaled_dot_product_attention``, whichever kernel it chose."""

    def check(step: Step) -> Captured:
        shape, scale = shape_of(step.operands[0]), step.arguments["scale"]
        if (
            len(shape) != 4
            or not same_size(shape[2], 1)
            or not isinstance(shape[3], int)
            or isinstance(scale, Node)
            or step.arguments["dropout_p"] != 0
            or step.arguments["is_causal"]
        ):
            return None
        masks = dict(zip(["mask"], step.operands[3:], strict=False))
        scale = shape[3] ** -0.5 if scale is None else scale
        return masks | {
            "scale": scale,
            "operands": step.operands[:3],
            "empty_is_zero": True,
        }

    operands = query, keys, values
    masked = Op(_FUSED_ATTENTION, *operands, KeywordArg("mask_source"), check=check)
    return idioms.item(AnyOf(masked, Op(_FUSED_ATTENTION, *operands, check=check)), 0)


def _recognize_scaling(function: Function) -> Captured:
    small, large = function(idioms.samples(1e-9, 1e30)).tolist()
    scale = float(f"{small * 1e9:.12g}")
    if idioms.agree(function, lambda x: x * scale):
        return {"scale": scale}
    is_capped = 0 < large < math.inf and idioms.agree(
        function, lambda x: large * (x * scale / large).tanh()
    )
    return when(is_capped, scale=scale, cap=large)


def _spelled_out(
    query: PatternExpr, keys: PatternExpr, values: PatternExpr
) -> PatternExpr:
    """Match ``softmax(scaling(query @ keys.mT) + mask) @ values``."""

    def is_transpose(step: Step) -> Captured:
        rank = len(step.arguments["dims"])
        order = [dim % rank for dim in step.arguments["dims"]]
        return when(
            order == [*range(rank - 2), rank - 1, rank - 2], transposed=step.operands[0]
        )

    def is_product(step: Step) -> Captured:
        return when(
            same_size(shape_of(step.node)[1], 1),
            scores=step.node,
            rows=step.operands[0],
        )

    def is_masking(step: Step) -> Captured:
        is_whole = same_size(numel(step.operands[0]), numel(step.node))
        return when(
            idioms.is_plain(step) and is_whole, mask=step.operands[1], masked=step.node
        )

    def over_positions(step: Step) -> Captured:
        shape = shape_of(step.operands[0])
        is_last = list(step.arguments["dim"] or ()) in ([-1], [len(shape) - 1])
        name = cast("OpOverload", step.node.target).__name__
        return when(is_last and step.arguments["keepdim"], **{name: step.operands[0]})

    def by_row(step: Step) -> Captured:
        return when(idioms.by_row(step))

    def is_average(step: Step) -> Captured:
        found = step.found
        length = shape_of(found["scores"])[-1]
        fits = all(
            same_size(shape_of(found[op])[-1], length)
            for op in ("amax.default", "sum.dim_IntList")
        )
        operands = [found["rows"], found["transposed"], step.operands[1]]
        return when(
            fits and same_shape(shape_of(step.operands[0]), shape_of(found["scores"])),
            operands=operands,
            empty_is_zero=False,
        )

    products = Op(
        aten.bmm.default,
        query,
        Op(aten.permute.default, keys, check=is_transpose),
        check=is_product,
    )
    scaled = maybe(lambda x: idioms.FunctionOf(x, _recognize_scaling), products)
    scores = maybe(
        lambda x: Op(aten.add.Tensor, x, KeywordArg("mask_source"), check=is_masking),
        scaled,
    )
    peak = Op(aten.amax.default, scores, check=over_positions)
    weights = Op(aten.exp.default, Op(aten.sub.Tensor, scores, peak, check=by_row))
    total = Op(aten.sum.dim_IntList, weights, check=over_positions)
    return Op(
        aten.bmm.default,
        Op(aten.div.Tensor, weights, total, check=by_row),
        values,
        check=is_average,
    )


def _expression() -> PatternExpr:
    cos, sin, position = KeywordArg("cos"), KeywordArg("sin"), _position()

    def heads(name: str) -> PatternExpr:
        normed = maybe(lambda x: idioms.norm(x, f"{name}_"), KeywordArg(name))
        return maybe(lambda x: _rotation(x, name, cos, sin), normed)

    keys = _cache("keys", heads("key"), position)
    operands = heads("query"), keys, _cache("values", KeywordArg("value"), position)
    return AnyOf(_fused(*operands), _spelled_out(*operands))


class _DecodeAttention(ExpressionPattern):
    name = "decode_attention"
    expression = _expression()

    def site(self, match: Match, root: Node, skeleton: Skeleton) -> Site | None:
        found = match.kwargs
        arguments = idioms.captured_arguments(
            match,
            *(
                "query",
                "keys",
                "values",
                "key",
                "value",
                "position",
                "mask",
                "cos",
                "sin",
            ),
            *(
                "rotates_query",
                "rotates_key",
                "interleaved",
                "scale",
                "cap",
                "empty_is_zero",
            ),
        )
        writes = {
            name: found[f"{name}_write"]
            for name in ("keys", "values")
            if f"{name}_write" in found
        }
        if len(writes) == 1:
            raise MustStay(*writes.values())
        arguments |= {name: found[f"{name}_written"] for name in writes}
        shape, values_shape = shape_of(arguments["keys"]), shape_of(arguments["values"])
        if len(shape) != 4 or not _has_shapes_of_attention(found, shape, values_shape):
            return None
        for name in ("query", "key"):
            arguments |= _norm_arguments(match, name, shape[3], arguments)
            if f"{name}_rotation" in found:
                tables = (
                    numel(arguments[table]) // found["rotary"]
                    for table in ("cos", "sin")
                )
                by_batch = same_size(shape_of(found[f"{name}_rotation"])[0], shape[0])
                fits = all(same_size(rows, 1) or by_batch for rows in tables)
                if not fits or found.get(f"{name}_span", found["rotary"]) != shape[3]:
                    raise MustStay(found[f"{name}_rotation"])
                arguments["rotary"] = found["rotary"]
        return Site(arguments, [root], writes)

    @staticmethod
    def arrange(arguments: dict[str, Any]) -> None:
        """Make the cache half full, and the scores as large as a model's."""
        length, size = arguments["keys"].shape[2:]
        if "position" in arguments:
            arguments["position"].fill_(length // 2)
        if "mask" in arguments:
            mask = _without_repeats(arguments["mask"]).zero_()
            mask[..., length // 2 + 1 :] = -math.inf
        for name in ("cos", "sin", "query_weight", "key_weight"):
            if name in arguments:
                _without_repeats(arguments[name]).tanh_()
        shrink = min(1.0, size**-0.5 / abs(arguments.get("scale", 1.0) or 1.0))
        _without_repeats(arguments.get("query_weight", arguments["query"])).mul_(shrink)


def _without_repeats(tensor: Tensor) -> Tensor:
    return tensor[
        tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())
    ]


def _has_shapes_of_attention(
    found: dict[str, Any], cache_shape: list[Any], values_shape: list[Any]
) -> bool:
    """Return whether the matched ops split their elements into batch, heads and positions alike."""
    batch, kv_heads, length, size = cache_shape
    if not (isinstance(kv_heads, int) and isinstance(size, int)) or same_size(batch, 0):
        return False
    # The keys and the values may each have a symbol for a dynamic length. The op compares them.
    if not same_shape([*values_shape[:2], *values_shape[3:]], [batch, kv_heads, size]):
        return False
    query, keys, values = found["operands"]
    heads = numel(query) // (batch * size)
    if isinstance(heads, torch.SymInt) and heads.node.expr.is_number:
        heads = int(heads.node.expr)
    if not isinstance(heads, int) or heads == 0 or heads % kv_heads:
        return False
    for name, operand, shape in (
        ("keys", keys, cache_shape),
        ("values", values, values_shape),
    ):
        for node in operand, found.get(f"{name}_repeat", operand):
            if not same_shape(shape_of(node)[-2:], shape[-2:]):
                return False
    if "scores" in found:
        fits = same_shape(shape_of(query), [batch * heads, 1, size])
        fits = fits and all(
            same_size(numel(x), batch * heads * length * size) for x in (keys, values)
        )
        fits = fits and same_shape(
            shape_of(found["scores"]), [batch * heads, 1, length]
        )
        masked = found.get("masked")
        return fits and (
            masked is None or same_shape(shape_of(masked), [batch, heads, 1, length])
        )
    fits = same_shape(shape_of(query), [batch, heads, 1, size])
    fits = fits and same_shape(shape_of(keys)[:-2], shape_of(values)[:-2])
    return fits and same_size(shape_of(keys)[0], batch)


def _norm_arguments(
    match: Match, name: str, size: int | torch.SymInt, known: dict[str, Any]
) -> dict[str, Any]:
    """Return the arguments for the norm of the query or key, which share their numbers."""
    found = match.kwargs
    if f"{name}_norm" not in found:
        return {}
    numbers = {
        "eps": found[f"{name}_eps"],
        "norm_offset": found.get(f"{name}_norm_offset", 0.0),
    }
    if (
        (found[f"{name}_norm"], found[f"{name}_width"]) != ("rms", size)
        or f"{name}_norm_weight" not in found
        or f"{name}_norm_bias" in found
        or any(known.get(key, value) != value for key, value in numbers.items())
    ):
        raise MustStay(found[f"{name}_norm_node"])
    (weight,) = idioms.captured_arguments(match, f"{name}_norm_weight").values()
    return {f"{name}_weight": weight, **numbers}


PATTERN = _DecodeAttention()
