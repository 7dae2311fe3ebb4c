"""The pattern for ``linear_kernel``: matmuls of a few rows."""

from __future__ import annotations

from typing import Any, cast, TYPE_CHECKING

import torch
from torch.utils._ordered_set import OrderedSet

from ...op_tuning.patterns.expressions import AnyOf, attempt, maybe, Op, Step
from ...op_tuning.patterns.sites import ExpressionPattern, MustStay, Site
from ...op_tuning.patterns.skeleton import (
    operands_of,
    original,
    same_size,
    shape_of,
    Skeleton,
)
from ...pattern_matcher import (
    FailedMatch,
    KeywordArg,
    Match,
    MatchContext,
    MatchResult,
    PatternExpr,
)
from . import idioms
from .idioms import Captured, when
from .linear_kernel import MAX_WEIGHTS


if TYPE_CHECKING:
    from torch.fx import Node


aten = torch.ops.aten


def _projection(x: PatternExpr, index: int) -> tuple[PatternExpr, PatternExpr]:
    """Return expressions for ``x @ weight``: as one op, and also with a bias added afterwards."""
    weight, bias = KeywordArg(f"source{index}"), KeywordArg(f"bias{index}")

    def is_matmul(step: Step) -> Captured:
        is_static = all(
            isinstance(size, int) and size > 1 for size in shape_of(step.operands[-1])
        )
        is_scaled = (
            step.arguments.get("alpha", 1) != 1 or step.arguments.get("beta", 1) != 1
        )
        fits = len(step.operands) == 2 or idioms.is_per_column(
            step.operands[0], step.node
        )
        return when(
            is_static and fits and not is_scaled,
            **{f"weight{index}": step.operands[-1]},
        )

    def is_bias(step: Step) -> Captured:
        width = (
            shape_of(step.found[f"weight{index}"])[1]
            if f"weight{index}" in step.found
            else 0
        )
        return when(
            idioms.by_column(step) and same_size(shape_of(step.node)[-1], width)
        )

    product = Op(aten.mm.default, x, weight, check=is_matmul)
    one_op = AnyOf(product, Op(aten.addmm.default, bias, x, weight, check=is_matmul))
    return one_op, AnyOf(one_op, Op(aten.add.Tensor, product, bias, check=is_bias))


def _kind(matmul: Node) -> object:
    """Return what the matmuls of one launch must have in common."""
    weight = operands_of(matmul)[-1].meta["val"]
    return matmul.target, weight.dtype, str(weight.shape[0]), str(weight.stride())


class _SharedInput(PatternExpr):
    """Two or three matmuls of one input. It matches at the first of them."""

    def __init__(self, x: PatternExpr) -> None:
        self.matmuls = [_projection(x, index)[0] for index in range(MAX_WEIGHTS)]

    def _match(self, node: Node, ctx: MatchContext) -> MatchResult:
        if node.target not in (aten.mm.default, aten.addmm.default):
            return FailedMatch("not a matmul")
        x = cast("Node", node.args[-2])
        readers = sorted(
            n for n in x.users if n.target is node.target and n.args[-2] is x
        )
        alike = [n for n in readers if _kind(original(n)) == _kind(original(node))]
        group = alike[alike.index(node) :][:MAX_WEIGHTS]
        if alike.index(node) % MAX_WEIGHTS or len(group) < 2:
            return FailedMatch("not the first of several")
        match = Match(ctx, self, kwargs={"outputs": [*map(original, group)]})
        for expression, member in zip(self.matmuls, group, strict=False):
            own = attempt(ctx, lambda: ctx.match(expression, member))
            if not isinstance(own, Match):
                return own
            match.extend(own)
        return match


def _expression() -> PatternExpr:
    x = maybe(lambda inner: idioms.norm(inner, ""), KeywordArg("x"))
    first, second = _projection(x, 0)[1], _projection(x, 1)[1]

    def is_gate(step: Step) -> Captured:
        return when(idioms.elementwise(step) is not None, gated=True)

    def is_gate_of_halves(step: Step) -> Captured:
        (gate, width), (up, other_width) = step.found["gate"], step.found["up"]
        halves = OrderedSet([range(width // 2), range(width // 2, width)])
        is_whole = (
            width == other_width == shape_of(step.found["weight0"])[1]
            and width % 2 == 0
        )
        fits = is_whole and OrderedSet([gate, up]) == halves and is_gate(step)
        return when(fits, gated=True, gate_half=int(gate.start > 0))

    gate, up = idioms.columns(first, "gate"), idioms.columns(first, "up")
    body = AnyOf(
        Op(aten.mul.Tensor, idioms.activation(first), second, check=is_gate),
        Op(aten.mul.Tensor, idioms.activation(gate), up, check=is_gate_of_halves),
        idioms.activation(first),
        first,
    )
    scaled = AnyOf(body, idioms.with_number(aten.mul.Tensor, body, "multiplier"))
    added = Op(
        aten.add.Tensor, scaled, KeywordArg("residual"), check=idioms.elementwise
    )
    return AnyOf(_SharedInput(x), added, body)


class _SkinnyLinear(ExpressionPattern):
    name = "skinny_linear"
    expression = _expression()

    def site(self, match: Match, root: Node, skeleton: Skeleton) -> Site | None:
        found = match.kwargs
        arguments = idioms.captured_arguments(
            match,
            *(
                "x",
                *(
                    f"{kind}{i}"
                    for kind in ("weight", "bias")
                    for i in range(MAX_WEIGHTS)
                ),
            ),
            *("norm", "norm_weight", "norm_bias", "norm_offset", "eps"),
            *("activation", "gated", "gate_half", "multiplier", "residual"),
        )
        weight = arguments["weight0"].meta["val"]
        if "norm" in found and found["width"] != shape_of(arguments["weight0"])[0]:
            raise MustStay(found["norm_node"])
        if "gated" in found and "weight1" in found:
            other = arguments["weight1"].meta["val"]
            layouts = (str((w.dtype, w.shape, w.stride())) for w in (weight, other))
            if len(OrderedSet(layouts)) > 1 or ("bias0" in found) != ("bias1" in found):
                return None
        outputs = found.get("outputs") or [idioms.last_cast(root, skeleton)]
        return Site(arguments | {"dtype": outputs[0].meta["val"].dtype}, outputs)

    @staticmethod
    def arrange(arguments: dict[str, Any]) -> None:
        """Scale the weights as a model's are, which keeps float16 in range."""
        for index in range(MAX_WEIGHTS):
            if (
                weight := arguments.get(f"weight{index}")
            ) is not None and 0 not in weight.stride():
                weight.mul_(len(weight) ** -0.5)


PATTERN = _SkinnyLinear()
