"""Expressions for the ways in which models spell a norm, an activation or a slice.

A skeleton has no reshapes, so these treat a tensor as its elements in row-major order. Each check
makes sure that the real op's shapes agree with that reading.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.utils._ordered_set import OrderedSet

from ...op_tuning.patterns.expressions import AnyOf, attempt, maybe, Op, STAYS, Step
from ...op_tuning.patterns.skeleton import (
    arguments_of,
    holds_tensors,
    numel,
    operands_of,
    original,
    same_shape,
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


aten = torch.ops.aten
Captured = Mapping[str, Any] | None
Function = Callable[[torch.Tensor], torch.Tensor]


def when(condition: object, **captured: Any) -> Captured:
    return captured if condition else None


def is_plain(step: Step) -> bool:
    """Return whether the op has no ``alpha`` or rounding mode, and works on floats."""
    is_float = all(x.meta["val"].is_floating_point() for x in step.operands)
    return is_float and not step.node.kwargs and len(step.node.args) <= 2


def elementwise(step: Step) -> Captured:
    """Accept an op whose operands are not broadcast."""
    return when(
        is_plain(step)
        and all(same_size(numel(x), numel(step.node)) for x in step.operands)
    )


def is_per_column(operand: Node, result: Node) -> bool:
    width = shape_of(result)[-1:]
    return same_shape(shape_of(operand)[-1:], width) and same_shape(
        [numel(operand)], width
    )


def by_row(step: Step) -> bool:
    """Return whether the first operand is whole, and the second has one value for each row."""
    shape = shape_of(step.node)
    return (
        is_plain(step)
        and same_shape(shape_of(step.operands[0]), shape)
        and same_shape(shape_of(step.operands[1]), [*shape[:-1], 1])
    )


def by_column(step: Step) -> bool:
    """Return whether the first operand is whole, and the second has one value for each column."""
    return (
        is_plain(step)
        and same_size(numel(step.operands[0]), numel(step.node))
        and is_per_column(step.operands[1], step.node)
    )


def with_number(target: Any, x: PatternExpr, name: str) -> Op:
    """Match ``target(x, number)``, and capture the number."""

    def check(step: Step) -> Captured:
        number = step.node.args[1]
        if is_plain(step) and isinstance(number, (int, float)):
            return {name: float(number)}
        return None

    return Op(target, x, check=check)


def _power(x: PatternExpr, exponent: float) -> Op:
    return Op(
        aten.pow.Tensor_Scalar,
        x,
        check=lambda step: when(step.node.args[1] == exponent),
    )


def norm(x: PatternExpr, prefix: str) -> PatternExpr:
    """Match an RMS or layer norm over rows. What it captures has names that start with ``prefix``.

    They are ``norm`` (its kind), ``width``, ``eps``, ``norm_node`` and, where the norm has them,
    ``norm_weight``, ``norm_offset`` (a number that is added to the weight) and ``norm_bias``.
    """
    width = f"{prefix}width"

    def over_rows(step: Step) -> Captured:
        shape, dims = shape_of(step.operands[0]), step.arguments["dim"]
        is_last = dims is not None and list(dims) in ([-1], [len(shape) - 1])
        is_biased = step.arguments.get("correction", 0) == 0
        fits = is_last and is_biased and isinstance(shape[-1], int)
        return {width: shape[-1]} if fits else None

    def of_rows(step: Step) -> Captured:
        size = shape_of(step.node)[-1:]
        return {width: size[0]} if by_row(step) and isinstance(size[0], int) else None

    def of_columns(step: Step) -> Captured:
        return when(
            by_column(step) and same_size(shape_of(step.node)[-1], step.found[width])
        )

    def mean_square(values: PatternExpr) -> Op:
        square = AnyOf(
            _power(values, 2), Op(aten.mul.Tensor, values, values, check=elementwise)
        )
        return Op(aten.mean.dim, square, check=over_rows)

    def scaled(kind: str, values: PatternExpr, variance: PatternExpr) -> PatternExpr:
        def check(step: Step) -> Captured:
            found = of_rows(step)
            return found and {
                **found,
                f"{prefix}norm": kind,
                f"{prefix}norm_node": step.node,
            }

        stable = with_number(
            [aten.add.Tensor, aten.add.Scalar], variance, f"{prefix}eps"
        )
        inverse = AnyOf(Op(aten.rsqrt.default, stable), _power(stable, -0.5))
        return AnyOf(
            Op(aten.mul.Tensor, values, inverse, check=check),
            Op(aten.div.Tensor, values, Op(aten.sqrt.default, stable), check=check),
        )

    def centred(mean: PatternExpr) -> Op:
        return Op(aten.sub.Tensor, x, mean, check=of_rows)

    moments, mean = (
        Op(aten.var_mean.correction, x, check=over_rows),
        Op(aten.mean.dim, x, check=over_rows),
    )
    deviation = centred(mean)
    normalized = AnyOf(
        scaled("layer", centred(item(moments, 1)), item(moments, 0)),
        scaled("layer", deviation, mean_square(deviation)),
        scaled("layer", centred(mean), mean_square(centred(mean))),
        scaled("rms", x, mean_square(x)),
    )
    weight = maybe(
        lambda w: with_number(aten.add.Tensor, w, f"{prefix}norm_offset"),
        KeywordArg(f"{prefix}norm_weight"),
    )
    weighted = Op(aten.mul.Tensor, normalized, weight, check=of_columns)
    shifted = Op(
        aten.add.Tensor, weighted, KeywordArg(f"{prefix}norm_bias"), check=of_columns
    )
    return AnyOf(shifted, weighted, normalized)


def item(values: PatternExpr, index: int) -> Op:
    return Op(
        operator.getitem, values, check=lambda step: when(step.node.args[1] == index)
    )


def columns(x: PatternExpr, name: str) -> PatternExpr:
    """Match a slice of the last dimension. ``name`` captures its range, and the full width."""

    def last_dimension(node: Node, dim: int) -> int | None:
        shape = shape_of(node)
        return (
            shape[-1]
            if dim in (-1, len(shape) - 1) and isinstance(shape[-1], int)
            else None
        )

    def sliced(step: Step) -> Captured:
        width = last_dimension(step.operands[0], step.arguments["dim"])
        bounds = [step.arguments[key] for key in ("start", "end", "step")]
        if width is None or any(isinstance(bound, Node) for bound in bounds):
            return None
        return {name: (range(width)[slice(*bounds)], width)}

    def piece(step: Step) -> Captured:
        (split,), index = step.operands, step.arguments[1]
        width = last_dimension(operands_of(split)[0], arguments_of(split)["dim"])
        sizes = [part.shape[-1] for part in split.meta["val"]]
        if width is None or not all(isinstance(size, int) for size in sizes):
            return None
        return {name: (range(sum(sizes[:index]), sum(sizes[: index + 1])), width)}

    return AnyOf(
        Op(aten.slice.Tensor, x, check=sliced),
        Op(operator.getitem, _split(x), check=piece),
    )


@functools.cache
def _split(x: PatternExpr) -> Op:
    """Return one expression for all the pieces of ``x``, since a node can match only one."""
    return Op([aten.split.Tensor, aten.split_with_sizes.default], x)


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
    """Pointwise arithmetic on one tensor, known by its values and not by how it is written."""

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
        return FailedMatch("not a known function")

    def _match_from(
        self, source: Node, nodes: list[Node], context: MatchContext
    ) -> MatchResult:
        match = context.match(self.x, source)
        if not isinstance(match, Match):
            return match
        with unset_fake_temporarily():
            captured = self.recognize(functools.partial(_evaluate, source, nodes))
        if captured is None:
            return FailedMatch("not a known function")
        match.extend(Match(context, self, kwargs=dict(captured)))
        match.nodes.extend(nodes)
        return match


def _is_arithmetic(node: Node) -> bool:
    real = original(node)
    return (
        getattr(node.target, "overloadpacket", None) in _ARITHMETIC
        and STAYS not in node.meta
        and real.meta["val"].is_floating_point()
        and not real.kwargs.get("rounding_mode")
        and all(
            holds_tensors(x) and same_size(numel(x), numel(real))
            for x in real.all_input_nodes
        )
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


def last_cast(node: Node, skeleton: Skeleton) -> Node:
    """Return the node, or the cast to a narrower dtype that all of its uses go through."""
    result = node
    while len(node.users) == 1 and skeleton.is_dropped(node := next(iter(node.users))):
        if node.meta["val"].itemsize < result.meta["val"].itemsize:
            result = node
    return result


def captured_arguments(match: Match, *names: str) -> dict[str, Any]:
    """Return what a match captured under these names, with real nodes for the skeleton's."""
    found = {name: match.kwargs[name] for name in names if name in match.kwargs}
    return {
        name: value.meta.get("original", value) if isinstance(value, Node) else value
        for name, value in found.items()
    }
