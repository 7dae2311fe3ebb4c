"""Pointwise functions of one tensor, known by their values and not by how they are written."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import cast, TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx._analysis.layouts import same_numel
from torch.fx._analysis.values import holds_tensors, value_of
from torch.utils._ordered_set import OrderedSet

from ...pattern_matcher import Match, MatchContext, MatchResult, PatternExpr
from ..expressions import attempt, Captured, Miss, STAYS
from ..skeleton import original
from ..spelling import operands_of
from .checks import when


if TYPE_CHECKING:
    from torch.fx import Node


aten = torch.ops.aten
Function = Callable[[torch.Tensor], torch.Tensor]

# No clamps or comparisons: they could hide a difference between two samples.
_ARITHMETIC = frozenset(
    [
        *(
            aten.add,
            aten.sub,
            aten.rsub,
            aten.mul,
            aten.div,
            aten.neg,
            aten.reciprocal,
            aten.pow,
        ),
        *(aten.exp, aten.tanh, aten.erf, aten.sigmoid, aten.relu, aten.silu, aten.gelu),
    ]
)


_MAX_OPS = 16


class FunctionOf(PatternExpr):
    """Pointwise arithmetic on one tensor, which ``recognize`` gets as a function."""

    def __init__(
        self, x: PatternExpr, recognize: Callable[[Function], Captured]
    ) -> None:
        self.x, self.recognize = x, recognize

    def _match(self, node: Node, ctx: MatchContext) -> MatchResult:
        frontier = OrderedSet([node])
        inside: list[Node] = []
        cuts: list[tuple[Node, list[Node]]] = []
        while (
            frontier
            and len(inside) < _MAX_OPS
            and _is_arithmetic(latest := max(frontier))
        ):
            inside.insert(0, latest)
            frontier = frontier - OrderedSet([latest]) | OrderedSet(
                latest.all_input_nodes
            )
            if len(frontier) == 1:
                cuts.append((min(frontier), inside.copy()))
        for source, nodes in reversed(cuts):
            if match := attempt(
                ctx, functools.partial(self._match_from, source, nodes, ctx)
            ):
                return match
        return Miss(node, ctx)

    def _match_from(
        self, source: Node, nodes: list[Node], context: MatchContext
    ) -> MatchResult:
        match = context.match(self.x, source)
        if not isinstance(match, Match):
            return match
        with unset_fake_temporarily():
            captured = self.recognize(functools.partial(_evaluate, source, nodes))
        if not isinstance(captured, Mapping):
            return Miss(nodes[-1], context)
        match.extend(Match(context, self, kwargs=dict(captured)))
        match.nodes.extend(nodes)
        return match


def _is_arithmetic(node: Node) -> bool:
    real = original(node)
    return (
        getattr(node.target, "overloadpacket", None) in _ARITHMETIC
        and STAYS not in node.meta
        and value_of(real).is_floating_point()
        and not real.kwargs.get("rounding_mode")
        and all(holds_tensors(x) and same_numel(x, real) for x in real.all_input_nodes)
    )


def _evaluate(source: Node, nodes: Sequence[Node], x: torch.Tensor) -> torch.Tensor:
    values = {source: x}
    for node in nodes:
        real = original(node)
        given = dict(
            zip(
                operands_of(real),
                map(values.get, cast("tuple[Node, ...]", node.args)),
                strict=True,
            )
        )
        args, kwargs = torch.fx.node.map_arg(
            (real.args, real.kwargs), given.__getitem__
        )
        values[node] = real.target(*args, **kwargs)  # type: ignore[operator]
    return values[nodes[-1]]


def samples(*values: float) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def agree(function: Function, known: Function) -> bool:
    positive = torch.logspace(-3, 5, 257, dtype=torch.float64, device="cpu")
    x = torch.cat([-positive, positive])
    return torch.allclose(function(x), known(x), rtol=1e-6, atol=1e-8)


_ACTIVATIONS: dict[str, Function] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "relu_squared": lambda x: F.relu(x).square(),
}


def activation(x: PatternExpr) -> PatternExpr:
    def recognize(function: Function) -> Captured:
        names = (name for name, known in _ACTIVATIONS.items() if agree(function, known))
        return next(({"activation": name} for name in names), None)

    return FunctionOf(x, recognize)


def _recognize_scaling(function: Function) -> Captured:
    small, large = function(samples(1e-9, 1e30)).tolist()
    scale = float(f"{small * 1e9:.12g}")
    if agree(function, lambda x: x * scale):
        return {"scale": scale}
    is_capped = 0 < large < math.inf and agree(
        function, lambda x: large * (x * scale / large).tanh()
    )
    return when(is_capped, scale=scale, cap=large)


def scaling(x: PatternExpr) -> PatternExpr:
    """Match ``x * scale``, or ``cap * tanh(x * scale / cap)``, and capture those numbers."""
    return FunctionOf(x, _recognize_scaling)
