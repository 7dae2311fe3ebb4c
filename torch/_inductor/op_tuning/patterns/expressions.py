"""Expressions for Inductor's pattern matcher that match a skeleton, and can have alternatives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TYPE_CHECKING

import torch

from ...pattern_matcher import (
    CallFunction,
    FailedMatch,
    Match,
    MatchContext,
    MatchResult,
    MULTIPLE,
    PatternExpr,
)
from .skeleton import arguments_of, operands_of, original


if TYPE_CHECKING:
    from torch.fx import Node


aten = torch.ops.aten

# In the meta of a skeleton's node: it has to stay, so it can only be an input of a match.
STAYS = "stays"


@dataclass(frozen=True)
class Step:
    """One matched call in the real graph, with its operands in the expression's order."""

    node: Node
    operands: list[Node]
    found: Mapping[str, Any]  # what the operands' expressions captured

    @functools.cached_property
    def arguments(self) -> dict[Any, Any]:
        return arguments_of(self.node)


# Refuses a step with None, and accepts it with whatever it captures.
Check = Callable[[Step], "Mapping[str, Any] | None"]


def attempt(context: MatchContext, match: Callable[[], MatchResult]) -> MatchResult:
    """Run a match, and forget what it has bound if it fails."""
    before = dict(context.pattern_to_node)
    try:
        result = match()
    except FailedMatch as failure:
        result = failure
    if not result:
        context.pattern_to_node = before
    return result


class Op(CallFunction):
    """A call on these tensor operands, in either order if it commutes, that passes a check."""

    def __init__(
        self, targets: Any, *operands: PatternExpr, check: Check = lambda _: {}
    ) -> None:
        super().__init__(targets, *operands, _users=MULTIPLE)
        self.check = check
        self.swapped = CallFunction(targets, *reversed(operands), _users=MULTIPLE)

    def _match(self, node: Node, ctx: MatchContext) -> MatchResult:
        if not self._match_fns(node) or node.meta.get(STAYS):
            return FailedMatch("another op")
        if any(isinstance(p, Op) and n is node for p, n in ctx.pattern_to_node.items()):
            return FailedMatch("matched already")
        result = attempt(ctx, lambda: self._match_in_order(node, ctx, swap=False))
        if not result and _commutes(original(node)):
            return attempt(ctx, lambda: self._match_in_order(node, ctx, swap=True))
        return result

    def _match_in_order(
        self, node: Node, context: MatchContext, swap: bool
    ) -> MatchResult:
        match = (
            self.swapped._match(node, context)
            if swap
            else super()._match(node, context)
        )
        if not isinstance(match, Match):
            return match
        operands = operands_of(original(node))[:: -1 if swap else 1]
        captured = self.check(Step(original(node), operands, match.kwargs))
        if captured is None:
            return FailedMatch("failed its check")
        match.extend(Match(context, self, kwargs=dict(captured)))
        return match


def _commutes(node: Node) -> bool:
    commutative = (
        aten.add.Tensor,
        aten.mul.Tensor,
        aten.maximum.default,
        aten.minimum.default,
    )
    return (
        node.target in commutative and len(operands_of(node)) == 2 and not node.kwargs
    )


class AnyOf(PatternExpr):
    """The first of several expressions that matches."""

    def __init__(self, *alternatives: PatternExpr) -> None:
        self.alternatives = alternatives

    def _match(self, node: Node, ctx: MatchContext) -> MatchResult:
        for alternative in self.alternatives:
            if match := attempt(ctx, functools.partial(ctx.match, alternative, node)):
                return match
        return FailedMatch("no alternative matches")


def maybe(
    wrap: Callable[[PatternExpr], PatternExpr], inner: PatternExpr
) -> PatternExpr:
    """Match ``wrap(inner)``, or else ``inner`` alone."""
    return AnyOf(wrap(inner), inner)
