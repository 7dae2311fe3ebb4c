"""A mixture's router: found by the kinds of its ops, and then known by its values."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any, TYPE_CHECKING

import torch
from torch.fx._analysis.layouts import numel, same_size, shape_of
from torch.fx._analysis.values import value_of

from ...pattern_matcher import KeywordArg, Match
from ..evaluation import agree, evaluate, real_tensors, sample_for
from ..expressions import MatchedOp, STAYS
from ..skeleton import original
from ..spelling import CAST
from .projections import projection


if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from torch.fx import Node


aten = torch.ops.aten
MAX_EXPERTS = 1024

# Nothing compares or clamps a score: that could hide a difference between two samples.
_OPS = frozenset([
    aten.add, aten.sub, aten.mul, aten.div, aten.neg, aten.reciprocal, aten.exp, aten.sigmoid,
    aten.amax, aten.max, aten.sum, aten.topk, aten.gather, aten.scatter, aten.where, aten.expand,
    aten.full, aten.scalar_tensor, aten.bitwise_not, aten.logical_not, torch.ops.prims.iota,
    operator.getitem, CAST.overloadpacket,
])  # fmt: skip
_GUARDS_OF_A_SUM = {aten.add.Tensor: "sum_eps", aten.clamp_min.default: "sum_floor"}
_MOST_NODES = 48
_LOGITS = projection(KeywordArg("x"), 0)


def routing_of(x: Node, chosen: Node, shares: Node) -> dict[str, Any] | None:
    """Return the operands of the router that computes the choice and the shares from ``x``, if any."""
    *rows, last = shape_of(original(chosen))
    tokens, top = math.prod(rows), int(last)
    inside, leaves, found = [chosen, shares], [], {}
    for node in itertools.islice(inside, _MOST_NODES):
        if isinstance(match := _LOGITS.match(node), Match) and match.kwargs["x"] is x:
            found[node] = match.kwargs
        elif _is_routing(node, tokens):
            inside += [own for own in node.all_input_nodes if own not in inside]
        else:
            leaves.append(node)
    if (
        len(found) != 1
        or len(leaves) > 1
        or len(inside) > _MOST_NODES
        or {chosen, shares} & {*leaves}
    ):
        return None
    ((logits, router),) = found.items()
    count = router["width0"]
    weight = value_of(original(router["weight0"]))
    is_dense = (
        weight.ndim == 2 and weight.is_floating_point() and weight.itemsize in (2, 4)
    )
    if (
        not is_dense
        or count > MAX_EXPERTS
        or not all(same_size(numel(original(y)), count) for y in leaves)
    ):
        return None
    verdicts = chosen.meta.setdefault("routers", {})
    if (key := tuple(inside)) not in verdicts:
        ops = [
            MatchedOp.of(node, {})
            for node in inside
            if node is not logits and node not in leaves
        ]
        ends = [*map(original, (logits, chosen, shares, *leaves))]
        verdicts[key] = _recognize(list(_candidates(ops, count, top)), top, *ends)
    if verdicts[key] is None:
        return None
    operands = {
        "router": router["weight0"],
        "router_by_row": router["format0"].get("by_row", False),
    }
    operands |= {"router_bias": router["bias0"]} if "bias0" in router else {}
    return operands | dict(zip(["preference"], leaves, strict=False)) | verdicts[key]


def _is_routing(node: Node, tokens: Any) -> bool:
    if STAYS in node.meta:
        return False
    if node.target is aten.eq.Tensor:
        return not any(
            value_of(original(x)).is_floating_point() for x in node.all_input_nodes
        )
    if node.target is aten.clamp_min.default:
        return node.all_input_nodes[0].target is aten.sum.dim_IntList and same_size(
            numel(original(node)), tokens
        )
    if (
        node.target is CAST
        and value_of(original(node.all_input_nodes[0])).is_floating_point()
    ):
        return value_of(original(node)).dtype == torch.bool
    return getattr(node.target, "overloadpacket", node.target) in _OPS


def _candidates(
    ops: Sequence[MatchedOp], count: int, top: int
) -> Iterator[dict[str, Any]]:
    """Yield the routers that could have the sizes and numbers that the ops hold."""
    groupings: list[dict[str, Any]] = [{}]
    totals: list[dict[str, Any]] = []
    fills: list[Any] = [
        x.args[1] if x.target is aten.full.default else x.args[0]
        for op in ops
        if op.target is aten.where.self and shape_of(op.node)[-1] == count
        for x in op.operands[1:]
        if x.target in (aten.full.default, aten.scalar_tensor.default)
    ]
    for op in ops:
        number = op.arguments.get("other", op.arguments.get("min"))
        if op.target in _GUARDS_OF_A_SUM and isinstance(number, int | float):
            totals.append(
                {"normalizes": True, _GUARDS_OF_A_SUM[op.target]: float(number)}
            )
        if op.target is aten.topk.default and fills and type(fills[-1]) in (int, float):
            groups, kept = int(shape_of(op.operands[0])[-1]), op.arguments["k"]
            if (
                isinstance(kept, int)
                and kept < groups < count
                and count % groups == 0
                and kept * count // groups >= top
            ):
                sizes = {
                    "groups": groups,
                    "kept_groups": kept,
                    "outside": float(fills[-1]),
                }
                groupings += [sizes | {"group_top": n} for n in (2, 1)]
    for scoring, grouping, total in itertools.product(
        ("softmax", "sigmoid"), groupings, [*totals, {"normalizes": True}, {}]
    ):
        yield {"scoring": scoring, **grouping, **total}


def _recognize(
    candidates: list[dict[str, Any]],
    top: int,
    logits: Node,
    chosen: Node,
    shares: Node,
    preference: Node | None = None,
) -> dict[str, Any] | None:
    with real_tensors():
        # The last shows what keeps a sum of tiny scores from zero.
        for spread, mean in [(1, 0), (5, 0), (1, -50)] * 4:
            known = {logits: sample_for(logits) * spread + mean}
            if preference is not None:
                known[preference] = sample_for(preference) * 0.1
            picks, weights = (
                evaluate(x, known).reshape(-1, top) for x in (chosen, shares)
            )
            rows = known[logits].view(len(picks), -1)
            got, fitting = torch.zeros_like(rows).scatter(1, picks, weights), []
            for own in candidates:
                want = _route(
                    rows, known[preference].flatten() if preference else 0, top, own
                )
                own.setdefault(
                    "share_scale", float(f"{float(got.sum() / want.sum()):.9g}")
                )
                unit = want.amax(1, keepdim=True)
                fitting += [own] * agree(got / unit, want * own["share_scale"] / unit)
            candidates = fitting
    return candidates[0] if candidates else None


def _route(
    logits: torch.Tensor, preference: Any, top: int, how: dict[str, Any]
) -> torch.Tensor:
    """Return each token's share for each expert."""
    scores = logits.softmax(1) if how["scoring"] == "softmax" else logits.sigmoid()
    merits = scores + preference
    if "groups" in how:
        by_group = merits.unflatten(1, (how["groups"], -1))
        sums = by_group.topk(how["group_top"]).values.sum(2)
        is_kept = sums >= sums.topk(how["kept_groups"]).values[:, -1:]
        merits = torch.where(is_kept[..., None], by_group, how["outside"]).flatten(1)
    picks = merits.topk(top).indices
    shares = scores.gather(1, picks)
    if "normalizes" in how:
        total = shares.sum(1, keepdim=True) + how.get("sum_eps", 0)
        shares = shares / total.clamp(min=how.get("sum_floor", 0))
    return torch.zeros_like(scores).scatter(1, picks, shares)
