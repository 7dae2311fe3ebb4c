"""Norms over the last dimension, and slices of it."""

from __future__ import annotations

import functools
import operator

import torch
from torch.fx import Node
from torch.fx._analysis.arguments import arguments_of
from torch.fx._analysis.layouts import same_size, shape_of
from torch.fx._analysis.values import value_of

from ...pattern_matcher import KeywordArg, PatternExpr
from ..expressions import AnyOf, Captured, MatchedOp, maybe, Op
from ..spelling import operands_of
from .checks import by_column, by_row, elementwise, when, with_number


aten = torch.ops.aten


def _power(x: PatternExpr, exponent: float) -> Op:
    return Op(
        aten.pow.Tensor_Scalar,
        x,
        check=lambda op: when(op.arguments["exponent"] == exponent),
    )


def norm(x: PatternExpr, prefix: str) -> PatternExpr:
    """Match an RMS or layer norm over rows. What it captures has names that start with ``prefix``.

    They are ``norm`` (its kind), ``width``, ``eps``, ``norm_node`` and, where the norm has them,
    ``norm_weight``, ``norm_offset`` (a number that is added to the weight) and ``norm_bias``.
    """
    width = f"{prefix}width"

    def over_rows(op: MatchedOp) -> Captured:
        shape, dims = shape_of(op.operands[0]), op.arguments["dim"]
        is_last = dims is not None and list(dims) in ([-1], [len(shape) - 1])
        is_biased = op.arguments.get("correction", 0) == 0
        fits = is_last and is_biased and isinstance(shape[-1], int)
        return {width: shape[-1]} if fits else None

    def of_rows(op: MatchedOp) -> dict[str, int] | None:
        size = shape_of(op.node)[-1:]
        return {width: size[0]} if by_row(op) and isinstance(size[0], int) else None

    def of_columns(op: MatchedOp) -> Captured:
        return when(by_column(op) and same_size(shape_of(op.node)[-1], op.found[width]))

    def mean_square(values: PatternExpr) -> Op:
        square = AnyOf(
            _power(values, 2), Op(aten.mul.Tensor, values, values, check=elementwise)
        )
        return Op(aten.mean.dim, square, check=over_rows)

    def scaled(kind: str, values: PatternExpr, variance: PatternExpr) -> PatternExpr:
        def check(op: MatchedOp) -> Captured:
            found = of_rows(op)
            return found and {
                **found,
                f"{prefix}norm": kind,
                f"{prefix}norm_node": op.node,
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
    return Op(operator.getitem, values, check=lambda op: when(op.arguments[1] == index))


def columns(x: PatternExpr, name: str) -> PatternExpr:
    """Match a slice of the last dimension. ``name`` captures its range, and the full width."""

    def last_dimension(node: Node, dim: int) -> int | None:
        shape = shape_of(node)
        return (
            shape[-1]
            if dim in (-1, len(shape) - 1) and isinstance(shape[-1], int)
            else None
        )

    def sliced(op: MatchedOp) -> Captured:
        width = last_dimension(op.operands[0], op.arguments["dim"])
        bounds = [op.arguments[key] for key in ("start", "end", "step")]
        if width is None or any(isinstance(bound, Node) for bound in bounds):
            return None
        return {name: (range(width)[slice(*bounds)], width)}

    def piece(op: MatchedOp) -> Captured:
        (split,), index = op.operands, op.arguments[1]
        width = last_dimension(operands_of(split)[0], arguments_of(split)["dim"])
        sizes = [part.shape[-1] for part in value_of(split)]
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
