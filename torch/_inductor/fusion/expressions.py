"""Expressions for Inductor's pattern matcher that match a skeleton, and say why they do not."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast, TYPE_CHECKING

import torch

from ..op_tuning.options import Unsupported
from ..pattern_matcher import (
    CallFunction,
    FailedMatch,
    Match,
    MatchContext,
    MatchResult,
    MULTIPLE,
    PatternExpr,
)
from .skeleton import original
from .spelling import spelling_of


if TYPE_CHECKING:
    from torch.fx import Node


aten = torch.ops.aten

# In the meta of a skeleton's node: it has to stay, so it can only be an input of a match.
STAYS = "stays"


@contextlib.contextmanager
def keeping(nodes: Collection[Node]) -> Iterator[None]:
    """Mark a skeleton's nodes as staying, for a while."""
    for node in nodes:
        node.meta[STAYS] = True
    try:
        yield
    finally:
        for node in nodes:
            del node.meta[STAYS]


@dataclass(frozen=True)
class MatchedOp:
    """One matched call in the real graph, with its operands in the expression's order."""

    node: Node
    target: Any
    arguments: dict[Any, Any]
    operands: list[Node]
    found: Mapping[str, Any]  # what the operands' expressions captured

    @staticmethod
    def of(node: Node, found: Mapping[str, Any], swap: bool = False) -> MatchedOp:
        spelling = spelling_of(node := original(node))
        return MatchedOp(
            node, *spelling, spelling.operands[:: -1 if swap else 1], found
        )


# A check accepts a call with whatever it captures, and refuses it with None or a reason.
Captured = Mapping[str, Any] | Unsupported | None
Check = Callable[[MatchedOp], Captured]


class Miss(FailedMatch):
    """Where a match failed. Of several alternatives, the one that came furthest says most."""

    def __init__(
        self, node: Node, context: MatchContext, reason: str | None = None
    ) -> None:
        self.node, self.reason = original(node), reason
        self.progress = len(context.pattern_to_node)

    def __str__(self) -> str:
        return (
            self.reason
            or f"it does not take {name_of(self.node)} there, or not at these shapes"
        )


def name_of(node: Node) -> str:
    if node.op not in ("call_function", "call_method"):
        return "an input of the graph"
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def _closest(*failures: FailedMatch) -> FailedMatch:
    return max(
        failures,
        key=lambda x: (bool(x.reason), x.progress) if isinstance(x, Miss) else (),
    )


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
        if node.meta.get(STAYS):
            return Miss(
                node,
                ctx,
                f"the result of {name_of(original(node))} is also used outside it, or returned",
            )
        if not self._match_fns(node) or any(
            isinstance(p, Op) and n is node for p, n in ctx.pattern_to_node.items()
        ):
            return Miss(node, ctx)
        result = attempt(ctx, lambda: self._match_in_order(node, ctx, swap=False))
        if isinstance(result, FailedMatch) and _commutes(node):
            other = attempt(ctx, lambda: self._match_in_order(node, ctx, swap=True))
            return _closest(result, other) if isinstance(other, FailedMatch) else other
        return result

    def _match_in_order(
        self, node: Node, context: MatchContext, swap: bool
    ) -> MatchResult:
        match = (
            self.swapped._match(node, context)
            if swap
            else super()._match(node, context)
        )
        if isinstance(match, Miss):
            match.progress += 1
            return match
        if not isinstance(match, Match):
            return Miss(node, context)
        captured = self.check(MatchedOp.of(node, match.kwargs, swap))
        if captured is None or isinstance(captured, Unsupported):
            return Miss(node, context, getattr(captured, "reason", None))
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
        node.target in commutative and len(node.args) == 2 and not original(node).kwargs
    )


class AnyOf(PatternExpr):
    """The first of several expressions that matches."""

    def __init__(self, *alternatives: PatternExpr) -> None:
        self.alternatives = alternatives

    def _match(self, node: Node, ctx: MatchContext) -> MatchResult:
        failures = []
        for alternative in self.alternatives:
            match = attempt(ctx, functools.partial(ctx.match, alternative, node))
            if not isinstance(match, FailedMatch):
                return match
            failures.append(match)
        return _closest(*failures)


def maybe(
    wrap: Callable[[PatternExpr], PatternExpr], inner: PatternExpr
) -> PatternExpr:
    """Match ``wrap(inner)``, or else ``inner`` alone."""
    return AnyOf(wrap(inner), inner)


class Chain(PatternExpr):
    """Any number of these ops, each on one tensor, after ``x``. ``name`` captures them, the last first."""

    def __init__(self, targets: Collection[Any], x: PatternExpr, name: str) -> None:
        self.targets, self.x, self.name = targets, x, name

    def _match(self, node: Node, ctx: MatchContext) -> MatchResult:
        nodes = []
        while (
            node.target in self.targets
            and len(node.args) == 1
            and STAYS not in node.meta
        ):
            nodes.append(node)
            node = cast("Node", node.args[0])
        if isinstance(match := ctx.match(self.x, node), Match):
            match.kwargs[self.name] = [MatchedOp.of(link, {}) for link in nodes]
            match.nodes.extend(nodes)
        return match
