"""Ranks a mixture's experts for one token.

Note [Routers]
An expert's *score* is the softmax or the sigmoid of its logit. The ``top`` experts with the highest
``score + preference`` are chosen, and of equal ones the first. With ``groups``, each group counts as
the sum of its one or two (``group_top``) highest, and outside the ``kept_groups`` best every expert counts as
``outside``. A chosen expert's *share* is its score, times ``share_scale``. With ``normalizes`` it is
divided by ``max(sum of those scores + sum_eps, sum_floor)``.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl


class Rule(NamedTuple):
    experts: int
    top: int
    scoring: str | None
    groups: int
    kept_groups: int
    group_top: int
    outside: float
    normalizes: bool
    sum_eps: float
    sum_floor: float
    share_scale: float


_LAST = tl.constexpr(-(2**31))


@triton.jit
def _first_few(
    merit: tl.tensor, index: tl.tensor, is_real: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """Return each element's rank, or ``COUNT`` for all after the first ``COUNT``. NaN is first, as in topk."""
    # The card finds the largest of a warp's integers in one instruction.
    bits = tl.where(merit == merit, merit, float("inf")).to(tl.int32, bitcast=True)
    key = tl.where(is_real, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), _LAST)
    rank = tl.full(merit.shape, COUNT, tl.int32)
    for place in tl.static_range(COUNT):
        is_next = index == tl.min(tl.where(key == tl.max(key), index, 1 << 30))
        rank, key = tl.where(is_next, place, rank), tl.where(is_next, _LAST, key)
    return rank


@triton.jit
def route(
    logits: tl.tensor, preference: tl.tensor, token: tl.tensor, RULE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the experts, with the rank and the share of each. A row holds a group."""
    SIZE: tl.constexpr = RULE.experts // RULE.groups
    group = tl.arange(0, triton.next_power_of_2(RULE.groups))[:, None]
    member = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    is_real = (group < RULE.groups) & (member < SIZE)
    expert = tl.where(is_real, group * SIZE + member, RULE.experts)
    logit = tl.load(
        logits + token * RULE.experts + group * SIZE + member, is_real, float("-inf")
    )
    if RULE.scoring == "softmax":
        score = tl.exp(logit - tl.max(logit))
        score /= tl.sum(score)
    else:
        score = tl.sigmoid(logit)
    merit = score
    if preference is not None:
        merit += tl.load(preference + group * SIZE + member, is_real, 0.0).to(
            tl.float32
        )
    elif RULE.groups == 1:
        merit = logit  # which has the same order, and neither saturates nor vanishes
    if RULE.groups > 1:
        merit = tl.where(is_real, merit, float("-inf"))
        best, at = tl.max(merit, 1, return_indices=True, keep_dims=True)
        if RULE.group_top == 2:
            best += tl.max(
                tl.where(member == at, float("-inf"), merit), 1, keep_dims=True
            )
        place = _first_few(best, group, group < RULE.groups, RULE.kept_groups)
        merit = tl.where(place < RULE.kept_groups, merit, RULE.outside)
    rank = _first_few(merit, expert, is_real, RULE.top)
    if RULE.normalizes:
        total = tl.sum(tl.where(rank < RULE.top, score, 0.0)) + RULE.sum_eps
        score /= tl.where(total < RULE.sum_floor, RULE.sum_floor, total)
    return expert, rank, score * RULE.share_scale
